"""What word2vec, GloVe and fastText publish: word vectors that remember how they were made."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxpt.core.encoder import Encoder
from jaxpt.core.errors import UserError
from jaxpt.core.word_vectors import WordVectors
from jaxpt.methods.static.featurizer import VectorFeaturizer
from jaxpt.text.ngrams import NgramHasher
from jaxpt.text.words import WordSplitter

_WORDS_AT_ONCE = 1 << 15


class StaticVectors(WordVectors, Encoder):
    """Word vectors with their splitter, their words' counts and their training tables."""

    def __init__(
        self,
        words: Sequence[str],
        vectors: np.ndarray,
        *,
        splitter: WordSplitter | None = None,
        counts: np.ndarray | None = None,
        tables: Mapping[str, np.ndarray] | None = None,
    ) -> None:
        super().__init__(words, vectors)
        self.splitter = splitter
        self.counts = None if counts is None else np.asarray(counts, np.int64)
        self._tables = dict(tables or {})

    @staticmethod
    def of(vectors: WordVectors) -> "StaticVectors":
        """Any word vectors, such as an outside method's, as an encoder."""
        if isinstance(vectors, StaticVectors):
            return vectors
        return StaticVectors(vectors.words, vectors.vectors)

    def weights(self) -> dict[str, Any]:
        """The training tables, from which `init=` goes on."""
        return dict(self._tables)

    def featurizer(self) -> VectorFeaturizer:
        splitter = self.splitter or WordSplitter(lowercase=False)
        return VectorFeaturizer(self.words, self.dim, splitter)

    def encoder_weights(self) -> Mapping[str, Any]:
        return {"vectors": self.vectors}

    def _cased(self, word: str) -> str:
        return word.lower() if self.splitter and self.splitter.lowercase else word

    def _row(self, word: str) -> int | None:
        row = super()._row(word)
        return super()._row(self._cased(word)) if row is None else row

    def _split(self, text: str) -> list[str]:
        return self.splitter.split(text) if self.splitter else super()._split(text)


def sum_ngrams(
    words: Sequence[str], ngram_rows: np.ndarray, ngrams: NgramHasher
) -> tuple[np.ndarray, np.ndarray]:
    """Per word, the sum of its n-grams' rows (words, dim) and their number (words, 1)."""
    from scipy.sparse import csr_array

    ids, offsets = ngrams.buckets_of(words)
    hits = csr_array((np.ones(len(ids), np.float32), ids, offsets), (len(words), len(ngram_rows)))
    return hits @ ngram_rows, np.diff(offsets).astype(np.float32)[:, None]


class SubwordVectors(StaticVectors):
    """fastText's vectors: the mean of a word's own row and the rows of its n-grams.

    A word outside the vocabulary has no row of its own, and is the mean of its n-grams.
    """

    def __init__(
        self,
        words: Sequence[str],
        word_rows: np.ndarray,
        ngram_rows: np.ndarray,
        ngrams: NgramHasher,
        *,
        splitter: WordSplitter | None = None,
        counts: np.ndarray | None = None,
        tables: Mapping[str, np.ndarray] | None = None,
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        """`settings` are training arguments for a `.bin` to record, under fastText's names."""
        self.word_rows = np.asarray(word_rows, np.float32)  # (words, dim)
        self.ngram_rows = np.ascontiguousarray(ngram_rows, np.float32)  # (buckets, dim)
        self.ngrams = ngrams
        self.settings = dict(settings or {})
        if self.ngram_rows.shape != (ngrams.buckets, self.word_rows.shape[1]):
            raise UserError(
                f"{ngrams.buckets:,} buckets of {self.word_rows.shape[1]} dimensions do not fit "
                f"n-gram rows of shape {self.ngram_rows.shape}."
            )
        vectors = np.empty_like(self.word_rows)
        for start in range(0, len(words), _WORDS_AT_ONCE):
            part = slice(start, start + _WORDS_AT_ONCE)
            total, number = sum_ngrams(words[part], self.ngram_rows, ngrams)
            vectors[part] = (self.word_rows[part] + total) / (number + 1)
        super().__init__(words, vectors, splitter=splitter, counts=counts, tables=tables)

    def featurizer(self) -> VectorFeaturizer:
        ngrams = self.ngrams if self.ngrams.buckets else None
        return dataclasses.replace(super().featurizer(), ngrams=ngrams)

    def encoder_weights(self) -> Mapping[str, Any]:
        ngrams = {"ngrams": self.ngram_rows} if self.ngrams.buckets else {}
        return {**super().encoder_weights(), **ngrams}

    def get(self, word: str) -> np.ndarray | None:
        if word in self:
            return super().get(word)
        total, number = sum_ngrams([self._cased(word)], self.ngram_rows, self.ngrams)
        return total[0] / number[0] if number.item() else None
