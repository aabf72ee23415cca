"""Which sequences share a row, so that batches have one shape and next to no padding."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxpt.utils.padding import power_of_two
from jaxpt.utils.spool import in_groups

Rows = list[list[int]]  # per row, the indices of its sequences

_CANDIDATES = 128  # the sequences that a row chooses from
_WIDTH_STEP = 8
_MIN_WIDTH, _USUAL_WIDTH = 16, 128
_ATTENTION_WIDTH = 1024  # about where attention costs as much as the rest of a layer
_USUAL_DEVICES, _COST_OF_A_SPARE_ROW = 8, 0.1
_SPARE_SLOTS, _MAX_SLOTS = 1.25, 32
_WORTH_COMPILING = 1.5  # a shape that is so many times cheaper than every compiled one


class Shape(NamedTuple):
    rows: int
    slots: int  # the most sequences in a row
    width: int  # the positions in a row


def filled_rows(lengths: Sequence[int], width: int, slots: int) -> Iterator[list[int]]:
    """Each row has the longest waiting sequence, and those that leave the least room beside it."""
    rest, waiting = iter(range(len(lengths))), list[int]()
    while waiting := [*waiting, *itertools.islice(rest, _CANDIDATES - len(waiting))]:
        first, *others = sorted(waiting, key=lengths.__getitem__, reverse=True)
        chosen = _fullest([lengths[index] for index in others], width - lengths[first])
        row = [first, *(others[place] for place in chosen)][:slots]
        waiting = [index for index in others if index not in row]
        yield row


def _fullest(sizes: Sequence[int], room: int) -> list[int]:
    """Subset sum: the places of the sizes whose total is nearest to `room` from below."""
    totals, fitting = [1], (2 << room) - 1  # bit t of totals[n]: some of the first n sum to t
    for size in sizes:
        if totals[-1] >> room:
            break
        totals.append((totals[-1] | totals[-1] << size) & fitting)
    total, chosen = totals[-1].bit_length() - 1, []
    for place in reversed(range(len(totals) - 1)):
        if not totals[place] >> total & 1:
            chosen.append(place)
            total -= sizes[place]
    return chosen[::-1]


def _cost(rows: float, width: int) -> float:
    return rows * width * (1 + width / _ATTENTION_WIDTH)


def cheapest_rows(lengths: np.ndarray, max_width: int) -> tuple[Rows, int]:
    """The rows, and their width, that hold these sequences at the least cost."""
    order = np.random.default_rng(0).permutation(len(lengths))  # candidates should be of all sizes
    shuffled, longest = lengths[order].tolist(), max(int(lengths.max()), 1)
    steps = range(longest + -longest % _WIDTH_STEP, longest + _USUAL_WIDTH, _WIDTH_STEP)
    widths = sorted({min(width, max_width) for width in steps})
    plans = [(list(filled_rows(shuffled, width, len(lengths))), width) for width in widths]

    def cost(plan: tuple[Rows, int]) -> float:
        """The devices must not decide, but rows that divide among eight of them are preferred."""
        rows, width = len(plan[0]), plan[1]
        return _cost(rows + _COST_OF_A_SPARE_ROW * (-rows % _USUAL_DEVICES), width)

    rows, width = min(plans, key=cost)
    return [order[row].tolist() for row in rows], width


class Packer:
    """Packs a model's inputs for inference. Later calls keep a shape for as long as it serves."""

    def __init__(self) -> None:
        self._used: list[Shape] = []

    def batches(
        self, lengths: Sequence[int], max_width: int, positions: int
    ) -> Iterator[tuple[Rows, Shape]]:
        """Batches of one shape, with about `positions` in each if there are that many."""
        if lengths:
            shape = self._shape_for(lengths, max_width, positions)
            rows = filled_rows(lengths, shape.width, shape.slots)
            for batch in in_groups(rows, shape.rows):
                yield batch, shape

    def _shape_for(self, lengths: Sequence[int], max_width: int, positions: int) -> Shape:
        count, total, longest = len(lengths), max(sum(lengths), 1), max(lengths)

        def cost(shape: Shape) -> float:
            batches = math.ceil(max(total / shape.width, count / shape.slots) / shape.rows)
            return _cost(batches * shape.rows, shape.width)

        width = min(power_of_two(max(longest, min(total, _USUAL_WIDTH), _MIN_WIDTH)), max_width)
        slots = power_of_two(min(_SPARE_SLOTS * width * count / total, count, _MAX_SLOTS))
        rows = min(power_of_two(max(total / width, count / slots)), max(positions // width, 1))
        best = Shape(rows, slots, width)
        for shape in self._used:
            if shape.width >= longest and cost(shape) <= _WORTH_COMPILING * cost(best):
                return shape
        self._used.append(best)
        return best


def occupied(rows: Rows, shape: Shape) -> np.ndarray:
    """(rows, slots): true where there is a sequence."""
    counts = np.zeros(shape.rows, int)
    counts[: len(rows)] = [len(row) for row in rows]
    return np.arange(shape.slots) < counts[:, None]


def spread(flat: np.ndarray, where: np.ndarray) -> np.ndarray:
    """(n, ...) as (*where.shape, ...): in order at the n true places, and zeros elsewhere."""
    if where.all():
        return flat.reshape(*where.shape, *flat.shape[1:])
    spaced = np.zeros((*where.shape, *flat.shape[1:]), flat.dtype)
    spaced[where] = flat
    return spaced
