"""An embedding of each token together with the one before it, from a hashed table.

It costs parameters and no matrix product, and gives a small model what it would otherwise spend
most of a short run on. Pairs that hash alike share a row.
"""

import jax
import jax.numpy as jnp
from flax import nnx

from jaxpt.layers.basic import look_up, scramble
from jaxpt.layers.transformer import AttentionFn

_BITS = 32  # of an id


class BigramEmbedding(nnx.Module):
    fallback_id: int | None = None  # is read for any negative id, whose pairs were never trained

    def __init__(self, rows: int, dim: int) -> None:
        self.embedding = nnx.Param(jnp.zeros((rows, dim)), axes=("vocab", "embed"))

    def __call__(
        self, ids: jax.Array, positions: jax.Array, attention_fn: AttentionFn | None = None
    ) -> jax.Array:
        """(batch, length) ids to (batch, length, dim). A text's first token gets zeros."""
        if self.fallback_id is not None:
            ids = jnp.where(ids < 0, self.fallback_id, ids)
        ids = ids.astype(jnp.uint32)
        before = jnp.roll(ids, 1, 1) if attention_fn is None else _cached_before(ids, attention_fn)
        rows = scramble(scramble(before) + ids) % len(self.embedding)
        found = look_up(self.embedding[...], rows.astype(jnp.int32))
        return jnp.where(positions[..., None] > 0, found, 0)


def _cached_before(ids: jax.Array, attention_fn: AttentionFn) -> jax.Array:
    """The id before each, which only the KV cache still has.

    Even attention over a window of two gives the mean of both ids' bits, exactly in any precision.
    """
    places = jnp.arange(_BITS, dtype=jnp.uint32)
    bits = (ids[..., None, None] >> places & 1).astype(jnp.float32)
    zeros = jnp.zeros_like(bits[..., :1])
    before = 2 * attention_fn(zeros, zeros, bits, window=2) - bits > 0.5
    return (before.astype(jnp.uint32) << places).sum((-2, -1))
