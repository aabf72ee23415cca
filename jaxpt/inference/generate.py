"""Generating text with a causal network: a prefill, and then one compiled loop.

The loop runs over a KV cache if the network takes `positions` and `attention_fn`. Otherwise its
cache is the tokens themselves, which the network reads again for each new one. Prompts end at the
same slot of the cache. The slots before a shorter one take no positions.
"""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxpt.inference.decoding import BeamSearch, Best, Sampler
from jaxpt.inference.scoring import CausalNetwork, PrefixTree, causal_states, walk
from jaxpt.layers.kv_cache import Cache, CachedAttention, KeysAndValues
from jaxpt.models import before_stop
from jaxpt.sharding import constrain
from jaxpt.text.bpe import Bpe
from jaxpt.utils.errors import UserError
from jaxpt.utils.padding import bucket, padded

_MAX_ROWS = 64
_CACHE_BYTES = 1 << 30
_PLAIN_TOKENS = 8192  # in a pass of a network without a KV cache


class _Prompts(NamedTuple):
    """Per row, as slots of the cache."""

    starts: np.ndarray
    stops: np.ndarray  # of the last token that may be made


class _Loop(NamedTuple):
    cache: Any
    tokens: jax.Array  # (slots + 1, rows)
    slot: jax.Array  # of the newest token, which the cache does not hold yet


