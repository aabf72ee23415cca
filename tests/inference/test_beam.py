import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import log_softmax

from jaxpt.inference.decoding import BeamSearch
from jaxpt.utils.errors import UserError

VOCAB, END, STEPS, EXAMPLES = 3, 0, 4, 24
# Each example has its own logits after every history, which the cache holds as one number.
LOGITS = np.random.default_rng(0).normal(size=(EXAMPLES, VOCAB**STEPS * 2, VOCAB))
LIMITS = np.arange(EXAMPLES) % 3 + STEPS - 2


@functools.partial(jax.jit, static_argnums=0)
def run(search, limits):
    examples = search.spread(jnp.arange(EXAMPLES))

    def step(cache, tokens, position):
        history = cache["history"] * VOCAB + tokens
        return jnp.asarray(LOGITS)[examples, history], {"history": history}

    cache, first = {"history": jnp.zeros(EXAMPLES, int)}, jnp.ones(EXAMPLES, int)
    return search(step, cache, first, end=END, steps=STEPS, limits=limits)


def found(search, limits=LIMITS):
    best = jax.device_get(run(search, limits))
    return [tuple(row[:n]) for row, n in zip(best.tokens, best.lengths, strict=True)], best.scores


def following(example, tokens):
    history = functools.reduce(lambda total, token: total * VOCAB + token, tokens, 1)
    return log_softmax(LOGITS[example, history])


def greedy(example):
    tokens = ()
    while len(tokens) < LIMITS[example] and (best := following(example, tokens).argmax()) != END:
        tokens += (best,)
    return tokens


def exhaustive(example, length_penalty):
    def score(tokens):
        whole = tokens if len(tokens) == LIMITS[example] else (*tokens, END)
        total = sum(following(example, whole[:at])[token] for at, token in enumerate(whole))
        return total / ((5 + len(whole)) / 6) ** length_penalty

    every = [s for n in range(LIMITS[example] + 1) for s in itertools.product((1, 2), repeat=n)]
    return max(every, key=score), max(map(score, every))


def test_one_beam_is_greedy():
    assert found(BeamSearch(1, 2.0))[0] == [greedy(example) for example in range(EXAMPLES)]


@pytest.mark.parametrize("length_penalty", [0.0, 3.0])
def test_a_wide_beam_is_exhaustive(length_penalty):
    tokens, scores = found(BeamSearch(VOCAB**STEPS, length_penalty))
    expected = [exhaustive(example, length_penalty) for example in range(EXAMPLES)]
    assert tokens == [best for best, _ in expected] != [greedy(e) for e in range(EXAMPLES)]
    np.testing.assert_allclose(scores, [score for _, score in expected], rtol=1e-5)


def test_a_limit_of_zero_gives_nothing():
    assert found(BeamSearch(1, 2.0), LIMITS * 0)[0] == [()] * EXAMPLES


@pytest.mark.parametrize("settings", [{"beams": 0}, {"length_penalty": -1.0}])
def test_impossible_settings_are_refused(settings):
    with pytest.raises(UserError, match=next(iter(settings))):
        BeamSearch(**settings)
