"""Batches as a function of the seed and the step: the contract, the order, and language models'.

Presets import this module, so it imports nothing heavy.
"""

import abc
import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxpt.utils.errors import UserError

if TYPE_CHECKING:
    from jaxpt.data.store import TokenStore

Batch = Mapping[str, Any]  # arrays whose first axis is the example

_ROUNDS = 6  # of the Feistel network
_FEW = 16  # indices, which Python permutes faster than NumPy does
_UINT64 = 2**64 - 1
_STAGES = 8  # of a ramp; every batch size is a program to compile
_PERIOD = 100_000  # a mixture's weights are rounded to one in so many


class Dataset(abc.ABC):
    """Batches as a function of the seed and the step, so that resuming needs no iterator.

    A subclass sets `examples`, the number in one epoch. With `prefetch = True`, its batches are
    made a few steps ahead, on one other thread, and never during validation.
    """

    examples: int  # in one epoch
    valid_bytes: int | None = None  # the size of the text that `validation` scores, if it is known
    prefetch: bool = False

    def __init__(self, config: Any) -> None:
        self.config = config

    def batch_size(self, step: int) -> int:
        """The examples in the global batch. It may change with the step, as may shapes."""
        return self.config.train.batch_size

    def steps_for(self, epochs: float) -> int:
        """The number of steps in so many epochs."""
        return int(np.ceil(epochs * self.examples / self.config.train.batch_size))

    @abc.abstractmethod
    def batch(self, step: int, rows: range) -> Batch:
        """This host's rows of the global batch of a step, counted from 0."""

    def tokens(self, batch: Batch) -> int:
        """The number of tokens in a batch, for the speed in the log."""
        return max(np.size(array) for array in batch.values())

    def validation(self) -> Iterable[Batch]:
        """Whole batches of held-out data, the same on every host."""
        return ()