def _max_rows(network: CausalNetwork, length: int) -> int:
    """How many sequences of a length to continue together."""
    if not network.has_cache:
        return max(min(_PLAIN_TOKENS // bucket(min(length, network.context)), _MAX_ROWS), 1)
    token_bytes = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(_token_shapes(network)))
    row_bytes = token_bytes * bucket(min(length, network.context))
    return min(max(_CACHE_BYTES // max(row_bytes, 1), 1), _MAX_ROWS)


@jax.jit  # which remembers the trace
def _one_token(network: CausalNetwork) -> list[KeysAndValues]:
    layers = []

    def record(query: jax.Array, key: jax.Array, value: jax.Array, window: Any = None) -> jax.Array:
        layers.append(KeysAndValues.of(key, value))
        return layers[-1].attend(query, jnp.ones((1, 1), bool))

    ids = jnp.zeros((1, 1), jnp.int32)
    network.module(ids, None, positions=ids, attention_fn=record)
    return layers


def _token_shapes(network: CausalNetwork) -> Cache:
    """The shapes of a KV cache of one row and one slot."""
    return tuple(_one_token.eval_shape(network))


@functools.partial(jax.jit, donate_argnames="cache")
def _fill(cache: Cache, layers: list[Any], rows: jax.Array) -> Cache:
    """Copies a chunk's keys and values to the (rows, slots) that name one of its tokens."""
    inside = ((rows >= 0) & (rows < len(layers[0][0])))[:, None, :, None]
    found = (KeysAndValues.of(*(x.take(rows, axis=0, mode="clip") for x in own)) for own in layers)
    return jax.tree.map(lambda new, old: jnp.where(inside, new, old), tuple(found), cache)


def _step(
    network: CausalNetwork,
    cache: Any,
    tokens: jax.Array,
    slot: jax.Array,
    starts: jax.Array | np.ndarray,
) -> tuple[jax.Array, Any]:
    """The logits after one more token of each row, and the cache with that token."""
    positions = jnp.minimum(slot - starts, network.context - 1)  # a row that has ended runs on
    if network.has_cache:
        cached = CachedAttention(cache, slot, jnp.asarray(starts))
        states = network.module(
            tokens[:, None], None, positions=positions[:, None], attention_fn=cached
        )
        states, cache = states[:, 0], cached.cache
    else:
        newest = jnp.arange(len(tokens)), positions
        cache = cache.at[newest].set(tokens)
        states = causal_states(network.module, cache, None, network.context)[newest]
    logits = network.logits(states)
    return jnp.where(jnp.arange(logits.shape[-1]) < network.vocab_size, logits, -jnp.inf), cache


@functools.partial(jax.jit, static_argnames="sampler", donate_argnames="loop")
@jax.default_matmul_precision("highest")
def _sample(
    network: CausalNetwork,
    loop: _Loop,
    prompts: _Prompts,
    keys: jax.Array,
    ends: jax.Array,
    sampler: Sampler,
) -> _Loop:
    """Goes on until every row has made one of `ends` or reached its stop."""

    def advance(state: tuple[_Loop, jax.Array]) -> tuple[_Loop, jax.Array]:
        (cache, tokens, slot), going = state
        logits, cache = _step(network, cache, tokens[slot], slot, prompts.starts)
        chosen = sampler(logits, jax.random.wrap_key_data(keys[slot], impl="threefry2x32"))
        going &= (chosen[:, None] != ends).all(1) & (slot + 1 < prompts.stops)
        return _Loop(cache, tokens.at[slot + 1].set(chosen), slot + 1), going

    start = loop, loop.slot < prompts.stops
    loop, _ = jax.lax.while_loop(lambda state: state[1].any(), advance, start)
    return _Loop(loop.cache, constrain(loop.tokens), constrain(loop.slot))


@functools.partial(jax.jit, static_argnames="search")
@jax.default_matmul_precision("highest")
def _search(
    network: CausalNetwork,
    loop: _Loop,
    prompts: _Prompts,
    ends: jax.Array,
    search: BeamSearch,
) -> Best:
    starts = search.spread(prompts.starts)

    def step(cache: Cache, tokens: jax.Array, made: jax.Array) -> tuple[jax.Array, Cache]:
        return _step(network, cache, tokens, loop.slot + made, starts)

    first, limits = loop.tokens[loop.slot], prompts.stops - loop.slot
    best = search(step, loop.cache, first, end=ends, steps=len(loop.tokens), limits=limits)
    return jax.tree.map(constrain, best)


def _prefill(network: CausalNetwork, prefixes: Sequence[Any], rows: int, slots: int) -> Any:
    """The cache after each row has read its prefix."""
    if not network.has_cache:
        return jnp.asarray(padded(prefixes, (rows, min(slots, network.context))))
    tree, end = PrefixTree(prefixes, list(map(len, prefixes))), max(map(len, prefixes))
    nodes = np.full((rows, slots), -1, np.int32)
    for row, own in enumerate(tree.nodes):
        nodes[row, end - len(own) : end] = own
    cache = jax.tree.map(
        lambda one: jnp.zeros((rows, one.shape[1], slots, one.shape[3]), one.dtype),
        _token_shapes(network),
    )
    for chunk in walk(network, tree) if end and cache else ():
        cache = _fill(cache, chunk.layers, nodes - chunk.start)
    return cache


class DecodingBatch:
    """Prompts that have been read. Each may grow by its limit, which must fit in the context."""

    def __init__(
        self,
        network: CausalNetwork,
        prompts: Sequence[np.ndarray],
        limits: Sequence[int],
    ) -> None:
        self._network, self._count = network, len(prompts)
        self._first = self._slot = max(map(len, prompts)) - 1
        rows, slots = bucket(len(prompts), smallest=1), bucket(self._first + max(limits))
        self._prompts = _Prompts(*np.full((2, rows), self._first, np.int32))
        tokens = np.zeros((slots + 1, rows), np.int32)
        for row, prompt in enumerate(prompts):
            self._prompts.starts[row] -= len(prompt) - 1
            self._prompts.stops[row] += limits[row]
            tokens[self._first, row] = prompt[-1]
        cache = _prefill(network, [prompt[:-1] for prompt in prompts], rows, slots)
        self._loop = _Loop(cache, jnp.asarray(tokens), jnp.asarray(np.int32(self._first)))

    @property
    def is_over(self) -> bool:
        return bool((self._prompts.stops <= self._slot).all())

    def close(self, row: int) -> None:
        self._prompts.stops[row] = 0

    def sample(
        self, steps: int, sampler: Sampler, seeds: Sequence[tuple[int, ...]], ends: Any
    ) -> dict[int, list[int]]:
        """Up to `steps` more tokens for each open row. What follows one of `ends` means nothing.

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
        self._loop = _sample(self._network, self._loop, prompts, keys, np.int32(ends), sampler)
        tokens, self._slot = np.array(self._loop.tokens), int(self._loop.slot)
        return {row: tokens[slot + 1 : stops[row] + 1, row].tolist() for row in open_rows}

    def search(self, search: BeamSearch, ends: np.ndarray) -> list[list[int]]:
        """Each row's best continuation, with the token of `ends` that closed it, if one did."""
        best = jax.device_get(_search(self._network, self._loop, self._prompts, ends, search))
        lengths = np.minimum(best.lengths + 1, self._prompts.stops - self._first)
        return [best.tokens[row, : lengths[row]].tolist() for row in range(self._count)]


@dataclasses.dataclass
class Continuation:
    """A prompt, and what has been written after it so far."""

    prompt: str
    context: np.ndarray
    seed: tuple[int, ...]
    tokens: list[int] = dataclasses.field(default_factory=list)
    text: str = ""
    is_finished: bool = False


@dataclasses.dataclass(frozen=True)
class Generator:
    """From prompts to texts: batches, stop strings, and sliding past the end of the context."""

    network: CausalNetwork
    tokenizer: Bpe
    max_new_tokens: int
    stop: tuple[str, ...]
    ends: tuple[int, ...]  # the tokens that end a text

    def batches(self, outputs: Sequence[Continuation], beams: int) -> Iterator[list[Continuation]]:
        """Prompts that start alike go together, so that their beginning is read once."""
        if not outputs or not self.max_new_tokens:
            return
        outputs = sorted(outputs, key=lambda output: output.context.tobytes())
        longest = max(len(output.context) for output in outputs) + self.max_new_tokens - 1
        rows = max(_max_rows(self.network, longest) // beams, 1)
        rows = 1 << rows.bit_length() - 1
        for start in range(0, len(outputs), rows):
            yield outputs[start : start + rows]

    def sample(
        self, outputs: Sequence[Continuation], sampler: Sampler, steps: int
    ) -> Iterator[None]:
        """Writes the outputs, and pauses after every `steps` tokens."""
        context = self.network.context
        # Positions are absolute, so a window that slides past the context is read anew each time.
        while outputs := [output for output in outputs if not output.is_finished]:
            prompts = [
                np.append(d.context, np.array(d.tokens, np.int32))[-context:] for d in outputs
            ]
            limits = [
                min(self.max_new_tokens - len(output.tokens), context + 1 - len(prompt))
                for output, prompt in zip(outputs, prompts, strict=True)
            ]
            batch = DecodingBatch(self.network, prompts, limits)
            while not batch.is_over:
                seeds = [(*output.seed, len(output.tokens)) for output in outputs]
                for row, tokens in batch.sample(steps, sampler, seeds, self.ends).items():
                    self._add(outputs[row], tokens)
                    if outputs[row].is_finished:
                        batch.close(row)
                yield

    def search(self, outputs: Sequence[Continuation], search: BeamSearch, ends: np.ndarray) -> None:
        room = self.network.context + 1 - self.max_new_tokens
        if room < 1:
            raise UserError(
                f"Beam search makes at most the model's context of {self.network.context:,} "
                f"tokens, not {self.max_new_tokens:,}. Ask for fewer, or use one beam."
            )
        prompts, limits = [d.context[-room:] for d in outputs], [self.max_new_tokens] * len(outputs)
        found = DecodingBatch(self.network, prompts, limits).search(search, ends)
        for output, tokens in zip(outputs, found, strict=True):
            self._add(output, tokens)

    def ending_tokens(self) -> np.ndarray:
        """The tokens that close a beam: the end of text, and those that hold a stop string."""
        ids = range(self.tokenizer.vocab_size if self.stop else 0)
        stopping = [i for i in ids if self._stops(self.tokenizer.decode([i]))]
        return np.array([*self.ends, *stopping], np.int32)

    def settled(self, output: Continuation) -> str:
        """The part of a output's text that no later token can change."""
        if output.is_finished:
            return output.text
        text = output.text.rstrip("\N{REPLACEMENT CHARACTER}")  # the first bytes of a character
        begun = (n for stop in self.stop for n in range(len(stop)) if text.endswith(stop[:n]))
        return text[: len(text) - max(begun, default=0)]

    def _stops(self, text: str) -> bool:
        return any(stop in text for stop in self.stop)

    def _add(self, output: Continuation, tokens: list[int]) -> None:
        end = next((index for index, token in enumerate(tokens) if token in self.ends), None)
        output.tokens += tokens[:end]
        text = self.tokenizer.decode_after(output.prompt, output.tokens)
        output.text = before_stop(text, self.stop)
        is_full = len(output.tokens) == self.max_new_tokens
        output.is_finished = is_full or end is not None or self._stops(text)
