"""Learns a WordPiece vocabulary (Schuster and Nakajima, 2012).

From single characters, it merges again and again the neighbours with the highest

    count(ab) / (count(a) count(b))

Alone, that score prefers the rarest pairs, and fills the vocabulary before it has made "the". So a
pair must also reach a floor on its count, which falls whenever no such pair is left. Encoding
needs no history of merges, so the vocabulary is the pieces that are most used at the end.
"""

import collections
import itertools
from collections.abc import Iterable, Mapping

import numpy as np
from tokenizers import normalizers, pre_tokenizers

from jaxpt.core.errors import UserError
from jaxpt.core.progress import progress
from jaxpt.text.wordpiece import CONTINUATION, LONGEST_WORD, MARKERS, WordPiece

SMALLEST_VOCABULARY = 64
_MOST_WORDS = 1 << 20  # distinct ones; past that, the rarest are forgotten
_CHARACTERS_AT_ONCE = 1 << 26
_FLOOR_STEP = 0.8

Pair = tuple[int, int]


def train_wordpiece(texts: Iterable[str], vocab_size: int, *, lowercase: bool) -> WordPiece:
    """The vocabulary comes out smaller than asked when the texts run out of pairs to merge."""
    if vocab_size < SMALLEST_VOCABULARY:
        raise UserError(
            f"A WordPiece vocabulary needs at least {SMALLEST_VOCABULARY} entries, for its markers "
            f"and an alphabet, not {vocab_size}."
        )
    words = count_words(texts, lowercase)
    if not words:
        raise UserError("The text has no words to learn a vocabulary from. Give one that does.")
    room = vocab_size - len(MARKERS)
    merger = Merger(words)
    # Rare characters may not crowd out every longer piece.
    alphabet = merger.commonest(range(len(merger.pieces)))[: room * 3 // 4]
    characters, room = len(merger.pieces), room - len(alphabet)

    # At this floor, whole words alone would take half of the room.
    counts = sorted(words.values(), reverse=True)
    floor = counts[room // 2] if room // 2 < len(counts) else 1
    with progress("Learning the vocabulary") as bar:
        while True:
            merger.set_floor(floor)
            while merger.merge_best():
                bar.advance(1, "merges")
            if floor == 1 or sum(n >= floor for n in merger.counts[characters:]) >= room:
                break
            floor = max(int(floor * _FLOOR_STEP), 1)
    learnt = merger.commonest(range(characters, len(merger.pieces)))[:room]
    return WordPiece.from_pieces([*MARKERS, *sorted(alphabet), *learnt], lowercase=lowercase)


def count_words(texts: Iterable[str], lowercase: bool) -> Mapping[str, int]:
    """The words that the tokenizer will see. Each distinct run of text is normalised once."""
    normalise = normalizers.BertNormalizer(lowercase=lowercase).normalize_str
    split = pre_tokenizers.BertPreTokenizer().pre_tokenize_str
    words: collections.Counter[str] = collections.Counter()
    remaining = iter(texts)
    with progress("Counting words") as bar:
        while runs := _count_runs(remaining):
            for run, count in runs.items():
                if run.isascii() and run.isalnum():
                    words[run.lower() if lowercase else run] += count
                else:
                    for word, _ in split(normalise(run)):
                        words[word] += count
            if len(words) > _MOST_WORDS:
                words = collections.Counter(dict(words.most_common(_MOST_WORDS)))
            bar.advance(runs.total())
    return {word: count for word, count in words.items() if len(word) <= LONGEST_WORD}


def _count_runs(texts: Iterable[str]) -> collections.Counter[str]:
    """Counts what lies between spaces, in the next stretch of the texts."""
    runs: collections.Counter[str] = collections.Counter()
    characters = 0
    for text in texts:
        runs.update(text.split())
        characters += len(text)
        if runs and characters > _CHARACTERS_AT_ONCE:
            break
    return runs


class Merger:
    """Words as lists of pieces, with counts that each merge updates only where it applies.

    A merge changes the score of every pair that shares a piece with it, which would swamp a heap.
    Instead the pairs above the floor are rows of a table, which NumPy scores afresh.
    """

    def __init__(self, words: Mapping[str, int]) -> None:
        spelt = [[word[0], *(CONTINUATION + c for c in word[1:])] for word in words]
        self.pieces = sorted(set(itertools.chain.from_iterable(spelt)))
        self._ids = {piece: index for index, piece in enumerate(self.pieces)}
        self._words = [[self._ids[piece] for piece in word] for word in spelt]
        self._frequencies = list(words.values())

        self._pair_counts: dict[Pair, int] = collections.defaultdict(int)
        self._users: dict[Pair, list[int]] = collections.defaultdict(list)  # some no longer are
        for index, (word, count) in enumerate(zip(self._words, self._frequencies, strict=True)):
            for pair in itertools.pairwise(word):
                self._pair_counts[pair] += count
                self._users[pair].append(index)
        ids = np.fromiter(itertools.chain.from_iterable(self._words), np.int64)
        uses = np.repeat(self._frequencies, list(map(len, self._words)))
        self._counts = np.bincount(ids, uses, len(self.pieces) + len(ids))  # room for any merges
        self.set_floor(1)

    @property
    def counts(self) -> np.ndarray:
        return self._counts[: len(self.pieces)]

    def commonest(self, ids: Iterable[int]) -> list[str]:
        """Ties stay in the given order."""
        return [self.pieces[i] for i in sorted(ids, key=lambda i: -self._counts[i])]

    def set_floor(self, floor: int) -> None:
        self._floor = floor
        self._rows: dict[Pair, int] = {}
        self._table = np.zeros((3, 64), np.int64)  # left piece, right piece, count
        for pair in list(self._pair_counts):
            self._update_row(pair)

    def merge_best(self) -> str | None:
        """The piece made, if a pair reaches the floor. Of equal pairs, the oldest pieces win."""
        if not self._rows:
            return None
        left, right, together = self._table[:, : len(self._rows)]
        scores = together / (self._counts[left] * self._counts[right])
        tied = np.flatnonzero(scores == scores.max())
        best = tied[(left[tied] << 32 | right[tied]).argmin()]
        return self._merge(int(left[best]), int(right[best]))

    def _merge(self, first: int, second: int) -> str:
        piece = self.pieces[first] + self.pieces[second].removeprefix(CONTINUATION)
        made = self._ids.setdefault(piece, len(self.pieces))
        if made == len(self.pieces):
            self.pieces.append(piece)

        changes: dict[Pair, int] = collections.defaultdict(int)
        uses = 0
        for index in self._users.pop((first, second)):
            word, count, place = self._words[index], self._frequencies[index], 0
            while place < len(word) - 1:
                if word[place] == first and word[place + 1] == second:
                    word[place : place + 2] = [made]
                    uses += count
                    if place > 0:
                        changes[word[place - 1], first] -= count
                        changes[word[place - 1], made] += count
                        self._users[word[place - 1], made].append(index)
                    if place < len(word) - 1:
                        changes[second, word[place + 1]] -= count
                        changes[made, word[place + 1]] += count
                        self._users[made, word[place + 1]].append(index)
                place += 1
        changes[first, second] -= uses
        for changed, change in ((first, -uses), (second, -uses), (made, uses)):
            self._counts[changed] += change
        for pair, change in changes.items():
            self._pair_counts[pair] += change
            self._update_row(pair)
        return piece

    def _update_row(self, pair: Pair) -> None:
        count = self._pair_counts[pair]
        if count >= self._floor:
            row = self._rows.setdefault(pair, len(self._rows))
            if row == self._table.shape[1]:
                self._table = np.tile(self._table, 2)
            self._table[:, row] = *pair, count
        elif pair in self._rows:  # the last row takes its place
            row, last = self._rows.pop(pair), len(self._rows)
            if row < last:
                self._table[:, row] = self._table[:, last]
                self._rows[tuple(self._table[:2, row].tolist())] = row
        if not count:
            del self._pair_counts[pair]
            self._users.pop(pair, None)
