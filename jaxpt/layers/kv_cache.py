"""Decoding with a key-value cache: a Transformer reads new positions without redoing the old.

A step of decoding is bound by memory, so nothing large may be copied in it. The layers' weights
are therefore taken apart beforehand, and the cache keeps each head's positions together.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxpt.layers.attention import causal_mask, masked_softmax
from jaxpt.layers.transformer import Block, CrossAttentionFn, Memory, Transformer, unstacked


class KeysAndValues(NamedTuple):
    """One layer's, each (rows, heads, slots, head size)."""

    keys: jax.Array
    values: jax.Array

    @classmethod
    def of(cls, key: jax.Array, value: jax.Array) -> "KeysAndValues":
        """From a block's (rows, positions, heads, head size)."""
        return cls(key.swapaxes(1, 2), value.swapaxes(1, 2))

    def with_slots(self, slots: jax.Array, new: "KeysAndValues") -> "KeysAndValues":
        # A scatter stays in place. With one row, XLA's CPU compiler copies all for a slice update.
        heads = jnp.arange(self.keys.shape[1])[:, None]

        def write(old: jax.Array, values: jax.Array) -> jax.Array:
            return old.at[:, heads, slots].set(values, indices_are_sorted=True, unique_indices=True)

        return jax.tree.map(write, self, new)

    def attend(self, query: jax.Array, visible: jax.Array) -> jax.Array:
        """`visible` is (rows, queries, slots), or spreads to that."""
        query = query.swapaxes(1, 2) * query.shape[-1] ** -0.5
        scores = jnp.einsum("bhqd,bhkd->bhqk", query, self.keys, preferred_element_type=jnp.float32)
        weights = masked_softmax(scores, visible[..., None, :, :]).astype(query.dtype)
        return jnp.einsum("bhqk,bhkd->bhqd", weights, self.values).swapaxes(1, 2)


# Every array has the rows on its first axis, so beam search can reorder them with `jax.tree.map`.
Cache = tuple[KeysAndValues, ...]


class CachedMemory(NamedTuple):
    layers: Cache
    lengths: jax.Array


def separate_blocks(transformer: Transformer) -> list[Block]:
    """Call this outside the decoding loop. Outside `jax.jit` and on a CPU, it copies nothing."""

    def unstack(array: jax.Array) -> Sequence[jax.Array]:
        is_placed = isinstance(array, jax.Array) and not isinstance(array, jax.core.Tracer)
        devices: Any = array.sharding.device_set if is_placed else ()
        if [device.platform for device in devices] != ["cpu"]:
            return jnp.unstack(array)
        return [jax.device_put(view, may_alias=True) for view in np.asarray(array)]

    return unstacked(transformer.blocks, unstack)


def empty_cache(blocks: Sequence[Block], rows: int, slots: int, dtype: jnp.dtype | str) -> Cache:
    spec = blocks[0].spec
    sizes = (spec.key_size or spec.dim // spec.heads, spec.dim // spec.heads)
    return tuple(
        KeysAndValues(*(jnp.zeros((rows, spec.heads, slots, size), dtype) for size in sizes))
        for _ in blocks
    )


def cache_memory(blocks: Sequence[Block], memory: Memory) -> CachedMemory:
    layers = (KeysAndValues.of(*block.cross.remember(memory.states)) for block in blocks)
    return CachedMemory(tuple(layers), memory.lengths)


def extend(
    blocks: Sequence[Block],
    x: jax.Array,
    cache: Cache,
    slot: int | jax.Array,
    *,
    starts: jax.Array | None = None,
    memory: CachedMemory | None = None,
) -> tuple[jax.Array, Cache]:
    """The top states of new positions, (rows, new, dim), and the cache with them from `slot` on.

    A row's slots before its entry in `starts` are padding. The rows may be a multiple of the
    memory's: neighbouring rows, such as a sentence's beams, then share one.
    """
    places = jnp.arange(cache[0].keys.shape[2])
    new_slots = slot + jnp.arange(x.shape[1])
    distances = new_slots[:, None] - places
    is_real = True if starts is None else places >= starts[:, None, None]
    extended: list[KeysAndValues] = []

    def mix(query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
        layer = len(extended)
        extended.append(cache[layer].with_slots(new_slots, KeysAndValues.of(key, value)))
        visible = causal_mask(distances, blocks[layer].spec.window_of(layer)) & is_real
        return extended[layer].attend(query, visible)

    for layer, block in enumerate(blocks):
        x = block(x, mix, None if memory is None else _recall(memory.layers[layer], memory.lengths))
    return x, tuple(extended)


def _recall(memory: KeysAndValues, lengths: jax.Array) -> CrossAttentionFn:
    visible = jnp.arange(memory.keys.shape[2]) < lengths[:, None, None]

    def recall(query: jax.Array) -> jax.Array:
        mixed = memory.attend(query.reshape(len(lengths), -1, *query.shape[2:]), visible)
        return mixed.reshape(*query.shape[:3], -1)

    return recall
