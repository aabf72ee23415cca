"""The log-probabilities that a causal network gives the last tokens of many sequences.

A network that takes `positions` and `attention_fn` reads them without padding, and each shared
prefix once. The sequences form a prefix tree. In depth-first order it is one stream of tokens, each
with its depth, which is also its position. A token attends to its ancestors: the earlier tokens
that nothing as shallow has followed yet. The stream is cut into chunks of one size, and from one to
the next only the keys and values of the current branch are kept.

Any other network reads padded batches. A recurrent one reads them in chunks and carries its state
on, so texts of any length use the same compiled programs.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxpt.layers.basic import argmax, log_probabilities
from jaxpt.layers.kv_cache import KeysAndValues
from jaxpt.method import fastest_logits
from jaxpt.sharding import constrain
from jaxpt.utils.console import Progress, progress
from jaxpt.utils.padding import bucket, by_length, padded, power_of_two

_CHUNK_TOKENS = 1024
_TILE_TOKENS = 128  # neighbouring queries, which read the same keys
_SHORTEST_BRANCH = 64
_LOGIT_ROWS = 512
_TOKENS_PER_BATCH = 2048
_RECURRENT_ROWS = 64


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class CausalNetwork:
    """A module with `__call__(ids, keys)` and `logits(states)`. Nothing bypasses those two."""

    module: Any
    context: int = dataclasses.field(metadata={"static": True})
    vocab_size: int = dataclasses.field(metadata={"static": True})
    has_cache: bool = dataclasses.field(metadata={"static": True})  # it takes `attention_fn`

    def logits(self, states: jax.Array) -> jax.Array:
        """(rows, dim) to (rows, vocabulary)."""
        return fastest_logits(self.module, states[:, None])[:, 0]


def causal_states(module: Any, ids: jax.Array, keys: Any, context: int) -> jax.Array:
    """Calls a module. One that takes no short rows, as an MLP-Mixer does not, gets them padded."""
    try:
        return module(ids, keys)
    except (TypeError, ValueError, AssertionError):
        if (spare := context - ids.shape[1]) <= 0:
            raise
        return module(jnp.pad(ids, [(0, 0), (0, spare)]), keys)[:, : ids.shape[1]]


class Request(NamedTuple):
    tokens: np.ndarray  # int32
    scored: int  # how many tokens at the end are scored


class Scores(NamedTuple):
    """One entry per scored token."""

    log_probabilities: np.ndarray
    greedy: np.ndarray


class PrefixTree:
    def __init__(self, sequences: Sequence[np.ndarray], tails: Sequence[int]) -> None:
        """`nodes` gives, per int32 sequence, where its last `tails` tokens are in the stream."""
        self.height = max(map(len, sequences), default=0)
        empty: np.ndarray = np.zeros(0, np.int32)
        previous = empty
        self.nodes = [empty] * len(sequences)
        tokens, depths = [empty], [empty]
        branch, size = np.zeros(self.height, np.int64), 0
        for index in sorted(range(len(sequences)), key=lambda i: sequences[i].tobytes()):
            sequence, length = sequences[index], len(sequences[index])
            both = min(length, len(previous))
            shared = int(np.append(sequence[:both] != previous[:both], True).argmax())
            tokens.append(sequence[shared:])
            depths.append(np.arange(shared, length, dtype=np.int32))
            branch[shared:length] = np.arange(size, size + length - shared)
            self.nodes[index] = branch[length - tails[index] : length].copy()
            previous, size = sequence, size + length - shared
        self.tokens, self.depths = np.concatenate(tokens), np.concatenate(depths)


class Chunk(NamedTuple):
    """A run of the stream. The last one is padded."""

    start: int
    states: jax.Array  # (tokens, dim): the top layer's
    layers: list[Any]  # per layer, the keys and the values: (tokens, heads, head size)


class _Routes(NamedTuple):
    """Places in a pool of keys: first the kept branch's, by depth, and then the chunk's own."""

    sources: np.ndarray  # (tiles, keys): each tile's ancestors, and then its own tokens
    distances: np.ndarray  # (tiles, queries, keys): how far up each key is, or -1 if no ancestor
    kept: np.ndarray  # the branch at the chunk's end


def _routes(depths: np.ndarray, height: int) -> _Routes:
    tiles = depths.reshape(-1, min(len(depths), _TILE_TOKENS))
    reach = min(bucket(int(tiles[:, 0].max()), _SHORTEST_BRANCH), height)
    branch, sources = np.arange(height, dtype=np.int32), []
    for tile, places in zip(
        tiles, height + np.arange(tiles.size).reshape(tiles.shape), strict=True
    ):
        sources.append(np.concatenate([branch[:reach], places], dtype=np.int32))
        np.maximum.at(branch, tile, places.astype(np.int32))

    key_depths = np.hstack([np.tile(np.arange(reach, dtype=np.int32), (len(tiles), 1)), tiles])
    distances = tiles[:, :, None] - key_depths[:, None]
    lag = np.arange(tiles.shape[1])[:, None] - np.arange(-reach, tiles.shape[1])
    left_behind = np.logical_or.accumulate((lag > 0) & (distances <= 0), axis=1)
    return _Routes(np.stack(sources), np.where((lag < 0) | left_behind, -1, distances), branch)


@jax.jit
def _attend(query: jax.Array, new: Any, branch: Any, routes: _Routes, window: int) -> Any:
    """A chunk's attention, the branch at its end, and its own keys and values."""
    pools = [jnp.concatenate([kept, own[0]]) for kept, own in zip(branch, new, strict=True)]
    read = KeysAndValues.of(*(pool[routes.sources] for pool in pools))
    tiles = query.reshape(len(routes.sources), -1, *query.shape[2:])
    visible = (routes.distances >= 0) & (routes.distances < window)
    attended = read.attend(tiles, jnp.asarray(visible)).reshape(*query.shape[:3], -1)
    return attended, [pool[routes.kept] for pool in pools], [own[0] for own in new]


