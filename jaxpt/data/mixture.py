"""Language-model batches from several corpora, each seen as often as its weight says."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
from ml_collections import ConfigDict

from jaxpt.core.method import Batch, Dataset
from jaxpt.data.ramp import BatchRamp
from jaxpt.data.windows import Windows

_PERIOD = 100_000  # shares are rounded to one in so many


class Mixture(Dataset):
    """The corpora take turns in an even pattern. Each goes through epochs of its own."""

    def __init__(
        self,
        config: ConfigDict,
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
        """`data.valid`, or else what each corpus holds out."""
        parts = self._parts[:1] if self.config.data.valid else self._parts
        return itertools.chain.from_iterable(part.validation() for part in parts)
