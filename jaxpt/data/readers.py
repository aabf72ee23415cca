"""Reads users' files as bytes, text, JSON values and the records of a corpus.

It handles compression, Unicode encodings and line ends, and keeps to limits on size and nesting.
"""

import abc
import bz2
import codecs
import contextlib
import dataclasses
import gzip
import io
import json
import lzma
import os
import re
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any, AnyStr, ClassVar

from jaxpt.utils.errors import UserError
from jaxpt.utils.files import PathLike, as_path, is_local

COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz")

_BLOCK_BYTES = 1 << 20
_LONGEST_LINE = 1 << 28  # characters; text8 is one line of 100 million
_LARGEST_WHOLE = 1 << 31  # of a file that is held in memory
# Text shrinks to a tenth at best, and one repeated character to a thousandth even with gzip.
_MAX_EXPANSION, _ANY_EXPANSION_BYTES = 500, 1 << 25
_DECOMPRESSORS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9](1AY&SY|\x17rE8P\x90)": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
}
_BYTE_ORDER_MARKS = {  # UTF-32's come first, because one of them starts with UTF-16's
    codecs.BOM_UTF32_LE: "UTF-32-LE",
    codecs.BOM_UTF32_BE: "UTF-32-BE",
    codecs.BOM_UTF16_LE: "UTF-16-LE",
    codecs.BOM_UTF16_BE: "UTF-16-BE",
    codecs.BOM_UTF8: "UTF-8",
}
_CONTAINERS = {
    rb"PK\x03\x04": "a zip archive or an office document. Unpack it, or save it as plain text",
    rb"(?s).{257}ustar[\x00 ][0 ]": "a tar archive. Unpack it, and give the folder",
    rb"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it, or use gzip, bzip2 or xz",
    rb"%PDF-\d": "a PDF. Extract its text first",
}

_MAX_JSON_DEPTH = 100
_DECODER = json.JSONDecoder(strict=False)  # people leave tabs and line breaks in strings

_HEAD_BYTES = 1 << 14


class NotText(UserError):
    """A file that is binary, and not merely text in a wrong encoding."""


class TooLarge(UserError):
    """Input beyond one of the limits on size and nesting, which the message states."""


class Empty(UserError):
    """A file with nothing in it but white space."""


def open_raw(path: PathLike) -> Any:
    """Opens a file without decompressing it. An epath would cost more than a small file's read."""
    return open(os.path.expanduser(path), "rb") if is_local(path) else as_path(path).open("rb")


@contextlib.contextmanager
def open_binary(path: PathLike, any_expansion_bytes: int = 0) -> Iterator[IO[bytes]]:
    """Opens a file, decompressing it if its content is gzip, bzip2 or xz.

    Content that rightly holds runs of zeros may expand without limit up to `any_expansion_bytes`.
    """
    try:
        file = open_raw(path)
    except FileNotFoundError:
        raise UserError(f"{path} does not exist. Check the path.") from None
    except IsADirectoryError:
        raise UserError(f"{path} is a folder. Give a file.") from None
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror or error}.") from None
    with file:
        head = _peek(file, 10)
        decompress = next((d for magic, d in _DECOMPRESSORS.items() if re.match(magic, head)), None)
        if decompress is None:
            yield file
            return
        free = max(any_expansion_bytes, _ANY_EXPANSION_BYTES)
        with io.BufferedReader(_Decompressed(decompress(file), file, path, free)) as content:
            yield content


def _peek(file: Any, size: int) -> bytes:
    if not file.seekable():  # a pipe
        return file.peek(size)
    head = file.read(size)
    file.seek(0)
    return head


class _Decompressed(io.RawIOBase):
    """Reports damage where it is met, so that the caller's own errors are never taken for it."""

    def __init__(self, stream: Any, compressed: Any, path: PathLike, free: int) -> None:
        self._stream, self._free = stream, free
        self._compressed = compressed
        self._path = path

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        size = self._call(self._stream.readinto, buffer)
        if self._compressed.seekable() and self._stream.tell() > max(
            self._free, _MAX_EXPANSION * self._compressed.tell()
        ):
            raise TooLarge(
                f"{self._path} expands more than {_MAX_EXPANSION} times, which is the limit for a "
                "compressed file. If you trust it, unpack it first."
            )
        return size

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        while whence == io.SEEK_END and self.read(_BLOCK_BYTES):
            pass  # the stream would find its end with no limit on expansion
        return self._call(self._stream.seek, offset, whence)

    def _call(self, method: Callable[..., int], *arguments: Any) -> int:
        try:
            return method(*arguments)
        except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
            raise UserError(
                f"{self._path} is damaged or cut short ({error}). Download or copy it again."
            ) from None


