"""Vectors as text: per line, a word and its numbers, with ASCII spaces between them.

word2vec's files and fastText's `.vec` open with a line `count dim`, and GloVe's do not.
"""

import codecs
import itertools
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from jaxpt.core.errors import UserError
from jaxpt.core.files import PathLike
from jaxpt.core.progress import progress, warn
from jaxpt.core.word_vectors import WordVectors
from jaxpt.data.readers import TooLarge
from jaxpt.formats.rows import BLOCK_BYTES, Source, cut_short, quote, slices_with_progress, writing

Rows = tuple[list[bytes], np.ndarray]

UTF16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)

_HEADER = re.compile(rb"[ \t]*([0-9]{1,30})[ \t]+([0-9]{1,30})\s*")
_LONGEST_LINE = BLOCK_BYTES
_MOST_DIMENSIONS = 1 << 16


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
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(block),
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
    tabs = b"\t" in first[0].strip()
    fields = split_row(first[0].replace(b"\t", b" "))
    count, dim = header or (None, len(fields) - 1)
    if (not header and 2 * sum(map(is_number, fields[1:])) <= dim) or dim == 0:
        raise not_vectors(path)
    if len(fields) - 1 > _MOST_DIMENSIONS:
        raise TooLarge(
            f"{path}: the first vector has more than {_MOST_DIMENSIONS:,} numbers, which is the "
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
        while group := list(itertools.islice(parts, threads)):
            file.writelines(pool.map(lines, group))


def write_word2vec(model: WordVectors, path: PathLike) -> None:
    with writing(model, path) as file:
        file.write(b"%d %d\n" % model.vectors.shape)
        _write_rows(model, file)


def write_glove(model: WordVectors, path: PathLike) -> None:
    with writing(model, path) as file:
        _write_rows(model, file)
