"""What word2vec, GloVe and fastText share: config keys, the vocabulary, and `init=`."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from ml_collections import ConfigDict

from jaxpt.data.corpus import Corpus, dummy_text
from jaxpt.data.word_store import WordStore, learn_phrases, word_store
from jaxpt.method import Assets, Pretrained, SparseMethod, State, Term
from jaxpt.methods.embeddings import WordEmbeddings
from jaxpt.models import WordVectors, require
from jaxpt.sharding import constrain, shard_count, to_host, weights_of
from jaxpt.text.words import Vocabulary, WordSplitter, dummy_words
from jaxpt.utils.console import notice
from jaxpt.utils.errors import UserError

OPTIMIZERS = ("sgd", "adagrad")

# The originals update a row after every use. Here a step's updates are all computed from the same
# weights, and many of them summed would overshoot.
MAX_USES = 2
_COUNTERS = 2**16

# An array, or several that stand for their concatenation, which a CPU makes slowly.
Parts = jax.Array | tuple[jax.Array, ...]


def gather(table: jax.Array, ids: jax.Array) -> jax.Array:
    """The rows for `ids`, spread over the mesh. An id past the table's end is padding."""
    mesh = jax.sharding.get_abstract_mesh()
    if not mesh.empty and shard_count(mesh, "rows") > 1:
        ids = constrain(ids)  # each device looks all of them up in its part of the table
    return constrain(table.at[ids].get(mode="clip"), "batch")


