import jax
import numpy as np
import pytest
from scipy.special import logsumexp

from jaxpt.layers.sampled_softmax import Negatives, SampledSoftmax
from tests.encoders import _random

WORDS = 40


def test_words_are_drawn_as_often_as_the_correction_says():
    sampler = Negatives(WORDS, 12)
    drawn = jax.jit(lambda: jax.vmap(sampler.draw)(jax.random.split(jax.random.key(0), 20_000)))()
    seen = np.bincount(np.ravel(drawn), minlength=WORDS) / len(drawn)
    np.testing.assert_allclose(seen, np.exp(sampler.log_expected), atol=0.015)
    assert seen[0] == 1
    assert seen[9] / seen[19] == pytest.approx(np.log(11 / 10) / np.log(21 / 20), rel=0.05)


def test_the_rarest_words_of_a_large_vocabulary_keep_their_share():
    expected = np.exp(Negatives(800_000, 8192).log_expected.astype(float))
    assert expected.sum() == pytest.approx(8192)
    assert expected[-1000:] == pytest.approx(expected[399_500] / 2, rel=0.02)


@pytest.mark.parametrize("count", [12, 1000])
def test_the_sampled_loss_is_its_formula_and_with_every_word_the_exact_loss(count):
    softmax = _random(lambda rngs: SampledSoftmax(WORDS, 3, rngs))
    states, targets = np.random.default_rng(0).random((WORDS, 3), np.float32), np.arange(WORDS)
    sampler = Negatives(WORDS, count)

    @jax.jit
    def run(softmax):
        key = jax.random.key(1)
        sampled = softmax.sampled_loss(states, targets, count, key)
        return sampled, softmax.loss(states, targets), sampler.draw(key)

    sampled, exact, negatives = jax.device_get(run(softmax))
    table, bias = (np.asarray(p[...])[:WORDS] for p in (softmax.table.embedding, softmax.bias))
    scores = states @ table.T + bias - sampler.log_expected
    expected = [
        logsumexp(row[[word, *negatives[negatives != word]]]) - row[word]
        for word, row in enumerate(scores)
    ]
    np.testing.assert_allclose(sampled, expected, atol=1e-5)
    assert np.allclose(sampled, exact, atol=1e-5) == (count > WORDS)