def read_blocks(path: PathLike, block_bytes: int = _BLOCK_BYTES) -> Iterator[str]:
    """A file's text in bounded blocks, with `\\n` for every line end and no byte-order mark."""
    with open_binary(path) as file:
        block = file.read(max(block_bytes, 512))
        mark = next((mark for mark in _BYTE_ORDER_MARKS if block.startswith(mark)), b"")
        if not mark:
            _require_text(path, block)
        encoding = _BYTE_ORDER_MARKS.get(mark, "UTF-8")
        decoder = codecs.getincrementaldecoder(encoding)()
        newlines = io.IncrementalNewlineDecoder(None, translate=True)
        block, line = block[len(mark) :], 1
        while True:
            try:
                text = newlines.decode(decoder.decode(block, not block), not block)
            except UnicodeDecodeError as error:
                before = newlines.decode(error.object[: error.start].decode(encoding), True)
                line += before.count("\n")
                raise UserError(
                    f"{path}, line {line}: byte 0x{error.object[error.start]:02x} is not valid "
                    f"{encoding}. Save the file as UTF-8; from Western European Windows text, "
                    "`iconv -f cp1252 -t utf-8` converts it."
                ) from None
            if "\0" in text:
                line += text.count("\n", 0, text.index("\0"))
                raise UserError(
                    f"{path}, line {line}: a NUL character, so the file is binary or damaged. "
                    "If the rest is sound, `tr -d '\\000'` removes them."
                )
            line += text.count("\n")
            if text := text.replace("\ufeff", ""):  # joining files leaves marks in the middle
                yield text
            if not block:
                return
            block = file.read(block_bytes)


def _require_text(path: PathLike, block: bytes) -> None:
    head = block[:4096]
    for magic, description in _CONTAINERS.items():
        if re.match(magic, head):
            raise NotText(f"{path} is not text: it is {description}.")
    if re.match(rb"(?:[\t-~]\x00){4}|(?:\x00[\t-~]){4}", head):
        raise UserError(f"{path} looks like UTF-16 with no byte-order mark. Save it as UTF-8.")
    controls = len(head) - len(head.translate(None, bytes([*range(8), *range(14, 27)])))
    if controls > len(head) / 50:  # random bytes have 8%
        raise NotText(f"{path} is binary, not text. Give a text file in UTF-8.")


def read_lines(path: PathLike) -> Iterator[str]:
    """A text file's lines, without their ends."""
    unfinished: list[str] = []
    number = 1
    for block in read_blocks(path):
        *lines, rest = block.split("\n")
        if sum(map(len, unfinished)) + len(lines[0] if lines else rest) > _LONGEST_LINE:
            raise TooLarge(
                f"{path}, line {number}: the line has more than {_LONGEST_LINE:,} characters, "
                "which is the limit. Give each sentence or record a line of its own."
            )
        if lines:
            lines[0] = "".join([*unfinished, lines[0]])
            unfinished.clear()
        yield from lines
        number += len(lines)
        unfinished.append(rest)
    if last := "".join(unfinished):
        yield last


def read_text(path: PathLike) -> str:
    _require_stored_size(path)
    return "".join(held_whole(path, read_blocks(path)))


def read_bytes(path: PathLike) -> bytes:
    _require_stored_size(path)
    with open_binary(path) as file:
        return b"".join(held_whole(path, iter(lambda: file.read(_BLOCK_BYTES), b"")))


def held_whole(path: PathLike, blocks: Iterable[AnyStr]) -> Iterator[AnyStr]:
    """Passes a file's blocks on, and refuses more than a caller may hold in memory."""
    size = 0
    for block in blocks:
        require_room(path, size := size + len(block))
        yield block


def require_room(path: PathLike, size: int) -> None:
    if size > _LARGEST_WHOLE:
        raise TooLarge(
            f"{path} holds more than {_LARGEST_WHOLE / 2**30:g} GiB, which is the limit for a "
            "file that is read whole. Give a part of it."
        )


def _require_stored_size(path: PathLike) -> None:
    """Refuses a file that is too large before reading it. A missing one is reported on opening."""
    if os.path.isfile(name := os.path.expanduser(path)):
        require_room(path, os.path.getsize(name))


def decode_json(place: str, text: str) -> Any:
    """The one JSON value in a text. Bad syntax is a JSONDecodeError, which the caller explains."""
    value, end = decode_json_from(place, text, len(text) - len(text.lstrip()))
    if rest := text[end:].lstrip():
        raise json.JSONDecodeError("Extra data", text, len(text) - len(rest))
    return value


def decode_json_from(place: str, text: str, start: int) -> tuple[Any, int]:
    """The JSON value that begins at `start`, and where it ends."""
    try:
        value, end = _DECODER.raw_decode(text, start)
    except json.JSONDecodeError:
        raise
    except RecursionError:
        raise _too_deep(place) from None
    except ValueError:
        raise TooLarge(
            f"{place}: a whole number has more than {sys.get_int_max_str_digits():,} digits, "
            "which is the limit. Put it in quotation marks."
        ) from None
    level = [value]
    for _ in range(_MAX_JSON_DEPTH + 1):
        groups = [v.values() if type(v) is dict else v for v in level if type(v) in (dict, list)]
        if not groups:
            return value, end
        level = [item for group in groups for item in group]
    raise _too_deep(place)


def _too_deep(place: str) -> TooLarge:
    return TooLarge(
        f"{place}: the JSON is nested more than {_MAX_JSON_DEPTH} levels deep, which is the limit. "
        "Flatten or remove the record."
    )


