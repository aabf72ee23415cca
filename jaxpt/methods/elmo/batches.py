"""Batches for truncated back-propagation, in which a row goes on where it stopped a step before.

An epoch's sentences are shuffled and laid in a ring, with one boundary before each. Every row has
its own stretch of the ring to read forwards, and another to read backwards.
"""

import functools
from collections.abc import Iterator

import numpy as np
from ml_collections import ConfigDict

from jaxpt.core.method import Batch, Dataset
from jaxpt.data.order import permute
from jaxpt.data.word_store import WordStore
from jaxpt.methods.elmo.words import DIRECTIONS, boundaries, spell, target_ids
from jaxpt.text.vocabulary import Vocabulary


class _Text:
    """A store, with the spelling and target of each of its words, and then of each boundary."""

    def __init__(self, store: WordStore, vocabulary: Vocabulary, size: int) -> None:
        self.store = store
        self.spellings = np.concatenate([spell(store.words, size), boundaries(size)])
        self.targets = np.append(target_ids(store.words, vocabulary), DIRECTIONS).astype(np.int32)
        self.line_starts = np.concatenate([[0], store.line_ends[:-1]])


class _Ring:
    def __init__(self, text: _Text, lines: np.ndarray) -> None:
        self._text, self._starts = text, text.line_starts[lines]
        self._boundaries = np.cumsum(np.append(0, text.store.line_ends[lines] - self._starts + 1))
        self.size = int(self._boundaries[-1])

    def read(self, starts: np.ndarray, length: int) -> dict[str, np.ndarray]:
        """From each start, `length` words in each direction, with the words that follow them."""
        text, ahead = self._text, starts[:, None] + np.arange(length + 1)
        places = np.stack([ahead, -ahead], 1) % self.size
        lines = np.searchsorted(self._boundaries, places, "right") - 1
        offsets = places - self._boundaries[lines] - 1
        words = np.asarray(text.store.tokens[self._starts[lines] + offsets])
        words = np.where(offsets < 0, len(text.store.words) + np.c_[DIRECTIONS], words)
        return {
            "spellings": text.spellings[words[..., :-1]],
            "targets": text.targets[words[..., 1:]],
            "scored": ahead[:, :-1] < self.size,
        }


class SentenceStreams(Dataset):
    """`spellings` and `targets` are (rows, 2, `data.length`, ...), and `scored` is (rows, length).

    `sample` seeds the step's negatives. Every row has it, so every micro-batch draws the same ones.
    Without a validation store, a seeded `data.valid_share` of the sentences is held out.
    """

    def __init__(
        self, config: ConfigDict, vocabulary: Vocabulary, train: WordStore, valid: WordStore | None
    ) -> None:
        super().__init__(config)
        data, size = config.data, config.model.max_characters
        self._train, self._length = _Text(train, vocabulary, size), data.length
        count, held_out = len(train.line_ends), 0
        if valid is None and data.valid_share:
            held_out = min(max(round(data.valid_share * count), 1), data.valid_limit, count - 1)
        lines = permute(np.arange(count), count, config.seed, 0)
        self._lines, self._valid = lines[held_out:], _Ring(self._train, lines[:held_out])
        if valid is not None:
            first_lines = np.arange(min(len(valid.line_ends), data.valid_limit))
            self._valid = _Ring(_Text(valid, vocabulary, size), first_lines)
        self._epoch = functools.lru_cache(maxsize=1)(self._shuffled)
        self._steps_per_epoch = self._steps_around(self._epoch(0))
        self.examples = self._steps_per_epoch * config.train.batch_size

    def _shuffled(self, epoch: int) -> _Ring:
        count = len(self._lines)
        order = permute(np.arange(count), count, self.config.seed, 1 + epoch)
        return _Ring(self._train, self._lines[order])

    def _steps_around(self, ring: _Ring) -> int:
        return -(-ring.size // (self.config.train.batch_size * self._length))

    def _read(self, ring: _Ring, step: int, rows: range) -> dict[str, np.ndarray]:
        windows = np.asarray(rows) * self._steps_around(ring) + step
        return ring.read(windows * self._length, self._length)

    def batch(self, step: int, rows: range) -> Batch:
        epoch, within = divmod(step, self._steps_per_epoch)
        batch = self._read(self._epoch(epoch), within, rows)
        batch["scored"][:] = True  # the last rows go on round the ring
        (sample,) = np.random.SeedSequence([self.config.seed, step]).generate_state(1)
        return {**batch, "sample": np.full(len(rows), sample)}

    def tokens(self, batch: Batch) -> int:
        return int(batch["scored"].sum())

    def validation(self) -> Iterator[Batch]:
        for step in range(self._steps_around(self._valid)):
            yield self._read(self._valid, step, range(self.config.train.batch_size))
