"""FlashAttention-2 (Dao, 2023) for GPUs, in Pallas, with dropout and a range of keys per query.

cuDNN's dropout counts its own calls instead of taking a random key. Its masks would start again
when a run resumes, and differ between the forward and backward passes of scanned layers. This
kernel computes the very mask of `basic.dropout`. It skips the blocks that no query sees.

A kernel works on one head of one example. Scores are in units of log 2.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton

from jaxpt.layers.basic import is_kept

Ref = Any

_HIDDEN = -1e30  # finite, so that a query that has seen no key yet gets no NaN


class _Tiles(NamedTuple):
    outer: int  # the positions that one program owns
    inner: int  # the positions that it reads at a time
    warps: int
    stages: int


_FORWARD, _BY_QUERY, _BY_KEY = _Tiles(64, 64, 4, 3), _Tiles(64, 64, 4, 3), _Tiles(64, 64, 4, 3)
_MIN_HEAD_SIZE = 16


class _Spec(NamedTuple):
    queries: int  # before padding, since these number the positions of the dropout mask
    keys: int
    scale: float
    rate: float
    interpret: bool


class _Rows(NamedTuple):
    """What the kernels know besides the arrays that have gradients."""

    heads: Any  # (heads,): their numbers in the whole model
    start: Any  # (batch, queries)
    stop: Any
    words: Any  # (batch, 2): the random keys


def flash_attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    *rows: jax.Array,
    rate: float,
    interpret: bool,
) -> jax.Array:
    """`rows` are the fields of `_Rows`. A query that sees no key gets zeros."""
    (_, queries, _, size), (heads, start, stop, words) = query.shape, rows
    spec = _Spec(queries, key.shape[1], size**-0.5, rate, interpret)
    multiple = max(max(tiles[:2]) for tiles in (_FORWARD, _BY_QUERY, _BY_KEY))
    spare_size = max(pl.next_power_of_2(size), _MIN_HEAD_SIZE) - size

    def padded(x: jax.Array) -> jax.Array:
        spare = [(0, 0), (0, -x.shape[1] % multiple), (0, 0), (0, spare_size)]
        return jnp.pad(x, spare[: x.ndim])

    known = _Rows(heads, padded(start), padded(stop), words)
    return _attend(spec, *map(padded, (query, key, value)), known)[:, :queries, :, :size]


def _product(left: jax.Array, right: jax.Array) -> jax.Array:
    precision = jax.lax.Precision.DEFAULT  # the operands are already rounded
    return jnp.dot(left, right, precision=precision, preferred_element_type=jnp.float32)


def _kept(spec: _Spec, rows: _Rows, queries: jax.Array, keys: jax.Array) -> jax.Array:
    position = (rows.heads[0] * spec.queries + queries) * spec.keys + keys
    return is_kept(position.astype(jnp.uint32), rows.words[0], rows.words[1], spec.rate)


def _block(index: Any, size: int) -> tuple[Any, jax.Array]:
    return pl.ds(index * size, size), index * size + jnp.arange(size)


def _over_key_blocks(
    spec: _Spec, tiles: _Tiles, query: jax.Array, key: Ref, rows: _Rows, step: Any, first: Any
) -> Any:
    """Folds `step(carry, slice of keys, scores, kept)` over the blocks that these queries see."""
    own, queries = _block(pl.program_id(0), tiles.outer)
    start, stop = rows.start[own], rows.stop[own]

    def body(index: jax.Array, carry: Any) -> Any:
        part, keys = _block(index, tiles.inner)
        scores = _product(query, key[part, :].T) * (spec.scale * math.log2(math.e))
        visible = (keys[None] >= start[:, None]) & (keys[None] < stop[:, None])
        kept = _kept(spec, rows, queries[:, None], keys[None]) if spec.rate else True
        return step(carry, part, jnp.where(visible, scores, -jnp.inf), kept)

    lowest = jax.lax.div(jnp.where(start < stop, start, spec.keys).min(), tiles.inner)
    return jax.lax.fori_loop(lowest, jax.lax.div(stop.max() - 1, tiles.inner) + 1, body, first)


def _forward_kernel(
    spec: _Spec, query: Ref, key: Ref, value: Ref, rows: _Rows, output: Ref, normaliser: Ref
) -> None:
    def step(carry: Any, part: Any, scores: jax.Array, kept: Any) -> Any:
        total, top, weight = carry
        new_top = jnp.maximum(top, scores.max(1))
        shrink, weights = jnp.exp2(top - new_top), jnp.exp2(scores - new_top[:, None])
        more = _product(jnp.where(kept, weights, 0).astype(value.dtype), value[part, :])
        return total * shrink[:, None] + more, new_top, weight * shrink + weights.sum(1)

    zeros = jnp.zeros(_FORWARD.outer, jnp.float32)
    first = jnp.zeros(query.shape, jnp.float32), zeros + _HIDDEN, zeros
    total, top, weight = _over_key_blocks(spec, _FORWARD, query[...], key, rows, step, first)
    weight = jnp.maximum(weight, 1)  # the top score alone weighs 1
    output[...] = (total / (weight * (1 - spec.rate))[:, None]).astype(output.dtype)
    normaliser[...] = top + jnp.log2(weight)


def _by_query_kernel(
    spec: _Spec, query: Ref, key: Ref, value: Ref, rows: _Rows, *refs: Ref
) -> None:
    by_output, normaliser, baseline = (ref[...] for ref in refs[:3])

    def step(total: jax.Array, part: Any, scores: jax.Array, kept: Any) -> jax.Array:
        by_weights = jnp.where(kept, _product(by_output, value[part, :].T), 0)
        by_scores = jnp.exp2(scores - normaliser[:, None]) * (by_weights - baseline[:, None])
        return total + _product(by_scores.astype(key.dtype), key[part, :])

    first = jnp.zeros(query.shape, jnp.float32)
    total = _over_key_blocks(spec, _BY_QUERY, query[...], key, rows, step, first)
    refs[3][...] = (total * (spec.scale / (1 - spec.rate))).astype(query.dtype)


def _by_key_kernel(spec: _Spec, query: Ref, key: Ref, value: Ref, rows: _Rows, *refs: Ref) -> None:
    """Its matrices are (keys, queries), so that no product's left operand is transposed."""
    by_output, normaliser, baseline, seen_by, by_key, by_value = refs
    keys, own_key, own_value = _block(pl.program_id(0), _BY_KEY.outer)[1], key[...], value[...]

    def body(index: jax.Array, totals: Any) -> Any:
        part, queries = _block(index, _BY_KEY.inner)
        some_query, some_by_output = query[part, :], by_output[part, :]
        scores = _product(own_key, some_query.T) * (spec.scale * math.log2(math.e))
        visible = (keys[:, None] >= rows.start[part][None]) & (
            keys[:, None] < rows.stop[part][None]
        )
        weights = jnp.where(visible, jnp.exp2(scores - normaliser[part][None]), 0)
        kept = _kept(spec, rows, queries[None], keys[:, None]) if spec.rate else True
        by_weights = jnp.where(kept, _product(own_value, some_by_output.T), 0)
        by_scores = weights * (by_weights - baseline[part][None])
        return (
            totals[0] + _product(by_scores.astype(key.dtype), some_query),
            totals[1] + _product(jnp.where(kept, weights, 0).astype(key.dtype), some_by_output),
        )

    zeros = jnp.zeros(key.shape, jnp.float32)
    totals = jax.lax.fori_loop(seen_by[0], seen_by[1], body, (zeros, zeros))
    by_key[...] = (totals[0] * (spec.scale / (1 - spec.rate))).astype(key.dtype)
    by_value[...] = (totals[1] / (1 - spec.rate)).astype(key.dtype)


