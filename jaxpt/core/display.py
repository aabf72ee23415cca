"""Users' text and rows of values, made safe for a terminal or a spreadsheet."""

import csv
import io
import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

# Terminal controls but for tab and newline, overrides of direction, and halves of characters.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_FORMULA = re.compile(r"\s*[=+@-]")
_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?")

Rows = Iterable[Sequence[Any]]


def printable(text: str) -> str:
    """Text from a user's file, with its control characters spelt out."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


def readable(value: Any) -> str:
    """A cell of a table that people read."""
    if value is None:
        return "-"
    if isinstance(value, float):
        return f"{value:.4f}"
    return f"{value:,}" if type(value) is int else printable(str(value))


def aligned(rows: Rows) -> list[str]:
    """Lines of aligned columns, never cut or wrapped."""
    from rich.cells import cell_len

    lines = [[readable(value) for value in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    return [
        "  ".join(c + " " * (w - cell_len(c)) for c, w in zip(line, widths, strict=True)).rstrip()
        for line in lines
    ]


def readable_json(value: Any) -> str:
    """Readable in any script, with what could move a terminal or break a line escaped."""
    text = json.dumps(value, ensure_ascii=False)
    return text if text.isprintable() else json.dumps(value)


def spreadsheet_cell(value: Any) -> str:
    """One line of text that no spreadsheet runs as a formula."""
    if not isinstance(value, str):
        return "" if value is None else readable_json(value)
    text = printable(re.sub(r"[\t\n]", " ", value))
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def csv_line(row: Iterable[Any]) -> str:
    text = io.StringIO()
    # Every cell is quoted, because some spreadsheets would also split it at a semicolon.
    csv.writer(text, lineterminator="\n", quoting=csv.QUOTE_ALL).writerow(
        map(spreadsheet_cell, row)
    )
    return text.getvalue()
