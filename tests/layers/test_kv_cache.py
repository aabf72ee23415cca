"""Cached decoding, banded layers and attention maps, against whole passes and plain masks."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxpt.layers.kv_cache import cache_memory, empty_cache, extend, separate_blocks
from jaxpt.layers.transformer import Memory, Transformer, TransformerSpec
from jaxpt.sharding import AbstractModel

SPEC = TransformerSpec(
    layers=2,
    dim=8,
    heads=2,
    mlp_dim=8,
    causal=True,
    pre_norm=False,
    activation="relu",
    norm_eps=1e-5,
    cross_attention=True,
    key_size=3,
    window=2,
    scan=False,
)
RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(4, 5, 8)).astype(np.float32)
MEMORY = Memory(RANDOM.normal(size=(2, 3, 8)).astype(np.float32), np.array([3, 2]))
PER_ROW = Memory(*(array.repeat(2, axis=0) for array in MEMORY))


def decoder(**changes):
    abstract_model = AbstractModel(
        lambda rngs: Transformer(dataclasses.replace(SPEC, **changes), rngs)
    )
    draw, shapes = np.random.default_rng(1).normal, abstract_model.abstract()
    return abstract_model.merge(
        {n: draw(0, 0.5, a.shape).astype(a.dtype) for n, a in shapes.items()}
    )


@jax.jit
def whole(transformer):
    return transformer(X, memory=PER_ROW)


@pytest.fixture(scope="module")
def layers():
    return np.asarray(whole(decoder())[1])


def test_a_cache_gives_the_states_of_a_whole_pass(layers):
    @jax.jit
    def in_two_parts(blocks):
        memory, starts = cache_memory(blocks, MEMORY), jnp.ones(4, int)
        cache = empty_cache(blocks, 4, 7, "float32")
        after_padding = jnp.concatenate([X[:, 4:], X[:, :4]], axis=1)
        early, cache = extend(blocks, after_padding, cache, 0, starts=starts, memory=memory)
        last, _ = extend(blocks, X[:, 4:], cache, 5, starts=starts, memory=memory)
        return jnp.concatenate([early[:, 1:], last], axis=1)

    np.testing.assert_allclose(in_two_parts(separate_blocks(decoder())), layers[-1], atol=1e-5)


def test_scanned_layers_alternate_as_unrolled_ones_do(layers):
    np.testing.assert_allclose(whole(decoder(scan=True, remat=True))[1], layers, atol=1e-5)


def test_maps_show_a_dense_layer_a_banded_one_and_the_real_memory():
    maps = jax.device_get(jax.jit(lambda t: t.attention_maps(X, memory=PER_ROW))(decoder()))
    assert ((maps["self"][0] > 0) == np.tri(5)).all()
    assert ((maps["self"][1] > 0) == np.tri(5) - np.tri(5, k=-2)).all()
    assert ((maps["cross"] > 0).sum(-1) == PER_ROW.lengths[:, None, None]).all()
    np.testing.assert_allclose(maps["cross"].sum(-1), 1, atol=1e-5)
