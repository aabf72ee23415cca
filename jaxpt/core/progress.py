"""Notices and progress, on standard error: a bar on a terminal, and plain lines elsewhere."""

import contextlib
import datetime
import os
import sys
import time
from collections.abc import Callable, Iterator

_SECONDS_BETWEEN_LINES = 10


def notice(message: str) -> None:
    # The signal that stops a run may also end the `tee` that reads this, and the run must save.
    try:
        print(message, file=sys.stderr, flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())


def warn(message: str) -> None:
    notice(f"warning: {message}")


class Progress:
    """How far a long step has come."""

    def __init__(self, total: float | None, done: float, show: Callable[["Progress"], None]):
        self.total = total
        self.done = done
        self.detail = ""
        self._done_at_start = done
        self._started = time.monotonic()
        self._show = show

    def advance(self, amount: float = 1, detail: str | None = None) -> None:
        self.done += amount
        if detail is not None:
            self.detail = detail
        self._show(self)

    def status(self) -> str:
        parts = [f"{self.done / self.total:.0%}" if self.total else f"{self.done:,.0f}"]
        if self.detail:
            parts.append(self.detail)
        if self.total and self._done_at_start < self.done < self.total:
            pace = (time.monotonic() - self._started) / (self.done - self._done_at_start)
            parts.append(
                f"{datetime.timedelta(seconds=round(pace * (self.total - self.done)))} left"
            )
        return "  ".join(parts)


@contextlib.contextmanager
def progress(description: str, total: float | None = None, done: float = 0) -> Iterator[Progress]:
    """Shows the progress of a step. A step that is over quickly leaves no trace."""
    display = _bar if sys.stderr.isatty() else _lines
    with display(description) as show:
        yield Progress(total, done, show)


@contextlib.contextmanager
def _lines(description: str) -> Iterator[Callable[[Progress], None]]:
    shown = time.monotonic()

    def show(state: Progress) -> None:
        nonlocal shown
        if time.monotonic() - shown >= _SECONDS_BETWEEN_LINES:
            shown = time.monotonic()
            notice(f"{description}: {state.status()}")

    yield show


@contextlib.contextmanager
def _bar(description: str) -> Iterator[Callable[[Progress], None]]:
    import rich.progress

    with rich.progress.Progress(
        rich.progress.TextColumn("{task.description}", markup=False),
        rich.progress.BarColumn(),
        rich.progress.TextColumn("{task.fields[status]}", markup=False),
        console=rich.console.Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        refresh_per_second=4,
    ) as bar:
        task = bar.add_task(description, total=None, status="")
        yield lambda state: bar.update(
            task, total=state.total, completed=state.done, status=state.status()
        )
