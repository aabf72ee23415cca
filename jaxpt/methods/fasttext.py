"""fastText: word2vec's objectives, with each input vector composed from character n-grams.

    v(w) = mean of z_w and of z_{hash(g)} for the n-grams g of <w>

Bojanowski, Grave, Joulin and Mikolov (2017), Enriching Word Vectors with Subword Information.
As in their program, v is a mean, and each of its rows gets its gradient undivided.

The table `inputs` holds z_w when n-gram updates are exact, and v(w) when they are deferred.
"""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh

from jaxpt.method import Measures, State, Update
from jaxpt.methods.configs import FastTextConfig
from jaxpt.methods.embeddings import SubwordVectors, sum_rows
from jaxpt.methods.sparse import Tables, gather
from jaxpt.methods.word2vec import TileUpdate, Word2Vec, widened
from jaxpt.methods.word2vec_kernels import Scored
from jaxpt.models import Model, WordVectors
from jaxpt.sharding import Weights, weights_of
from jaxpt.text.words import NgramHasher

SHARINGS_PER_EPOCH = 4  # at the least
MAX_USES_BETWEEN_SHARINGS = 64  # of the average word
_LOSS_NAMES = {"negative_sampling": "ns", "hierarchical_softmax": "hs", "softmax": "softmax"}
_ROWS_AT_ONCE = 1024
_LINKS_AT_ONCE = 4096


class FastText(Word2Vec):
    config_class = FastTextConfig
    config: FastTextConfig

    @property
    def hasher(self) -> NgramHasher:
        model = self.config.model
        return NgramHasher(model.min_ngram, model.max_ngram, model.buckets)

    @functools.cached_property
    def ngrams(self) -> "VocabularyNgrams":
        return VocabularyNgrams(self.vocabulary.words, self.hasher)

    @property
    def is_deferred(self) -> bool:
        return self.config.train.ngram_updates == "deferred"

    def build(self, rngs: nnx.Rngs) -> Tables:
        tables = self.word_tables(rngs)
        rows = len(self.ngrams.buckets)
        tables["ngrams"] = jnp.zeros((rows, tables["inputs"].shape[1]))
        if self.is_deferred:
            tables |= {"anchors": tables["inputs"].copy(), "travel": jnp.zeros(rows)}
        return Tables(self.row_multiple, **tables)

    def update(self, mesh: Mesh) -> Update:
        return DeferredUpdate(self) if self.is_deferred else ExactUpdate(self)

    def derived_keys(self, init: WordVectors | None) -> dict[str, Any]:
        hasher = _hasher_of(init) or self.hasher
        return super().derived_keys(init) | {
            "model.min_ngram": hasher.min_length,
            "model.max_ngram": hasher.max_length,
            "model.buckets": hasher.buckets,
        }

    def warm_start(self, init: Model) -> Mapping[str, Any]:
        weights = dict(super().warm_start(init))
        vectors = weights["inputs"]
        ngrams = np.zeros((len(self.ngrams.buckets), vectors.shape[1]), np.float32)
        if isinstance(init, SubwordVectors) and _hasher_of(init):
            ngrams = np.asarray(widened(init.ngram_rows[self.ngrams.buckets]))
            # A new word starts from the vector that its n-grams give it.
            vectors[len(init) :] += (self.ngrams.sums(ngrams) / self.ngrams.sizes)[len(init) :]
        if self.is_deferred:
            return weights | {"ngrams": ngrams, "anchors": vectors}
        return weights | {"ngrams": ngrams, "inputs": self._own_rows(vectors, ngrams)}

    def publish(self, model: Tables) -> WordVectors:
        config, weights = self.config, weights_of(model)
        if self.is_deferred:
            weights = jax.jit(share_movement)(weights, self.ngrams.links(), self.ngrams.sizes)
        tables = model.on_host({n: weights[n] for n in ("inputs", "ngrams", self.objective.table)})
        inputs, ngrams = tables["inputs"], tables["ngrams"]
        all_buckets = np.zeros((config.model.buckets, config.model.dim), np.float32)
        all_buckets[self.ngrams.buckets] = ngrams[:, : config.model.dim]
        return SubwordVectors(
            self.vocabulary.words,
            self.narrowed(self._own_rows(inputs, ngrams) if self.is_deferred else inputs),
            all_buckets,
            self.hasher,
            **self.model_options(model),
            tables={self.objective.table: self.narrowed(tables[self.objective.table])},
            settings={
                "ws": config.model.window,
                "epoch": max(round(config.train.epochs or 1), 1),
                "minCount": config.data.min_count,
                "neg": config.model.negatives,
                "t": config.data.subsample,
                "loss": _LOSS_NAMES[config.model.objective],
                "model": config.model.architecture,
            },
        )

    def _own_rows(self, vectors: np.ndarray, ngrams: np.ndarray) -> np.ndarray:
        """The z_w that, with these n-gram rows, compose to these vectors."""
        return vectors * self.ngrams.sizes - self.ngrams.sums(ngrams)