# The parts of a corpus: text files, and files of records with a text field.


@dataclasses.dataclass(frozen=True)
class Part(abc.ABC):
    """One file of a corpus, or one split of a TFDS data set."""

    name: str  # the same wherever the corpus lies
    path: str

    kind: ClassVar[str]

    @abc.abstractmethod
    def whole_records(self, text_field: str) -> Iterator[tuple[str, dict[str, Any]]]:
        """Each document's place, and all of its fields."""

    def documents(self, text_field: str) -> Iterator[Iterable[str]]:
        """Each document, as consecutive blocks of its text."""
        for place, record in self.whole_records(text_field):
            yield [record_text(place, text_field, record[text_field])]

    def files(self) -> list[str]:
        return [self.path]

    def digest(self, of_files: list[str]) -> str:
        return of_files[0]


class TextFile(Part):
    kind = "text"

    def documents(self, text_field: str) -> Iterator[Iterable[str]]:
        yield read_blocks(self.path)

    def whole_records(self, text_field: str) -> Iterator[tuple[str, dict[str, Any]]]:
        yield self.path, {"file": self.name, text_field: read_text(self.path)}


class JsonLines(Part):
    kind = "json-lines"

    def whole_records(self, text_field: str) -> Iterator[tuple[str, dict[str, Any]]]:
        for number, line in enumerate(read_lines(self.path), 1):
            if not line.strip():
                continue
            place = f"{self.path}, line {number}"
            try:
                record = decode_json(place, line)
            except json.JSONDecodeError as error:
                raise UserError(
                    f"{place} is not JSON ({error.msg}). JSON Lines has one "
                    "whole object on each line; `jq -c '.[]'` makes that of a JSON list."
                ) from None
            if not isinstance(record, dict):
                raise UserError(
                    f'{place} is not a JSON object. Give one on each line: {{"{text_field}": '
                    "\"...\"}. `jq -c '.[]'` makes that of a JSON list."
                )
            require_field(place, text_field, record)
            yield place, record


class Parquet(Part):
    kind = "parquet"

    def documents(self, text_field: str) -> Iterator[Iterable[str]]:
        for row, record in enumerate(self._rows(text_field, [text_field]), 1):
            yield [record_text(f"{self.path}, row {row}", text_field, record[text_field])]

    def whole_records(self, text_field: str) -> Iterator[tuple[str, dict[str, Any]]]:
        for row, record in enumerate(self._rows(text_field, None), 1):
            yield f"{self.path}, row {row}", record

    def _rows(self, name: str, columns: list[str] | None) -> Iterator[dict[str, Any]]:
        import pyarrow as pa
        import pyarrow.parquet as pq

        with open_binary(self.path) as file:
            try:
                table = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
                require_field(self.path, name, table.schema_arrow.names)
                for batch in table.iter_batches(256, columns=columns, use_threads=False):
                    yield from batch.to_pylist()
            except (pa.ArrowException, OSError, UnicodeError) as error:
                raise UserError(
                    f"{self.path} is damaged or cut short ({error}). Download or copy it again."
                ) from None


def file_part(name: str, path: str) -> Part:
    """The part for a file, by the start of its content and, for JSON Lines, its name."""
    if is_local(path) and not os.path.isfile(path):
        raise NotText(
            f"{path} is a pipe, a device or a dead link, and a corpus is read more than once. "
            "Save the text to a file first."
        )
    with open_binary(path) as file:
        if file.read(5) == b"PAR1\x15":
            return Parquet(name, path)
    head = next((block for block in read_blocks(path, _HEAD_BYTES) if not block.isspace()), None)
    if head is None:
        raise Empty(f"{path} is empty. Give a file with text in it.")
    suffixes = set(os.path.basename(path).lower().split(".")[1:])
    is_named_json = suffixes & {"jsonl", "ndjson", "json"}
    if "txt" not in suffixes and (is_named_json or re.match(r'\s*\{\s*"[^"\n]*"\s*:', head)):
        return JsonLines(name, path)
    return TextFile(name, path)


def require_field(place: str, text_field: str, fields: Iterable[str]) -> None:
    if text_field not in fields:
        raise UserError(
            f"{place} has no field {text_field!r}. Set data.text_field to the one that holds the "
            f"text. Its fields are: {', '.join(fields) or 'none'}."
        )


def record_text(place: str, text_field: str, value: Any) -> str:
    """A field's value as a text file would give it. A null is an empty document."""
    if not isinstance(value, str | bytes | None):
        raise UserError(
            f"{place}: {text_field!r} holds {type(value).__name__}, not text. "
            "Set data.text_field to a field of strings."
        )
    try:
        # Encoding finds the halves of surrogate pairs that JSON's escapes can spell.
        text = (value.encode() if isinstance(value, str) else value or b"").decode()
    except UnicodeError as error:
        raise UserError(
            f"{place}: {text_field!r} is not valid UTF-8 ({error}). Mend or remove the record."
        ) from None
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\ufeff", "")
