"""Dropout with one key per example, so a mask does not depend on micro-batches or devices."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxpt.core.hashing import scramble

Keys = jax.Array | None  # (batch,) in training; None switches dropout off


def fold(keys: Keys, site: int | jax.Array) -> Keys:
    """Independent keys for one place in a model."""
    return None if keys is None else jax.vmap(jax.random.fold_in, (0, None))(keys, site)


def dropout(x: jax.Array, rate: float, keys: Keys) -> jax.Array:
    """Drops elements of `x`, (batch, ...), and scales the others to keep the expectation."""
    if keys is None or rate == 0:
        return x
    # A keyed hash of the position costs a fifth of Threefry's operations, and fuses with its user.
    words = jax.random.key_data(keys).reshape(len(x), *[1] * (x.ndim - 1), -1)
    position = jnp.arange(math.prod(x.shape[1:]), dtype=jnp.uint32).reshape(x.shape[1:])
    bits = scramble(scramble(position + words[..., 0]) ^ words[..., 1])
    return jnp.where(bits >= np.uint32(rate * 2**32), x / (1 - rate), 0)


def locked_dropout(x: jax.Array, rate: float, keys: Keys) -> jax.Array:
    """Drops the same features at every position of (batch, positions, dim)."""
    return x * dropout(jnp.ones_like(x[:, :1]), rate, keys)


def word_dropout(x: jax.Array, rate: float, keys: Keys) -> jax.Array:
    """Zeroes whole positions of (batch, positions, dim), and leaves the others as they are."""
    return x * (dropout(jnp.ones_like(x[..., :1]), rate, keys) > 0)
