"""Sequences that take no memory: their items wait in a temporary file, or are made on demand."""

import array
import functools
import itertools
import os
import pickle
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from jaxpt.utils.files import filling_temporary_folder

Item = TypeVar("Item")

_MAX_IN_MEMORY = 8192


class Lazy(Sequence[Item]):
    """Item i is `get(indices[i])`."""

    def __init__(self, get: Callable[[int], Item], indices: range | np.ndarray) -> None:
        self._get, self._indices = get, indices

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: Any) -> Any:
        chosen = self._indices[index]
        return Lazy(self._get, chosen) if isinstance(index, slice) else self._get(int(chosen))

    def __iter__(self) -> Iterator[Item]:
        return map(self._get, map(int, self._indices))


def selected(items: Sequence[Item], indices: np.ndarray) -> Sequence[Item]:
    return Lazy(items.__getitem__, indices)


def in_groups(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    """`itertools.batched`, which Python 3.11 lacks."""
    rest = iter(items)
    while group := list(itertools.islice(rest, size)):
        yield group


def spooled(items: Iterable[Item], block: int = 256) -> Sequence[Item]:
    """All of the items, in a file if they are many. `block` of them are read at a time.

    The file has no name, so only this process reads what it pickled, and nothing is left behind.
    """
    rest = iter(items)
    first = list(itertools.islice(rest, _MAX_IN_MEMORY + 1))
    if len(first) <= _MAX_IN_MEMORY:
        return first
    rest, count, offsets = itertools.chain(first, rest), 0, array.array("q", [0])
    with filling_temporary_folder():
        file = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the result)

        @functools.lru_cache(maxsize=4)  # a few iterators may be under way
        def load(number: int) -> list[Item]:
            start, stop = offsets[number], offsets[number + 1]
            return pickle.loads(os.pread(file.fileno(), stop - start, start))

        weakref.finalize(load, file.close)
        for group in in_groups(rest, block):
            offsets.append(offsets[-1] + file.write(pickle.dumps(group, pickle.HIGHEST_PROTOCOL)))
            count += len(group)
        file.flush()
    return Lazy(lambda index: load(index // block)[index % block], range(count))
