"""Tables as people save them: CSV, TSV, JSON Lines, Parquet, or a TFDS data set.

A layout names the column of each role, such as `{"text": "review", "label": "stars"}`. Columns are
found by name whatever the case, or by number from 1 in a file with no header.
"""

import codecs
import contextlib
import csv
import itertools
import json
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from jaxpt.data import tfds
from jaxpt.data.readers import (
    NotText,
    TooLarge,
    decode_json_from,
    open_binary,
    read_bytes,
    read_text,
    require_room,
)
from jaxpt.utils.console import notice
from jaxpt.utils.errors import UserError
from jaxpt.utils.files import PathLike, as_path, is_local

Layout = Mapping[str, str]

_DELIMITERS = "\t,;|"
_LINES_ABOVE_HEADER = 30
_MAX_COLUMNS = 100_000
_MAX_PARQUET_ROWS = 50_000_000  # a few bytes can stand for any number of equal rows
_QUOTED = re.compile(r'"[^"]*(?:""[^"]*)*"')


class Row(NamedTuple):
    place: str  # such as "reviews.csv, line 7"
    values: dict[str, Any]  # by role. An optional role is left out if the table has no such column


class MissingColumn(UserError):
    """No layout fits the table. `role` is what the nearest one lacks."""

    def __init__(self, message: str, role: str) -> None:
        super().__init__(message)
        self.role = role


def read_table(
    source: PathLike,
    layouts: Sequence[Layout],
    optional: Collection[str] = (),
    *,
    titled: bool = True,
) -> list[Row]:
    """Every row that is not blank, in the first layout that fits.

    If the table may be `titled`, its header is looked for below the first line too.
    """
    finder = _ColumnFinder(layouts, optional)
    if str(source).startswith(tfds.PREFIX):
        return finder.pick(tfds.labelled_records(str(source)))
    require_file(source)
    with open_binary(source) as file:
        if file.read(5) == b"PAR1\x15":
            return finder.pick(_parquet_records(source))
    text = table_text(source)
    is_json = re.match(r'\s*(\[\s*)?\{\s*"', text) or ".jsonl" in as_path(source).suffixes
    if is_json:
        return finder.pick(json_records(source, text))
    return _delimited(source, text.split("\n"), finder, _LINES_ABOVE_HEADER if titled else 0)


def require_file(path: PathLike) -> None:
    """Refuses a pipe: a table's start is read twice, the first time to find its format."""
    if is_local(path) and as_path(path).exists() and not os.path.isfile(as_path(path)):
        raise UserError(f"{path} is a folder, a pipe or a device. Give a file.")


def is_quoted(cell: str) -> bool:
    """Whether a cell could have been put in quotation marks by a spreadsheet."""
    return bool(_QUOTED.fullmatch(cell))


def unquoted(cell: str, *, all_are_quoted: bool) -> str:
    """A cell between tabs. Unless all are quoted, only those with a quotation mark inside are."""
    inside = cell[1:-1]
    is_wrapped = is_quoted(cell) and (all_are_quoted or '"' in inside)
    return inside.replace('""', '"') if is_wrapped else cell


def table_text(path: PathLike) -> str:
    """A file's text. Spreadsheets save Windows-1252, so that is accepted beside Unicode."""
    try:
        text = read_text(path)
    except (NotText, TooLarge):
        raise
    except UserError:
        content = read_bytes(path)
        has_unicode = not content.decode(errors="ignore").isascii()
        if has_unicode or b"\0" in content or content.startswith(codecs.BOM_UTF16):
            raise
        text = ""
        with contextlib.suppress(UnicodeDecodeError):
            text = re.sub("\r\n?", "\n", content.decode("cp1252"))
        if not text:
            raise
        notice(f"{path} is not UTF-8, so it is read as Windows-1252.")
    if not text.strip():
        raise UserError(f"{path} is empty. Give a file with examples in it.")
    return text


def _key(name: object) -> str:
    return re.sub(r"[\s_-]+", " ", str(name).casefold()).strip()


