"""The one reader of tables: CSV, TSV, workbooks, JSON Lines or a JSON list, Parquet and TFDS.

Libraries parse the files, and CleverCSV finds the separator. What is done here is to find the
header and the columns that a caller needs. A layout names the column of each role, such as
`{"text": "review", "label": "stars"}`. Columns are found by name whatever the case, or by number
from 1 in a file with no header.
"""

import contextlib
import csv
import datetime
import io
import itertools
import json
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from jaxpt.data import tfds
from jaxpt.data.readers import (
    Empty,
    TooLarge,
    damage_explained,
    decode_json_from,
    open_binary,
    read_blocks,
    read_bytes,
    read_lines,
    read_text,
    require_expansion,
    require_line_length,
    require_room,
    require_stored_size,
    suffixes_of,
    zip_members,
)
from jaxpt.utils.console import notice, notice_once
from jaxpt.utils.errors import UserError
from jaxpt.utils.files import PathLike, is_local

Layout = Mapping[str, str]
Record = tuple[str, dict[str, Any]]  # its place, and its fields
NumberedCells = tuple[int, list[str]]  # the line or row where they start

_SEPARATORS = "\t,;|"
_LINES_ABOVE_HEADER = 30
_HEAD_LINES, _HEAD_CHARACTERS = 100, 1 << 14  # by which a file is judged
_MAX_COLUMNS = 100_000
_MAX_CELL_CHARACTERS = 1 << 28
_MAX_PARQUET_ROWS = 50_000_000  # a few bytes can stand for any number of equal rows
_QUOTED = re.compile(r'"[^"]*(?:""[^"]*)*"')
_WORKBOOK_MEMBER = re.compile(r"xl/workbook\.(xml|bin)")


class Row(NamedTuple):
    place: str  # such as "reviews.csv, line 7"
    values: dict[str, Any]  # by role. An optional role is left out if the table has no such column


