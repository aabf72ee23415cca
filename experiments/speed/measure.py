"""The time and peak memory of a command in a fresh process, for every speed benchmark."""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple


class Measured(NamedTuple):
    seconds: float
    peak_bytes: int  # resident, in the largest of the command's processes
    stdout: str
    stderr: str


class Failed(Exception):
    """A command that did not succeed. The message ends with its last words."""


def cores() -> int:
    """How many cores this process may use. `taskset` limits a whole benchmark."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def measure(
    command: Sequence[object], *, cwd: Path | None = None, env: Mapping[str, str] | None = None
) -> Measured:
    """Runs a command to its end, with no compiled program at hand unless `env` names a folder."""
    arguments = [str(argument) for argument in command]
    with tempfile.NamedTemporaryFile("r") as report:
        # A child's peak starts at its parent's size, so a small go-between starts the command.
        done = subprocess.run(
            [sys.executable, "-I", "-S", os.path.abspath(__file__), report.name, *arguments],
            cwd=cwd,
            env={**os.environ, "JAX_COMPILATION_CACHE_DIR": "", **(env or {})},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
        )
        if done.returncode:
            raise Failed(
                f"{' '.join(arguments)} ended with status {done.returncode}: {done.stderr[-1000:]}"
            )
        seconds, peak_bytes = json.load(report)
    return Measured(seconds, peak_bytes, done.stdout, done.stderr)


def markdown_row(cells: Iterable[object]) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def markdown_table(header: Sequence[str], rows: Iterable[Iterable[object]]) -> str:
    return "\n".join(map(markdown_row, [header, ["---"] * len(header), *rows]))


def _go_between(report: str, *command: str) -> int:
    started = time.perf_counter()
    status = subprocess.call(command)
    seconds = time.perf_counter() - started
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    Path(report).write_text(json.dumps([seconds, peak * (1 if sys.platform == "darwin" else 1024)]))
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(_go_between(*sys.argv[1:]))
