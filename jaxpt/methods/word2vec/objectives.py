"""Three ways to score the prediction of a word w from a hidden vector h, with their gradients.

negative_sampling:     -log σ(u_w·h) - k E_{n ~ noise} [n ≠ w] log σ(-u_n·h)
hierarchical_softmax:  -Σ_{(node, bit) on w's Huffman path} log σ((1 - 2 bit) u_node·h)
softmax:               -u_w·h + log Σ_v exp(u_v·h)

Each scores all of a tile's hidden vectors against a few shared output rows in one product.
Axes: b tile, i hidden vector, j predicted word, c output row, d dimension.
"""

import abc
import dataclasses
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import optimization_barrier

from jaxpt.methods.static.rows import Parts, gather
from jaxpt.methods.word2vec.sampling import (
    AliasTable,
    HuffmanPaths,
    alias_table,
    huffman_paths,
    random_bits,
    uniform,
)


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
    least_width: ClassVar[int] = 16  # of a tile

    def constants(self, counts: np.ndarray) -> Any:
        """The arrays that it derives from the words' counts."""
        return ()

    def draw(self, constants: Any, key: jax.Array, shape: tuple[int, ...]) -> Any:
        """The random choices for an array of tiles."""
        return ()

    @abc.abstractmethod
    def rows_scored(self, width: int, words: int) -> int:
        """The number of output rows that a tile uses."""

    @abc.abstractmethod
    def score(self, table: jax.Array, constants: Any, draws: Any, asked: Predictions) -> Scored: ...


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


@dataclasses.dataclass(frozen=True)
class HierarchicalSoftmax(Objective):
    """A tile's paths are laid end to end, with room for `nodes_per_word` on average.

    A tile that needs more takes evenly spaced turns from a random start, and weighs them up.
    """

    table: ClassVar[str] = "nodes"
    least_width: ClassVar[int] = 8  # every word brings a path of rows for the whole tile to score

    nodes_per_word: int

    def constants(self, counts: np.ndarray) -> HuffmanPaths:
        return huffman_paths(np.maximum(counts, 1))

    def draw(self, constants: Any, key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        return (random_bits(key, shape) >> 1).astype(jnp.int32)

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
