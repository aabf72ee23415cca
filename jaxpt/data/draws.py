"""Random numbers for all the rows of a batch at once.

Each row has a stream of its own, so what it draws does not depend on the rows beside it.
"""

import abc
from collections.abc import Sequence

import numpy as np

_GAMMA = np.uint64(0x9E3779B97F4A7C15)


class Draws(abc.ABC):
    """Results are (rows, width). Only a row's first `counts` are drawn; the rest are arbitrary."""

    @abc.abstractmethod
    def __init__(self, seed: Sequence[int], rows: range | np.ndarray) -> None: ...

    @abc.abstractmethod
    def uniform(self, counts: np.ndarray | int, width: int) -> np.ndarray:
        """Floats in [0, 1)."""

    @abc.abstractmethod
    def integers(self, high: np.ndarray | int, counts: np.ndarray | int, width: int) -> np.ndarray:
        """Integers from 0 to below `high`, which may differ by row."""

    @abc.abstractmethod
    def shuffled(self, mask: np.ndarray) -> np.ndarray:
        """Each row's columns, with those where `mask` is true first, in a random order."""

    def chance(self, probability: float) -> np.ndarray:
        """One boolean a row."""
        return self.uniform(1, 1)[:, 0] < probability

    def below(self, high: np.ndarray | int, where: np.ndarray | int = 1) -> np.ndarray:
        """One integer a row."""
        return self.integers(high, where, 1)[:, 0]


def _mix(bits: np.ndarray) -> np.ndarray:
    bits = (bits ^ (bits >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> 27)) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> 31)


class SplitMix64(Draws):
    """A draw is a hash of a counter (Steele et al., 2014), so no row or draw waits for another."""

    def __init__(self, seed: Sequence[int], rows: range | np.ndarray) -> None:
        key = np.random.SeedSequence(seed).generate_state(1, np.uint64)
        self._counters = _mix(key + _GAMMA * np.array(rows, np.uint64))

    def _bits(self, counts: np.ndarray | int, width: int) -> np.ndarray:
        counters = self._counters[:, None] + _GAMMA * np.arange(1, width + 1, dtype=np.uint64)
        self._counters += _GAMMA * np.array(counts, np.uint64, ndmin=1)
        return _mix(counters)

    def uniform(self, counts: np.ndarray | int, width: int) -> np.ndarray:
        return (self._bits(counts, width) >> 11) * 2.0**-53

    def integers(self, high: np.ndarray | int, counts: np.ndarray | int, width: int) -> np.ndarray:
        return (self.uniform(counts, width) * np.reshape(high, (-1, 1))).astype(np.int64)

    def shuffled(self, mask: np.ndarray) -> np.ndarray:
        width = mask.shape[1]
        ranks = np.where(mask, (self._bits(width, width) >> 34).view(np.int64), 1 << 30)
        # With the column in a key's low bits, ties fall the same way on every processor.
        return np.sort(ranks << 32 | np.arange(width)) & 0xFFFFFFFF


class Pcg64(Draws):
    """A NumPy generator for each row, which costs a Python call for each row and draw."""

    def __init__(self, seed: Sequence[int], rows: range | np.ndarray) -> None:
        self._generators = [np.random.default_rng([*seed, row]) for row in rows]

    def _per_row(self, values: np.ndarray | int) -> list[int]:
        return np.broadcast_to(values, len(self._generators)).astype(int).tolist()

    def uniform(self, counts: np.ndarray | int, width: int) -> np.ndarray:
        drawn = np.zeros((len(self._generators), width))
        for row, count in enumerate(self._per_row(counts)):
            drawn[row, :count] = self._generators[row].random(count)
        return drawn

    def integers(self, high: np.ndarray | int, counts: np.ndarray | int, width: int) -> np.ndarray:
        drawn, highs = np.zeros((len(self._generators), width), np.int64), self._per_row(high)
        for row, count in enumerate(self._per_row(counts)):
            if count:
                drawn[row, :count] = self._generators[row].integers(highs[row], size=count)
        return drawn

    def shuffled(self, mask: np.ndarray) -> np.ndarray:
        columns = np.argsort(~mask, kind="stable")
        for row, count in enumerate(mask.sum(1)):
            self._generators[row].shuffle(columns[row, :count])
        return columns


GENERATORS: dict[str, type[Draws]] = {"splitmix64": SplitMix64, "pcg64": Pcg64}
