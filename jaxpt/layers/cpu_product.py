"""A matrix product whose derivatives also get XLA's fast CPU kernels (YNNPACK).

Those refuse a transposed left operand, which every weight's gradient has, and a bfloat16 result.
The kernels that step in take up to twice as long, and use no bfloat16 instructions. It is a
primitive because a `custom_vjp` has no forward mode, and a `custom_jvp` cannot choose the types of
the backward products.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir


def product(
    left: jax.Array, right: jax.Array, *, transposed: bool = False, may_round: bool = True
) -> jax.Array:
    """(..., m, k) times (..., k, n), or if `transposed` (..., n, k), with the same leading axes.

    Under `jax.default_matmul_precision("bfloat16")`, which XLA ignores on a CPU, float32 operands
    are rounded to bfloat16. Sums are float32.
    """
    dtype = jnp.result_type(left, right)
    arrays, operands = (left.astype(dtype), right.astype(dtype)), operand_type(dtype)
    return PRODUCT.bind(*arrays, transposed=transposed, operands=operands if may_round else dtype)


def operand_type(dtype: Any) -> Any:
    precision = jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
    rounds = dtype == jnp.float32 and precision == "bfloat16"
    return jnp.dtype(jnp.bfloat16) if rounds else dtype


def as_operand(x: jax.Array, dtype: Any) -> jax.Array:
    """`x` in that type, behind a barrier: XLA would fold a transpose into the product."""
    if dtype == jnp.bfloat16:
        # XLA widens an operand whose layout still shows a transpose. Flattening resets that.
        x = jax.lax.optimization_barrier(x.ravel()).reshape(x.shape).astype(dtype)
    return jax.lax.optimization_barrier(x)


def multiply(left: jax.Array, right: jax.Array, transposed: bool) -> jax.Array:
    """The product of two results of `as_operand`, in float32 or wider."""
    leading = tuple(range(left.ndim - 2))
    axes = ((left.ndim - 1,), (left.ndim - 2 + transposed,)), (leading, leading)
    sums = jnp.promote_types(left.dtype, jnp.float32)
    result = jax.lax.dot_general(left, right, axes, preferred_element_type=sums)
    return jax.lax.optimization_barrier(result)


def summed_outer(left: jax.Array, right: jax.Array, times: Any = product) -> jax.Array:
    """(..., rows, m) and (..., rows, n) to (..., m, n), by transposing as little as will do."""
    (rows, m), n = left.shape[-2:], right.shape[-1]
    if rows * m <= rows * n + m * n:
        return times(left.mT, right)
    return times(right.mT, left).mT


def _compute(left: jax.Array, right: jax.Array, *, transposed: bool, operands: Any) -> jax.Array:
    result = multiply(as_operand(left, operands), as_operand(right, operands), transposed)
    return result.astype(left.dtype)


def _shape(left: Any, right: Any, *, transposed: bool, operands: Any) -> Any:
    return left.update(shape=(*left.shape[:-1], right.shape[-1 - transposed]), weak_type=False)


def _by_left(gradient: Any, _: Any, right: Any, *, transposed: bool, operands: Any) -> jax.Array:
    return PRODUCT.bind(gradient, right, transposed=not transposed, operands=operands)


def _by_right(gradient: Any, left: Any, _: Any, *, transposed: bool, operands: Any) -> jax.Array:
    times = functools.partial(PRODUCT.bind, transposed=False, operands=operands)
    return summed_outer(*((gradient, left) if transposed else (left, gradient)), times)


def _batched(batch: Any, arrays: Any, axes: Any, **form: Any) -> tuple[jax.Array, int | None]:
    if all(axis is None for axis in axes):
        return PRODUCT.bind(*arrays, **form), None
    leading = (
        jax.lax.broadcast(array, [batch.size]) if axis is None else jnp.moveaxis(array, axis, 0)
        for array, axis in zip(arrays, axes, strict=True)
    )
    return PRODUCT.bind(*leading, **form), 0


PRODUCT = Primitive("cpu_product")
PRODUCT.def_impl(jax.jit(_compute, static_argnames=("transposed", "operands")))
PRODUCT.def_abstract_eval(_shape)
mlir.register_lowering(PRODUCT, mlir.lower_fun(_compute, multiple_results=False))
ad.defbilinear(PRODUCT, _by_left, _by_right)
batching.fancy_primitive_batchers[PRODUCT] = _batched
