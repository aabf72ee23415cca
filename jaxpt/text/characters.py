"""Text to the ids of its characters, which are Unicode code points."""

import sys
from collections.abc import Iterable, Sequence

import numpy as np

from jaxpt.utils.console import warn
from jaxpt.utils.errors import UserError
from jaxpt.utils.files import store_fields, stored_fields

_FORMAT = 1
_CODE_POINTS = sys.maxunicode + 1
_MAX_UNKNOWN_FRACTION = 0.01  # more brings a warning


def _code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), np.uint32)


class Alphabet:
    """Characters by id. Id 0 stands for all that are not listed, as in Flair."""

    def __init__(self, items: Sequence[str]) -> None:
        self.items = list(items)
        self.is_character = np.array([len(item) == 1 for item in self.items])  # unlike `<unk>`
        self._ids = np.zeros(_CODE_POINTS, np.int32)
        ids = np.flatnonzero(self.is_character)
        self._ids[[ord(self.items[index]) for index in ids]] = ids

    @classmethod
    def count(cls, texts: Iterable[str], size: int) -> "Alphabet":
        """`<unk>`, the newline, the space and the commonest other characters: `size` at most."""
        counts = np.zeros(_CODE_POINTS, np.int64)
        for text in texts:
            np.add.at(counts, _code_points(text), 1)
        total = counts.sum()
        counts[_code_points("\n ")] = 0
        if not counts.any():
            raise UserError("There is no text to learn characters from. Give a corpus with words.")
        seen = np.flatnonzero(counts)
        kept, left = np.split(seen[np.argsort(-counts[seen], kind="stable")], [size - 3])
        if (fraction := counts[left].sum() / total) > _MAX_UNKNOWN_FRACTION:
            warn(
                f"{fraction:.1%} of the text is outside the {size:,} characters kept. "
                f"tokenizer.vocab_size={len(seen) + 3} would keep them all."
            )
        return cls(["<unk>", "\n", " ", *map(chr, kept)])

    def __len__(self) -> int:
        return len(self.items)

    def encode(self, text: str) -> np.ndarray:
        return self._ids[_code_points(text)]

    def decode(self, ids: Iterable[int]) -> str:
        return "".join(self.items[index] for index in ids)

    def to_bytes(self) -> bytes:
        return store_fields(_FORMAT, items=self.items)

    @classmethod
    def from_bytes(cls, content: bytes) -> "Alphabet":
        with stored_fields(content, "alphabet", _FORMAT) as fields:
            return cls(fields["items"])
