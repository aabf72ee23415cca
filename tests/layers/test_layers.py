import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jaxpt.layers import attention, attention_kernels
from jaxpt.layers.basic import TokenEmbedding, argmax, dropout, fold, log_probabilities
from jaxpt.layers.cpu_kernels import matmul
from jaxpt.layers.transformer import Transformer, TransformerSpec
from jaxpt.sharding import AbstractModel, weights_of


def test_the_logits_of_many_rows_and_their_gradients_are_the_plain_products():
    tokens = TokenEmbedding(128, 4, 1.0, nnx.Rngs(0))
    table, x = tokens.embedding[...], jax.random.normal(jax.random.key(1), (2, 300, 4))
    found = jax.jit(jax.grad(lambda t, x: jnp.sin(t.logits(x)).sum(), (0, 1)))(tokens, x)
    slopes = np.cos(np.float64(x) @ np.float64(table).T)
    np.testing.assert_allclose(found[1], slopes @ table, atol=1e-3)
    by_row = np.einsum("btv,btd->vd", slopes, x)
    np.testing.assert_allclose(found[0].embedding[...], by_row, atol=1e-3)


def test_the_likeliest_token_is_the_first_of_equals():
    logits = np.random.default_rng(0).integers(0, 4, (3, 5, 7)).astype(np.float32)
    np.testing.assert_array_equal(argmax(logits), logits.argmax(-1))


def test_dropout_masks_are_fair_and_independent():
    keys, ones = jax.random.split(jax.random.key(0), 4), jnp.ones((4, 200, 256))
    dropped = np.asarray(dropout(ones, 0.1, keys))
    np.testing.assert_allclose(np.unique(dropped), [0, 1 / 0.9], rtol=1e-6)
    assert (dropped == 0).mean() == pytest.approx(0.1, abs=0.002)
    neighbours = [np.roll(dropped, 1, axis) for axis in range(3)]
    for other in (*neighbours, np.asarray(dropout(ones, 0.1, fold(keys, 1)))):
        assert abs(np.corrcoef(dropped.ravel(), other.ravel())[0, 1]) < 0.01
    np.testing.assert_array_equal(dropout(ones[2:], 0.1, keys[2:]), dropped[2:])


@pytest.mark.parametrize("causal", [False, True])
def test_the_cudnn_call_asks_for_the_same_attention(monkeypatch, causal):
    """JAX's own attention stands in for cuDNN's, and so also checks the plain formula."""
    qkv, lengths = jax.random.normal(jax.random.key(0), (3, 2, 6, 2, 8)), jnp.array([6, 4])
    plain = attention.attend(*qkv, causal=causal, lengths=lengths)
    real, asked = jax.nn.dot_product_attention, []

    def stand_in(*arrays, implementation, **options):
        asked.append(implementation)
        return real(*arrays, **options)

    monkeypatch.setattr(attention_kernels, "platform", lambda: "gpu")
    monkeypatch.setattr(attention_kernels, "_obstacle", lambda *arguments: None)
    monkeypatch.setattr(jax.nn, "dot_product_attention", stand_in)
    fused = attention.attend(*qkv, causal=causal, lengths=lengths)
    assert asked == ["cudnn"]
    np.testing.assert_allclose(fused[0], plain[0], atol=1e-5)
    np.testing.assert_allclose(fused[1, :4], plain[1, :4], atol=1e-5)


def test_one_row_times_a_large_matrix_is_the_plain_product():
    random = np.random.default_rng(0)
    x, kernel = (random.normal(size=s).astype(np.float32) for s in ((1, 512), (512, 2, 512)))
    np.testing.assert_allclose(jax.jit(matmul)(x, kernel), np.tensordot(x, kernel, 1), atol=1e-3)


def test_padded_vocabulary_rows_get_no_probability():
    table = TokenEmbedding(5, 4, 1.0, nnx.Rngs(0))
    logits = table.logits(jnp.ones((5, 4)))
    assert logits.shape == (5, 128)
    assert np.exp(log_probabilities(logits, jnp.arange(5))).sum() == pytest.approx(1)


def test_scanned_unrolled_and_rematerialised_layers_share_weights_and_gradients():
    spec = TransformerSpec(
        causal=True,
        pre_norm=True,
        layers=2,
        dim=8,
        heads=2,
        mlp_dim=16,
        activation="relu",
        norm_eps=1e-5,
        dropout=0.2,
    )
    weights = jax.jit(lambda: weights_of(Transformer(spec, nnx.Rngs(0))))()
    x, keys = jax.random.normal(jax.random.key(1), (2, 5, 8)), jax.random.split(jax.random.key(2))

    def gradient(**changes):
        abstract_model = AbstractModel(
            lambda rngs: Transformer(dataclasses.replace(spec, **changes), rngs)
        )
        return jax.jit(jax.grad(lambda w: jnp.sin(abstract_model.merge(w)(x, keys=keys)[1]).sum()))(
            weights
        )

    unrolled, scanned = gradient(scan=False), gradient(scan=True, remat=True)
    for name in weights:
        np.testing.assert_allclose(scanned[name], unrolled[name], atol=1e-5)
