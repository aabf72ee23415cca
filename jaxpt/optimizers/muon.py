"""Muon: each matrix steps along its momentum, with all singular values brought near to 1.

    M ← β M + G;  the step is about U Vᵀ, where U S Vᵀ = G + β M

Jordan et al. (2024), "Muon: An optimizer for hidden layers in neural networks". Unlike optax's,
this one iterates in bfloat16 on accelerators, and gives each device its own matrices of a stack.
"""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxpt.optimizers.layouts import Layouts
from jaxpt.sharding import constrain, current_shard_count, platform

_ITERATIONS = 5
_A, _B, _C = 3.4445, -4.7750, 2.0315
_ADAM_RMS = 0.2  # of a typical step of Adam's, at a learning rate of 1


def orthogonalise(matrices: jax.Array, dtype: str) -> jax.Array:
    """Newton-Schulz iterations on (matrices, rows, columns): s ← a s + b s³ + c s⁵."""
    parts = current_shard_count("batch")
    dtype = "float32" if platform() == "cpu" else dtype  # its bfloat16 results are slower
    norms = jnp.sqrt(jnp.square(matrices).sum((1, 2), keepdims=True))
    x = (matrices / jnp.maximum(norms, 1e-12)).astype(dtype)
    is_tall = x.shape[1] > x.shape[2]  # the Gram matrix is of the shorter side
    x = x.mT if is_tall else x
    if parts > 1 and len(x) % parts == 0:
        x = constrain(x, "batch")

    def iterate(x: jax.Array, _: None) -> tuple[jax.Array, None]:
        gram = x @ x.mT
        return _A * x + (_B * gram + _C * (gram @ gram)) @ x, None

    x, _ = jax.lax.scan(iterate, x, length=_ITERATIONS)
    return (x.mT if is_tall else x).astype(matrices.dtype)


def scale_by_muon(
    momentum: Any, layouts: Layouts, matches_adam: bool, dtype: str
) -> optax.GradientTransformation:
    """`matches_adam` gives a step the size of Adam's (Liu et al., 2025), to share its settings."""

    def direction(name: str, update: Any) -> Any:
        if isinstance(update, optax.MaskedNode):
            return update
        layout = layouts[name]
        _, inputs, _, outputs = layout.sizes
        # An entry steps by 1 / √inputs. By its own few inputs, LoRA's B would outrun its layer.
        scale = (max(inputs, outputs) / (layout.adapted_inputs or inputs)) ** 0.5
        if matches_adam:
            scale = _ADAM_RMS * max(inputs, outputs) ** 0.5
        return scale * layout.from_matrices(orthogonalise(layout.to_matrices(update), dtype))

    return optax.chain(
        optax.trace(momentum, nesterov=True),
        optax.stateless(lambda updates, _: {n: direction(n, x) for n, x in updates.items()}),
    )
