"""Grouping sequences of unequal length into a few shapes, so that little is compiled or padded."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

_SHORTEST = 16
# Another shape is compiled only if it saves this fraction of the positions, and this many.
_MIN_SAVED_FRACTION, _MIN_SAVED_POSITIONS = 0.03, 4096


def power_of_two(at_least: float) -> int:
    return 1 << (max(math.ceil(at_least), 1) - 1).bit_length()


def bucket(size: int, smallest: int = _SHORTEST) -> int:
    """Rounds a size up to the next of 16, 24, 32, 48, 64, ..., so at most a third is padding."""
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
        max_rows = max(tokens // length, 1)
        group = order[start : start + max_rows]
        yield group, (min(bucket(len(group), smallest=1), max_rows), length)
        start += len(group)


def padded(rows: Sequence[Sequence[int] | np.ndarray], shape: tuple[int, int]) -> np.ndarray:
    """The rows as an int32 array of this shape, padded with zeros."""
    array = np.zeros(shape, np.int32)
    for index, row in enumerate(rows):
        array[index, : len(row)] = row
    return array


def padded_lengths(
    lengths: Sequence[int] | np.ndarray, rows: int, most: int, longest: int, multiple: int = 8
) -> np.ndarray:
    """The length to pad each example to: at most `most` values, those with the least padding."""
    rounded = np.minimum(-(-np.maximum(lengths, 1) // multiple) * multiple, longest)
    sizes, batches = np.unique(np.sort(rounded)[::-1][::rows], return_counts=True)
    up_to = np.cumsum(batches) * rows
    # Per size: the fewest positions that hold all batches up to it, and the sizes that do so.
    plans = [(size * count, [size]) for size, count in zip(sizes, up_to, strict=True)]
    for _ in range(min(most, len(sizes)) - 1):
        finer = [
            min(
                [plans[last]]
                + [
                    (cost + size * (up_to[last] - up_to[before]), [*chosen, size])
                    for before, (cost, chosen) in enumerate(plans[:last])
                ]
            )
            for last, size in enumerate(sizes)
        ]
        saved = plans[-1][0] - finer[-1][0]
        if saved < max(_MIN_SAVED_FRACTION * plans[-1][0], _MIN_SAVED_POSITIONS):
            break
        plans = finer
    chosen = np.array(plans[-1][1])
    return chosen[np.searchsorted(chosen, rounded)]
