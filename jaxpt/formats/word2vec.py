"""word2vec's and GloVe's files, and the checks of words and values that all vector files share.

Text: per line, a word and its numbers, with ASCII spaces between them. word2vec's files and
fastText's `.vec` open with a line `count dim`, and GloVe's do not.

Binary: a line `count dim`, then per word its bytes, a space and dim float32. The original ends each
row with a newline, and some other writers do not.
"""

import codecs
import contextlib
import itertools
import math
import os
import re
import stat
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from jaxpt.data.readers import TooLarge
from jaxpt.models import WordVectors
from jaxpt.utils.console import progress, warn
from jaxpt.utils.errors import UserError
from jaxpt.utils.files import PathLike, compressing
from jaxpt.utils.spool import in_groups

Rows = tuple[list[bytes], np.ndarray]

BLOCK_BYTES = 1 << 23
UTF16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)

_HEADER = re.compile(rb"[ \t]*([0-9]{1,30})[ \t]+([0-9]{1,30})\s*")
_LONGEST_LINE = BLOCK_BYTES
_MAX_DIMENSIONS = 1 << 16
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


# Text


def parse_header(line: bytes) -> tuple[int, int] | None:
    """The count and the dimension, if the line is a header."""
    match = _HEADER.fullmatch(line)
    return (int(match[1]), int(match[2])) if match else None


def is_number(field: bytes) -> bool:
    try:
        float(field)
    except ValueError:
        return False
    return b"_" not in field


def split_row(line: bytes) -> list[bytes]:
    return [field for field in line.rstrip().split(b" ") if field]


def _as_utf8(source: Source) -> Iterator[bytes]:
    if source.peek(3) == codecs.BOM_UTF8:
        source.take(3)
    if not source.peek(2).startswith(UTF16_MARKS):
        yield from source.pieces()
        return
    try:
        yield from (text.encode() for text in codecs.iterdecode(source.pieces(), "utf-16"))
    except UnicodeError:
        raise UserError(f"{source.path} is damaged UTF-16. Save it again as UTF-8.") from None


def _blocks(source: Source) -> Iterator[bytes]:
    """Runs of whole lines that end in newlines. Only the file's last line may lack its own."""
    rest, line_end = b"", None
    for piece in _as_utf8(source):
        line_end = line_end or (b"\r" if b"\r" in piece and b"\n" not in piece else b"\n")
        block, newline, rest = (rest + piece.replace(line_end, b"\n")).rpartition(b"\n")
        if len(rest) > _LONGEST_LINE:
            raise TooLarge(
                f"{not_vectors(source.path)} It has a line of more than {_LONGEST_LINE >> 20} MiB, "
                "which is the limit."
            )
        if newline:
            yield block + newline
    if rest:
        yield rest


def not_vectors(path: PathLike) -> UserError:
    return UserError(
        f"{path} is not a file of word vectors. Expected word2vec's text or binary format, "
        "GloVe's text (a word and its numbers on each line), or fastText's .vec or .bin."
    )


def _parse_quickly(block: bytes, dim: int) -> Rows | None:
    """A block's rows by Arrow's parallel reader, or None if they are not all regular."""
    if block.startswith(codecs.BOM_UTF8):
        return None  # Arrow would drop it from the word
    types = {"word": pa.binary()} | {str(column): pa.float32() for column in range(dim)}
    if block.endswith((b" \n", b" \r\n")):
        types["after the last space"] = pa.null()
    # A copy that Arrow owns: a thread that frees Python's bytes while Python exits aborts it.
    (copy := pa.BufferOutputStream()).write(block)
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(copy.getvalue()),
            pyarrow.csv.ReadOptions(column_names=list(types)),
            pyarrow.csv.ParseOptions(delimiter=" ", quote_char=False, ignore_empty_lines=False),
            pyarrow.csv.ConvertOptions(column_types=types, null_values=[""]),
        )
    except pa.ArrowInvalid:
        return None
    columns = table.columns[1 : dim + 1]
    if any(column.null_count for column in columns):
        return None
    return table["word"].to_pylist(), np.stack([column.to_numpy() for column in columns]).T