def _uses(parts: list[jax.Array], rows: int) -> list[jax.Array]:
    """How often each id occurs. Rare rows share counters, so that the cost stays bounded."""
    counters = min(rows, _COUNTERS)
    slots = [jnp.where(i < counters, i, counters - 1 - i % (_COUNTERS // 2)) for i in parts]
    counted = jnp.zeros(counters)
    for ids, places in zip(parts, slots, strict=True):
        counted = counted.at[places].add(jnp.where(ids < rows, 1.0, 0.0))
    return [counted[places] for places in slots]


@dataclasses.dataclass(frozen=True)
class RowOptimizer:
    """SGD or row-wise AdaGrad, on gradients that come as (ids, rows).

    sgd:      row -= rate * sum(gradients) * min(1, MAX_USES / number of gradients)
    adagrad:  G += sum(mean(gradient^2));  row -= rate * sum(gradients) / sqrt(G)
    """

    name: str
    initial_accumulator: float = 0.1

    @classmethod
    def from_config(cls, config: ConfigDict) -> "RowOptimizer":
        return cls(config.optimizer.name, config.optimizer.initial_accumulator)

    def init(self, tables: dict[str, jax.Array]) -> dict[str, jax.Array]:
        """One accumulator per row of each table, or none for SGD."""
        if self.name == "sgd":
            return {}
        return {
            name: jnp.full(len(table), self.initial_accumulator, jnp.float32)
            for name, table in tables.items()
        }

    def apply(
        self,
        tables: dict[str, jax.Array],
        accumulators: dict[str, jax.Array],
        gradients: Mapping[str, tuple[Parts, ...]],
        rate: jax.Array,
    ) -> tuple[dict[str, jax.Array], dict[str, jax.Array]]:
        """Takes a step. `gradients` maps a table's name to ids (...) and their rows (..., dim).

        The rows' mean squares (...) may follow, from a caller that has a quick way to them.
        """
        tables, accumulators = dict(tables), dict(accumulators)
        for name, gradient in gradients.items():
            # Every device gets every row, and applies those it holds: no table is ever exchanged.
            ids, rows, *known = ([constrain(a) for a in jax.tree.leaves(p)] for p in gradient)
            if self.name == "sgd":
                uses = _uses(ids, len(tables[name]))
                scales = [MAX_USES / jnp.maximum(part, MAX_USES) for part in uses]
            else:
                squares = known[0] if known else [jnp.mean(part * part, axis=-1) for part in rows]
                for part, square in zip(ids, squares, strict=True):
                    accumulators[name] = accumulators[name].at[part].add(square, mode="drop")
                sums = [accumulators[name].at[part].get(mode="clip") for part in ids]
                scales = [jax.lax.rsqrt(part + 1e-12) for part in sums]
            for part, scale, values in zip(ids, scales, rows, strict=True):
                steps = (-rate * scale)[..., None] * values
                tables[name] = tables[name].at[part].add(steps, mode="drop")
        return tables, accumulators


MAX_STEPS = 4096  # in one call

# (state, data, the batch's place in the data, learning rate) to (state, total loss, count)
Step = Callable[[State, Any, jax.Array, jax.Array], tuple[State, jax.Array, jax.Array]]


class StepLoop:
    """Repeats a step on the device.

    The number of steps is a run-time argument, so every call runs the same program and the result
    does not depend on how steps are cut into calls.
    """

    def __init__(self, step: Step) -> None:
        def run(
            state: State, data: Any, first: jax.Array, steps: jax.Array, rates: jax.Array
        ) -> tuple[State, jax.Array, jax.Array]:
            def body(i: jax.Array, carry: Any) -> Any:
                state, totals, counts = carry
                state, total, count = step(state, data, first + i, rates[i])
                return state, totals.at[i].set(total), counts.at[i].set(count)

            zeros = jnp.zeros(MAX_STEPS)
            return jax.lax.fori_loop(0, steps, body, (state, zeros, zeros))

        self.run = jax.jit(run, donate_argnums=0)

    def __call__(
        self, state: State, data: Any, first: int, rates: np.ndarray
    ) -> tuple[State, Term]:
        """Takes a step per rate, on batches `first`, `first + 1`, ... of `data`."""
        padded = np.zeros(MAX_STEPS, np.float32)
        padded[: len(rates)] = rates
        state, totals, counts = self.run(state, data, np.int32(first), np.int32(len(rates)), padded)
        return state, Term(totals, counts)


SPLITTER = "splitter.json"
VOCABULARY = "vocabulary.json"

ROW_MULTIPLE = 256  # of a run that shards its tables, so that it can go on on other meshes
PLANNED_WORDS = 1_000_000  # unless data.max_words says otherwise


class Tables(nnx.Module):
    """Named tables, whose rows `mesh.fsdp` shards. Spare rows of zeros make them divide."""

    def __init__(self, row_multiple: int = 1, **tables: jax.Array) -> None:
        for name, table in tables.items():
            axes = ("rows", *[None] * (table.ndim - 1))
            padded = _with_spare_rows(table, row_multiple)
            setattr(self, name, nnx.Param(padded, axes=axes, rows_used=len(table)))

    def on_host(self, tables: Mapping[str, Any] | None = None) -> dict[str, np.ndarray]:
        """Its tables, or others of their names and shapes: whole, and without spare rows."""
        return {
            name: to_host(table)[: getattr(self, name).get_metadata()["rows_used"]]
            for name, table in (tables or weights_of(self)).items()
        }


def _with_spare_rows(table: Any, multiple: int) -> Any:
    if not (spare := -len(table) % multiple):
        return table
    pad = np.pad if isinstance(table, np.ndarray) else jnp.pad
    return pad(table, [(0, spare)] + [(0, 0)] * (table.ndim - 1))


class EmbeddingMethod(SparseMethod):
    """A method that learns tables with a row per word, from `static_config`'s keys."""

    largest_usual_batch: ClassVar[int] = 2**13  # that `fill_in` chooses, for a very large corpus

    @classmethod
    def prepare(cls, config: ConfigDict, pretrained: Pretrained) -> Assets:
        init = None if pretrained.init is None else require(pretrained.init, WordVectors, "init")
        corpus = Corpus(config.data.train, config.data.text_field)
        splitter = _splitter(config, corpus, init)
        store = word_store(corpus, splitter)
        if init is None:
            vocabulary = store.vocabulary(config.data.min_count, config.data.max_words)
        else:
            config.model.dim = init.dim
            vocabulary = _extended(init, store, config)
        if len(vocabulary) < 2:
            raise UserError(
                f"The vocabulary has one word, {vocabulary.words[0]!r}. "
                "Give more text, or lower data.min_count."
            )
        assets = {SPLITTER: splitter.to_bytes(), VOCABULARY: vocabulary.to_bytes()}
        method = cls(config, assets)
        for key in cls.sources(config):
            if not method.counts_in(method.store(key)).any():
                raise UserError(
                    f"No word of {key} is in the vocabulary. "
                    "Give other text, or lower data.min_count."
                )
        method.fill_in(init)
        if config.mesh.fsdp != 1 and config.model.get("row_multiple") is None:
            config.model.row_multiple = math.lcm(ROW_MULTIPLE, abs(config.mesh.fsdp))
        return assets

    @classmethod
    def stand_in_assets(cls, config: ConfigDict, pretrained: Pretrained) -> Assets:
        """A short text's words, then made-up ones."""
        size = config.data.max_words or PLANNED_WORDS
        config.data.update(train=dummy_text(), valid=None, phrases=())
        config.train.batch_size = config.train.batch_size or cls.largest_usual_batch
        config.model.row_multiple = config.model.get("row_multiple") or ROW_MULTIPLE
        assets = cls.prepare(config, pretrained)
        known = Vocabulary.from_bytes(assets[VOCABULARY]).words
        words = list(dict.fromkeys([*known, *dummy_words(size)]))[: max(size, len(known))]
        counts = len(words) // np.arange(1, len(words) + 1)
        return {**assets, VOCABULARY: Vocabulary(words, counts).to_bytes()}

    @property
    def row_multiple(self) -> int:
        return self.config.model.get("row_multiple") or 1

    def first_weights(self, pretrained: Pretrained) -> Mapping[str, Any]:
        tables = super().first_weights(pretrained)
        return {name: _with_spare_rows(table, self.row_multiple) for name, table in tables.items()}

    def fill_in(self, init: WordVectors | None) -> None:
        """Sets the method's own config keys that follow from the data or from `init`."""

    @functools.cached_property
    def splitter(self) -> WordSplitter:
        return WordSplitter.from_bytes(self.assets[SPLITTER])

    @functools.cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary.from_bytes(self.assets[VOCABULARY])

    def store(self, key: str = "data.train") -> WordStore:
        return word_store(Corpus(self.config[key], self.config.data.text_field), self.splitter)

    def counts_in(self, store: WordStore) -> np.ndarray:
        """How often each word of the vocabulary occurs in a store. After `init`, some never do."""
        return _counts_in(store, self.vocabulary)

    def random_table(self, key: jax.Array, scale: float) -> jax.Array:
        """A row per word, uniform in ±scale/dim."""
        dim = self.config.model.dim
        shape = (len(self.vocabulary), dim)
        return jax.random.uniform(key, shape, minval=-scale / dim, maxval=scale / dim)

    def grown(self, rows: np.ndarray, scale: float = 0.0) -> np.ndarray:
        """A table of `init`, with rows uniform in ±scale/dim for the words that are new."""
        shape = (len(self.vocabulary) - len(rows), *rows.shape[1:])
        new = np.random.default_rng(self.config.seed).uniform(-scale, scale, shape)
        return np.concatenate([rows, new / self.config.model.dim], dtype=np.float32)

    def published(self, vectors: np.ndarray, tables: Mapping[str, Any]) -> WordEmbeddings:
        return WordEmbeddings(
            self.vocabulary.words,
            vectors,
            splitter=self.splitter,
            counts=self.vocabulary.counts,
            tables=tables,
        )


def _counts_in(store: WordStore, vocabulary: Vocabulary) -> np.ndarray:
    ids = store.ids_in(vocabulary)
    counts = np.zeros(len(vocabulary), np.int64)
    counts[ids[ids >= 0]] = store.counts[ids >= 0]
    return counts


def _splitter(config: ConfigDict, corpus: Corpus, init: WordVectors | None) -> WordSplitter:
    splitter = WordSplitter(config.data.words, config.data.lowercase)
    if isinstance(init, WordEmbeddings) and init.splitter:
        splitter = init.splitter
        config.data.update(words=splitter.rule, lowercase=splitter.lowercase)
    elif init is not None and 10 * sum(word != word.lower() for word in init) > len(init):
        # Lower-cased text would never train a cased file's `Berlin`.
        splitter = WordSplitter(config.data.words, lowercase=False)
        config.data.lowercase = False
    if splitter.phrases:
        notice("The phrases are those of init.")
        return splitter
    return learn_phrases(corpus, splitter, config.data.phrases, config.data.min_count)


def _extended(init: WordVectors, store: WordStore, config: ConfigDict) -> Vocabulary:
    """All of `init`'s words in their places, then the new text's other words."""
    words = list(init.words)
    if store.counts.max() >= config.data.min_count:
        known = set(words)
        found = store.vocabulary(config.data.min_count, config.data.max_words)
        words += [word for word in found.words if word not in known]
    counts = _counts_in(store, Vocabulary(words, np.zeros(len(words))))
    if isinstance(init, WordEmbeddings) and init.counts is not None:
        counts[: len(init.counts)] += init.counts
    return Vocabulary(words, counts)
