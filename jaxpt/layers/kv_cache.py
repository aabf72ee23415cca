"""Decoding with a KV cache: a Transformer reads new positions without redoing the old.

A step of decoding is bound by memory, so nothing large may be copied in it. The layers' weights
are therefore taken apart beforehand, and the cache keeps each head's positions together.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxpt.layers.attention import causal_mask, masked_softmax
from jaxpt.layers.transformer import (
    AttentionFn,
    Block,
    BlockStack,
    CrossAttentionFn,
    Memory,
    unstacked,
)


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
        """`visible` broadcasts to (rows, queries, slots). Neighbouring heads may share keys."""
        rows, length, heads, size = query.shape
        groups = heads // self.keys.shape[1]
        query = query.swapaxes(1, 2).reshape(rows, -1, groups * length, size) * size**-0.5
        scores = jnp.einsum("bhqd,bhkd->bhqk", query, self.keys, preferred_element_type=jnp.float32)
        if visible.shape[-2] > 1:
            visible = jnp.concatenate([visible] * groups, -2)
        weights = masked_softmax(scores, visible[..., None, :, :]).astype(query.dtype)
        attended = jnp.einsum("bhqk,bhkd->bhqd", weights, self.values)
        return attended.reshape(rows, heads, length, -1).swapaxes(1, 2)


# Every array has the rows on its first axis, so beam search can reorder them with `jax.tree.map`.
Cache = tuple[KeysAndValues, ...]


class CachedMemory(NamedTuple):
    layers: Cache
    lengths: jax.Array


def separate_blocks(transformer: BlockStack) -> list[Block]:
    """Call this outside the decoding loop. Outside `jax.jit` and on a CPU, it copies nothing."""

    def unstack(array: jax.Array) -> Sequence[jax.Array]:
        is_placed = isinstance(array, jax.Array) and not isinstance(array, jax.core.Tracer)
        devices: Any = array.sharding.device_set if is_placed else ()
        if [device.platform for device in devices] != ["cpu"]:
            return jnp.unstack(array)
        return [jax.device_put(view, may_alias=True) for view in np.asarray(array)]

    return unstacked(transformer.blocks, unstack)


def for_decoding(module: nnx.Module) -> Any:
    """A copy of a module whose stacks hold separate blocks, for calls with `attention_fn`."""
    copy = nnx.clone(module)
    stacks: list[Any] = [node for _, node in nnx.iter_graph(copy) if isinstance(node, BlockStack)]
    for node in stacks:
        node.blocks = nnx.List([_CompiledBlock(block) for block in separate_blocks(node)])
    return copy


class _CompiledBlock(nnx.Module):
    """Outside `jax.jit`, runs a block as two programs around its attention.

    All layers share these, so a new shape compiles in a fraction of a second.
    """

    def __init__(self, block: Block) -> None:
        self.block = block

    def __call__(self, x: jax.Array, attention_fn: AttentionFn, *inputs: Any) -> jax.Array:
        if isinstance(x, jax.core.Tracer):
            return self.block(x, attention_fn, *inputs)
        attended = attention_fn(*_before_attention(self.block, x, *inputs))
        return _after_attention(self.block, x, attended, *inputs)


@jax.jit
def _before_attention(block: Block, x: jax.Array, *inputs: Any) -> tuple[jax.Array, ...]:
    found = []

    def record(query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
        found.append((query, key, value))
        return value.repeat(query.shape[2] // value.shape[2], 2)

    block(x, record, *inputs)
    return found[0]


@jax.jit
def _after_attention(block: Block, x: jax.Array, attended: jax.Array, *inputs: Any) -> jax.Array:
    return block(x, lambda *_: attended, *inputs)


class CachedAttention:
    """An `attention_fn` for new positions from `slot` on. Layer n makes its n-th call.

    A row's slots before its entry in `starts` are padding. `cache` gains the new keys and values.
    """

    def __init__(self, cache: Cache, slot: int | jax.Array, starts: jax.Array | None) -> None:
        self._before, self._slot, self._starts = cache, slot, starts
        self.cache: Cache = ()

    def __call__(
        self, query: jax.Array, key: jax.Array, value: jax.Array, window: int | None = None
    ) -> jax.Array:
        before = self._before[len(self.cache)]
        slots, new_slots = jnp.arange(before.keys.shape[2]), self._slot + jnp.arange(key.shape[1])
        self.cache += (before.with_slots(new_slots, KeysAndValues.of(key, value)),)
        visible = causal_mask(new_slots[:, None] - slots, window)
        if self._starts is not None:
            visible &= slots >= self._starts[:, None, None]
        return self.cache[-1].attend(query, visible)


def empty_cache(blocks: Sequence[Block], rows: int, slots: int, dtype: jnp.dtype | str) -> Cache:
    spec = blocks[0].spec
    sizes = (spec.key_size or spec.dim // spec.heads, spec.dim // spec.heads)
    return tuple(
        KeysAndValues(*(jnp.zeros((rows, spec.heads, slots, size), dtype) for size in sizes))
        for _ in blocks
    )


def cache_memory(blocks: Sequence[Block], memory: Memory) -> CachedMemory:
    layers = (KeysAndValues.of(*block.cross.project_kv(memory.states)) for block in blocks)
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
    cached = CachedAttention(cache, slot, starts)
    for layer, block in enumerate(blocks):
        cross = None if memory is None else _cross_attention(memory.layers[layer], memory.lengths)
        x = block(x, functools.partial(cached, window=block.spec.window_of(layer)), cross)
    return x, cached.cache


def _cross_attention(memory: KeysAndValues, lengths: jax.Array) -> CrossAttentionFn:
    visible = jnp.arange(memory.keys.shape[2]) < lengths[:, None, None]

    def cross_attention_fn(query: jax.Array) -> jax.Array:
        attended = memory.attend(query.reshape(len(lengths), -1, *query.shape[2:]), visible)
        return attended.reshape(*query.shape[:3], -1)

    return cross_attention_fn