class _ColumnFinder(NamedTuple):
    """Finds the columns of the first layout that a header or a record has."""

    layouts: Sequence[Layout]
    optional: Collection[str]

    def match(self, place: str, names: Sequence[str]) -> dict[str, int] | None:
        """Each role's column."""
        keys = [_key(name) for name in names]
        for layout in self.layouts:
            if any(_key(layout[role]) not in keys for role in layout if role not in self.optional):
                continue
            found = {role: name for role, name in layout.items() if _key(name) in keys}
            for name in found.values():
                if keys.count(_key(name)) > 1 and names.count(name) != 1:
                    raise UserError(f"{place}: two columns are named {name!r}. Rename one.")
            return {
                role: names.index(name) if name in names else keys.index(_key(name))
                for role, name in found.items()
            }
        return None

    def missing(self, place: str, names: Sequence[str]) -> MissingColumn:
        keys = [_key(name) for name in names]
        absent = [
            [(r, n) for r, n in layout.items() if r not in self.optional and _key(n) not in keys]
            for layout in self.layouts
        ]
        role, name = min(absent, key=len)[0]
        shown = ", ".join(repr(name[:30]) for name in names[:20])
        message = f"{place}: there is no column {name!r} among {shown or 'none'}."
        return MissingColumn(f"{message} Rename the one that is meant.", role)

    def pick(self, records: Iterable[tuple[str, Mapping[str, Any]]]) -> list[Row]:
        rows, columns = [], dict[tuple[str, ...], dict[str, int] | None]()
        for place, record in records:
            names = tuple(record)
            if names not in columns:
                columns[names] = self.match(place, names)
            if (found := columns[names]) is None:
                raise self.missing(place, names)
            rows.append(Row(place, {role: record[names[at]] for role, at in found.items()}))
        return rows


