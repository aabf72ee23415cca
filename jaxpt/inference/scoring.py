"""Runs a GPT over many token sequences, without padding and with each shared prefix computed once.

The sequences form a prefix tree. In depth-first order it is one stream of tokens, each with its
depth, which is also its position. A token attends to its ancestors: the earlier tokens that nothing
as shallow has followed yet. The stream is cut into chunks of one size, and from one to the next
only the keys and values of the current branch are kept.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxpt.layers.basic import argmax, log_probabilities
from jaxpt.layers.kv_cache import KeysAndValues
from jaxpt.layers.transformer import Block
from jaxpt.sharding import constrain
from jaxpt.utils.console import progress
from jaxpt.utils.padding import bucket

_CHUNK_TOKENS = 1024
_TILE_TOKENS = 128  # neighbouring queries, which read the same keys
_SHORTEST_BRANCH = 64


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
    layers: list[jax.Array]  # per layer, (keys and values, tokens, heads, head size)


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
def _embed(network: Any, tokens: jax.Array, depths: jax.Array) -> jax.Array:
    return network.embed(tokens[None], depths[None])


@jax.jit
def _finish(network: Any, x: jax.Array) -> jax.Array:
    return constrain(network.finish(x[0]))


# One program serves all layers, so a new shape compiles in a fraction of a second.
@jax.jit
@jax.default_matmul_precision("highest")
def _layer(
    block: Block, x: jax.Array, branch: jax.Array, routes: _Routes, window: int
) -> tuple[jax.Array, jax.Array, jax.Array]:
    pools = []

    def mix(query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
        pools.append(jnp.concatenate([branch, jnp.concatenate([key, value])], axis=1))
        read = KeysAndValues.of(*(part[routes.sources] for part in pools[0]))
        tiles = query.reshape(len(routes.sources), -1, *query.shape[2:])
        visible = (routes.distances >= 0) & (routes.distances < window)
        return read.attend(tiles, jnp.asarray(visible)).reshape(query.shape)

    x = block(x, mix)
    return x, pools[0][:, routes.kept], pools[0][:, branch.shape[1] :]


def walk(network: Any, blocks: Sequence[Block], tree: PrefixTree) -> Iterator[Chunk]:
    spec, context = network.transformer.spec, network.context
    height = min(_power_of_two(max(tree.height, _SHORTEST_BRANCH)), context)
    nothing = np.zeros((2, height, spec.heads, spec.dim // spec.heads), network.dtype)
    branches = [jax.device_put(nothing)] * spec.layers
    for start in range(0, len(tree.tokens), _CHUNK_TOKENS):
        tokens, depths = (a[start : start + _CHUNK_TOKENS] for a in (tree.tokens, tree.depths))
        padding = (0, _power_of_two(max(len(tokens), 16)) - len(tokens))
        tokens, depths = np.pad(tokens, padding), np.pad(depths, padding)
        routes = jax.device_put(_routes(depths, height))
        x, layers = _embed(network, tokens, depths), []
        for index, block in enumerate(blocks):
            window = spec.window_of(index) or context
            x, branches[index], own = _layer(block, x, branches[index], routes, window)
            layers.append(own)
        yield Chunk(start, _finish(network, x), layers)


def _power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


_LOGIT_ROWS = 512


class Request(NamedTuple):
    tokens: np.ndarray  # int32
    scored: int  # how many tokens at the end are scored


class Scores(NamedTuple):
    """One entry per scored token."""

    log_probabilities: np.ndarray
    greedy: np.ndarray


@jax.jit
@jax.default_matmul_precision("highest")
def _project(network: Any, states: jax.Array, targets: jax.Array) -> tuple[jax.Array, ...]:
    logits = network.logits(states)
    return constrain(log_probabilities(logits, targets)), constrain(argmax(logits) == targets)


def score(network: Any, blocks: Sequence[Block], requests: Sequence[Request]) -> list[Scores]:
    if not requests:
        return []
    counts = [request.scored for request in requests]
    tree = PrefixTree([request.tokens[:-1] for request in requests], counts)
    nodes = np.concatenate(tree.nodes)
    targets = np.concatenate([tokens[len(tokens) - count :] for tokens, count in requests])
    order = np.argsort(nodes)
    nodes, targets = nodes[order], targets[order]
    scores, greedy = np.zeros(len(nodes), np.float64), np.zeros(len(nodes), bool)

    # Only scored positions are projected to the vocabulary. They wait until there are enough.
    waiting, done = np.zeros((0, network.transformer.spec.dim), network.dtype), 0
    with progress("Scoring", len(tree.tokens)) as bar:
        for start, states, _ in walk(network, blocks, tree):
            first, stop = np.searchsorted(nodes, [start, start + len(states)])
            waiting = np.concatenate([waiting, np.asarray(states)[nodes[first:stop] - start]])
            while len(waiting) >= (1 if stop == len(nodes) else _LOGIT_ROWS):
                count = min(len(waiting), _LOGIT_ROWS)
                rows = np.minimum(np.arange(bucket(count)), count - 1)
                places = order[done + rows]
                scores[places], greedy[places] = _project(
                    network, waiting[rows], targets[done + rows]
                )
                waiting, done = waiting[count:], done + count
            bar.advance(min(len(states), len(tree.tokens) - start))
    cuts = np.cumsum(counts)[:-1]
    return list(map(Scores, np.split(scores, cuts), np.split(greedy, cuts)))
