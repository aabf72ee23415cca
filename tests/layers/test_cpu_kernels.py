"""The CPU's forms against the formulas, in every mode of differentiation."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jaxpt.layers import cpu_kernels
from jaxpt.layers.cpu_product import product
from jaxpt.layers.transformer import Transformer, TransformerSpec
from jaxpt.training.flops import count_flops

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="these are a CPU's forms")


def normal(*shapes):
    random = np.random.default_rng(0)
    return [random.standard_normal(shape, np.float32) for shape in shapes]


def derivatives(function, *arguments):
    """The value, the gradient, and the Hessian's product with the arguments."""
    both = jax.value_and_grad(lambda arguments: jnp.sin(function(*arguments)).mean())
    return jax.jit(lambda arguments: jax.jvp(both, (arguments,), (arguments,)))(arguments)


def assert_close(found, expected, tolerance=1e-4):
    for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=tolerance * np.abs(theirs).max() + 1e-9)


def test_a_product_has_the_derivatives_of_matmul_also_under_vmap():
    def chain(multiply, multiply_transposed, x, wide, narrow):
        def one(x):  # each form meets a wide and a narrow matrix
            x = multiply(multiply(x, wide), narrow)
            return multiply_transposed(multiply_transposed(x, narrow), wide) / 20

        return jax.vmap(one, 1)(x)

    arrays = normal((5, 2, 3), (3, 7), (7, 4))
    ours = product, lambda x, y: product(x, y, transposed=True)
    assert_close(
        derivatives(lambda *arrays: chain(*ours, *arrays), *arrays),
        derivatives(lambda *arrays: chain(jnp.matmul, jnp.inner, *arrays), *arrays),
    )


def all_three(x, kernel, gradient):
    y, backward = jax.vjp(product, x, kernel)
    return y, *backward(gradient)


def test_bfloat16_products_round_their_operands_and_nothing_else():
    arrays = normal((48, 32), (32, 64), (48, 64))
    with jax.default_matmul_precision("bfloat16"):
        compiled = jax.jit(all_three).lower(*arrays).compile()
    x, kernel, gradient = (array.astype(jnp.bfloat16).astype(np.float64) for array in arrays)
    assert_close(compiled(*arrays), (x @ kernel, gradient @ kernel.T, x.T @ gradient), 1e-6)
    # XLA widens the operands again when its fast kernels refuse a product.
    text = compiled.as_text()
    operands = re.findall(r" dot\(%(\S+), %(\S+)\)", text)
    assert len(operands) == 3
    assert all(f"%{name} = bf16[" in text for pair in operands for name in pair)


def test_products_count_as_flops():
    assert count_flops(all_three, *normal((5, 3), (3, 7), (5, 7))) == 3 * 2 * 5 * 3 * 7


@pytest.mark.full
@pytest.mark.parametrize(("activation", "causal"), [("gelu", False), ("gelu_tanh", True)])
def test_a_transformer_has_the_plain_forms_derivatives(monkeypatch, activation, causal):
    spec = TransformerSpec(
        layers=1,
        dim=16,
        heads=2,
        mlp_dim=32,
        norm_eps=1e-5,
        init_std=0.3,
        dropout=0.1,
        attention_dropout=0.2,
        pre_norm=causal,
        activation=activation,
        causal=causal,
    )
    graph, weights = nnx.split(Transformer(spec, nnx.Rngs(0)))
    (x,), keys = normal((4, 32, 16)), jax.random.split(jax.random.key(0), 4)
    lengths = jnp.array([32, 1, 20, 7])

    def states(weights, x):
        return nnx.merge(graph, weights)(x, lengths, keys)[0]

    assert cpu_kernels.applies(x)
    found = derivatives(states, weights, x)
    monkeypatch.setattr(cpu_kernels, "applies", lambda x: False)
    assert_close(found, derivatives(states, weights, x))
