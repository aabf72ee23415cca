"""The fused loss against optax's cross-entropy of whole logits."""

import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxpt.layers import cross_entropy
from jaxpt.layers.cross_entropy import OutputLayer, loss_and_hits
from jaxpt.training.flops import count_flops

ROWS, VOCABULARY, DIM, SHAPE = 24, 19, 6, (1, 37)  # a prime, so that the last block is padded
RANDOM = np.random.default_rng(0)
TARGETS = RANDOM.integers(VOCABULARY, size=SHAPE)
ARRAYS = tuple(
    RANDOM.normal(size=shape).astype(np.float32)
    for shape in ((ROWS, DIM), (ROWS,), (*SHAPE, DIM), SHAPE)
)
ARRAYS[1][VOCABULARY - 1], TARGETS = -np.inf, TARGETS % (VOCABULARY - 1)  # a forbidden token
assert_close = functools.partial(jax.tree.map, lambda *x: np.testing.assert_allclose(*x, atol=2e-4))


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    monkeypatch.setattr(cross_entropy, "_CPU_LOGITS", 0)
    monkeypatch.setattr(cross_entropy, "_MIN_POSITIONS", 10)


def fused(table, bias, states, weights, cap=None):
    return loss_and_hits(OutputLayer(table, bias, VOCABULARY, cap), states, TARGETS, weights)


def plain(table, bias, states, weights, cap=None):
    logits = (states @ table.T + bias)[..., :VOCABULARY]
    logits = cap * jnp.tanh(logits / cap) if cap else logits
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, TARGETS)
    return (losses * weights).sum(), ((logits.argmax(-1) == TARGETS) * weights).sum()


@pytest.mark.parametrize(
    "cap", [3.0, *(pytest.param(cap, marks=pytest.mark.full) for cap in (None, 100.0))]
)
def test_the_sums_and_every_gradient_are_the_formulas(cap):
    found, expected = (
        jax.jit(jax.value_and_grad(functools.partial(f, cap=cap), range(4), has_aux=True))(*ARRAYS)
        for f in (fused, plain)
    )
    assert expected[0][1] != 0
    assert_close(found, expected)


@pytest.mark.full
def test_forward_mode_and_second_derivatives():
    directions = jax.tree.map(np.tanh, ARRAYS)

    def curvature(loss):
        return jax.jvp(jax.value_and_grad(lambda x: loss(*x)[0]), (ARRAYS,), (directions,))[1]

    assert_close(*(jax.jit(functools.partial(curvature, f))() for f in (fused, plain)))


def test_it_takes_three_products_and_holds_one_block_of_logits():
    gradient = jax.grad(lambda *arrays: fused(*arrays)[0], (0, 2))
    padded = 40
    assert count_flops(gradient, *ARRAYS) == 3 * 2 * padded * ROWS * DIM
    assert count_flops(fused, *ARRAYS) == 2 * padded * ROWS * DIM
    shapes = re.findall(r"f32\[([\d,]+)\]", str(jax.make_jaxpr(gradient)(*ARRAYS)))
    assert max(math.prod(map(int, shape.split(","))) for shape in shapes) == padded // 4 * ROWS