def _vectors(array: jax.Array, block: int | None = None, group: int = 1) -> pl.BlockSpec:
    """One head of (batch, length, heads, size): a program's own block, or all positions."""
    shape = (None, block or array.shape[1], None, array.shape[3])
    return pl.BlockSpec(shape, lambda i, h, b: (b, i if block else 0, jax.lax.div(h, group), 0))


def _scalars(length: int, block: int | None = None) -> pl.BlockSpec:
    """Likewise of (batch, heads, length)."""
    return pl.BlockSpec((None, None, block or length), lambda i, h, b: (b, h, i if block else 0))


def _launch(
    kernel: Callable[..., None],
    spec: _Spec,
    tiles: _Tiles,
    arrays: tuple[Any, ...],
    more: list[tuple[jax.Array, pl.BlockSpec]],
    outputs: list[tuple[jax.ShapeDtypeStruct, pl.BlockSpec]],
    over_keys: bool = False,
) -> Any:
    """Runs a kernel for each block of queries, or of keys, in each head of each example."""
    query, key = arrays[:2]
    batch, queries, heads, _ = query.shape
    of_query = _vectors(query, None if over_keys else tiles.outer)
    of_key = _vectors(key, tiles.outer if over_keys else None, heads // key.shape[2])
    bounds, words = (pl.BlockSpec((None, n), lambda i, h, b: (b, 0)) for n in (queries, 2))
    rows = _Rows(pl.BlockSpec((1,), lambda i, h, b: (h,)), bounds, bounds, words)
    return pl.pallas_call(
        functools.partial(kernel, spec),
        out_shape=[shape for shape, _ in outputs],
        grid=((key.shape[1] if over_keys else queries) // tiles.outer, heads, batch),
        in_specs=[of_query, of_key, of_key, rows, *(block for _, block in more)],
        out_specs=[block for _, block in outputs],
        compiler_params=triton.CompilerParams(num_warps=tiles.warps, num_stages=tiles.stages),
        interpret=spec.interpret,
        name=f"flash{kernel.__name__}",
    )(*arrays, *(array for array, _ in more))


@functools.partial(jax.jit, static_argnums=0)  # so that all layers share one trace
def _forward(spec: _Spec, *arrays: Any) -> tuple[jax.Array, Any]:
    query = arrays[0]
    batch, queries, heads, _ = query.shape
    outputs = [
        (jax.ShapeDtypeStruct(query.shape, query.dtype), _vectors(query, _FORWARD.outer)),
        (jax.ShapeDtypeStruct((batch, heads, queries), "f4"), _scalars(queries, _FORWARD.outer)),
    ]
    output, normaliser = _launch(_forward_kernel, spec, _FORWARD, arrays, [], outputs)
    return output, normaliser


def _seen_by(rows: _Rows, keys: int) -> jax.Array:
    """(batch, blocks of keys, 2): the range of the blocks of queries that see each."""
    start, stop = (x.reshape(len(x), 1, -1, _BY_KEY.inner) for x in (rows.start, rows.stop))
    first = jnp.arange(0, keys, _BY_KEY.outer)[:, None, None]
    meets = (jnp.maximum(start, first) < jnp.minimum(stop, first + _BY_KEY.outer)).any(-1)
    blocks = jnp.arange(meets.shape[-1])
    ends = jnp.where(meets, blocks, len(blocks)).min(-1), jnp.where(meets, blocks + 1, 0).max(-1)
    return jnp.stack(ends, -1)


@functools.partial(jax.jit, static_argnums=0)
def _backward(spec: _Spec, saved: Any, by_output: jax.Array) -> tuple[Any, ...]:
    arrays, output, normaliser = saved
    query, key, _, rows = arrays
    batch, queries, heads, size = query.shape
    baseline = (output.astype(jnp.float32) * by_output).sum(-1).swapaxes(1, 2) * (1 - spec.rate)

    def given(block: int | None) -> list[tuple[jax.Array, pl.BlockSpec]]:
        scalars = _scalars(queries, block)
        return [(by_output, _vectors(query, block)), (normaliser, scalars), (baseline, scalars)]

    outputs = [(jax.ShapeDtypeStruct(query.shape, query.dtype), _vectors(query, _BY_QUERY.outer))]
    (by_query,) = _launch(
        _by_query_kernel, spec, _BY_QUERY, arrays, given(_BY_QUERY.outer), outputs
    )
    seen_by = _seen_by(rows, key.shape[1]), pl.BlockSpec((None, None, 2), lambda i, h, b: (b, i, 0))
    per_head = jax.ShapeDtypeStruct((batch, key.shape[1], heads, size), key.dtype)
    outputs = [(per_head, _vectors(key, _BY_KEY.outer))] * 2
    both = _launch(_by_key_kernel, spec, _BY_KEY, arrays, [*given(None), seen_by], outputs, True)
    return by_query, *(x.reshape(*key.shape[:3], -1, size).sum(3) for x in both), None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(spec: _Spec, *arrays: Any) -> jax.Array:
    return _forward(spec, *arrays)[0]


def _attend_and_save(spec: _Spec, *arrays: Any) -> tuple[jax.Array, Any]:
    output, normaliser = _forward(spec, *arrays)
    return output, (arrays, output, normaliser)


_attend.defvjp(_attend_and_save, _backward)