def _parse_carefully(block: bytes, dim: int, path: PathLike, first_line: int, row: int) -> Rows:
    """A block's rows, line by line: slow, but it takes any spacing and names what is wrong."""
    words, values = [], []
    for number, line in enumerate(block.split(b"\n"), first_line):
        fields = split_row(line)
        if not fields:
            continue
        row += 1
        if len(fields) == dim and line.startswith(b" ") and is_number(fields[0]):
            fields.insert(0, b"")  # a corpus split at single spaces has the empty word
        place = f"{path}, line {number} (row {row}, {quote(fields[0])})"
        if len(fields) != dim + 1:
            cause = "is cut short" if len(fields) <= dim else "is too long, or its word has a space"
            raise UserError(
                f"{place}: {len(fields) - 1} numbers follow the word, but the file's first line "
                f"sets {dim}. The row {cause}: mend it, or copy the file again."
            )
        if bad := next(itertools.filterfalse(is_number, fields[1:]), None):
            raise UserError(f"{place}: {quote(bad)} is not a number. Write numbers as in -0.25.")
        words.append(fields[0])
        values.append([float(field) for field in fields[1:]])
    with np.errstate(over="ignore"):
        return words, np.array(values, np.float32).reshape(-1, dim)


def _names_columns(fields: list[bytes]) -> bool:
    """Whether a line is the header that pandas writes, such as `word 0 1 2`."""
    numbers = [str(number).encode() for number in range(len(fields) - 1)]
    return fields[0].lower() in (b"word", b"token") and len(numbers) > 1 and fields[1:] == numbers


def read_text_rows(source: Source, max_words: int | None) -> Rows:
    path, blocks = source.path, _blocks(source)
    opening = b"".join(itertools.islice(blocks, 2))
    lines = (line for line in re.finditer(rb"[^\n]+", opening) if line[0].strip())
    first = next(lines, None)
    if first is None:
        raise UserError(f"{path} is empty. Download or copy it again.")
    header = parse_header(first[0])
    if header and (first := next(lines, None)) is None:
        raise cut_short(path, f"at row 1: its header promises {header[0]:,} rows")
    if _names_columns(first[0].split()) and (first := next(lines, None)) is None:
        raise UserError(f"{path} has a header and no vectors. Download or copy it again.")
    starts = [row[0].split()[0] for row in (first, *itertools.islice(lines, 20))]
    if not header and len(starts) > 2 and all(b"." in one and is_number(one) for one in starts):
        raise UserError(f"{path} has numbers and no words. Start each line with its word.")
    tabs = b"\t" in first[0].strip()
    fields = split_row(first[0].replace(b"\t", b" "))
    count, dim = header or (None, len(fields) - 1)
    if (not header and 2 * sum(map(is_number, fields[1:])) <= dim) or dim == 0:
        raise not_vectors(path)
    if len(fields) - 1 > _MAX_DIMENSIONS:
        raise TooLarge(
            f"{path}: the first vector has more than {_MAX_DIMENSIONS:,} numbers, which is the "
            "limit. Give each word a line of its own."
        )

    words: list[bytes] = []
    values = bytearray()  # grows in place, so the header's count is never allocated
    line = opening.count(b"\n", 0, first.start()) + 1
    # The first row goes alone: once it has `dim` numbers, Arrow can be given as many columns.
    start = [opening[first.start() : first.end() + 1], opening[first.end() + 1 :]]
    with progress("Reading vectors", min(filter(None, (count, max_words)), default=None)) as bar:
        for block in filter(None, itertools.chain(start, blocks)):
            block = block.replace(b"\t", b" ") if tabs else block
            for part in _up_to(block, words, max_words):
                rows = _parse_quickly(part, dim) if words else None
                if rows is None or len(rows[0]) != part.count(b"\n"):
                    rows = _parse_carefully(part, dim, path, line, len(words))
                line += part.count(b"\n")
                words += rows[0]
                values += rows[1].tobytes()
                bar.advance(len(rows[0]))
            if len(words) == max_words:
                break
        else:
            _check_end(path, len(words), count, ends_in_a_number=not block[-1:].isspace())
    return words, np.frombuffer(values, np.float32).reshape(-1, dim)


