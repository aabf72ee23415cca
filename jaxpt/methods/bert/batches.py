"""Pre-training batches. Each example is drawn from its own (seed, step, row), masks included."""

from collections.abc import Iterator, Sequence

import numpy as np
from ml_collections import ConfigDict

from jaxpt.core.method import Batch, Dataset
from jaxpt.data.order import shuffled_examples
from jaxpt.data.store import TokenStore
from jaxpt.methods.bert.pairs import Passages, word_starts
from jaxpt.text.wordpiece import WordPiece

_MARKERS = 3  # [CLS] first [SEP] second [SEP]
_MOST_BLOCKS = 1000
_SPLIT, _TRAINING, _VALIDATION = range(3)  # streams of random numbers


class MaskedPairs(Dataset):
    """Batches of `ids`, `segments`, `length` and `follows`, and of what is to be predicted.

    That is `targets`, from the states at `positions`, wherever `scored` is true. Without a
    validation store, a seeded `data.valid_share` of the text is held out, in blocks.
    """

    def __init__(
        self, config: ConfigDict, tokenizer: WordPiece, train: TokenStore, valid: TokenStore | None
    ) -> None:
        super().__init__(config)
        self._tokenizer, self._starts_word = tokenizer, word_starts(tokenizer)
        self._ordinary = np.setdiff1d(np.arange(tokenizer.vocab_size), tokenizer.marker_ids)
        self._objective = config.objective.to_dict()  # a ConfigDict is slow to read
        self._left_to_right, self._short_share = config.model.left_to_right, config.data.short_share

        kept, held_out = self._split(len(train), config.data.valid_share if valid is None else 0)
        self._train = Passages(train, kept, self._starts_word)
        self._valid = (
            Passages(train, held_out, self._starts_word)
            if valid is None
            else Passages(valid, np.array([[0, len(valid)]]), self._starts_word)
        )
        self.examples = -(-self._train.size // config.data.length)
        steps = config.train.steps or self.steps_for(config.train.epochs)
        self._first_long_step = steps - round(config.data.final_share * steps)

    def _split(self, tokens: int, share: float) -> tuple[np.ndarray, np.ndarray]:
        """The stretches to train on, and those that are held out."""
        blocks = min(max(tokens // (4 * self.config.data.length), 1), _MOST_BLOCKS)
        edges = np.arange(blocks + 1) * tokens // blocks
        count = min(int(np.ceil(share * blocks)), blocks - 1)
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
        slots = length - 1 if self._left_to_right else self._mask_count(length)
        ids, segments = np.zeros((2, rows, length), np.int32)
        positions, targets = np.zeros((2, rows, slots), np.int32)
        lengths, counts = np.zeros((2, rows), np.int32)
        follows = np.zeros(rows, bool)
        start, separator = [self._tokenizer.start], [self._tokenizer.separator]
        for row, (place, rng) in enumerate(zip(places, rngs, strict=True)):
            size = length - _MARKERS
            if rng.random() < self._short_share:
                size = int(rng.integers(2, size + 1))
            is_true = rng.random() < 0.5 or not self._objective["next_sentence"]
            first, second, follows[row] = passages.pair(place, size, is_true, rng)
            text = np.concatenate([start, first, separator, second, separator])
            if self._left_to_right:
                chosen, wanted = np.arange(len(text) - 1), text[1:]
            else:
                chosen = self._choose(text, rng)
                wanted = text[chosen]
                text[chosen] = self._disguise(wanted, rng)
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
        return max(round(self._objective["mask_rate"] * length), 1)

    def _choose(self, text: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """The positions to predict. A word too long for the count that is left is passed over."""
        count = self._mask_count(len(text))
        is_marker = (text == self._tokenizer.start) | (text == self._tokenizer.separator)
        if not self._objective["whole_words"]:
            return rng.permutation(np.flatnonzero(~is_marker))[:count]
        bounds = np.flatnonzero(self._starts_word[text] | np.roll(is_marker, 1)).tolist()
        chosen: list[int] = []
        for word in rng.permutation(np.flatnonzero(~is_marker[bounds])).tolist():
            if len(chosen) + bounds[word + 1] - bounds[word] <= count:
                chosen += range(bounds[word], bounds[word + 1])
        return np.array(chosen, int)

    def _disguise(self, tokens: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        masked, random = self._objective["mask_share"], self._objective["random_share"]
        draws = rng.random(len(tokens))
        others = self._ordinary[rng.integers(len(self._ordinary), size=len(tokens))]
        unmasked = np.where(draws < masked + random, others, tokens)
        return np.where(draws < masked, self._tokenizer.mask, unmasked)
