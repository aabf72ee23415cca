"""The parts of a corpus: text files, and files of records with a text field."""

import abc
import dataclasses
import json
import os
import re
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar

from jaxpt.data import readers as json_values
from jaxpt.data.cache import file_digests
from jaxpt.data.readers import NotText, open_binary, read_blocks, read_lines, read_text
from jaxpt.utils.errors import UserError
from jaxpt.utils.files import is_local

_HEAD_BYTES = 1 << 14


class Empty(UserError):
    """A file with nothing in it but white space."""


@dataclasses.dataclass(frozen=True)
class Part(abc.ABC):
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


def part_digests(parts: list[Part]) -> list[str]:
    files = [part.files() for part in parts]
    digests = iter(file_digests([path for paths in files for path in paths]))
    return [p.digest([next(digests) for _ in paths]) for p, paths in zip(parts, files, strict=True)]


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
                record = json_values.decode(place, line)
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
