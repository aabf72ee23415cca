"""word2vec's fast path: the losses on tiles of words, with hand-written gradients.

A tile is a short run of consecutive words that survived subsampling. All of its hidden vectors are
scored against a few shared output rows in one matrix product. The tests and `jaxpt bench` check
this file against the plain formulas, for the prediction of a word w from a hidden vector h:

negative_sampling:     -log σ(u_w·h) - k E_{n ~ noise} [n ≠ w] log σ(-u_n·h)
hierarchical_softmax:  -Σ_{(node, bit) on w's Huffman path} log σ((1 - 2 bit) u_node·h)
softmax:               -u_w·h + log Σ_v exp(u_v·h)

Axes: b tile, i hidden vector, j predicted word, c output row, d dimension.
An `optimization_barrier` makes a CPU compute a value once, and not again for each of its uses.
"""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import optimization_barrier

from jaxpt.methods.sparse import Parts, gather
from jaxpt.methods.word2vec_batches import Tiles, random_bits, uniform

# Objectives


class Predictions(NamedTuple):
    hidden: jax.Array  # (b, i, d)
    words: jax.Array  # (b, j)
    weights: jax.Array  # (b, i, j); or (b, j), when vector j predicts word j alone

    def all_weights(self) -> jax.Array:
        if self.weights.ndim == 3:
            return self.weights
        return self.weights[:, None, :] * jnp.eye(self.words.shape[1])


class Scored(NamedTuple):
    """A weighted sum of losses, and its gradients."""

    loss: jax.Array
    d_hidden: jax.Array  # (b, i, d)
    ids: Parts  # (...): the output rows that were used
    d_rows: Parts  # (..., d)


def _logistic(
    scores: jax.Array, yes: jax.Array | float, no: jax.Array | float
) -> tuple[jax.Array, jax.Array]:
    """-Σ yes log σ(s) + no log σ(-s), and its gradient."""
    nearer = jax.nn.sigmoid(jnp.abs(scores))
    wrong = jnp.where(scores > 0, no, yes) * jnp.abs(scores)
    loss = jnp.sum(wrong - (yes + no) * jnp.log(nearer))
    return loss, (yes + no) * jnp.where(scores > 0, nearer, 1 - nearer) - yes


def _classify(
    table: jax.Array, ids: jax.Array, hidden: jax.Array, yes: jax.Array, no: jax.Array
) -> Scored:
    """Logistic regression of every hidden vector on every row. Labels are weights (b, i, c)."""
    rows = gather(table, ids)
    if ids.shape[1] > 2 * hidden.shape[1]:  # a CPU transposes the second factor, slowly
        scores = optimization_barrier(jnp.einsum("bcd,bid->bci", rows, hidden)).swapaxes(1, 2)
    else:
        scores = jnp.einsum("bid,bcd->bic", hidden, rows)
    loss, d_scores = _logistic(scores, yes, no)
    # The barrier keeps the transposition out of the product, which it would slow on a CPU.
    transposed = optimization_barrier(d_scores.swapaxes(1, 2))
    return Scored(loss, d_scores @ rows, ids, transposed @ hidden)


class Objective(abc.ABC):
    table: ClassVar[str] = "outputs"  # the name of its weights
    min_width: ClassVar[int] = 16  # of a tile

    def constants(self, counts: np.ndarray) -> Any:
        """The arrays that it derives from the words' counts."""
        return ()

    def draw(self, constants: Any, key: jax.Array, shape: tuple[int, ...]) -> Any:
        """The random choices for an array of tiles."""
        return ()

    @abc.abstractmethod
    def curvatures(self, counts: np.ndarray, kept: np.ndarray) -> np.ndarray:
        """c, such that a prediction's Hessian in the hidden vector is about Σ c_i u_i u_iᵀ.

        `kept` are the words' counts after subsampling.
        """

    @abc.abstractmethod
    def rows_scored(self, width: int, words: int) -> int:
        """The number of output rows that a tile uses."""

    @abc.abstractmethod
    def score(self, table: jax.Array, constants: Any, draws: Any, asked: Predictions) -> Scored: ...


class AliasTable(NamedTuple):
    """Walker's alias method: pick a slot i; give i with chance `stay[i]`, or else `other[i]`."""

    stay: np.ndarray
    other: np.ndarray


