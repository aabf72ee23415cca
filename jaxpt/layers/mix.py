"""A learned average of an encoder's layers: Σ softmax(s)ⱼ hⱼ (Peters et al., 2018)."""

import jax
import jax.numpy as jnp
from flax import nnx


class LayerMix(nnx.Module):
    """Each layer is normalised first, because their scales differ widely."""

    def __init__(self, layers: int) -> None:
        self.logits = nnx.Param(jnp.zeros(layers), always_trained=True)  # even in a frozen stack

    def shares(self) -> jax.Array:
        return jax.nn.softmax(self.logits[...])

    def __call__(self, layers: jax.Array) -> jax.Array:
        """(layers, batch, positions, dim) to (batch, positions, dim)."""
        wide = layers.astype(jnp.float32)
        normalised = jax.nn.standardize(wide, variance=wide.var(-1, keepdims=True))
        return jnp.einsum("l,lbpd->bpd", self.shares(), normalised).astype(layers.dtype)