class MissingColumn(UserError):
    """No layout fits the table. `role` is what the nearest one lacks, and `names` are there."""

    def __init__(self, message: str, role: str, place: str = "", names: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.role, self.place, self.names = role, place, names


def read_table(
    source: PathLike,
    layouts: Sequence[Layout],
    optional: Collection[str] = (),
    *,
    titled: bool = True,
    keep_blank: bool = False,
    others: bool = False,
    limited: bool = True,
) -> Iterator[Row]:
    """Streams the rows, in the first layout that fits. The call itself checks the header.

    Args:
        optional: The roles that a table may lack.
        titled: Whether the header is looked for below the first line too.
        keep_blank: Gives every row, as predictions need: one of empty cells, one that equals the
            header, and one that lacks a value. An empty line is a row if there is one column.
        others: Adds the columns that have no role, under their own names.
        limited: Whether to refuse more than a caller may hold in memory.
    """
    finder = _ColumnFinder(layouts, optional, others)
    if str(source).startswith(tfds.PREFIX):
        return _started(finder.pick(tfds.labelled_records(str(source)), keep_blank))
    if limited:
        require_stored_size(source)
    if table_format(source) in ("parquet", "json"):
        records = read_records(source, finder.wants, limited=limited)
        return _started(finder.pick(records, keep_blank))
    try:
        cells = read_cells(source, finder.count, titled=titled, limited=limited)
    except _SeveralSheets as error:
        finder.locate(error.fullest)  # if no sheet has the columns, that is the fault
        raise
    columns, width = finder.locate(cells)
    return _checked_rows(cells, columns, width, keep_blank)


def parquet_column(path: PathLike, layouts: Sequence[Layout], role: str) -> str:
    """The name of the column in which `read_table` finds a role."""
    import pyarrow.parquet as pq

    with open_binary(path) as file, damage_explained(path):
        names = pq.read_schema(file).names
    finder = _ColumnFinder(layouts, (), False)
    columns = finder.columns(str(path), names, finder.fitting(names, layouts))
    return names[columns[role]] if role in columns else ""


def table_format(path: PathLike) -> Literal["parquet", "workbook", "json", "text"]:
    """By the file's content; JSON also by its name."""
    require_file(path)
    with open_binary(path) as file:
        start = file.read(8)
        if start.startswith(b"PAR1\x15"):
            return "parquet"
        if start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
            file.seek(0)
            members = (member.filename for member in zip_members(path, file))
            if any(map(_WORKBOOK_MEMBER.fullmatch, members)) or suffixes_of(path) & {"xls", "ods"}:
                return "workbook"
    head = next((text for text in read_blocks(path, _HEAD_CHARACTERS) if not text.isspace()), None)
    if head is None:
        raise Empty(f"{path} is empty. Give a file with text in it.")
    is_json = re.match(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:', head)
    return "json" if is_json or suffixes_of(path) & {"json", "jsonl", "ndjson"} else "text"


def is_named_table(path: PathLike) -> bool:
    """Whether the name says that a text file has columns. Its content cannot: prose has commas."""
    suffixes = suffixes_of(path)
    return "txt" not in suffixes and bool(suffixes & {"csv", "tsv", "tab", "psv"})


def require_file(path: PathLike) -> None:
    """Refuses a pipe: a table's start is read twice, the first time to find its format."""
    if is_local(path) and os.path.exists(n := os.path.expanduser(path)) and not os.path.isfile(n):
        raise UserError(f"{path} is a folder, a pipe or a device. Give a file.")


def table_text(path: PathLike) -> str:
    """The whole text of a file of examples."""
    if not (text := read_text(path)).strip():
        raise Empty(f"{path} is empty. Give a file with examples in it.")
    return text


def _started(rows: Iterator[Row]) -> Iterator[Row]:
    return itertools.chain(list(itertools.islice(rows, 1)), rows)


def _is_blank(cells: Iterable[str]) -> bool:
    return not "".join(cells).strip()


# From names to columns.


def _key(name: object) -> str:
    return re.sub(r"[\s_-]+", " ", str(name).casefold()).strip()


def _is_numbered(layout: Layout) -> bool:
    return all(map(str.isdecimal, layout.values()))


class _ColumnFinder(NamedTuple):
    """Finds the columns of the first layout that a header or a record has."""

    layouts: Sequence[Layout]
    optional: Collection[str]
    others: bool

    def wants(self, name: str) -> bool:
        return self.others or _key(name) in {_key(n) for one in self.layouts for n in one.values()}

    def fitting(self, names: Sequence[str], layouts: Iterable[Layout]) -> Layout:
        """The roles that are there, of the first layout that has all that it needs."""
        keys = set(map(_key, names))
        for layout in layouts:
            if all(_key(layout[role]) in keys or role in self.optional for role in layout):
                return {role: name for role, name in layout.items() if _key(name) in keys}
        return {}

    def count(self, names: Sequence[str]) -> int:
        """How many roles a row names, if it is a header."""
        return len(self.fitting(names, itertools.filterfalse(_is_numbered, self.layouts)))

    def columns(self, place: str, names: Sequence[str], layout: Layout) -> dict[str, int]:
        keys = [_key(name) for name in names]
        for name in layout.values():
            if keys.count(_key(name)) > 1 and names.count(name) != 1:
                raise UserError(f"{place}: two columns are named {name!r}. Rename one.")
        found = {
            role: names.index(name) if name in names else keys.index(_key(name))
            for role, name in layout.items()
        }
        return self._with_others(found, names)

    def _with_others(self, found: dict[str, int], names: Sequence[str]) -> dict[str, int]:
        if not self.others:
            return found
        roles = {at: role for role, at in found.items()}
        return {roles.get(at, name): at for at, name in enumerate(names) if name} | found

    def missing(self, place: str, names: Sequence[str]) -> MissingColumn:
        keys = [_key(name) for name in names]
        absent = [
            [(r, n) for r, n in layout.items() if r not in self.optional and _key(n) not in keys]
            for layout in self.layouts
        ]
        role, name = min(filter(None, absent), key=len, default=[*self.layouts[0].items()])[0]
        shown = ", ".join(repr(name[:30]) for name in names[:20])
        message = f"{place}: there is no column {name!r} among {shown or 'none'}."
        return MissingColumn(f"{message} Rename the one that is meant.", role, place, names)

    def pick(self, records: Iterable[Record], keep_blank: bool) -> Iterator[Row]:
        known: dict[tuple[str, ...], list[tuple[str, str]]] = {}
        for place, record in records:
            if (fields := known.get(names := tuple(record))) is None:
                if not (layout := self.fitting(names, self.layouts)):
                    if not (keep_blank and known):
                        raise self.missing(place, names)
                    first = next(iter(known.values()))
                    yield Row(place, {role: record.get(name) for role, name in first})
                    continue
                if len(known) > 1000:  # each record may have fields of its own
                    known.clear()
                columns = self.columns(place, names, layout)
                fields = known[names] = [(role, names[at]) for role, at in columns.items()]
            yield Row(place, {role: record[name] for role, name in fields})

    def locate(self, cells: "Cells") -> tuple[dict[str, int], int]:
        """Each role's column, and the table's width."""
        named = list(itertools.filterfalse(_is_numbered, self.layouts))
        if names := cells.header:
            layout = self.fitting(names, named)
            return self.columns(cells.place(cells.header_line), names, layout), len(names)
        width = len(cells.head[0][1])
        for layout in filter(_is_numbered, self.layouts):
            columns = {role: int(name) - 1 for role, name in layout.items()}
            if 0 <= min(columns.values()) <= max(columns.values()) < width:
                return self._with_others(columns, [str(at + 1) for at in range(width)]), width
        known = {_key(name) for layout in named for name in layout.values()}

        def likeness(row: NumberedCells) -> tuple[int, bool]:
            is_title = not cells.separator and len(list(filter(None, row[1]))) == 1
            return len(known & set(map(_key, row[1]))), not is_title

        number, names = max(cells.head, key=likeness)
        raise self.missing(cells.place(number), names)


def _checked_rows(
    cells: "Cells", columns: Mapping[str, int], width: int, keep_blank: bool
) -> Iterator[Row]:
    def misshapen(number: int, count: int) -> UserError:
        quoting = (
            f", or put double quotes around a cell that holds {cells.separator!r} or a line break"
        )
        return UserError(
            f"{cells.place(number)} has {count} column(s), and the table has {width}. Fill in "
            f"what is missing{quoting if cells.separator else ''}."
        )

    start, last, picked = cells.place(""), max(columns.values()), list(columns.items())
    first: tuple[int, int] | None = None  # the first row's line and width
    empty_lines, repeats = list[int](), list[int]()
    for number, row in cells.rows:
        if _is_blank(row):
            if not keep_blank or not row:
                empty_lines += [number] * (keep_blank and width == 1)  # no rows at the file's end
                continue
            row = [""] * width
        elif row == cells.header and not keep_blank:
            repeats.append(number)
            continue
        else:
            # Some programs end every row with a separator. In one row alone, it is a shifted cell.
            first = first or (number, len(row))
            if len(row) > max(width, first[1]) or not _is_blank(row[width:]):
                raise misshapen(number, len(row))
            if len(row) <= last:
                if not keep_blank:
                    raise misshapen(number, len(row))
                row += [""] * (width - len(row))
            elif len(row) < first[1] > width:
                raise misshapen(*first)
        if empty_lines:
            yield from (Row(f"{start}{line}", dict.fromkeys(columns, "")) for line in empty_lines)
            empty_lines.clear()
        yield Row(f"{start}{number}", {role: row[at] for role, at in picked})
    if repeats:
        notice(f"{cells.place(repeats[0])}: skipped {len(repeats)} repeat(s) of the header.")


# Rows of cells: text with separators, and workbooks.


class Cells(NamedTuple):
    source: str  # the file, and a workbook's sheet
    separator: str  # empty for a workbook
    header: list[str]  # empty if none was found
    header_line: int  # 0 if none was found
    head: list[NumberedCells]  # the filled rows among which the header was looked for
    rows: Iterator[NumberedCells]  # all below the header. An empty line has no cells

    def place(self, number: int | str) -> str:
        return f"{self.source}, {'line' if self.separator else 'row'} {number}"


def read_cells(
    path: PathLike,
    is_header: Callable[[list[str]], int] | None = None,
    *,
    titled: bool = True,
    limited: bool = True,
    unquote: Callable[[str], str] | None = None,
    is_row: Callable[[list[str]], bool] = bool,
) -> Cells:
    """A table's header and rows as they stand.

    Args:
        is_header: Whether a row is the header, or how many of the wanted columns it names.
        titled: Whether the header is looked for below the first line too.
        limited: Whether to refuse more than a caller may hold in memory.
        unquote: For text that may be speech. It is given each cell between tabs that starts with
            a quotation mark, unless only CSV's rules make a table of the file.
        is_row: Without a header, the first line that passes this gives the separator.
    """
    candidates = _LINES_ABOVE_HEADER + 1 if titled else 1
    if table_format(path) == "workbook":
        cells = _sheet(path, is_header, candidates)
    else:
        cells = _delimited(path, is_header, candidates, limited, unquote, is_row)
    if not cells.head:
        raise Empty(f"{path} is empty. Give a file with text in it.")
    if max(len(cells.header), len(cells.head[0][1])) > _MAX_COLUMNS:
        raise TooLarge(
            f"{path} has more than {_MAX_COLUMNS:,} columns, which is the limit. Give each "
            "example a line of its own."
        )
    if above := sum(n < cells.header_line and row != cells.header for n, row in cells.head):
        place = cells.place(cells.header_line)
        notice_once(f"{place} is the header. Skipped the {above} line(s) above.")
    return cells


def _find_header(
    head: Sequence[NumberedCells], is_header: Callable[[list[str]], int] | None
) -> NumberedCells:
    """The first of the rows that name the most columns, or (0, [])."""
    best, found = 0, (0, list[str]())
    for index, (number, names) in enumerate(head if is_header else ()):
        count = is_header(names) if is_header else 0
        # One name alone, right under a row as full as its own, is a cell that happens to be "text".
        if index and count == 1 and count is not True and len(names) > 1:
            above, cells = head[index - 1]
            if above == number - 1 and len(list(filter(None, cells))) >= len(names):
                continue
        if count > best:
            best, found = count, (number, names)
    return found


def _delimited(
    path: PathLike,
    is_header: Callable[[list[str]], int] | None,
    candidates: int,
    limited: bool,
    unquote: Callable[[str], str] | None,
    is_row: Callable[[list[str]], bool],
) -> Cells:
    csv.field_size_limit(_MAX_CELL_CHARACTERS)
    numbered = ((n, line) for n, line in enumerate(read_lines(path), 1) if line.strip())
    filled = list(itertools.islice(numbered, _HEAD_LINES))
    head, separators = list[NumberedCells](), dict[int, str]()
    for index, (number, _) in enumerate(filled[:candidates]):
        lines = [line for _, line in filled[index:]]
        separators[number] = separator = separator_of(lines)
        # Without a header, a quoted cell of the first row may go on in the next line.
        lines = lines if index == 0 and separator != "\t" else lines[:1]
        cells = next(csv.reader(lines, delimiter=separator, skipinitialspace=True))
        if not _is_blank(cells):
            head.append((number, cells[: _MAX_COLUMNS + 1]))
    line, header = _find_header(head, is_header)
    first = next((row for row in head if is_row(row[1])), head[0] if head else (0, []))
    separator = separators.get(line or first[0], "\t")
    if header and line == filled[0][0] and separator != "\t":  # a name may hold a line break
        rest = itertools.islice(read_lines(path), line - 1, None)
        reader = csv.reader(rest, delimiter=separator, skipinitialspace=True, strict=True)
        with contextlib.suppress(csv.Error):  # a stray quotation mark takes no rows with it
            next(reader)
            head, line = head[:1], line + reader.line_num - 1

    def below() -> Iterator[str]:
        return itertools.islice(read_lines(path, limited=limited), line, None)

    if separator != "\t":
        rows = _csv_rows(path, below(), separator, line)
    else:
        width = len(header or first[1])
        rows = _tsv_rows(path, below, line, width, unquote)
    return Cells(str(path), separator, header, line, head, rows)


def separator_of(lines: Sequence[str], among: str = _SEPARATORS) -> str:
    """What separates the first line's cells: a tab, or what gives the most regular rows."""
    is_open = lines[0].count('"') % 2  # its separators may then be in the next line
    first = lines[0] if is_open else _QUOTED.sub("x", lines[0])
    if "\t" in first.strip():
        return "\t"
    sample = "\n".join(line[:_HEAD_CHARACTERS] for line in lines)[: 4 * _HEAD_CHARACTERS]
    candidates = [one for one in among if one in (sample if is_open else first)]
    if len(candidates) < 2:
        return candidates[0] if candidates else "\t"

    from clevercsv.detect_pattern import pattern_score
    from clevercsv.dialect import SimpleDialect

    return max(candidates, key=lambda one: pattern_score(sample, SimpleDialect(one, '"', "")))


def _csv_rows(
    path: PathLike, lines: Iterable[str], separator: str, after: int
) -> Iterator[NumberedCells]:
    """The rows of the lines that come `after` so many others."""
    reader = csv.reader(
        (f"{line}\n" for line in lines), delimiter=separator, skipinitialspace=True, strict=True
    )
    start = after + 1
    try:
        for cells in reader:
            yield start, cells
            start = after + reader.line_num + 1
    except csv.Error:
        raise _Misquoted(
            f"{path}, line {start}: a quotation mark opens a cell and does not close it. Close "
            'it, and write a mark inside a quoted cell twice: "she said ""no""".'
        ) from None


class _Misquoted(UserError):
    pass


def _tsv_rows(
    path: PathLike,
    below: Callable[[], Iterator[str]],
    after: int,
    width: int,
    unquote: Callable[[str], str] | None,
) -> Iterator[NumberedCells]:
    """In many tab-separated files, GLUE's among them, a quotation mark is ordinary text."""
    lines, is_bare = below(), False
    for number, line in enumerate(lines, after + 1):
        cells = line.split("\t") if line else []
        if '"' in line and re.search(r'(^|\t) *"', line):
            if not is_bare and _is_quoted_tsv(path, below, after, width, bool(unquote)):
                yield from _csv_rows(path, itertools.chain([line], lines), "\t", number - 1)
                return
            is_bare = True
            cells = [unquote(cell) if unquote and cell[:1] == '"' else cell for cell in cells]
        yield number, cells


def _is_quoted_tsv(
    path: PathLike, below: Callable[[], Iterator[str]], after: int, width: int, is_speech: bool
) -> bool:
    """Whether all of the file keeps CSV's rules, and its lines are not a table with stray marks."""
    try:
        widths = {len(row) for _, row in _csv_rows(path, below(), "\t", after) if any(row)}
    except _Misquoted:
        return False
    stray = 0
    for number, line in enumerate(below() if width > 1 else (), after + 1):
        cells = line.split("\t")
        if line.strip() and (len(cells) < width or not _is_blank(cells[width:])):
            return not is_speech or widths == {width}
        if not stray and any(cell.startswith('"') and not is_quoted(cell) for cell in cells):
            stray = number
    if stray and widths == {width} and not is_speech:
        notice(
            f"{path}, line {stray}: a quotation mark is read as text. If it opens a cell that "
            "holds tabs and line breaks, save the file as CSV."
        )
    return not (stray or is_speech)


def is_quoted(cell: str) -> bool:
    """Whether a cell could have been put in quotation marks by a spreadsheet."""
    return bool(_QUOTED.fullmatch(cell))


def unquoted(cell: str, *, all_are_quoted: bool) -> str:
    """A cell between tabs. Unless all are quoted, only those with a quotation mark inside are."""
    inside = cell[1:-1]
    is_wrapped = is_quoted(cell) and (all_are_quoted or '"' in inside)
    return inside.replace('""', '"') if is_wrapped else cell


class _SeveralSheets(UserError):
    def __init__(self, path: PathLike, sheets: Mapping[str, Cells]) -> None:
        super().__init__(
            f"{path} has several sheets that may be meant: {', '.join(map(repr, sheets))}. Save "
            "the one to read as a file of its own."
        )
        name = max(sheets, key=lambda name: sum(len(row) for _, row in sheets[name].head))
        self.fullest = sheets[name]._replace(source=f"{path}, sheet {name!r}")


def _sheet(path: PathLike, is_header: Callable[[list[str]], int] | None, candidates: int) -> Cells:
    """The one visible sheet that has the header, or else the only one that is filled."""
    import python_calamine as calamine

    content = io.BytesIO(read_bytes(path))
    size = sum(member.file_size for member in zip_members(path, content))
    require_room(path, size)
    require_expansion(path, size, len(content.getvalue()))
    sheets = {}
    with damage_explained(path):
        workbook = calamine.load_workbook(content)
        for one in workbook.sheets_metadata:
            if one.visible != calamine.SheetVisibleEnum.Visible:
                continue
            if one.typ != calamine.SheetTypeEnum.WorkSheet:
                continue
            sheet = workbook.get_sheet_by_name(one.name, load_merged_cells=False)
            filled = (row for row in _sheet_rows(sheet) if not _is_blank(row[1]))
            if head := list(itertools.islice(filled, candidates)):
                line, header = _find_header(head, is_header)
                rows = itertools.islice(_sheet_rows(sheet), line, None)
                sheets[one.name] = Cells(str(path), "", header, line, head, rows)
    chosen = [name for name, cells in sheets.items() if cells.header] or list(sheets)
    if len(chosen) > 1:
        raise _SeveralSheets(path, {name: sheets[name] for name in chosen})
    return sheets[chosen[0]] if chosen else Cells(str(path), "", [], 0, [], iter(()))


def _sheet_rows(sheet: Any) -> Iterator[NumberedCells]:
    rows = sheet.iter_rows(preserve_errors=True) if sheet.height else ()
    return ((number, list(map(_cell_text, row))) for number, row in enumerate(rows, 1))


def _cell_text(value: Any) -> str:
    """A workbook's cell as in a CSV saved from it."""
    match value:
        case str():
            return value.replace("\r\n", "\n")
        case bool():
            return str(value).upper()
        case int() | float():
            return f"{value:.0f}" if value % 1 == 0 and abs(value) < 1e15 else str(value)
        case datetime.date() | datetime.time() | datetime.timedelta():
            return str(value)
    return value.value  # an error, such as #N/A


# Records: JSON and Parquet.


def read_records(
    path: PathLike, wants: Callable[[str], bool] | None = None, *, limited: bool = True
) -> Iterator[Record]:
    """Streams whole records. Of Parquet's columns, only those that the caller `wants` are read."""
    if table_format(path) == "parquet":
        return _parquet_records(path, wants, limited)
    return _json_records(path, limited)


def _json_records(path: PathLike, limited: bool) -> Iterator[Record]:
    """The objects of JSON Lines, or of one JSON list."""
    blocks = read_blocks(path, limited=limited)
    text = next(blocks, "")
    is_list = bool(re.match(r"\s*\[\s*[{\]]", text))
    between = re.compile(r"[\s,\[\]]*" if is_list else r"[\s,]*")
    line, counted, end, is_all = 1, 0, 0, False
    while True:
        start = gap.end() if (gap := between.match(text, end)) else end
        if is_all and start == len(text):
            if is_list and "]" not in text[end:]:
                raise UserError(f"{path} ends within its JSON list. Download or copy it again.")
            return
        line += text.count("\n", counted, start)
        place, counted = f"{path}, line {line}", start
        try:
            record, after = decode_json_from(place, text, start)
        except json.JSONDecodeError as error:
            is_cut = error.pos > len(text) - 16 or error.msg.startswith("Unterminated")
            if is_all or not is_cut:
                below = text.count("\n", start, error.pos)
                where = f" at line {line + below}" if below else ""
                raise UserError(
                    f"{place} is not JSON ({error.msg.removesuffix(' at')}{where}). Mend or remove "
                    "the record."
                ) from None
            require_line_length(place, len(text) - start)
            # Doubling keeps the time for a long record linear.
            more = list(itertools.islice(blocks, 1 + (len(text) - start) // (1 << 20)))
            text, counted, end, is_all = "".join([text[end:], *more]), start - end, 0, not more
            continue
        require_line_length(place, after - start)
        if not isinstance(record, dict):
            raise UserError(f"{place} is not a JSON object. Give one {{...}} on each line.")
        end = after
        if rows := _rows_of_columns(record):
            yield from ((f"{path}, row {number}", row) for number, row in enumerate(rows, 1))
        else:
            yield place, record


def _rows_of_columns(record: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The rows of a table as pandas' `to_json` writes it by default: {column: {index: cell}}."""
    index = next(iter(record.values()), None)
    if not isinstance(index, dict) or not all(map(str.isdecimal, index)):
        return []
    if not all(
        isinstance(cells, dict) and cells.keys() == index.keys() for cells in record.values()
    ):
        return []
    return [{name: cells[row] for name, cells in record.items()} for row in index]


def _parquet_records(
    path: PathLike, wants: Callable[[str], bool] | None, limited: bool
) -> Iterator[Record]:
    import pyarrow.parquet as pq

    with open_binary(path) as file, damage_explained(path):
        table = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        if limited and table.metadata.num_rows > _MAX_PARQUET_ROWS:
            raise TooLarge(
                f"{path} has more than {_MAX_PARQUET_ROWS:,} rows, which is the limit for a "
                "table. Give a part of it."
            )
        # A column that is not read stays, as None, for the message about a missing one.
        unread = dict.fromkeys(table.schema_arrow.names)
        columns = list(filter(wants, unread)) or list(unread)[:1]
        number = size = 0
        for batch in table.iter_batches(256, columns=columns, use_threads=False):
            require_room(path, size := size + batch.nbytes * limited)
            for record in batch.to_pylist():
                yield f"{path}, row {(number := number + 1)}", unread | record