def permute(indices: np.ndarray, size: int, *seed: int) -> np.ndarray:
    """Where a seeded permutation of `range(size)` sends each index.

    A Feistel network permutes the next power of four, and is applied again to what lands outside.
    """
    half = max(((size - 1).bit_length() + 1) // 2, 1)
    mask = (1 << half) - 1
    round_keys = np.random.SeedSequence(seed).generate_state(_ROUNDS, np.uint64).tolist()

    def network(values: Any) -> Any:  # of an array or of one number
        left, right = values >> half, values & mask
        for key in round_keys:
            mixed = (right + key) * 0x9E3779B97F4A7C15 & _UINT64
            mixed = (mixed ^ (mixed >> 29)) * 0xBF58476D1CE4E5B9
            left, right = right, left ^ (mixed >> 32) & mask
        return left << half | right

    result = np.array(indices, np.uint64, ndmin=1)
    pending = np.arange(result.size)
    while len(pending) > _FEW:
        result.flat[pending] = values = network(result.flat[pending])
        pending = pending[values >= size]
    for index in pending:
        value = network(int(result.flat[index]))
        while value >= size:
            value = network(value)
        result.flat[index] = value
    return result.astype(np.int64)


def shuffled_examples(positions: np.ndarray, size: int, seed: int) -> np.ndarray:
    """The examples at some positions of an endless stream of epochs, each in a new order."""
    epochs, places = np.divmod(positions, size)
    examples = np.empty_like(places)
    for epoch in np.unique(epochs):
        examples[epochs == epoch] = permute(places[epochs == epoch], size, seed, 1 + int(epoch))
    return examples


@dataclasses.dataclass(frozen=True)
class BatchRamp:
    """From `first` examples to `full` over `steps`, in stages that are multiples of `first`."""

    first: int
    full: int
    steps: int

    def _stages(self) -> list[tuple[range, int]]:
        first, stages = min(self.first, self.full), []
        for stage in range(_STAGES):
            steps = range(self.steps * stage // _STAGES, self.steps * (stage + 1) // _STAGES)
            size = first + (self.full - first) * stage // _STAGES
            stages.append((steps, size - size % first))
        return stages

    def size(self, step: int) -> int:
        return next((size for steps, size in self._stages() if step in steps), self.full)

    def examples_before(self, step: int) -> int:
        early = sum(len(steps[: max(step - steps.start, 0)]) * n for steps, n in self._stages())
        return early + max(step - self.steps, 0) * self.full

    def steps_for(self, examples: float) -> int:
        """The fewest steps that take so many examples."""
        for steps, size in self._stages():
            if examples <= len(steps) * size:
                return steps.start - int(-examples // size)
            examples -= len(steps) * size
        return self.steps - int(-examples // self.full)


def seeded_fraction(config: Any) -> float:
    """The fraction that a dataset holds out itself. By content, its text comes already split."""
    data = config.data
    return data.valid_share if data.hold_out == "by_seed" and not data.valid else 0.0


class Windows(Dataset):
    """Batches of `inputs`, `targets` and `mask`, each (examples, `data.length`)."""

    prefetch = True

    def __init__(self, config: Any, train: "TokenStore", valid: "TokenStore | None") -> None:
        super().__init__(config)
        self._train, self._valid, self._length = train, valid, config.data.length
        self._windows = self._window_count(train)
        self._held_out = 0
        if fraction := seeded_fraction(config):
            wanted = max(round(fraction * self._windows), 1)
            self._held_out = min(wanted, config.data.valid_limit, self._windows - 1)
        self.examples = self._windows - self._held_out

    def _window_count(self, store: "TokenStore") -> int:
        if len(store) < 2:
            raise UserError("The text has fewer than two tokens. Give a longer one.")
        return -(-(len(store) - 1) // self._length)

    def _split_order(self, places: np.ndarray) -> np.ndarray:
        """The windows in a seeded order whose first few are held out."""
        return permute(places, self._windows, self.config.seed, 0)

    def _read(self, store: "TokenStore", windows: np.ndarray, rows: int) -> Batch:
        starts, counts = np.zeros((2, rows), np.int64)
        starts[: len(windows)] = windows * self._length
        counts[: len(windows)] = np.minimum(len(store) - windows * self._length, self._length + 1)
        tokens = store.read_rows(starts, counts, self._length + 1)
        mask = np.arange(1, self._length + 1) < counts[:, None]
        return {"inputs": tokens[:, :-1], "targets": tokens[:, 1:], "mask": mask}

    def batch(self, step: int, rows: range) -> Batch:
        return self.at(step * self.batch_size(step) + np.asarray(rows))

    def at(self, positions: np.ndarray) -> Batch:
        """The windows at some positions of the endless stream of epochs."""
        places = self._held_out + shuffled_examples(positions, self.examples, self.config.seed)
        return self._read(self._train, self._split_order(places), len(places))

    def tokens(self, batch: Batch) -> int:
        return int(batch["mask"].sum())

    def validation(self) -> Iterator[Batch]:
        if self._valid is None:
            store, windows = self._train, self._split_order(np.arange(self._held_out))
        else:
            store = self._valid
            windows = np.arange(self._window_count(store))
            if self.config.data.hold_out == "by_seed":
                windows = windows[: self.config.data.valid_limit]
        rows = self.config.train.batch_size
        for start in range(0, len(windows), rows):
            yield self._read(store, windows[start : start + rows], rows)


class Mixture(Dataset):
    """The corpora take turns in an even pattern. Each goes through epochs of its own."""

    prefetch = True

    def __init__(
        self,
        config: Any,
        parts: Sequence[Windows],
        weights: Sequence[float],
        ramp: BatchRamp,
    ) -> None:
        super().__init__(config)
        self._parts, self._ramp = parts, ramp
        self.examples = sum(part.examples for part in parts)
        self._turns = np.ceil(np.divide(weights, sum(weights)) * _PERIOD).astype(np.int64)
        owners = np.repeat(np.arange(len(parts)), self._turns)
        ranks = np.concatenate([np.arange(turns) for turns in self._turns])
        order = np.argsort((ranks + 0.5) / self._turns[owners], kind="stable")
        self._owners, self._ranks = owners[order], ranks[order]

    def batch_size(self, step: int) -> int:
        return self._ramp.size(step)

    def steps_for(self, epochs: float) -> int:
        return self._ramp.steps_for(epochs * self.examples)

    def batch(self, step: int, rows: range) -> Batch:
        positions = self._ramp.examples_before(step) + np.asarray(rows)
        periods, places = np.divmod(positions, len(self._owners))
        owners = self._owners[places]
        own_positions = periods * self._turns[owners] + self._ranks[places]
        found = [self._parts[i].at(own_positions[owners == i]) for i in np.unique(owners)]
        back = np.argsort(np.argsort(owners, kind="stable"))
        return {name: np.concatenate([one[name] for one in found])[back] for name in found[0]}

    def tokens(self, batch: Batch) -> int:
        return self._parts[0].tokens(batch)

    def validation(self) -> Iterator[Batch]:
        parts = self._parts if seeded_fraction(self.config) else self._parts[:1]
        return itertools.chain.from_iterable(part.validation() for part in parts)