def walk(network: CausalNetwork, tree: PrefixTree) -> Iterator[Chunk]:
    """Reads a tree. The module is called outside `jax.jit`."""
    height = min(power_of_two(max(tree.height, _SHORTEST_BRANCH)), network.context)
    branches: list[Any] = []
    layers: list[Any] = []

    def attention_fn(query: Any, key: Any, value: Any, window: int | None = None) -> jax.Array:
        if (index := len(layers)) == len(branches):
            empty = [np.zeros((height, *x.shape[2:]), x.dtype) for x in (key, value)]
            branches.append(jax.device_put(empty))
        reach = window or network.context
        attended, branches[index], own = _attend(
            query, (key, value), branches[index], routes, reach
        )
        layers.append(own)
        return attended

    for start in range(0, len(tree.tokens), _CHUNK_TOKENS):
        tokens, depths = (a[start : start + _CHUNK_TOKENS] for a in (tree.tokens, tree.depths))
        padding = (0, power_of_two(max(len(tokens), 16)) - len(tokens))
        tokens, depths = np.pad(tokens, padding), np.pad(depths, padding)
        routes, layers = jax.device_put(_routes(depths, height)), []
        with jax.default_matmul_precision("highest"):
            ids, positions = jax.device_put((tokens[None], depths[None]))
            states = network.module(ids, None, positions=positions, attention_fn=attention_fn)
        yield Chunk(start, constrain(states[0]), layers)


# A `Found` is some scored tokens, numbered through all the requests, and the states before them.
Found = Iterator[tuple[np.ndarray, np.ndarray]]


def _from_tree(network: CausalNetwork, requests: Sequence[Request], bar: Progress) -> Found:
    tree = PrefixTree([one.tokens[:-1] for one in requests], [one.scored for one in requests])
    nodes, bar.total = np.concatenate(tree.nodes), len(tree.tokens)
    order = np.argsort(nodes)
    nodes = nodes[order]
    for start, states, _ in walk(network, tree):
        first, stop = np.searchsorted(nodes, [start, start + len(states)])
        yield order[first:stop], np.asarray(states)[nodes[first:stop] - start]
        bar.advance(min(len(states), len(tree.tokens) - start))


@jax.jit
@jax.default_matmul_precision("highest")
def plain_states(network: CausalNetwork, ids: jax.Array) -> jax.Array:
    return constrain(causal_states(network.module, constrain(ids, "batch"), None, network.context))


def _from_batches(network: CausalNetwork, requests: Sequence[Request], bar: Progress) -> Found:
    ends, bar.total = np.cumsum([one.scored for one in requests]), len(requests)
    inputs = [one.tokens[:-1] for one in requests]
    for group, shape in by_length(list(map(len, inputs)), network.context, _TOKENS_PER_BATCH):
        states = np.asarray(plain_states(network, padded([inputs[i] for i in group], shape)))
        for row, index in zip(states, group, strict=False):
            scored, length = requests[index].scored, len(inputs[index])
            yield np.arange(ends[index] - scored, ends[index]), row[length - scored : length]
        bar.advance(len(group))


