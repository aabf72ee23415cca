"""Pairs of passages for next-sentence prediction, drawn from a token store."""

from typing import NamedTuple

import numpy as np

from jaxpt.data.store import TokenStore
from jaxpt.text.wordpiece import CONTINUATION, WordPiece

_TRIES_FOR_ANOTHER_DOCUMENT = 10


class Pair(NamedTuple):
    first: np.ndarray
    second: np.ndarray
    follows: bool


class _Document(NamedTuple):
    """As much of a document as lies in one stretch."""

    start: int
    stop: int
    number: int


def word_starts(tokenizer: WordPiece) -> np.ndarray:
    """By id, whether a piece begins a word."""
    return np.array([not piece.startswith(CONTINUATION) for piece in tokenizer.pieces])


class Passages:
    """Some stretches of a store, as (start, stop) rows. No passage reaches outside them."""

    def __init__(self, store: TokenStore, stretches: np.ndarray, starts_word: np.ndarray) -> None:
        self._store, self._stretches, self._starts_word = store, stretches, starts_word
        self._line_ends = np.asarray(store.line_ends)
        self._document_ends = np.asarray(store.document_ends)
        self._ends = np.cumsum(np.diff(stretches))
        self.size = int(np.diff(stretches).sum())  # tokens

    def pair(self, place: int, size: int, follows: bool, rng: np.random.Generator) -> Pair:
        """At most `size` tokens of a document around a place, cut in two between sentences.

        Unless it `follows`, the second passage is replaced by one like it from another document.
        Where there is no end of a sentence to cut at, the cut falls between words.
        """
        anchor, document = self._locate(place)
        start = self._start_near(anchor, size, document)
        tokens = self._store.read(start, min(start + size, document.stop))
        cuts = self._line_starts(start + 1, start + len(tokens)) - start
        at_sentence = len(cuts) > 0
        if not at_sentence:
            cuts = np.flatnonzero(self._starts_word[tokens[1:]]) + 1
        cut = cuts[rng.integers(len(cuts))] if len(cuts) else max(len(tokens) - 1, 1)
        first, second = tokens[:cut], tokens[cut:]
        if follows:
            return Pair(first, second, True)

        # How the stranger begins and ends, and its length, must not give it away.
        anchor, other = self._elsewhere(document, rng)
        ends_document = start + len(tokens) == document.stop
        latest = max(other.stop - max(len(second), 1), other.start)
        start = latest if ends_document else min(anchor, latest)
        if at_sentence:
            start = self._sentence_near(start, other, may_be_later=ends_document)
        else:
            start = self._word_start(start)
        stop = min(start + (size - cut if ends_document else len(second)), other.stop)
        return Pair(first, self._store.read(start, stop), False)

    def _elsewhere(self, document: _Document, rng: np.random.Generator) -> tuple[int, _Document]:
        for _ in range(_TRIES_FOR_ANOTHER_DOCUMENT):  # there may be only one
            offset, other = self._locate(int(rng.integers(self.size)))
            if other.number != document.number:
                break
        return offset, other

    def _locate(self, place: int) -> tuple[int, _Document]:
        """The offset in the store of a place in the stretches, and the document there."""
        stretch = self._ends.searchsorted(place, "right")
        start, stop = self._stretches[stretch]
        offset = stop - (self._ends[stretch] - place)
        index = self._document_ends.searchsorted(offset, "right")
        begins = self._document_ends[index - 1] if index else 0
        return offset, _Document(max(start, begins), min(stop, self._document_ends[index]), index)

    def _line_starts(self, start: int, stop: int) -> np.ndarray:
        first, last = self._line_ends.searchsorted([start, stop])
        return self._line_ends[first:last]

    def _sentence_near(self, offset: int, document: _Document, may_be_later: bool) -> int:
        """The start of the sentence that holds the offset, or of the next if that is nearer."""
        line = self._line_ends.searchsorted(offset, "right")
        before = max(self._line_ends[line - 1] if line else 0, document.start)
        after = self._line_ends[line]
        is_nearer = after < document.stop and after - offset < offset - before
        return after if may_be_later and is_nearer else before

    def _word_start(self, offset: int) -> int:
        return offset + self._starts_word[self._store.read(offset, offset + 8)].argmax()

    def _start_near(self, anchor: int, size: int, document: _Document) -> int:
        """Where `size` tokens that hold the anchor begin: at a sentence, if one is near enough."""
        earliest = max(anchor - size + 1, document.start)
        starts = self._line_starts(earliest, anchor + 1).tolist()
        if earliest == document.start:
            starts.insert(0, earliest)
        if not starts:
            return min(self._word_start(max(min(anchor, document.stop - size), earliest)), anchor)
        # Near the end of a document, earlier sentences fill the room that would be padding.
        return next((start for start in starts if start + size >= document.stop), starts[-1])
