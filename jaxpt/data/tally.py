"""Sums by key, over more keys than memory holds: sorted runs on disk, merged a block at a time."""

import pathlib
import tempfile
from collections.abc import Iterable, Iterator
from typing import IO, NamedTuple

import numpy as np

from jaxpt.data.store import map_in_threads

_RUNS_PER_MERGE = 32
_ENTRIES_PER_READ = 1 << 14  # from each run, so a merge holds about half a million
_ENTRY = np.dtype([("key", np.int64), ("sum", np.float64)])


class Tally(NamedTuple):
    keys: np.ndarray  # int64, strictly rising
    sums: np.ndarray  # float64


def sum_sorted(keys: np.ndarray, weights: np.ndarray) -> Tally:
    """Adds up the weights of equal keys, which must be sorted."""
    is_first = np.ones(len(keys), bool)
    np.not_equal(keys[1:], keys[:-1], out=is_first[1:])
    starts = np.flatnonzero(is_first)
    return Tally(keys[starts], np.add.reduceat(weights, starts, dtype=np.float64))


def total(tallies: Iterable[Tally], scratch: pathlib.Path) -> Iterator[Tally]:
    """The sum of the tallies, in blocks of rising keys. Spills to nameless files in `scratch`."""
    levels: list[list[IO[bytes]]] = [[]]
    try:
        for tally in tallies:
            levels[0].append(_write_run([tally], scratch))
            for level, runs in enumerate(levels):
                if len(runs) == _RUNS_PER_MERGE:
                    if runs is levels[-1]:
                        levels.append([])
                    levels[level + 1].append(_write_run(_merge(runs), scratch))
                    while runs:
                        runs.pop().close()
        yield from _merge([run for runs in levels for run in runs])
    finally:
        for runs in levels:
            for run in runs:
                run.close()


def _write_run(tallies: Iterable[Tally], scratch: pathlib.Path) -> IO[bytes]:
    run = tempfile.TemporaryFile(dir=scratch)  # noqa: SIM115
    for tally in tallies:
        run.write(np.rec.fromarrays(tally, _ENTRY).data)
    run.seek(0)
    return run


def _merge(runs: list[IO[bytes]]) -> Iterator[Tally]:
    def add_up(heads: list[np.ndarray]) -> Tally:
        keys, sums = (np.concatenate([head[field] for head in heads]) for field in ("key", "sum"))
        order = np.argsort(keys, kind="stable")  # a merge sort, which finds the runs
        return sum_sorted(keys[order], sums[order])

    return map_in_threads(add_up, _heads(runs))


def _heads(runs: list[IO[bytes]]) -> Iterator[list[np.ndarray]]:
    """Each run's next entries, up to a key that all unfinished runs have been read past."""
    while True:
        blocks = [
            np.frombuffer(run.read(_ENTRIES_PER_READ * _ENTRY.itemsize), _ENTRY) for run in runs
        ]
        if not any(map(len, blocks)):
            return
        limit = min(
            (block["key"][-1] for block in blocks if len(block) == _ENTRIES_PER_READ),
            default=np.iinfo(np.int64).max,
        )
        heads = [block[: np.searchsorted(block["key"], limit, "right")] for block in blocks]
        for run, block, head in zip(runs, blocks, heads, strict=True):
            run.seek(head.nbytes - block.nbytes, 1)
        yield heads
