"""fastText: word2vec's objectives, with each input vector composed from character n-grams.

    v(w) = mean of z_w and of z_{hash(g)} for the n-grams g of <w>

Bojanowski, Grave, Joulin and Mikolov (2017), Enriching Word Vectors with Subword Information.
As in their program, v is a mean, and each of its rows gets its gradient undivided.

The table `inputs` holds z_w when n-gram updates are exact, and v(w) when they are deferred.
"""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from ml_collections import ConfigDict

from jaxpt.core.config import require_range
from jaxpt.core.errors import require_choice
from jaxpt.core.interfaces import Model
from jaxpt.core.method import Update
from jaxpt.core.weights import weights_of
from jaxpt.core.word_vectors import WordVectors
from jaxpt.methods.fasttext.ngram_rows import VocabularyNgrams, share_movement
from jaxpt.methods.fasttext.update import DeferredUpdate, ExactUpdate
from jaxpt.methods.static.method import Tables
from jaxpt.methods.static.vectors import SubwordVectors
from jaxpt.methods.word2vec import Word2Vec, widened
from jaxpt.text.ngrams import NgramHasher

_UPDATES = {"deferred": DeferredUpdate, "exact": ExactUpdate}
_LOSS_NAMES = {"negative_sampling": "ns", "hierarchical_softmax": "hs", "softmax": "softmax"}


class FastText(Word2Vec):
    @classmethod
    def check(cls, config: ConfigDict) -> None:
        super().check(config)
        require_choice("train.ngram_updates", config.train.ngram_updates, _UPDATES)
        # An opened model holds every bucket, so the limit is 16 GB of them.
        require_range(
            config, "model.buckets", at_least=1, at_most=2**32 // max(config.model.dim, 4)
        )
        require_range(config, "model.min_ngram", at_least=1)
        require_range(config, "model.max_ngram", at_least=config.model.min_ngram, at_most=64)

    def fill_in(self, init: WordVectors | None) -> None:
        super().fill_in(init)
        if hasher := _hasher_of(init):
            self.config.model.update(
                min_ngram=hasher.min_length, max_ngram=hasher.max_length, buckets=hasher.buckets
            )

    @property
    def hasher(self) -> NgramHasher:
        model = self.config.model
        return NgramHasher(model.min_ngram, model.max_ngram, model.buckets)

    @functools.cached_property
    def ngrams(self) -> VocabularyNgrams:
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

    def update(self, mesh: Mesh) -> Update:
        return _UPDATES[self.config.train.ngram_updates](self.ngrams, *self.update_parts())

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
            splitter=self.splitter,
            counts=self.vocabulary.counts,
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
