"""Layers' operations in the forms that XLA runs fastest on a CPU. Elsewhere they are plain.

A scan over layers copies every array that the backward pass needs into a stack and out again, and
on a CPU that costs as much as computing the array. So these forms also keep few.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxpt.layers.cpu_product import product
from jaxpt.sharding import platform

_ROWS_PER_SUM = 16
_LARGE_MATRIX = 1 << 19
_MANY_ROWS = 128  # fewer are decoded, or are too few for the form to matter


def on_one_cpu() -> bool:
    """On several devices, the reshapes here could gather shards."""
    return platform() == "cpu" and jax.sharding.get_abstract_mesh().size <= 1


def applies(x: jax.Array) -> bool:
    return on_one_cpu() and math.prod(x.shape[:-1]) >= _MANY_ROWS


def linear(x: jax.Array, kernel: jax.Array, bias: jax.Array) -> jax.Array:
    """(..., dim) times (dim, ...), plus the bias."""
    # The kernel's gradient is much faster over one leading axis than over several.
    y = matmul(x.reshape(-1, x.shape[-1]), kernel) + bias
    return y.reshape(*x.shape[:-1], *y.shape[1:])


def matmul(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """(rows, dim) times (dim, ...)."""
    if applies(x):
        return product(x, kernel.reshape(len(kernel), -1)).reshape(len(x), *kernel.shape[1:])
    is_large_vector_product = len(x) == 1 and kernel.size >= _LARGE_MATRIX
    if not is_large_vector_product or len(kernel) % _ROWS_PER_SUM or platform() != "cpu":
        return jnp.tensordot(x, kernel, 1)
    # XLA gives a vector's product, which is all of decoding at batch 1, to one core. Written as
    # sums of scaled rows, it is shared among them.
    scales = x.reshape(-1, _ROWS_PER_SUM, 1)
    rows = kernel.reshape(len(scales), _ROWS_PER_SUM, -1)
    sums = sum(scales[:, i] * rows[:, i] for i in range(_ROWS_PER_SUM))
    return (jnp.ones(len(scales), x.dtype) @ sums).reshape(1, *kernel.shape[1:])


def scores(x: jax.Array, table: jax.Array) -> jax.Array:
    """(..., dim) times the transpose of (vocabulary, dim)."""
    if not applies(x):
        return jnp.einsum("...d,vd->...v", x, table)
    return product(x.reshape(-1, x.shape[-1]), table, transposed=True).reshape(*x.shape[:-1], -1)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def standardised(formula: Callable[[jax.Array], Any], x: jax.Array) -> jax.Array:
    """The y of `y, 1 / standard deviation = formula(x)`. The backward pass keeps just those two."""
    return formula(x)[0]


@standardised.defjvp
def _standardised_jvp(formula: Callable[[jax.Array], Any], primals: Any, tangents: Any) -> Any:
    y, scale = formula(*primals)
    change = tangents[0] * scale
    return y, change - change.mean(-1, keepdims=True) - y * (y * change).mean(-1, keepdims=True)


def attend(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    visible: jax.Array,
    drop: Callable[[jax.Array], jax.Array],
) -> jax.Array:
    """Attention on float32 (batch, length, heads, size), with `drop` applied to its weights.

    The softmax's division comes after the product with the values, as in FlashAttention, which
    spares both passes most of their work on (queries, keys) arrays. Rounding those to bfloat16
    would take longer than it saves.
    """
    query, key, value = (x.swapaxes(1, 2) for x in (query * query.shape[-1] ** -0.5, key, value))
    logits = product(query, key.mT, may_round=False)
    logits += jnp.where(visible, 0, jnp.finfo(logits.dtype).min)
    weights = jnp.exp(logits - jax.lax.stop_gradient(logits).max(-1, keepdims=True))
    attended = product(drop(weights), value, may_round=False) / weights.sum(-1, keepdims=True)
    return attended.swapaxes(1, 2)
