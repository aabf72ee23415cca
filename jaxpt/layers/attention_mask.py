"""Which keys each query sees. Under every mask here they are consecutive, so a mask is a range."""

from typing import NamedTuple

import jax
import jax.numpy as jnp


class Mask(NamedTuple):
    causal: bool
    lengths: jax.Array | None = None  # (batch,): the real keys of each example
    segments: jax.Array | None = None  # (batch, length), never falling: a query sees only its own
    window: int | None = None  # a query sees keys less than so many places away

    def ranges(self, queries: int, keys: int) -> tuple[jax.Array, jax.Array]:
        """The first key of each query, and the one after its last: (batch or 1, queries)."""
        places = jnp.arange(queries, dtype=jnp.int32)[None]
        start, stop = 0 * places, places + 1 if self.causal else 0 * places + keys
        if self.window is not None:
            start, stop = places - self.window + 1, jnp.minimum(stop, places + self.window)
        if self.lengths is not None:
            stop = jnp.minimum(stop, self.lengths[:, None])
        if self.segments is not None:
            own, others = self.segments[:, :queries, None], self.segments[:, None]
            start = jnp.maximum(start, (others < own).sum(-1))
            stop = jnp.minimum(stop, (others <= own).sum(-1))
        start, stop = jnp.broadcast_arrays(jnp.maximum(start, 0), jnp.minimum(stop, keys))
        return start, stop

    def visible(self, queries: int, keys: int) -> jax.Array:
        """(batch or 1, 1, queries, keys), which broadcasts over heads."""
        start, stop = (bound[:, None, :, None] for bound in self.ranges(queries, keys))
        return (jnp.arange(keys) >= start) & (jnp.arange(keys) < stop)
