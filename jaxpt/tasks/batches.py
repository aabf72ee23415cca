"""A task's examples in batches of a few lengths, which are chosen to suit the data."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxpt.encoder import Packed, pad
from jaxpt.method import Batch, Dataset
from jaxpt.tasks.configs import TaskConfig
from jaxpt.utils.padding import bucket, padded_lengths

_INFERENCE_ROWS = 32


@dataclasses.dataclass(frozen=True)
class Example:
    inputs: tuple[Packed, ...]  # one, or one per choice
    targets: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # see `collate`

    @property
    def length(self) -> int:
        return max(packed.length for packed in self.inputs)


def collate(examples: Sequence[Example], rows: int, choices: int, length: int) -> dict[str, Any]:
    """A batch, padded with zeros.

    `inputs` holds the encoder's arrays, and `starts` the position of each text, both as
    (rows, choices, ...). `real` (rows, choices) marks what is not padding. A target is a number or
    has one entry per position, and becomes (rows,) or (rows, length).
    """
    packed = [one for example in examples for one in example.inputs]
    real = np.zeros((rows, choices), bool)
    for row, example in enumerate(examples):
        real[row, : len(example.inputs)] = True

    def spread(array: np.ndarray) -> np.ndarray:
        if real.all():
            return array.reshape(rows, choices, *array.shape[1:])
        spaced = np.zeros((rows, choices, *array.shape[1:]), array.dtype)
        spaced[real] = array
        return spaced

    batch: dict[str, Any] = {
        "inputs": jax.tree.map(spread, pad(packed, (len(packed), length))),
        "starts": spread(np.array([one.starts for one in packed], np.int32)),
        "real": real,
    }
    for name, first in examples[0].targets.items():
        dtype = jax.dtypes.canonicalize_dtype(np.asarray(first).dtype)
        batch[name] = np.zeros((rows, length) if np.ndim(first) else rows, dtype)
        for row, example in enumerate(examples):
            value = example.targets[name]
            batch[name][(row, slice(len(value))) if np.ndim(first) else row] = value
    return batch


class _Grouper:
    """Cuts examples into batches, longest first, so that only the last one has spare rows."""

    def __init__(
        self, examples: Sequence[Example], rows: int, config: TaskConfig, fitted: bool = True
    ) -> None:
        self._examples, self._rows = examples, rows
        self._choices = max(len(example.inputs) for example in examples)
        lengths, longest = [example.length for example in examples], config.encoder.max_length
        if fitted:
            self._lengths = padded_lengths(lengths, rows, config.data.buckets, longest)
        else:
            self._lengths = np.minimum([bucket(length) for length in lengths], longest)

    def groups(self, order: np.ndarray) -> list[np.ndarray]:
        order = order[np.argsort(-self._lengths[order], kind="stable")]
        return np.split(order, range(self._rows, len(order), self._rows))

    def batch(self, group: np.ndarray) -> dict[str, Any]:
        examples = [self._examples[index] for index in group]
        return collate(examples, self._rows, self._choices, self._lengths[group[0]])


class TaskDataset(Dataset):
    """Every example once an epoch. Both the batches' members and their order are drawn anew."""

    config: TaskConfig

    def __init__(self, config: TaskConfig, examples: Sequence[Example]) -> None:
        super().__init__(config)
        self.examples = len(examples)
        self._steps_per_epoch = math.ceil(self.examples / config.train.batch_size)
        self._epoch, self._groups = -1, list[np.ndarray]()
        self.use(examples)

    def use(self, examples: Sequence[Example]) -> None:
        """Sets the examples. With cached states in place of their ids, batches stay the same."""
        self.members = examples
        self._grouper = _Grouper(examples, self.config.train.batch_size, self.config)

    def steps_for(self, epochs: float) -> int:
        return math.ceil(epochs * self._steps_per_epoch)

    def batch(self, step: int, rows: range) -> Batch:
        epoch, place = divmod(step, self._steps_per_epoch)
        if epoch != self._epoch:
            random = np.random.default_rng([self.config.seed, 1 + epoch])
            groups = self._grouper.groups(random.permutation(self.examples))
            self._epoch, self._groups = epoch, [groups[i] for i in random.permutation(len(groups))]
        whole = self._grouper.batch(self._groups[place])
        return jax.tree.map(lambda array: array[rows.start : rows.stop], whole)

    def tokens(self, batch: Batch) -> int:
        return int(batch["inputs"]["length"].sum())


def inference_batches(
    examples: Sequence[Example], config: TaskConfig, fitted: bool = True
) -> Iterator[tuple[np.ndarray, Batch]]:
    """Batches without targets, each with the indices of its examples.

    Lengths that are not `fitted` to the examples are the same few for any, so calls share programs.
    """
    if examples:
        choices = max(len(example.inputs) for example in examples)
        rows = min(bucket(len(examples), smallest=1), max(_INFERENCE_ROWS // choices, 1))
        grouper = _Grouper([Example(example.inputs) for example in examples], rows, config, fitted)
        for group in grouper.groups(np.arange(len(examples))):
            yield group, grouper.batch(group)
