"""Shared prefixes and the cache against whole passes, for a post-norm GPT with a banded layer."""

import dataclasses

import jax
import numpy as np
import pytest
import scipy.special

from jaxpt.inference import scoring as prefix_tree
from jaxpt.inference.decoding import Sampler
from jaxpt.inference.generate import DecodingBatch
from jaxpt.inference.scoring import Request, score
from tests.gpts import random_gpt

CONTEXT = 16


@pytest.fixture(scope="module")
def model():
    return random_gpt(pre_norm=False, window=3)


@pytest.fixture(params=["with a cache", "plain"])
def network(request, model):
    cached = model._network()
    assert cached.has_cache
    if request.param == "plain":
        return dataclasses.replace(cached, module=model.module, has_cache=False)
    return cached


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(prefix_tree, "_CHUNK_TOKENS", 16)
    monkeypatch.setattr(prefix_tree, "_TILE_TOKENS", 4)


@jax.jit
def _whole_pass(module, ids):
    return module.logits(module(ids))


def plain(model, ids):
    logits = _whole_pass(model.module, np.int32([[*ids, *[0] * (CONTEXT - len(ids))]]))
    return scipy.special.log_softmax(np.asarray(logits)[0, : len(ids)], axis=-1)


def test_a_prefix_is_in_the_tree_once():
    sequences = [np.int32(ids) for ids in ([1, 2, 3], [4], [1, 2, 5, 6], [1, 2], [1, 2, 3])]
    tree = prefix_tree.PrefixTree(sequences, list(map(len, sequences)))
    assert len(tree.tokens) == 6
    for sequence, nodes in zip(sequences, tree.nodes, strict=True):
        assert tree.tokens[nodes].tolist() == sequence.tolist()
        assert tree.depths[nodes].tolist() == list(range(len(sequence)))


def test_branches_score_as_they_would_alone(model, network):
    random = np.random.default_rng(0)
    # With two tokens to choose from, sequences part at every depth.
    sizes = random.integers(2, CONTEXT + 2, 60)
    requests = [Request(random.integers(2, size=n, dtype=np.int32), n // 2) for n in sizes]
    found = score(network, requests)
    for (tokens, count), scores in zip(requests, found, strict=True):
        expected = plain(model, tokens[:-1])[np.arange(len(tokens) - 1), tokens[1:]]
        np.testing.assert_allclose(scores.log_probabilities, expected[-count:], atol=1e-4)


def test_samples_are_the_same_with_and_without_the_cache(model, network):
    prompts = [np.int32(ids) for ids in (range(11), [7], [*range(6), *range(20, 27)])]
    sampler, limits = Sampler(0.3), [5, 4, 3]
    batch = DecodingBatch(network, prompts, limits)
    found = batch.sample(5, sampler, [(row, 0) for row in range(3)], ends=[])
    choose = jax.jit(lambda logits, key: sampler(logits[None], jax.random.wrap_key_data(key[None])))
    for row, prompt in enumerate(prompts):
        ids = list(prompt)
        for step in range(limits[row]):
            key = np.random.SeedSequence((row, step)).generate_state(2)
            ids += choose(plain(model, ids)[-1], key).tolist()
        assert found[row] == ids[len(prompt) :]