def json_records(path: PathLike, text: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """The objects of JSON Lines, or of one JSON list, each with its place."""
    between = re.compile(r"[\s,\[\]]*" if re.match(r"\s*\[\s*\{", text) else r"[\s,]*")
    line, start, end = 1, 0, 0
    while (gap := between.match(text, end)) and gap.end() < len(text):
        line += text.count("\n", start, gap.end())
        start, place = gap.end(), f"{path}, line {line}"
        try:
            record, end = decode_json_from(place, text, start)
        except json.JSONDecodeError as error:
            raise UserError(
                f"{place} is not JSON ({error.msg}). Mend or remove the record."
            ) from None
        if not isinstance(record, dict):
            raise UserError(f"{place} is not a JSON object. Give one {{...}} on each line.")
        yield place, record


def _parquet_records(path: PathLike) -> Iterator[tuple[str, dict[str, Any]]]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    with open_binary(path) as file:
        try:
            table, batches, size = pq.ParquetFile(file), [], 0
            if table.metadata.num_rows > _MAX_PARQUET_ROWS:
                raise TooLarge(
                    f"{path} has more than {_MAX_PARQUET_ROWS:,} rows, which is the limit for a "
                    "table. Give a part of it."
                )
            for batch in table.iter_batches(256, use_threads=False):
                require_room(path, size := size + batch.nbytes)
                batches.append(batch)
            records = [record for batch in batches for record in batch.to_pylist()]
        except (pa.ArrowException, OSError, UnicodeError) as error:
            raise UserError(
                f"{path} is damaged or cut short ({error}). Download or copy it again."
            ) from None
    return ((f"{path}, row {number}", record) for number, record in enumerate(records, 1))


def _delimited(
    path: PathLike, lines: list[str], finder: _ColumnFinder, max_above: int
) -> list[Row]:
    csv.field_size_limit(2**31 - 1)
    delimiter, header_line, columns, width = _find_header(path, lines, finder, max_above)
    if width > _MAX_COLUMNS:
        raise TooLarge(
            f"{path} has more than {_MAX_COLUMNS:,} columns, which is the limit. Give each "
            "example a line of its own."
        )
    found = _cells(path, lines, header_line, delimiter, width)
    header = _first_row([lines[header_line - 1]], delimiter) if header_line else None
    if repeats := [line for line, cells in found if cells == header]:
        notice(f"{path}: skipped {len(repeats)} repeat(s) of the header, from line {repeats[0]}.")
    found = [(line, cells) for line, cells in found if cells != header]
    # Some programs end every row with a delimiter. In one row alone, it means a shifted cell.
    widest = max(width, min((len(cells) for _, cells in found), default=0))
    rows = []
    for line, cells in found:
        place = f"{path}, line {line}"
        if not max(columns.values()) < len(cells) <= widest or "".join(cells[width:]).strip():
            raise UserError(
                f"{place} has {len(cells)} column(s), and the table has {width}. Fill in what is "
                f"missing, or put double quotes around a cell that holds {delimiter!r} or a "
                "line break."
            )
        rows.append(Row(place, {role: cells[at] for role, at in columns.items()}))
    return rows


def _first_row(lines: Iterable[str], delimiter: str) -> list[str]:
    cells = next(csv.reader(lines, delimiter=delimiter, skipinitialspace=True))
    return cells[: _MAX_COLUMNS + 1]


def _find_header(
    path: PathLike, lines: list[str], finder: _ColumnFinder, max_above: int
) -> tuple[str, int, dict[str, int], int]:
    """The delimiter, the header's line number (0 for none), each role's column, and the width."""
    filled = ((number, line) for number, line in enumerate(lines, 1) if line.strip())
    candidates = [
        (number, delimiter, _first_row([line], delimiter))
        for number, line in itertools.islice(filled, max_above + 1)
        for delimiter in _DELIMITERS
    ]
    named = [one for one in finder.layouts if not all(map(str.isdecimal, one.values()))]
    matches = [
        (number, delimiter, columns, len(names))
        for number, delimiter, names in candidates
        if (columns := finder._replace(layouts=named).match(f"{path}, line {number}", names))
    ]
    if matches:
        number, delimiter, columns, width = max(matches, key=lambda m: (len(m[2]), -m[0], m[3]))
        if above := sum(bool(line.strip(f"{_DELIMITERS} ")) for line in lines[: number - 1]):
            notice(f"{path}: the header is on line {number}. Skipped the {above} line(s) above.")
        return delimiter, number, columns, width

    for layout in (one for one in finder.layouts if one not in named):
        columns = {role: int(name) - 1 for role, name in layout.items()}
        for number, delimiter, cells in candidates[: len(_DELIMITERS)]:
            if delimiter != "\t":  # a quoted cell may go on in the next line
                cells = _first_row(lines[number - 1 :], delimiter)
            if 0 <= min(columns.values()) <= max(columns.values()) < len(cells):
                return delimiter, 0, columns, len(cells)

    known = {_key(name) for layout in named for name in layout.values()}
    number, _, names = max(
        candidates, key=lambda c: (len(known & set(map(_key, c[2]))), -c[0], len(c[2]))
    )
    raise finder.missing(f"{path}, line {number}", names)


def _cells(
    path: PathLike, lines: list[str], after: int, delimiter: str, width: int
) -> list[tuple[int, list[str]]]:
    """The rows that are not blank, each with the line where it starts."""
    bare = [
        (number, line.split(delimiter))
        for number, line in enumerate(lines[after:], after + 1)
        if line.replace(delimiter, "").strip()
    ]
    is_even = all(len(cells) >= width and not "".join(cells[width:]).strip() for _, cells in bare)
    # In many tab-separated files, GLUE's among them, a quotation mark is ordinary text.
    opened = ((n, cell) for n, cells in bare for cell in cells if cell.startswith('"'))
    may_be_bare = delimiter == "\t" and width > 1 and is_even
    stray = next((n for n, cell in opened if not is_quoted(cell)), None) if may_be_bare else None
    try:
        rows = csv_rows(path, lines[after:], delimiter, after)
        quoted = [(number, cells) for number, cells in rows if "".join(cells).strip()]
    except UserError:
        if delimiter == "\t":
            return bare
        raise
    if stray and all(len(cells) == width for _, cells in quoted):
        notice(
            f"{path}, line {stray}: a quotation mark is read as text. If it opens a cell that "
            "holds tabs and line breaks, save the file as CSV."
        )
    return bare if stray else quoted


def csv_rows(
    path: PathLike, lines: Iterable[str], delimiter: str, after: int = 0
) -> Iterator[tuple[int, list[str]]]:
    """Each row of the lines that come `after` so many others, with the line where it starts."""
    reader = csv.reader(
        (f"{line}\n" for line in lines), delimiter=delimiter, skipinitialspace=True, strict=True
    )
    start = after + 1
    try:
        for cells in reader:
            yield start, cells
            start = after + reader.line_num + 1
    except csv.Error:
        raise UserError(
            f"{path}, line {start}: a quotation mark opens a cell and does not close it. Close "
            'it, and write a mark inside a quoted cell twice: "she said ""no""".'
        ) from None


def header_names(line: str, delimiter: str) -> list[str]:
    return [cell.strip(' "').casefold() for cell in line.split(delimiter)]