def _up_to(block: bytes, words: list[bytes], max_words: int | None) -> Iterator[bytes]:
    """Parts of a block, until `words` has grown to the limit. What lies beyond is never parsed."""
    while block and len(words) != max_words:
        rest = b""
        if max_words and block.count(b"\n") >= (wanted := max_words - len(words)):
            rest = block.split(b"\n", wanted)[-1]
        yield block[: len(block) - len(rest)]
        block = rest


def _check_end(path: PathLike, rows: int, count: int | None, ends_in_a_number: bool) -> None:
    if count is not None and rows < count:
        raise cut_short(path, f"at row {rows + 1}: its header promises {count:,} rows")
    if count is not None and rows > count:  # GloVe's own header does not count its <unk>
        warn(f"{path} has {rows:,} rows, although its header says {count:,}. All are read.")
    if ends_in_a_number:
        warn(f"{path}, row {rows}: no line end follows. The last number may be cut short.")


def _format_rows(words: list[str], vectors: np.ndarray) -> pa.Buffer:
    """Lines with the fewest digits that give the same float32 back."""
    numbers = pa.array(vectors.ravel()).cast(pa.string())
    offsets = np.arange(0, vectors.size + 1, vectors.shape[1], dtype=np.int32)
    rows = pc.binary_join(pa.ListArray.from_arrays(offsets, numbers), " ")
    lines = pc.binary_join_element_wise(pa.array(words, pa.string()), " ", rows, "\n", "")
    return pc.binary_join(pa.ListArray.from_arrays([0, len(lines)], lines), "")[0].as_buffer()


def _write_rows(model: WordVectors, file: IO[bytes]) -> None:
    def lines(part: slice) -> bytes:
        return _format_rows(model.words[part], model.vectors[part]).to_pybytes()

    parts, threads = slices_with_progress(model.vectors), min(pa.cpu_count(), 16)
    with ThreadPoolExecutor(threads) as pool:
        for group in in_groups(parts, threads):
            file.writelines(pool.map(lines, group))


def write_word2vec(model: WordVectors, path: PathLike) -> None:
    with writing(model, path) as file:
        file.write(b"%d %d\n" % model.vectors.shape)
        _write_rows(model, file)


def write_glove(model: WordVectors, path: PathLike) -> None:
    with writing(model, path) as file:
        _write_rows(model, file)


# Binary


def read_binary_rows(source: Source, count: int, dim: int, max_words: int | None) -> Rows:
    source.take_until(b"\n")
    words, values = [], bytearray()
    wanted = min(count, max_words or count)
    if source.left() < wanted * (1 + 4 * dim):
        raise cut_short(source.path, f"of the {count:,} rows of {dim:,} that its header promises")
    with progress("Reading vectors", wanted) as bar:
        for row in range(1, wanted + 1):
            word = source.take_until(b" ")
            vector = b"" if word is None else source.take(4 * dim)
            if word is None or len(vector) < 4 * dim:
                raise cut_short(source.path, f"at row {row}: its header promises {count:,} rows")
            words.append(word.lstrip(b"\r\n"))
            values += vector
            if row % 10_000 == 0:
                bar.advance(10_000)
    if wanted == count and source.peek(16).strip():
        raise UserError(
            f"{source.path} goes on after row {count}, the last that its header promises. "
            f"Check that the header is right, and that each row holds {dim} float32 values."
        )
    return words, np.frombuffer(values, "<f4").reshape(-1, dim)


def write_word2vec_binary(model: WordVectors, path: PathLike) -> None:
    with writing(model, path) as file:
        file.write(b"%d %d\n" % model.vectors.shape)
        for part in slices_with_progress(model.vectors):
            rows = zip(model.words[part], model.vectors[part].astype("<f4"), strict=True)
            file.write(b"".join(b"%b %b\n" % (word.encode(), row.tobytes()) for word, row in rows))