def _hasher_of(init: Model | None) -> NgramHasher | None:
    """The hasher of a model that has n-grams."""
    if isinstance(init, SubwordVectors) and init.ngrams.buckets and init.ngrams.max_length:
        return init.ngrams
    return None


class Links(NamedTuple):
    """Every (word, n-gram row) pair, in chunks that each hold all the pairs of some rows.

    Chunks are padded with ids past the tables' ends.
    """

    rows: np.ndarray  # (chunks, rows)
    words: np.ndarray  # (chunks, links)
    places: np.ndarray  # (chunks, links): which of the chunk's rows


class VocabularyNgrams:
    """The n-grams of a vocabulary. Only the buckets that some word uses get a row in training."""

    def __init__(self, words: list[str], hasher: NgramHasher) -> None:
        ids, self.offsets = hasher.buckets_of(words)
        used = np.bincount(ids, minlength=1) > 0
        used[0] |= not len(ids)  # a table cannot be empty
        self.buckets = np.flatnonzero(used)  # by row
        self.rows = (np.cumsum(used, dtype=np.int32) - 1)[ids]  # word after word
        # The number of rows that each word is the mean of, with its own.
        self.sizes = (np.diff(self.offsets) + 1).astype(np.float32)[:, None]

    def sums(self, table: np.ndarray) -> np.ndarray:
        """Per word, the sum of its n-grams' rows."""
        return sum_rows(table, self.rows, self.offsets)

    def links(self) -> Links:
        order = np.argsort(self.rows, kind="stable")
        words = np.repeat(np.arange(len(self.sizes)), np.diff(self.offsets))[order]
        rows = self.rows[order]
        starts = np.searchsorted(rows, np.arange(len(self.buckets) + 1))
        room = max(_LINKS_AT_ONCE, np.diff(starts).max())
        max_rows = room * _ROWS_AT_ONCE // _LINKS_AT_ONCE

        def padded(ids: np.ndarray, size: int, padding: int) -> np.ndarray:
            return np.pad(ids, (0, size - len(ids)), constant_values=padding).astype(np.int32)

        chunks, first = [], 0
        while first < len(self.buckets):
            fitting = int(np.searchsorted(starts, starts[first] + room, side="right")) - 1
            stop = min(fitting, first + max_rows)
            part = slice(starts[first], starts[stop])
            chunks.append(
                Links(
                    padded(np.arange(first, stop), max_rows, len(self.buckets)),
                    padded(words[part], room, len(self.sizes)),
                    padded(rows[part] - first, room, max_rows),
                )
            )
            first = stop
        return Links(*map(np.stack, zip(*chunks, strict=True)))


