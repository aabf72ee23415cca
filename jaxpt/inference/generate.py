"""Continuing a batch of token sequences: a prefill, and then one compiled loop over a cache.

Prompts end at the same slot of the cache. The slots before a shorter one take no positions.
"""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxpt.inference.decoding import BeamSearch, Best, Sampler
from jaxpt.inference.scoring import PrefixTree, walk
from jaxpt.layers.kv_cache import Cache, KeysAndValues, empty_cache, extend
from jaxpt.layers.transformer import Block
from jaxpt.models import before_stop
from jaxpt.sharding import constrain
from jaxpt.text.bpe import Bpe
from jaxpt.utils.errors import UserError
from jaxpt.utils.padding import bucket

_MAX_ROWS = 64
_CACHE_BYTES = 1 << 30


class _Prompts(NamedTuple):
    """Per row, as slots of the cache."""

    starts: np.ndarray
    stops: np.ndarray  # of the last token that may be made


class _Loop(NamedTuple):
    cache: Cache
    tokens: jax.Array  # (slots + 1, rows)
    slot: jax.Array  # of the newest token, which the cache does not hold yet


def most_rows(network: Any, length: int) -> int:
    """How many sequences of a length to continue together."""
    spec = network.transformer.spec
    row_bytes = 8 * spec.layers * spec.dim * bucket(min(length, network.context))
    return min(max(_CACHE_BYTES // row_bytes, 1), _MAX_ROWS)


@functools.partial(jax.jit, donate_argnames="cache")
def _fill(cache: Cache, layers: list[jax.Array], rows: jax.Array) -> Cache:
    """Copies a chunk's keys and values to the (rows, slots) that name one of its tokens."""
    inside = ((rows >= 0) & (rows < layers[0].shape[1]))[:, None, :, None]
    found = (KeysAndValues.of(*own.take(rows, axis=1, mode="clip")) for own in layers)
    return jax.tree.map(lambda new, old: jnp.where(inside, new, old), tuple(found), cache)


def _step(
    network: Any,
    blocks: Sequence[Block],
    cache: Cache,
    tokens: jax.Array,
    slot: jax.Array,
    starts: jax.Array | np.ndarray,
) -> tuple[jax.Array, Cache]:
    positions = jnp.minimum(slot - starts, network.context - 1)  # a row that has ended runs on
    x = network.embed(tokens[:, None], positions[:, None])
    top, cache = extend(blocks, x, cache, slot, starts=jnp.asarray(starts))
    return network.logits(network.finish(top[:, 0])), cache


@functools.partial(jax.jit, static_argnames="sampler", donate_argnames="loop")
@jax.default_matmul_precision("highest")
def _sample(
    network: Any,
    blocks: Sequence[Block],
    loop: _Loop,
    prompts: _Prompts,
    keys: jax.Array,
    end: int,
    sampler: Sampler,
) -> _Loop:
    """Goes on until every row has made `end` or reached its stop."""

    def advance(state: tuple[_Loop, jax.Array]) -> tuple[_Loop, jax.Array]:
        (cache, tokens, slot), going = state
        logits, cache = _step(network, blocks, cache, tokens[slot], slot, prompts.starts)
        chosen = sampler(logits, jax.random.wrap_key_data(keys[slot], impl="threefry2x32"))
        going &= (chosen != end) & (slot + 1 < prompts.stops)
        return _Loop(cache, tokens.at[slot + 1].set(chosen), slot + 1), going

    start = loop, loop.slot < prompts.stops
    loop, _ = jax.lax.while_loop(lambda state: state[1].any(), advance, start)
    return _Loop(loop.cache, constrain(loop.tokens), constrain(loop.slot))


@functools.partial(jax.jit, static_argnames="search")
@jax.default_matmul_precision("highest")
def _search(
    network: Any,
    blocks: Sequence[Block],
    loop: _Loop,
    prompts: _Prompts,
    ends: jax.Array,
    search: BeamSearch,
) -> Best:
    starts = search.spread(prompts.starts)

    def step(cache: Cache, tokens: jax.Array, made: jax.Array) -> tuple[jax.Array, Cache]:
        return _step(network, blocks, cache, tokens, loop.slot + made, starts)

    first, limits = loop.tokens[loop.slot], prompts.stops - loop.slot
    best = search(step, loop.cache, first, end=ends, steps=len(loop.tokens), limits=limits)
    return jax.tree.map(constrain, best)


class Continuing:
    """Prompts that have been read. Each may grow by its limit, which must fit in the context."""

    def __init__(
        self,
        network: Any,
        blocks: Sequence[Block],
        prompts: Sequence[np.ndarray],
        limits: Sequence[int],
    ) -> None:
        self._model, self._count = (network, blocks), len(prompts)
        self._first = self._slot = max(map(len, prompts)) - 1
        rows, slots = bucket(len(prompts), smallest=1), bucket(self._first + max(limits))
        self._prompts = _Prompts(*np.full((2, rows), self._first, np.int32))
        tokens, nodes = np.zeros((slots + 1, rows), np.int32), np.full((rows, slots), -1, np.int32)
        tree = PrefixTree([prompt[:-1] for prompt in prompts], [len(p) - 1 for p in prompts])
        for row, prompt in enumerate(prompts):
            self._prompts.starts[row] -= len(prompt) - 1
            self._prompts.stops[row] += limits[row]
            nodes[row, self._prompts.starts[row] : self._first] = tree.nodes[row]
            tokens[self._first, row] = prompt[-1]

        cache = empty_cache(blocks, rows, slots, network.dtype)
        for chunk in walk(network, blocks, tree):
            cache = _fill(cache, chunk.layers, nodes - chunk.start)
        self._loop = _Loop(cache, jnp.asarray(tokens), jnp.asarray(np.int32(self._first)))

    @property
    def is_over(self) -> bool:
        return bool((self._prompts.stops <= self._slot).all())

    def close(self, row: int) -> None:
        self._prompts.stops[row] = 0

    def sample(
        self, steps: int, sampler: Sampler, seeds: Sequence[tuple[int, ...]], end: int
    ) -> dict[int, list[int]]:
        """Up to `steps` more tokens for each open row. What follows `end` means nothing.

        A row's seed ends with a count of tokens, which each new one raises.
        """
        slot = self._slot
        stops = np.minimum(self._prompts.stops, slot + steps)
        open_rows = np.flatnonzero(stops > slot).tolist()
        keys = np.zeros((*self._loop.tokens.shape, 2), np.uint32)
        for row in open_rows if sampler.temperature else ():
            *seed, made = seeds[row]
            for step in range(stops[row] - slot):
                keys[slot + step, row] = np.random.SeedSequence(
                    (*seed, made + step)
                ).generate_state(2)
        prompts = _Prompts(self._prompts.starts, stops)
        self._loop = _sample(*self._model, self._loop, prompts, keys, end, sampler)
        tokens, self._slot = np.array(self._loop.tokens), int(self._loop.slot)
        return {row: tokens[slot + 1 : stops[row] + 1, row].tolist() for row in open_rows}

    def search(self, search: BeamSearch, ends: np.ndarray) -> list[list[int]]:
        """Each row's best continuation, with the token of `ends` that closed it, if one did."""
        best = jax.device_get(_search(*self._model, self._loop, self._prompts, ends, search))
        lengths = np.minimum(best.lengths + 1, self._prompts.stops - self._first)
        return [best.tokens[row, : lengths[row]].tolist() for row in range(self._count)]


@dataclasses.dataclass
class Draft:
    """A prompt, and what has been written after it so far."""

    prompt: str
    context: np.ndarray
    seed: tuple[int, ...]
    tokens: list[int] = dataclasses.field(default_factory=list)
    text: str = ""
    is_finished: bool = False


@dataclasses.dataclass(frozen=True)
class Writer:
    network: Any
    blocks: Sequence[Block]
    tokenizer: Bpe
    max_new_tokens: int
    stop: tuple[str, ...]

    def batches(self, drafts: Sequence[Draft], beams: int) -> Iterator[list[Draft]]:
        """Prompts that start alike go together, so that their beginning is read once."""
        if not drafts or not self.max_new_tokens:
            return
        drafts = sorted(drafts, key=lambda draft: draft.context.tobytes())
        longest = max(len(draft.context) for draft in drafts) + self.max_new_tokens - 1
        rows = max(most_rows(self.network, longest) // beams, 1)
        rows = 1 << rows.bit_length() - 1
        for start in range(0, len(drafts), rows):
            yield drafts[start : start + rows]

    def sample(self, drafts: Sequence[Draft], sampler: Sampler, steps: int) -> Iterator[None]:
        """Writes the drafts, and pauses after every `steps` tokens."""
        context, end = self.network.context, self.tokenizer.end_of_text
        # Positions are absolute, so a window that slides past the context is read anew each time.
        while drafts := [draft for draft in drafts if not draft.is_finished]:
            prompts = [
                np.append(d.context, np.array(d.tokens, np.int32))[-context:] for d in drafts
            ]
            limits = [
                min(self.max_new_tokens - len(draft.tokens), context + 1 - len(prompt))
                for draft, prompt in zip(drafts, prompts, strict=True)
            ]
            batch = Continuing(self.network, self.blocks, prompts, limits)
            while not batch.is_over:
                seeds = [(*draft.seed, len(draft.tokens)) for draft in drafts]
                for row, tokens in batch.sample(steps, sampler, seeds, end).items():
                    self._add(drafts[row], tokens)
                    if drafts[row].is_finished:
                        batch.close(row)
                yield

    def search(self, drafts: Sequence[Draft], search: BeamSearch, ends: np.ndarray) -> None:
        room = self.network.context + 1 - self.max_new_tokens
        if room < 1:
            raise UserError(
                f"Beam search makes at most the model's context of {self.network.context:,} "
                f"tokens, not {self.max_new_tokens:,}. Ask for fewer, or use one beam."
            )
        prompts, limits = [d.context[-room:] for d in drafts], [self.max_new_tokens] * len(drafts)
        found = Continuing(self.network, self.blocks, prompts, limits).search(search, ends)
        for draft, tokens in zip(drafts, found, strict=True):
            self._add(draft, tokens)

    def ending_tokens(self) -> np.ndarray:
        """The tokens that close a beam: the end of text, and those that hold a stop string."""
        ids = range(self.tokenizer.vocab_size if self.stop else 0)
        stopping = [i for i in ids if self._stops(self.tokenizer.decode([i]))]
        return np.array([self.tokenizer.end_of_text, *stopping], np.int32)

    def settled(self, draft: Draft) -> str:
        """The part of a draft's text that no later token can change."""
        if draft.is_finished:
            return draft.text
        text = draft.text.rstrip("\N{REPLACEMENT CHARACTER}")  # the first bytes of a character
        begun = (n for stop in self.stop for n in range(len(stop)) if text.endswith(stop[:n]))
        return text[: len(text) - max(begun, default=0)]

    def _stops(self, text: str) -> bool:
        return any(stop in text for stop in self.stop)

    def _add(self, draft: Draft, tokens: list[int]) -> None:
        end = self.tokenizer.end_of_text
        draft.tokens += tokens[: tokens.index(end)] if end in tokens else tokens
        text = self.tokenizer.decode_after(draft.prompt, draft.tokens)
        draft.text = before_stop(text, self.stop)
        is_full = len(draft.tokens) == self.max_new_tokens
        draft.is_finished = is_full or end in tokens or self._stops(text)
