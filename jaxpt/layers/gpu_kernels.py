"""Layers' operations in the forms that make XLA move the fewest bytes on a GPU.

Apart from its matrix products, a training step there is bound by memory. Left to itself, XLA stores
activations with the batch as their last axis, transposes them around every product, and keeps
float32 copies for the backward pass.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax.ad_checkpoint import checkpoint_name
from jax.experimental.layout import Layout, with_layout_constraint

from jaxpt.sharding import platform

_MANY_ROWS = 512  # fewer are decoded, and fit the cache
_STATISTIC = "statistic"


def applies(x: jax.Array) -> bool:
    is_traced = isinstance(x, jax.core.Tracer)
    return is_traced and platform() == "gpu" and math.prod(x.shape[:-1]) >= _MANY_ROWS


def compiler_options() -> dict[str, Any] | None:
    """For a training step. Products that XLA merges must be copied apart again for attention."""
    return {"xla_gpu_dot_merger_threshold_mb": 0} if platform() == "gpu" else None


def statistic(x: jax.Array) -> jax.Array:
    """Marks a number for each row, such as its mean, that `rowwise` keeps."""
    return checkpoint_name(x, _STATISTIC)


def rowwise(function: Callable[..., jax.Array], x: jax.Array, *weights: Any) -> jax.Array:
    """`function(x, *weights)`, of which the backward pass keeps only `x` and its statistics."""
    if not applies(x):
        return function(x, *weights)
    x = with_layout_constraint(x, Layout(tuple(range(x.ndim))))
    policy = jax.checkpoint_policies.save_only_these_names(_STATISTIC)
    return jax.checkpoint(function, policy=policy)(x, *weights)
