"""A vector per word, and the questions that can be asked of it. Calls follow gensim's."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxpt.core.errors import UserError, did_you_mean
from jaxpt.core.interfaces import Model

_WORDS_SEARCHED_FOR_A_SUGGESTION = 100_000


class UnknownWord(UserError, KeyError):
    """A word that has no vector."""

    def __init__(self, word: str, known: Sequence[str] = ()) -> None:
        super().__init__(word)
        self._known = known

    def __str__(self) -> str:
        # Made on demand: a caller that only catches KeyError should not pay for the search.
        word = str(self.args[0])
        folded = word.strip().replace(" ", "_").casefold()
        variant = next((known for known in self._known if known.casefold() == folded), None)
        near = self._known[:_WORDS_SEARCHED_FOR_A_SUGGESTION]
        hint = f" Did you mean {variant!r}?" if variant else did_you_mean(word, near)
        return f"{word!r} is not in the model's vocabulary.{hint or ' Try a commoner word.'}"


def _lengths(vectors: np.ndarray) -> np.ndarray:
    """Lengths along the last axis, with 1 for a zero vector so that its cosines are 0."""
    lengths = np.sqrt(np.einsum("...d,...d->...", vectors, vectors, dtype=np.float64))
    return np.where(lengths > 0, lengths, 1).astype(np.float32)


def unit_length(vectors: np.ndarray) -> np.ndarray:
    """Vectors scaled to length 1. Zero vectors stay as they are."""
    return vectors / _lengths(vectors)[..., None]


def _weighted(terms: Any, weight: float) -> list[tuple[str | np.ndarray, float]]:
    if terms is None:
        return []
    if isinstance(terms, str) or (getattr(terms, "ndim", None) == 1 and terms.dtype.kind == "f"):
        terms = [terms]
    return [tuple(term) if isinstance(term, tuple | list) else (term, weight) for term in terms]


class WordVectors(Model):
    """A table of vectors, commonest word first."""

    description = "word vectors"

    def __init__(self, words: Sequence[str], vectors: np.ndarray) -> None:
        super().__init__()
        self.words = list(words)
        self.vectors = np.asarray(vectors, np.float32).view()  # (words, dim)
        self.vectors.flags.writeable = False  # `model[word] += x` would change the model
        if self.vectors.ndim != 2 or len(self.vectors) != len(self.words):
            raise UserError(
                f"{len(self.words):,} words need a matrix of as many rows, "
                f"not an array of shape {self.vectors.shape}."
            )
        self._rows = {word: row for row, word in enumerate(self.words)}
        if len(self._rows) < len(self.words):
            repeated = next(w for row, w in enumerate(self.words) if self._rows[w] != row)
            raise UserError(f"The word {repeated!r} is given twice. Keep one of its vectors.")

    @property
    def dim(self) -> int:
        return self.vectors.shape[1]

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {len(self):,} words, {self.dim} dimensions>"

    def __len__(self) -> int:
        return len(self.words)

    def __iter__(self) -> Iterator[str]:
        return iter(self.words)

    def __contains__(self, word: object) -> bool:
        """Whether the word is in the vocabulary, even if the model could compose its vector."""
        return isinstance(word, str) and self._row(word) is not None

    def __getitem__(self, word: str | Sequence[str]) -> np.ndarray:
        """A word's vector, or a matrix for a list of words."""
        if not isinstance(word, str):
            return np.array([self[each] for each in word], np.float32).reshape(-1, self.dim)
        vector = self.get(word)
        if vector is None:
            raise UnknownWord(word, self.words)
        return vector

    def get(self, word: str) -> np.ndarray | None:
        """A word's vector, or None if it has none."""
        row = self._row(word)
        return None if row is None else self.vectors[row].copy()

    def similarity(self, w1: str, w2: str) -> float:
        """The cosine between two words."""
        return float(np.clip(unit_length(self[w1]) @ unit_length(self[w2]), -1, 1))

    def most_similar(
        self,
        positive: Any = None,
        negative: Any = None,
        topn: int | None = 10,
        *,
        restrict_vocab: int | None = None,
    ) -> Any:
        """The (word, cosine) pairs nearest to a sum of unit vectors, without the words summed.

        Each side is a word, a vector, or a list of words, vectors and (word, weight) pairs.
        `restrict_vocab` searches only that many of the commonest words. With `topn=None` the
        result is an array of every word's cosine.
        """
        terms = _weighted(positive, 1.0) + _weighted(negative, -1.0)
        if not terms:
            raise UserError("most_similar needs at least one word or vector.")
        query = np.sum([weight * self._direction(term) for term, weight in terms], axis=0)
        searched = slice(restrict_vocab or None)
        cosines = self.vectors[searched] @ unit_length(query.astype(np.float32))
        cosines = np.clip(cosines / self._norms[searched], -1, 1)
        if topn is None:
            return cosines
        if topn < 1 or not len(cosines):
            return []
        asked = {self._row(term) for term, _ in terms if isinstance(term, str)}
        wanted = min(topn + len(asked), len(cosines))
        nearest = np.flatnonzero(cosines >= np.partition(cosines, -wanted)[-wanted])
        nearest = nearest[np.argsort(-cosines[nearest], kind="stable")][:wanted]
        return [(self.words[i], float(cosines[i])) for i in nearest if i not in asked][:topn]

    def sentence_vector(self, sentence: str | Sequence[str]) -> np.ndarray:
        """The mean of the words' unit vectors, as in fastText. Words without one are left out."""
        words = self._split(sentence) if isinstance(sentence, str) else sentence
        known = [vector for vector in map(self.get, words) if vector is not None and vector.any()]
        if not known:
            return np.zeros(self.dim, np.float32)
        return unit_length(np.stack(known)).mean(axis=0)

    def _row(self, word: str) -> int | None:
        return self._rows.get(word)

    def _split(self, text: str) -> list[str]:
        # Bytes split at ASCII white space alone, as the tools that write vector files do.
        pieces = text.encode(errors="surrogatepass").split()
        return [piece.decode(errors="surrogatepass") for piece in pieces]

    def _direction(self, term: str | np.ndarray) -> np.ndarray:
        if isinstance(term, str):
            return unit_length(self[term])
        if np.shape(term) != (self.dim,):
            raise UserError(
                f"Give a word or a vector of shape ({self.dim},), not of shape {np.shape(term)}."
            )
        return np.asarray(term, np.float32)

    @functools.cached_property
    def _norms(self) -> np.ndarray:
        return _lengths(self.vectors)
