"""What word2vec, GloVe and fastText share: tables, a vocabulary, and updates of a few rows a step.

Autodiff would give a gradient as large as the table. These methods compute the gradients of the
rows that a batch uses, and `RowOptimizer` adds them in place.
"""

import abc
import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any, ClassVar, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxpt.data.corpus import Corpus, dummy_text
from jaxpt.data.held_out import Corpora
from jaxpt.data.seen import Seen
from jaxpt.data.word_store import WordStore, learn_phrases, splitter_for, word_store
from jaxpt.method import Assets, Pretrained, SparseMethod
from jaxpt.methods.configs import EmbeddingConfig, WordData
from jaxpt.methods.embeddings import SPLITTER_FILE, WordEmbeddings
from jaxpt.models import WordVectors, require
from jaxpt.sharding import constrain, current_shard_count, to_host, weights_of
from jaxpt.text.words import Vocabulary, WordSplitter, dummy_words
from jaxpt.utils.console import notice
from jaxpt.utils.errors import UserError

VOCABULARY_FILE = "vocabulary.json"
ROW_MULTIPLE = 256  # of a run that shards its tables, so that it can resume on other meshes
PLANNED_WORDS = 1_000_000  # in `jaxpt plan`, unless data.max_words is set

# The originals update a row after every use. Here a step's updates are all computed from the same
# weights, and many of them summed would overshoot.
MAX_USES = 2
COUNTERS = 2**16

# An array, or several that stand for their concatenation, which a CPU makes slowly.
Parts = jax.Array | tuple[jax.Array, ...]
C = TypeVar("C", bound=EmbeddingConfig)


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
    """A method that learns tables with a row per word."""

    config: EmbeddingConfig
    max_default_batch: ClassVar[int] = 2**13  # the batch size that a very large corpus gets

    @classmethod
    def resolve(cls, config: C, pretrained: Pretrained) -> tuple[C, Assets]:
        """Makes the splitter and the vocabulary, and sets the keys that follow from the data."""
        init = None if pretrained.init is None else require(pretrained.init, WordVectors, "init")
        if pretrained.dry_run:
            dummy = {"data.train": dummy_text(), "data.valid": None, "data.phrases": ()}
            batch_size = config.train.batch_size or cls.max_default_batch
            config = config.replace({**dummy, "train.batch_size": batch_size})
        corpus = Corpora(config, pretrained.data_history.get("text", Seen())).train
        splitter = _splitter(config.data, corpus, init)
        vocabulary = _vocabulary(config.data, word_store(corpus, splitter), splitter, init)
        assets = {SPLITTER_FILE: splitter.to_bytes(), VOCABULARY_FILE: vocabulary.to_bytes()}

        keys: dict[str, Any] = {"data.words": splitter.rule, "data.lowercase": splitter.lowercase}
        if init is not None:
            keys["model.dim"] = init.dim
        if config.model.row_multiple is None and pretrained.dry_run:
            keys["model.row_multiple"] = ROW_MULTIPLE
        elif config.model.row_multiple is None and config.mesh.fsdp != 1:
            keys["model.row_multiple"] = math.lcm(ROW_MULTIPLE, abs(config.mesh.fsdp))
        method = cls(config.replace(keys), assets)
        method.init_data_history = pretrained.data_history
        for key in cls.sources(config):
            if not method.counts_in(method.store(key)).any():
                raise UserError(
                    f"No word of {key} is in the vocabulary. "
                    "Give other text, or lower data.min_count."
                )
        if pretrained.dry_run:
            size = config.data.max_words or PLANNED_WORDS
            assets = assets | {VOCABULARY_FILE: _with_dummy_words(vocabulary, size).to_bytes()}
        return config.replace(keys | method.derived_keys(init)), assets

    @abc.abstractmethod
    def derived_keys(self, init: WordVectors | None) -> dict[str, Any]:
        """Values for the method's own config keys that follow from the data or from `init`."""

    @property
    def row_multiple(self) -> int:
        return self.config.model.row_multiple or 1

    def first_weights(self, pretrained: Pretrained) -> Mapping[str, Any]:
        tables = super().first_weights(pretrained)
        return {name: _with_spare_rows(table, self.row_multiple) for name, table in tables.items()}

    @functools.cached_property
    def splitter(self) -> WordSplitter:
        return WordSplitter.from_bytes(self.assets[SPLITTER_FILE])

    @functools.cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary.from_bytes(self.assets[VOCABULARY_FILE]).for_splitter(self.splitter)

    def store(self, key: str = "data.train") -> WordStore:
        if key not in self._stores:
            corpus = getattr(self.corpora, key.removeprefix("data."))
            self._stores[key] = word_store(corpus, self.splitter)
        return self._stores[key]

    @functools.cached_property
    def _stores(self) -> dict[str, WordStore]:
        return {}

    def counts_in(self, store: WordStore) -> np.ndarray:
        """How often each word of the vocabulary occurs in a store. After `init`, some never do."""
        return _counts_in(store, self.vocabulary)

    def training_counts(self) -> np.ndarray:
        """`counts_in` all of the training text. The sources of a mixture share a Huffman tree."""
        whole: Any = self.whole or self
        return whole.counts_in(whole.store())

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

    def model_options(self, model: Tables) -> dict[str, Any]:
        """The keyword arguments of `WordEmbeddings` that every method gives."""
        counts = self.vocabulary.counts
        return {"splitter": self.splitter, "counts": counts, "module": model, "method": self}