class ExactUpdate(TileUpdate):
    """Composes each word of a batch from its rows, and gives each row the word's gradient."""

    def __init__(self, method: FastText) -> None:
        super().__init__(method)
        ngrams = method.ngrams
        # One more word, without n-grams, stands for padding.
        offsets = np.append(ngrams.offsets, ngrams.offsets[-1]).astype(np.int32)
        self.constants["ngrams"] = jax.device_put((np.append(ngrams.rows, np.int32(0)), offsets))
        self._padding = np.iinfo(np.int32).max  # past the table's spare rows too

    def _lengths(self, constants: Any, words: jax.Array) -> jax.Array:
        _, offsets = constants["ngrams"]
        return offsets[words + 1] - offsets[words]

    def _nth_rows(self, constants: Any, words: jax.Array, n: jax.Array) -> jax.Array:
        """The row of each word's n-th n-gram, or padding."""
        rows, offsets = constants["ngrams"]
        found = rows.at[offsets[words] + n].get(mode="clip")
        return jnp.where(n < self._lengths(constants, words), found, self._padding)

    def inputs(self, weights: Weights, constants: Any, words: jax.Array) -> jax.Array:
        def add(n: jax.Array, total: jax.Array) -> jax.Array:
            rows = self._nth_rows(constants, words, n)
            return total + gather(weights["ngrams"], rows) * (rows < self._padding)[..., None]

        lengths = self._lengths(constants, words)
        total = jax.lax.fori_loop(0, lengths.max(), add, gather(weights["inputs"], words))
        return total / (lengths + 1)[..., None]

    def descend(
        self,
        state: State,
        constants: Any,
        words: jax.Array,
        scored: Scored,
        learning_rate: jax.Array,
    ) -> State:
        def move(n: jax.Array, state: State) -> State:
            gradients = {"ngrams": (self._nth_rows(constants, words, n), scored.d_hidden)}
            return State(*self.optimizer.apply(*state, gradients, learning_rate))

        state = super().descend(state, constants, words, scored, learning_rate)
        return jax.lax.fori_loop(0, self._lengths(constants, words).max(), move, state)


class DeferredUpdate(TileUpdate):
    """Trains whole word vectors as word2vec does, and now and then passes their movement on."""

    def __init__(self, method: FastText) -> None:
        super().__init__(method)
        ngrams = method.ngrams
        self._links = jax.device_put((ngrams.links(), ngrams.sizes))
        self._share = jax.jit(share_movement, donate_argnums=0)
        tiles, width = self.train.shape
        longest = MAX_USES_BETWEEN_SHARINGS * self.train.words // (tiles * width)
        self._period = max(min(self.steps_per_epoch // SHARINGS_PER_EPOCH, longest), 1)

    def steps_per_call(self, step: int) -> int:
        return min(super().steps_per_call(step), self._period - step % self._period)

    def advance(
        self, state: State, step: int, learning_rates: np.ndarray
    ) -> tuple[State, Measures]:
        state, measures = super().advance(state, step, learning_rates)
        if (step + len(learning_rates)) % self._period == 0:
            state = state._replace(weights=self._share(state.weights, *self._links))
        return state, measures


def share_movement(weights: Weights, links: Links, sizes: jax.Array) -> Weights:
    """Passes the movement of whole word vectors since `anchors` on to their n-grams.

    In fastText each of a word's rows moves as far as the word does. But the words of a common
    n-gram have here all made the same correction, unaware of each other, and their sum would
    overshoot. So a row's step is divided by sqrt(1 + its accumulated mean squared movement).
    """
    moved = weights["inputs"] - weights["anchors"]

    def share(tables: tuple[jax.Array, ...], chunk: Links) -> tuple[tuple[jax.Array, ...], None]:
        ngrams, travel, received = tables
        steps = jnp.zeros((len(chunk.rows), moved.shape[1]))
        steps = steps.at[chunk.places].add(moved.at[chunk.words].get(mode="clip"), mode="drop")
        travel = travel.at[chunk.rows].add(jnp.mean(steps * steps, axis=1), mode="drop")
        steps *= jax.lax.rsqrt(1 + travel.at[chunk.rows].get(mode="clip"))[:, None]
        ngrams = ngrams.at[chunk.rows].add(steps, mode="drop")
        returned = steps.at[chunk.places].get(mode="clip")
        return (ngrams, travel, received.at[chunk.words].add(returned, mode="drop")), None

    tables: tuple[jax.Array, ...] = weights["ngrams"], weights["travel"], moved
    (ngrams, travel, received), _ = jax.lax.scan(share, tables, links)
    # The spare rows of a sharded table stay as they are.
    if spare := len(received) - len(sizes):
        sizes = jnp.pad(sizes, ((0, spare), (0, 0)), constant_values=jnp.inf)
    inputs = weights["anchors"] + received / sizes
    return weights | {"inputs": inputs, "anchors": inputs, "ngrams": ngrams, "travel": travel}
