"""BERT's batches: pairs of passages, in which some tokens are chosen and corrupted."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxpt.data.datasets import Batch, Dataset, seeded_fraction, shuffled_examples
from jaxpt.data.store import TokenStore
from jaxpt.methods.configs import BertConfig
from jaxpt.text.wordpiece import CONTINUATION, WordPiece

_SPECIAL_TOKENS = 3  # [CLS] first [SEP] second [SEP]
_MAX_BLOCKS = 1000
_TRIES_FOR_ANOTHER_DOCUMENT = 10
_SPLIT, _TRAINING, _VALIDATION = range(3)  # streams of random numbers


class Pair(NamedTuple):
    first: np.ndarray
    second: np.ndarray
    follows: bool


class _Document(NamedTuple):
    """As much of a document as lies in one stretch."""

    start: int
    stop: int
    number: int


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

        # The replacement's beginning, end and length must not reveal that it is one.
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


class MaskedPairs(Dataset):
    """Batches of `ids`, `segments`, `length` and `follows`, and of what is to be predicted.

    That is `targets`, from the states at `positions`, wherever `scored` is true.
    """

    config: BertConfig

    def __init__(
        self, config: BertConfig, tokenizer: WordPiece, train: TokenStore, valid: TokenStore | None
    ) -> None:
        super().__init__(config)
        self._tokenizer = tokenizer
        self._starts_word = np.array([not p.startswith(CONTINUATION) for p in tokenizer.pieces])
        self._ordinary = np.setdiff1d(np.arange(tokenizer.vocab_size), tokenizer.special_ids)

        kept, held_out = self._split(len(train), seeded_fraction(config))
        self._train = Passages(train, kept, self._starts_word)
        self._valid = (
            Passages(train, held_out, self._starts_word)
            if valid is None
            else Passages(valid, np.array([[0, len(valid)]]), self._starts_word)
        )
        self.examples = -(-self._train.size // config.data.length)
        steps = config.train.steps or self.steps_for(config.train.epochs or 0)
        self._first_long_step = steps - round(config.data.final_share * steps)

    def _split(self, tokens: int, fraction: float) -> tuple[np.ndarray, np.ndarray]:
        """The stretches to train on, and those that are held out."""
        blocks = min(max(tokens // (4 * self.config.data.length), 1), _MAX_BLOCKS)
        edges = np.arange(blocks + 1) * tokens // blocks
        count = min(int(np.ceil(fraction * blocks)), blocks - 1)
        rng = np.random.default_rng([self.config.seed, _SPLIT])
        chosen = np.sort(rng.choice(blocks, count, replace=False))
        held_out = np.stack([edges[chosen], edges[chosen + 1]], axis=1)
        return np.r_[0, held_out.ravel(), tokens].reshape(-1, 2), held_out

    def batch(self, step: int, rows: range) -> Batch:
        data, seed, size = self.config.data, self.config.seed, self._train.size
        length = data.length if step < self._first_long_step else data.final_length
        # An epoch visits each window of the text once, at a random place within it.
        positions = step * self.batch_size(step) + np.asarray(rows)
        starts = shuffled_examples(positions, -(-size // length), seed) * length
        rngs = [np.random.default_rng([seed, _TRAINING, step, row]) for row in rows]
        places = [r.integers(s, min(s + length, size)) for s, r in zip(starts, rngs, strict=True)]
        return self._examples(self._train, places, rngs, (len(rows), length))

    def tokens(self, batch: Batch) -> int:
        return int(batch["length"].sum())

    def validation(self) -> Iterator[Batch]:
        """Evenly spread examples, at the first phase's length, with masks that never change."""
        data, rows, size = self.config.data, self.config.train.batch_size, self._valid.size
        count = min(-(-size // data.length), data.valid_limit)
        for start in range(0, count, rows):
            numbers = range(start, min(start + rows, count))
            rngs = [np.random.default_rng([0, _VALIDATION, number]) for number in numbers]
            places = [number * size // count for number in numbers]
            yield self._examples(self._valid, places, rngs, (rows, data.length))

    def _examples(
        self,
        passages: Passages,
        places: Sequence[int],
        rngs: Sequence[np.random.Generator],
        shape: tuple[int, int],
    ) -> Batch:
        """Rows past the last place are empty, and count for nothing."""
        rows, length = shape
        slots = length - 1 if self.config.model.left_to_right else self._mask_count(length)
        ids, segments = np.zeros((2, rows, length), np.int32)
        positions, targets = np.zeros((2, rows, slots), np.int32)
        lengths, counts = np.zeros((2, rows), np.int32)
        follows = np.zeros(rows, bool)
        start, separator = [self._tokenizer.start], [self._tokenizer.separator]
        for row, (place, rng) in enumerate(zip(places, rngs, strict=True)):
            size = length - _SPECIAL_TOKENS
            if rng.random() < self.config.data.short_share:
                size = int(rng.integers(2, size + 1))
            is_true = rng.random() < 0.5 or not self.config.objective.next_sentence
            first, second, follows[row] = passages.pair(place, size, is_true, rng)
            text = np.concatenate([start, first, separator, second, separator])
            if self.config.model.left_to_right:
                chosen, wanted = np.arange(len(text) - 1), text[1:]
            else:
                chosen = self._choose(text, rng)
                wanted = text[chosen]
                text[chosen] = self._corrupt(wanted, rng)
            lengths[row], counts[row] = len(text), len(chosen)
            ids[row, : len(text)], segments[row, len(first) + 2 : len(text)] = text, 1
            positions[row, : len(chosen)], targets[row, : len(chosen)] = chosen, wanted
        return {
            "ids": ids,
            "segments": segments,
            "length": lengths,
            "follows": follows,
            "positions": positions,
            "targets": targets,
            "scored": np.arange(slots) < counts[:, None],
        }

    def _mask_count(self, length: int) -> int:
        return max(round(self.config.objective.mask_rate * length), 1)

    def _choose(self, text: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """The positions to predict. A word too long for the count that is left is passed over."""
        count = self._mask_count(len(text))
        is_special = (text == self._tokenizer.start) | (text == self._tokenizer.separator)
        if not self.config.objective.whole_words:
            return rng.permutation(np.flatnonzero(~is_special))[:count]
        bounds = np.flatnonzero(self._starts_word[text] | np.roll(is_special, 1)).tolist()
        chosen: list[int] = []
        for word in rng.permutation(np.flatnonzero(~is_special[bounds])).tolist():
            if len(chosen) + bounds[word + 1] - bounds[word] <= count:
                chosen += range(bounds[word], bounds[word + 1])
        return np.array(chosen, int)

    def _corrupt(self, tokens: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        masked, random = self.config.objective.mask_share, self.config.objective.random_share
        draws = rng.random(len(tokens))
        others = self._ordinary[rng.integers(len(self._ordinary), size=len(tokens))]
        unmasked = np.where(draws < masked + random, others, tokens)
        return np.where(draws < masked, self._tokenizer.mask, unmasked)