def _counts_in(store: WordStore, vocabulary: Vocabulary) -> np.ndarray:
    ids = store.ids_in(vocabulary)
    counts = np.zeros(len(vocabulary), np.int64)
    counts[ids[ids >= 0]] = store.counts[ids >= 0]
    return counts


def _splitter(data: WordData, corpus: Corpus, init: WordVectors | None) -> WordSplitter:
    splitter = splitter_for(corpus, WordSplitter(data.words, data.lowercase))
    if isinstance(init, WordEmbeddings) and init.splitter:
        splitter = init.splitter
    elif init is not None and 10 * sum(word != word.lower() for word in init) > len(init):
        # Lower-cased text would never train a cased file's `Berlin`.
        splitter = dataclasses.replace(splitter, lowercase=False)
    if splitter.phrases:
        notice("The phrases are those of init.")
        return splitter
    return learn_phrases(corpus, splitter, data.phrases, data.min_count)


def _vocabulary(
    data: WordData, store: WordStore, splitter: WordSplitter, init: WordVectors | None
) -> Vocabulary:
    """All of `init`'s words in their places, then the text's other words."""
    if init is None:
        vocabulary = store.vocabulary(data.min_count, data.max_words)
    else:
        words = init.words
        if store.counts.max() >= data.min_count:
            known = Vocabulary(words, np.zeros(len(words))).for_splitter(splitter).index
            found = store.vocabulary(data.min_count, data.max_words)
            words = [*words, *(word for word in found.words if word not in known)]
        counts = _counts_in(store, Vocabulary(words, np.zeros(len(words))).for_splitter(splitter))
        if isinstance(init, WordEmbeddings) and init.counts is not None:
            counts[: len(init.counts)] += init.counts
        vocabulary = Vocabulary(words, counts)
    if len(vocabulary) < 2:
        raise UserError(
            f"The vocabulary has one word, {vocabulary.words[0]!r}. "
            "Give more text, or lower data.min_count."
        )
    return vocabulary


def _with_dummy_words(known: Vocabulary, size: int) -> Vocabulary:
    """A vocabulary of at least `size` words, with counts that follow Zipf's law."""
    words = list(dict.fromkeys([*known.words, *dummy_words(size)]))[: max(size, len(known))]
    return Vocabulary(words, len(words) // np.arange(1, len(words) + 1))


def gather(table: jax.Array, ids: jax.Array) -> jax.Array:
    """The rows for `ids`, spread over the mesh. An id past the table's end is padding."""
    if current_shard_count("rows") > 1:
        ids = constrain(ids)  # each device looks all of them up in its part of the table
    return constrain(table.at[ids].get(mode="clip"), "batch")


def _uses(parts: list[jax.Array], rows: int) -> list[jax.Array]:
    """How often each id occurs. Rare rows share counters, so that the cost stays bounded."""
    counters = min(rows, COUNTERS)
    slots = [jnp.where(i < counters, i, counters - 1 - i % (COUNTERS // 2)) for i in parts]
    counted = jnp.zeros(counters)
    for ids, places in zip(parts, slots, strict=True):
        counted = counted.at[places].add(jnp.where(ids < rows, 1.0, 0.0))
    return [counted[places] for places in slots]


@dataclasses.dataclass(frozen=True)
class RowOptimizer:
    """SGD or row-wise AdaGrad, on gradients that come as (ids, rows).

    sgd:      row -= learning_rate * sum(gradients) * min(1, MAX_USES / number of gradients)
    adagrad:  G += sum(mean(gradient^2));  row -= learning_rate * sum(gradients) / sqrt(G)
    """

    name: str
    initial_accumulator: float = 0.1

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
        learning_rate: jax.Array,
    ) -> tuple[dict[str, jax.Array], dict[str, jax.Array]]:
        """Takes a step. `gradients` maps a table's name to ids (...) and their rows (..., dim).

        The rows' mean squares (...) may follow, from a caller that has a quick way to them.
        """
        tables, accumulators = dict(tables), dict(accumulators)
        for name, gradient in gradients.items():
            # Every device gets every row, and applies those it holds: no table is all-gathered.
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
                steps = (-learning_rate * scale)[..., None] * values
                tables[name] = tables[name].at[part].add(steps, mode="drop")
        return tables, accumulators
