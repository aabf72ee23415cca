"""Console output: notices and progress on standard error, and safe formatting of users' text.

Progress is a bar on a terminal, and plain lines elsewhere.
"""

import contextlib
import csv
import datetime
import functools
import io
import json
import os
import re
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

_SECONDS_BETWEEN_LINES = 10
_SECONDS_BETWEEN_TICKS = 1

# Terminal controls but for tab and newline, overrides of direction, and halves of characters.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_FORMULA = re.compile(r"\s*[=+@-]")
_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?")

Rows = Iterable[Sequence[Any]]


def notice(message: str) -> None:
    # A run must save even if its signal has ended the `tee` that reads this, or that disk is full.
    try:
        # In one write, or two workers' lines would run into each other.
        print(f"{message}\n", end="", file=sys.stderr, flush=True)
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())


@functools.cache
def notice_once(message: str) -> None:
    """For what is found again whenever a run opens its data."""
    notice(message)


def warn(message: str) -> None:
    notice(f"warning: {message}")


class Progress:
    """How far a long step has come."""

    def __init__(self, total: float | None, done: float, show: Callable[["Progress"], None]):
        self.total = total
        self.done = done
        self.detail = ""
        self._started = time.monotonic()
        self._show = show
        self._first: tuple[float, float] | None = None  # when it first advanced, and to where

    def advance(self, amount: float = 1, detail: str | None = None) -> None:
        self.done += amount
        self._first = self._first or (time.monotonic(), self.done)
        if detail is not None:
            self.detail = detail
        self._show(self)

    def tick(self, over: threading.Event) -> None:
        """Shows the time passing, for as long as there is nothing to count."""
        while not over.wait(_SECONDS_BETWEEN_TICKS) and not self._first:
            self._show(self)

    def status(self) -> str:
        if not self._first:
            return f"{_clock(time.monotonic() - self._started)} so far"
        parts = [f"{self.done / self.total:.0%}" if self.total else f"{self.done:,.0f}"]
        if self.detail:
            parts.append(self.detail)
        since, done_then = self._first  # the time before that went to compiling
        if self.total and done_then < self.done < self.total:
            pace = (time.monotonic() - since) / (self.done - done_then)
            parts.append(f"{_clock(pace * (self.total - self.done))} left")
        return "  ".join(parts)


def _clock(seconds: float) -> datetime.timedelta:
    return datetime.timedelta(seconds=round(seconds))


@contextlib.contextmanager
def progress(description: str, total: float | None = None, done: float = 0) -> Iterator[Progress]:
    """Shows the progress of a step. A step that is over quickly leaves no trace.

    Until it first advances, as while it compiles, or if it cannot count its work, it shows a clock.
    """
    can_draw = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
    with (_bar if can_draw else _lines)(description) as show:
        state, over = Progress(total, done, show), threading.Event()
        ticking = threading.Thread(target=state.tick, args=(over,), daemon=True)
        ticking.start()
        try:
            yield state
        finally:
            over.set()
            ticking.join()


@contextlib.contextmanager
def _lines(description: str) -> Iterator[Callable[[Progress], None]]:
    shown = time.monotonic()

    def show(state: Progress) -> None:
        nonlocal shown
        if time.monotonic() - shown >= _SECONDS_BETWEEN_LINES:
            shown = time.monotonic()
            notice(f"{description}: {state.status()}")

    yield show


@functools.cache
def _bars() -> Any:
    """One display for all steps, so that a step within another gets a row of its own."""
    import rich.progress

    return rich.progress.Progress(
        rich.progress.TextColumn("{task.description}", markup=False),
        rich.progress.BarColumn(),
        rich.progress.TextColumn("{task.fields[status]}", markup=False),
        console=rich.console.Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        refresh_per_second=4,
    )


@contextlib.contextmanager
def _bar(description: str) -> Iterator[Callable[[Progress], None]]:
    bars = _bars()
    task = bars.add_task(description, total=None, status="")
    try:
        bars.start()
        yield lambda state: bars.update(
            task, total=state.total, completed=state.done, status=state.status()
        )
    finally:
        bars.remove_task(task)
        if not bars.tasks:
            bars.stop()


# Text for terminals, JSON and spreadsheets.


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
