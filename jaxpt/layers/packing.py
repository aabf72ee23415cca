"""Sequence packing: several examples end to end in a row, each of which attends only to itself."""

from typing import NamedTuple

import jax
import jax.numpy as jnp


class Packing(NamedTuple):
    """Where each example lies. A row has `slots` for examples, and an empty slot has length 0."""

    lengths: jax.Array  # (rows, slots)
    firsts: jax.Array  # (rows, slots): the place of each example's first token in its row
    lasts: jax.Array  # (rows, slots)
    segments: jax.Array  # (rows, width): each token's slot; `slots` in the padding at the end
    positions: jax.Array  # (rows, width): each token's position in its example; 0 in the padding

    @staticmethod
    def of(lengths: jax.Array, width: int) -> "Packing":
        stops, places = lengths.cumsum(1), jnp.arange(width)
        has_ended = stops[:, None] <= places[:, None]  # (rows, width, slots)
        positions = places - (has_ended * lengths[:, None]).sum(-1)
        return Packing(
            lengths,
            firsts=jnp.minimum(stops - lengths, width - 1),
            lasts=jnp.maximum(stops - 1, 0),
            segments=has_ended.sum(-1),
            positions=jnp.where(has_ended[..., -1], 0, positions),
        )

    @property
    def real(self) -> jax.Array:
        """(rows, width): false in the padding."""
        return self.segments < self.lengths.shape[1]

    def pack(self, values: jax.Array) -> jax.Array:
        """Each example's padded (rows, slots, width) to (rows, width), padded with zeros."""
        rows, slots, width = values.shape
        places = jnp.minimum(self.segments, slots - 1) * width + self.positions
        return jnp.where(self.real, jnp.take_along_axis(values.reshape(rows, -1), places, 1), 0)

    def unpack(self, states: jax.Array) -> jax.Array:
        """(rows, width, dim) to each example's (rows, slots, width, dim), padded with zeros."""
        positions = jnp.arange(width := states.shape[1])
        places = jnp.minimum(self.firsts[..., None] + positions, width - 1)
        is_real = positions < self.lengths[..., None]
        return jnp.where(is_real[..., None], jax.vmap(lambda row, at: row[at])(states, places), 0)
