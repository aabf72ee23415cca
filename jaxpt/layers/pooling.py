"""One vector for a text or a pair, for encoders that have no marker to read it from."""

import jax
import jax.numpy as jnp


def mean_pooled(states: jax.Array, lengths: jax.Array, in_second: jax.Array | None) -> jax.Array:
    """The mean u of (batch, positions, dim), or for a pair [u; v; |u - v|; u ⊙ v]."""

    def mean(chosen: jax.Array) -> jax.Array:
        count = jnp.maximum(chosen.sum(1, keepdims=True), 1)
        return states.sum(1, where=chosen[..., None]) / count

    real = jnp.arange(states.shape[1]) < lengths[:, None]
    if in_second is None:
        return mean(real)
    u, v = mean(real & ~in_second), mean(in_second)
    return jnp.concatenate([u, v, jnp.abs(u - v), u * v], -1)