def alias_table(weights: np.ndarray) -> AliasTable:
    stay = (weights * (len(weights) / weights.sum())).tolist()
    other = list(range(len(stay)))
    light = [i for i, mass in enumerate(stay) if mass < 1]
    heavy = [i for i, mass in enumerate(stay) if mass >= 1]
    while light and heavy:
        slot, giver = light.pop(), heavy[-1]
        other[slot] = giver
        stay[giver] -= 1 - stay[slot]
        if stay[giver] < 1:
            light.append(heavy.pop())
    return AliasTable(np.array(stay, np.float32), np.array(other, np.int32))


@dataclasses.dataclass(frozen=True)
class NegativeSampling(Objective):
    """A tile draws `shared` noise words, which weigh `negatives` in all for each prediction."""

    negatives: int
    shared: int
    noise_power: float

    def constants(self, counts: np.ndarray) -> AliasTable:
        return alias_table(np.where(counts > 0, counts**self.noise_power, 0))

    def draw(self, constants: AliasTable, key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        slot_bits, stay_bits = random_bits(key, (2, *shape, self.shared))
        slots = (slot_bits % len(constants.stay)).astype(jnp.int32)
        stays = uniform(stay_bits) < constants.stay[slots]
        return jnp.where(stays, slots, constants.other[slots])

    def curvatures(self, counts: np.ndarray, kept: np.ndarray) -> np.ndarray:
        # A prediction scores k + 1 rows, each with σ near 1 / (k + 1) and a slope of σ (1 - σ).
        noise = np.where(counts > 0, counts**self.noise_power, 0)
        return noise / noise.sum() * self.negatives / (self.negatives + 1)

    def rows_scored(self, width: int, words: int) -> int:
        return width + self.shared

    def score(self, table: jax.Array, constants: Any, draws: Any, asked: Predictions) -> Scored:
        hidden, words, weights = asked
        ids = jnp.concatenate([words, draws], axis=1)

        def noise(drawn: jax.Array) -> jax.Array:
            """(b, j, c). As in the original, a draw that hits the predicted word is dropped."""
            differs = jnp.minimum(jnp.abs(words[:, :, None] - drawn[:, None, :]), 1)
            return differs * (self.negatives / self.shared)

        if weights.ndim == 3:
            # One product gives both labels: column c is word c, or else a noise word.
            is_word = (np.arange(ids.shape[1]) < words.shape[1]).astype(np.float32)
            labels = weights @ (np.eye(words.shape[1], ids.shape[1]) + noise(ids) * (1 - is_word))
            yes, no = labels * is_word, labels * (1 - is_word)
            return _classify(table, ids, hidden, yes, no)
        # Each vector meets one word, so only the noise words need scores of all against all.
        # With a read for each of the two writes, the compiler would copy the table between them.
        own, noisy = jnp.split(optimization_barrier(gather(table, ids)), [words.shape[1]], axis=1)
        own_loss, d_own = _logistic(jnp.sum(hidden * own, axis=-1), weights, 0.0)
        scores = jnp.einsum("bid,bcd->bic", hidden, noisy)
        noise_loss, d_noisy = _logistic(scores, 0.0, weights[:, :, None] * noise(draws))
        d_own = optimization_barrier(d_own)[:, :, None]
        d_rows = (d_own * hidden, optimization_barrier(d_noisy.swapaxes(1, 2)) @ hidden)
        return Scored(own_loss + noise_loss, d_own * own + d_noisy @ noisy, (words, draws), d_rows)


class HuffmanPaths(NamedTuple):
    """Each word's way up to the root. A turn is 2 * inner node + the bit of the word's code."""

    turns: np.ndarray  # (words, longest path)
    lengths: np.ndarray  # (words,)


def huffman_paths(counts: np.ndarray) -> HuffmanPaths:
    """Builds the tree. Its inner nodes are numbered from the root, 0, to len(counts) - 2."""
    words = len(counts)
    order = np.argsort(counts, kind="stable")
    # Leaves and inner nodes each form a queue of rising weight.
    weights = counts[order].tolist() + [np.inf] * words
    parents = np.full(2 * words - 1, -1)
    bits = np.zeros(2 * words - 1, np.int64)
    leaf, inner = 0, words
    for node in range(words, 2 * words - 1):
        total = 0
        for bit in (0, 1):
            if leaf < words and weights[leaf] <= weights[inner]:
                child, leaf = leaf, leaf + 1
            else:
                child, inner = inner, inner + 1
            parents[child], bits[child] = node, bit
            total += weights[child]
        weights[node] = total

    root = 2 * words - 2
    nodes, levels = np.argsort(order), []
    while (below := nodes != root).any():
        levels.append(np.where(below, 2 * (root - parents[nodes]) + bits[nodes], -1))
        nodes = np.where(below, parents[nodes], root)
    turns = np.stack(levels, axis=1, dtype=np.int32)
    return HuffmanPaths(turns, (turns >= 0).sum(axis=1, dtype=np.int32))


@dataclasses.dataclass(frozen=True)
class HierarchicalSoftmax(Objective):
    """A tile's paths are laid end to end, with room for `nodes_per_word` on average.

    A tile that needs more takes evenly spaced turns from a random start, and weighs them up.
    """

    table: ClassVar[str] = "nodes"
    min_width: ClassVar[int] = 8  # every word brings a path of rows for the whole tile to score

    nodes_per_word: int

    def constants(self, counts: np.ndarray) -> HuffmanPaths:
        return huffman_paths(np.maximum(counts, 1))

    def draw(self, constants: Any, key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        return (random_bits(key, shape) >> 1).astype(jnp.int32)

    def curvatures(self, counts: np.ndarray, kept: np.ndarray) -> np.ndarray:
        # A node counts as often as it is on the path, with σ's greatest slope.
        turns, lengths = self.constants(counts)
        return np.bincount(turns[turns >= 0] // 2, np.repeat(kept / kept.sum(), lengths)) / 4

    def rows_scored(self, width: int, words: int) -> int:
        return width * self.nodes_per_word

    def score(self, table: jax.Array, constants: Any, draws: Any, asked: Predictions) -> Scored:
        hidden, words, _ = asked
        room = self.rows_scored(words.shape[1], len(table))
        lengths = constants.lengths.at[words].get(mode="fill", fill_value=0)
        ends = jnp.cumsum(lengths, axis=1)
        span = jnp.maximum(ends[:, -1:], room)
        places = (jnp.arange(room) * span + draws[:, None] % span) // room  # (b, c)
        starts = (ends - lengths)[:, :, None]
        owns = (starts <= places[:, None, :]) & (places[:, None, :] < ends[:, :, None])  # (b, j, c)
        word = jnp.sum(owns * words[:, :, None], axis=1)
        level = places - jnp.sum(owns * starts, axis=1)
        turns = constants.turns.at[word, level].get(mode="clip")
        ids = jnp.where(places < ends[:, -1:], turns // 2, len(table))
        weights = asked.all_weights() @ (owns * (span / room)[:, :, None])
        bits = (turns % 2)[:, None, :]
        return _classify(table, ids, hidden, weights * (1 - bits), weights * bits)


class Softmax(Objective):
    """Every step uses, and moves, the whole output table."""

    def curvatures(self, counts: np.ndarray, kept: np.ndarray) -> np.ndarray:
        return kept / kept.sum()

    def rows_scored(self, width: int, words: int) -> int:
        return words

    def score(self, table: jax.Array, constants: Any, draws: Any, asked: Predictions) -> Scored:
        hidden, words, _ = asked
        weights = asked.all_weights()
        totals = weights.sum(axis=2, keepdims=True)
        scores = hidden @ table.T  # (b, i, c)
        normalisers = jax.nn.logsumexp(scores, axis=2, keepdims=True)
        expected = totals * jnp.exp(scores - normalisers)
        observed = weights @ gather(table, words)  # (b, i, d)
        d_table = jnp.einsum("bic,bid->cd", expected, hidden)
        d_words = -jnp.einsum("bij,bid->bjd", weights, hidden)
        return Scored(
            jnp.sum(totals * normalisers) - jnp.sum(observed * hidden),
            expected @ table - observed,
            jnp.concatenate([jnp.arange(len(table)), words.ravel()]),
            jnp.concatenate([d_table, d_words.reshape(words.size, -1)]),
        )


# Architectures


class Draws(NamedTuple):
    radii: jax.Array | None  # (tiles, width), in CBOW
    objective: Any  # (tiles, ...)


def _neighbours(values: jax.Array, offsets: np.ndarray) -> list[jax.Array]:
    """Per offset, each position's neighbour in its tile, or 0 beyond the edges."""
    margin, width = offsets.max(), values.shape[1]
    margins = [(0, 0), (margin, margin)] + [(0, 0)] * (values.ndim - 2)
    padded = optimization_barrier(jnp.pad(values, margins))
    return [padded[:, start : start + width] for start in margin + offsets]


@dataclasses.dataclass(frozen=True)
class Predictor:
    """Skip-gram or CBOW: which hidden vectors of a tile predict which of its words."""

    architecture: str
    window: int
    objective: Objective

    @property
    def tile_width(self) -> int:
        """Wider tiles cut fewer windows short, but waste more scores and make updates noisier."""
        width = self.objective.min_width * math.ceil(self.window / 6)
        return width if self.architecture == "skipgram" else 2 * width

    def draw(self, constants: Any, key: jax.Array, shape: tuple[int, ...]) -> Draws:
        """The random choices for an array of tiles."""
        radii = None
        if self.architecture == "cbow":
            bits = random_bits(~key, (*shape, self.tile_width))
            radii = 1 + (bits % self.window).astype(jnp.int32)
        return Draws(radii, self.objective.draw(constants, key, shape))

    def score(
        self, inputs: jax.Array, table: jax.Array, constants: Any, tiles: Tiles
    ) -> tuple[Scored, jax.Array]:
        """Loss and gradients for `inputs` (tiles, width, dim), and the number of predictions."""
        objective = functools.partial(self.objective.score, table, constants, tiles.draws.objective)
        score = self._skipgram if self.architecture == "skipgram" else self._cbow
        return score(inputs, tiles, objective)

    def pair_weights(self, width: int) -> np.ndarray:
        """Skip-gram's loss is a sum over pairs, so the radius is replaced by its expectation."""
        distance = np.abs(np.arange(width)[:, None] - np.arange(width))
        within_radius = np.maximum(self.window - distance + 1, 0) / self.window * (distance > 0)
        within_tile = (width - distance) / width
        return (within_radius / within_tile).astype(np.float32)

    def _skipgram(
        self, inputs: jax.Array, tiles: Tiles, objective: Callable[[Predictions], Scored]
    ) -> tuple[Scored, jax.Array]:
        lines = optimization_barrier(tiles.lines.astype(jnp.float32))
        same_line = jnp.maximum(1 - jnp.abs(lines[:, :, None] - lines[:, None, :]), 0)
        pairs = same_line * self.pair_weights(inputs.shape[1])
        return objective(Predictions(inputs, tiles.words, pairs)), pairs.sum()

    def _cbow(
        self, inputs: jax.Array, tiles: Tiles, objective: Callable[[Predictions], Scored]
    ) -> tuple[Scored, jax.Array]:
        offsets = np.r_[-self.window : 0, 1 : self.window + 1]
        same_line = jnp.stack(_neighbours(tiles.lines, offsets)) == tiles.lines

        def within(radii: jax.Array) -> jax.Array:
            """(offsets, tiles, width): 1 where the neighbour at an offset counts."""
            near = np.abs(offsets)[:, None, None] <= radii
            return optimization_barrier((same_line & near).astype(jnp.float32))

        def total(weights: jax.Array, vectors: jax.Array) -> Any:
            shifted = _neighbours(vectors, offsets)
            return sum(weights[k, :, :, None] * shifted[k] for k in range(len(offsets)))

        sees = within(tiles.draws.radii)
        seen_by = within(jnp.stack(_neighbours(tiles.draws.radii, offsets)))
        sizes = sees.sum(axis=0)
        inverse_sizes = optimization_barrier(1 / jnp.maximum(sizes, 1))
        means = optimization_barrier(total(sees, inputs) * inverse_sizes[:, :, None])
        predicted = jnp.minimum(sizes, 1)
        scored = objective(Predictions(means, tiles.words, predicted))
        # As in the original, a context word gets the mean's gradient undivided.
        d_inputs = optimization_barrier(total(seen_by, scored.d_hidden))
        return scored._replace(d_hidden=d_inputs), predicted.sum()
