"""What all vector files share: the rules for their words and values, going in and coming out."""

import contextlib
import math
import os
import re
import stat
from collections.abc import Iterator, Sequence
from typing import IO

import numpy as np

from jaxpt.core.compression import compressing
from jaxpt.core.errors import UserError
from jaxpt.core.files import PathLike
from jaxpt.core.progress import progress, warn
from jaxpt.core.word_vectors import WordVectors

BLOCK_BYTES = 1 << 23

_UNWRITABLE = re.compile(r"[ \t\n\r\0\ud800-\udfff]|\A\Z")


class Source:
    """The bytes of a file, read once. No size that the file claims is allocated on trust."""

    def __init__(self, file: IO[bytes], path: PathLike) -> None:
        self.path = path
        self._file = file
        self._buffer = b""
        self._position = 0

    def left(self) -> float:
        """The bytes still to come: infinity for a pipe, a bucket or compressed content."""
        try:
            status = os.fstat(self._file.fileno())
        except OSError:
            return math.inf
        if not stat.S_ISREG(status.st_mode):
            return math.inf
        return status.st_size - self._file.tell() + len(self._buffer) - self._position

    def peek(self, size: int) -> bytes:
        while len(self._buffer) - self._position < size and self._refill():
            pass
        return self._buffer[self._position : self._position + size]

    def pieces(self, size: float = math.inf) -> Iterator[bytes]:
        """The next `size` bytes in bounded pieces, or as many as are left."""
        while size and (self._position < len(self._buffer) or self._refill()):
            piece = self._buffer[self._position : self._position + int(min(size, BLOCK_BYTES))]
            self._position += len(piece)
            size -= len(piece)
            yield piece

    def take(self, size: int) -> bytes:
        if self._position + size > len(self._buffer):
            return b"".join(self.pieces(size))
        self._position += size
        return self._buffer[self._position - size : self._position]

    def take_until(self, mark: bytes) -> bytes | None:
        """The bytes before the next `mark`, which is dropped. None if none comes soon."""
        while (end := self._buffer.find(mark, self._position)) < 0:
            if len(self._buffer) - self._position > BLOCK_BYTES or not self._refill():
                return None
        start, self._position = self._position, end + 1
        return self._buffer[start:end]

    def _refill(self) -> bool:
        more = self._file.read(BLOCK_BYTES)
        self._buffer, self._position = self._buffer[self._position :] + more, 0
        return bool(more)


def quote(word: bytes) -> str:
    return repr(word[:60].decode(errors="replace"))


def cut_short(path: PathLike, place: str) -> UserError:
    return UserError(f"{path} is cut short {place}. Download or copy it again.")


def decode_words(path: PathLike, raw_words: Sequence[bytes], lenient: bool) -> list[str]:
    """Words as text. Leniently, a byte that is not UTF-8 is spelt out, so words stay distinct."""
    words = [raw.decode(errors="backslashreplace") for raw in raw_words]
    bad = [row for row, raw in enumerate(raw_words) if words[row].encode() != raw]
    if bad:
        fault = f"{path}, row {bad[0] + 1}: the word {raw_words[bad[0]][:60]!r} is not valid UTF-8."
        if not lenient:
            raise UserError(
                f"{fault} Pass --lenient (lenient=True in Python) to read it with the bad bytes "
                "spelt out."
            )
        warn(f"{fault} Its bad bytes are spelt out; words like it: {len(bad):,}.")
    return words


def first_occurrences(path: PathLike, words: Sequence[str]) -> np.ndarray | slice:
    """The rows to keep: a repeated word keeps its first, which is its commonest."""
    if len(set(words)) == len(words):
        return slice(None)
    first: dict[str, int] = {}
    repeats = [row for row, word in enumerate(words) if first.setdefault(word, row) != row]
    warn(
        f"{path}, row {repeats[0] + 1}: {words[repeats[0]]!r} has come before. Each word keeps "
        f"its first vector; rows dropped: {len(repeats):,}."
    )
    return np.array(list(first.values()))


def first_non_finite(matrix: np.ndarray) -> int | None:
    """The first row that holds a NaN or an infinity."""
    for part in slices(matrix):
        finite = np.isfinite(matrix[part])
        if not finite.all():
            return part.start + int(finite.all(axis=1).argmin())
    return None


def require_finite(path: PathLike, words: Sequence[bytes], matrix: np.ndarray) -> None:
    """Rows of the matrix past the last word are n-grams'."""
    row = first_non_finite(matrix)
    if row is not None:
        owner = quote(words[row]) if row < len(words) else "an n-gram"
        raise UserError(
            f"{path}, row {row + 1}: the vector of {owner} holds a value that is not a finite "
            "float32. The file is damaged or its training diverged: remove the row, or train again."
        )


def slices(matrix: np.ndarray) -> list[slice]:
    """Cuts a matrix into runs of rows that are small enough to copy."""
    step = max(1, BLOCK_BYTES // 16 // max(1, matrix.shape[1]))
    return [slice(start, start + step) for start in range(0, len(matrix), step)]


def slices_with_progress(matrix: np.ndarray) -> Iterator[slice]:
    parts = slices(matrix)
    with progress("Writing vectors", len(parts)) as bar:
        for part in parts:
            yield part
            bar.advance()


@contextlib.contextmanager
def writing(model: WordVectors, path: PathLike) -> Iterator[IO[bytes]]:
    """Checks that the vectors can be read back, and opens a file that appears only when whole.

    A name that ends in .gz, .bz2 or .xz is compressed accordingly.
    """
    if not model.vectors.size:
        raise UserError(f"Cannot write {path}: the model has no vectors.")
    if (word := next(filter(_UNWRITABLE.search, model.words), None)) is not None:
        raise UserError(
            f"Cannot write {path}: the word {word!r} could not be read back, because a word in a "
            "vector file is UTF-8, is not empty, and holds no space, tab, line end or NUL. "
            "Rename it, joining the parts of a phrase with '_'."
        )
    if (row := first_non_finite(model.vectors)) is not None:
        raise UserError(
            f"Cannot write {path}: the vector of {model.words[row]!r} is not finite. "
            "Train again with a lower learning rate."
        )
    with compressing(path) as stream:
        yield stream
