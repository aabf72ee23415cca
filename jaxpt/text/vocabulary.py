"""Words and how often they occur."""

import functools
from collections.abc import Sequence

import numpy as np

from jaxpt.text.stored import store_fields, stored_fields

_FORMAT = 1


class Vocabulary:
    """A word's id is its place in `words`."""

    def __init__(self, words: Sequence[str], counts: np.ndarray) -> None:
        self.words = list(words)
        self.counts = np.asarray(counts, np.int64)
        if self.counts.shape != (len(self.words),):
            raise ValueError(f"{len(self.words)} words have {self.counts.size} counts")

    @classmethod
    def by_count(
        cls, words: Sequence[str], counts: np.ndarray, max_words: int | None = None
    ) -> "Vocabulary":
        """Commonest first, and ties in code point order, so that the text's order has no say."""
        order = np.array(sorted(range(len(words)), key=words.__getitem__), np.int64)
        order = order[np.argsort(-counts[order], kind="stable")][:max_words]
        return cls([words[i] for i in order], counts[order])

    def __len__(self) -> int:
        return len(self.words)

    @functools.cached_property
    def index(self) -> dict[str, int]:
        return {word: i for i, word in enumerate(self.words)}

    def to_bytes(self) -> bytes:
        return store_fields(_FORMAT, words=self.words, counts=self.counts.tolist())

    @classmethod
    def from_bytes(cls, content: bytes) -> "Vocabulary":
        with stored_fields(content, "vocabulary", _FORMAT) as fields:
            return cls(**fields)
