"""Matrix products in the forms that XLA runs fastest on a CPU. Elsewhere they are plain."""

import jax
import jax.numpy as jnp

from jaxpt.sharding import platform

_ROWS_PER_SUM = 16
_LARGE_MATRIX = 1 << 19
_ROWS_WORTH_A_COPY = 512


def matmul(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """(rows, dim) times (dim, ...)."""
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
    if platform() != "cpu" or x.size < _ROWS_WORTH_A_COPY * x.shape[-1]:
        return jnp.einsum("...d,vd->...v", x, table)
    # A CPU finds the gradient of a wide matrix nearly twice as fast as that of a tall one.
    wide = jax.lax.optimization_barrier(table.T)
    return (x.reshape(-1, x.shape[-1]) @ wide).reshape(*x.shape[:-1], -1)