def _in_blocks(found: Found) -> Found:
    """The same, `_LOGIT_ROWS` tokens at a time."""
    waiting, size = [], 0
    for part in found:
        waiting.append(part)
        if (size := size + len(part[0])) >= _LOGIT_ROWS:
            places, states = map(np.concatenate, zip(*waiting, strict=True))
            whole, size = size - size % _LOGIT_ROWS, size % _LOGIT_ROWS
            for start in range(0, whole, _LOGIT_ROWS):
                yield places[start : start + _LOGIT_ROWS], states[start : start + _LOGIT_ROWS]
            waiting = [(places[whole:], states[whole:])]
    if size:
        places, states = map(np.concatenate, zip(*waiting, strict=True))
        yield places, states


@jax.jit
@jax.default_matmul_precision("highest")
def _project(network: CausalNetwork, states: jax.Array, targets: jax.Array, excluded: Any) -> Any:
    logits = rivals = network.logits(states)
    if excluded is not None:
        ids = jnp.arange(logits.shape[-1])
        rivals = jnp.where(jnp.isin(ids, excluded) & (ids != targets[:, None]), -jnp.inf, logits)
    return constrain(log_probabilities(logits, targets)), constrain(argmax(rivals) == targets)


def score(
    network: CausalNetwork, requests: Sequence[Request], excluded: np.ndarray | None = None
) -> list[Scores]:
    """Only the scored positions are projected to the vocabulary.

    A token is also greedy if all that beat it are among the `excluded` ids.
    """
    if not requests:
        return []
    targets = np.concatenate([tokens[len(tokens) - count :] for tokens, count in requests])
    scores, greedy = np.zeros(len(targets), np.float64), np.zeros(len(targets), bool)
    with progress("Scoring") as bar:
        read = _from_tree if network.has_cache else _from_batches
        for places, states in _in_blocks(read(network, requests, bar)):
            rows = np.minimum(np.arange(bucket(len(places))), len(places) - 1)
            scores[places[rows]], greedy[places[rows]] = _project(
                network, states[rows], targets[places[rows]], excluded
            )
    cuts = np.cumsum([request.scored for request in requests])[:-1]
    return list(map(Scores, np.split(scores, cuts), np.split(greedy, cuts)))


@dataclasses.dataclass(frozen=True)
class RecurrentScorer:
    """Scores sequences with a recurrent network, `chunk` tokens at a time.

    `step(ids, lengths, state)` reads the first `lengths` of (rows, chunk + 1) ids. It returns the
    log-probability of each next id, whether that id is the argmax, and the new state.
    """

    step: Callable[[np.ndarray, np.ndarray, Any], tuple[Any, Any, Any]]
    zero_state: Callable[[int], Any]  # given the number of rows
    chunk: int

    def groups(self, sequences: Sequence[np.ndarray]) -> Iterator[list[int]]:
        """Indices of sequences to read together, none much less than half as long as the first."""
        lengths, group = list(map(len, sequences)), list[int]()
        for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
            is_short = group and 2 * (lengths[index] + self.chunk) < lengths[group[0]]
            if is_short or len(group) == _RECURRENT_ROWS:
                yield group
                group = []
            group.append(index)
        if group:
            yield group

    def read(self, sequences: Sequence[np.ndarray]) -> tuple[list[Scores], Any]:
        """The scores of each token after the first, and the state before each row's last token.

        The state's rows are padded to a power of two.
        """
        lengths = np.zeros(rows := power_of_two(len(sequences)), np.int32)
        lengths[: len(sequences)] = [len(sequence) - 1 for sequence in sequences]
        width = lengths.max() + -lengths.max() % self.chunk
        ids, state = padded(sequences, (rows, width + 1)), self.zero_state(rows)
        scores, greedy = np.zeros((rows, width), np.float64), np.zeros((rows, width), bool)
        for start in range(0, width, self.chunk):
            stop = start + self.chunk
            scores[:, start:stop], greedy[:, start:stop], state = self.step(
                ids[:, start : stop + 1], lengths - start, state
            )
        own = enumerate(lengths[: len(sequences)])
        return [Scores(scores[row, :length], greedy[row, :length]) for row, length in own], state

    def score(self, requests: Sequence[Request]) -> list[Scores]:
        sequences, results = [request.tokens for request in requests], {}
        with progress("Scoring", len(requests)) as bar:
            for group in self.groups(sequences):
                found, _ = self.read([sequences[index] for index in group])
                for index, (scores, greedy) in zip(group, found, strict=True):
                    first = len(scores) - requests[index].scored
                    results[index] = Scores(scores[first:].copy(), greedy[first:].copy())
                bar.advance(len(group))
        return [results[index] for index in range(len(requests))]
