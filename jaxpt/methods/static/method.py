"""What word2vec, GloVe and fastText share: config keys, the vocabulary, and `init=`."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from flax import nnx
from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from jaxpt.core.config import base_config, require_range
from jaxpt.core.errors import UserError, require_choice
from jaxpt.core.interfaces import Model, require
from jaxpt.core.method import Assets, Pretrained, SparseMethod
from jaxpt.core.progress import notice
from jaxpt.core.word_vectors import WordVectors
from jaxpt.data.corpus import Corpus
from jaxpt.data.phrase_store import check_thresholds, learn_phrases
from jaxpt.data.word_store import WordStore, word_store
from jaxpt.methods.static.rows import OPTIMIZERS
from jaxpt.methods.static.vectors import StaticVectors
from jaxpt.text.vocabulary import Vocabulary
from jaxpt.text.words import WordSplitter

SPLITTER = "splitter.json"
VOCABULARY = "vocabulary.json"


def static_config(method: str) -> ConfigDict:
    """The common keys, less the optimizer settings that sparse updates have no use for."""
    config = base_config(method)
    config.precision = "float32"
    config.data.update(words="split", lowercase=True, min_count=5, max_words=placeholder(int))
    config.data.phrases = ()
    config.model.update(dim=100, window=5)
    config.optimizer = ConfigDict(
        {"name": "sgd", "learning_rate": 0.025, "initial_accumulator": 0.1}
    )
    return config


class Tables(nnx.Module):
    """Named tables. Every device holds all of them."""

    def __init__(self, **tables: jax.Array) -> None:
        for name, table in tables.items():
            setattr(self, name, nnx.Param(table))


class StaticMethod(SparseMethod):
    """A method that learns tables with a row per word, from `static_config`'s keys."""

    @classmethod
    def check(cls, config: ConfigDict) -> None:
        require_choice("data.words", config.data.words, ("split", "whitespace"))
        require_choice("optimizer.name", config.optimizer.name, OPTIMIZERS)
        check_thresholds(config.data.phrases)
        require_range(config, "data.min_count", "model.window", at_least=1)
        require_range(config, "data.max_words", at_least=2)
        if config.precision != "float32":
            raise UserError("Word vectors are trained in float32. Leave precision as it is.")
        if config.train.micro_batch_size is not None:
            raise UserError(
                "Word vectors do not accumulate gradients. Leave train.micro_batch_size unset, "
                "and set train.batch_size."
            )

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
        return assets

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

    def published(self, vectors: np.ndarray, tables: Mapping[str, Any]) -> Model:
        return StaticVectors(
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
    if isinstance(init, StaticVectors) and init.splitter:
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
    if isinstance(init, StaticVectors) and init.counts is not None:
        counts[: len(init.counts)] += init.counts
    return Vocabulary(words, counts)
