"""Grouping sequences of unequal length into a few shapes, so that little is compiled or padded."""

from collections.abc import Iterator, Sequence

import numpy as np

_SHORTEST = 16


def bucket(size: int, smallest: int = _SHORTEST) -> int:
    """The next of 16, 24, 32, 48, 64, ...: at most a third of it is padding."""
    power = max(1 << (size - 1).bit_length(), smallest)
    return power * 3 // 4 if smallest <= power * 3 // 4 >= size else power


def by_length(
    lengths: Sequence[int], longest: int, tokens: int
) -> Iterator[tuple[list[int], tuple[int, int]]]:
    """Groups of indices, longest first, each with a (rows, length) shape of about `tokens`."""
    order = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    start = 0
    while start < len(order):
        length = min(bucket(lengths[order[start]]), longest)
        most_rows = max(tokens // length, 1)
        group = order[start : start + most_rows]
        yield group, (min(bucket(len(group), smallest=1), most_rows), length)
        start += len(group)


def padded(rows: Sequence[Sequence[int]], shape: tuple[int, int]) -> np.ndarray:
    array = np.zeros(shape, np.int32)
    for index, row in enumerate(rows):
        array[index, : len(row)] = row
    return array
