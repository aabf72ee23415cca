import itertools

import jax
import numpy as np
import pytest
from scipy.special import logsumexp, softmax

from jaxpt.layers import crf
from jaxpt.layers.basic import locked_dropout, word_dropout

TAGS, LENGTHS = 3, np.int32([5, 4, 2, 1, 0])


def score(emissions, transitions, path):
    moves = itertools.pairwise([TAGS, *path, TAGS])
    return sum(emissions[t, y] for t, y in enumerate(path)) + sum(transitions[m] for m in moves)


@jax.jit
def computed(emissions, transitions, paths):
    marginals = jax.grad(lambda e: crf.log_partition(e, transitions, LENGTHS).sum())(emissions)
    likelihoods = crf.log_likelihoods(emissions, transitions, LENGTHS, paths)
    return likelihoods, crf.viterbi(emissions, transitions, LENGTHS), marginals


@pytest.mark.parametrize("seed", range(5))
def test_likelihoods_best_paths_and_marginals_are_those_of_enumeration(seed):
    random = np.random.default_rng(seed)
    emissions = np.float32(random.normal(size=(len(LENGTHS), 5, TAGS)))
    transitions = np.float32(random.normal(0, 2, size=(TAGS + 1, TAGS + 1)))
    transitions[0, 1] = crf.FORBIDDEN
    truth = random.integers(TAGS, size=emissions.shape[:2])
    likelihoods, best, marginals = jax.device_get(computed(emissions, transitions, truth))

    for row, length in enumerate(LENGTHS):
        paths = list(itertools.product(range(TAGS), repeat=length))
        scores = [score(emissions[row], transitions, path) for path in paths]
        expected = scores[paths.index(tuple(truth[row, :length]))] - logsumexp(scores)
        np.testing.assert_allclose(likelihoods[row], expected, rtol=1e-5, atol=1e-5)
        assert tuple(best[row, :length]) == paths[np.argmax(scores)]
        shares = np.zeros((5, TAGS))
        for path, share in zip(paths, softmax(scores), strict=True):
            shares[range(length), list(path)] += share
        np.testing.assert_allclose(marginals[row], shares, atol=1e-5)


def test_locked_dropout_takes_whole_features_and_word_dropout_whole_words():
    @jax.jit
    def dropped(x):
        keys = jax.random.split(jax.random.key(0), len(x))
        return locked_dropout(x, 0.2, keys), word_dropout(x, 0.2, keys)

    locked, words = jax.device_get(dropped(np.ones((40, 30, 30), np.float32)))
    assert (locked == locked[:, :1]).all()
    assert (words == words[..., :1]).all()
    assert (set(locked.flat), set(words.flat)) == ({0, 1.25}, {0, 1})
    np.testing.assert_allclose([locked.mean(), words.mean()], [1, 0.8], atol=0.04)
