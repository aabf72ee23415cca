"""A task's examples in batches of a few lengths, which are chosen to suit the data."""

import array
import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxpt.encoder import Packed, pad
from jaxpt.method import Batch, Dataset
from jaxpt.tasks.configs import TaskConfig
from jaxpt.utils.padding import bucket, padded_lengths
from jaxpt.utils.spool import Lazy, spooled

_INFERENCE_ROWS = 32


@dataclasses.dataclass(frozen=True)
class Example:
    inputs: tuple[Packed, ...]  # one, or one per choice
    targets: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # see `collate`

    @property
    def length(self) -> int:
        return max(packed.length for packed in self.inputs)


@dataclasses.dataclass(frozen=True)
class Examples:
    """Examples that may lie on disk, with the sizes that batches are planned from."""

    items: Sequence[Example]
    lengths: np.ndarray
    choices: np.ndarray

    @staticmethod
    def of(examples: Iterable[Example]) -> "Examples":
        lengths, choices = array.array("i"), array.array("i")

        def measured(example: Example) -> Example:
            lengths.append(example.length)
            choices.append(len(example.inputs))
            return example

        items = spooled(map(measured, examples), block=1)  # batches draw them at random
        return Examples(items, np.array(lengths, np.int64), np.array(choices, np.int64))

    def __len__(self) -> int:
        return len(self.lengths)


def collate(examples: Sequence[Example], rows: int, choices: int, length: int) -> dict[str, Any]:
    """A batch, padded with zeros.

    `inputs` holds the encoder's arrays, and `starts` the position of each text, both as
    (rows, choices, ...). `real` (rows, choices) marks what is not padding. A target is a number,
    has one entry per position, or is a matrix, and becomes (rows,), (rows, length) or (rows, ...).
    """
    packed = [one for example in examples for one in example.inputs]
    real = np.zeros((rows, choices), bool)
    for row, example in enumerate(examples):
        real[row, : len(example.inputs)] = True

    def spread(flat: np.ndarray) -> np.ndarray:
        if real.all():
            return flat.reshape(rows, choices, *flat.shape[1:])
        spaced = np.zeros((rows, choices, *flat.shape[1:]), flat.dtype)
        spaced[real] = flat
        return spaced

    batch: dict[str, Any] = {
        "inputs": jax.tree.map(spread, pad(packed, (len(packed), length))),
        "starts": spread(np.array([one.starts for one in packed], np.int32)),
        "real": real,
    }
    for name, first in examples[0].targets.items():
        dtype = jax.dtypes.canonicalize_dtype(np.asarray(first).dtype)
        is_by_position = np.ndim(first) == 1
        batch[name] = np.zeros((rows, *((length,) if is_by_position else np.shape(first))), dtype)
        for row, example in enumerate(examples):
            value = example.targets[name]
            batch[name][(row, slice(len(value))) if is_by_position else row] = value
    return batch


class _Grouper:
    """Cuts examples into batches, longest first, so that only the last one has spare rows."""

    def __init__(
        self, examples: Examples, rows: int, config: TaskConfig, fitted: bool = True
    ) -> None:
        self._examples, self._rows = examples.items, rows
        self._choices = int(examples.choices.max())
        lengths, longest = examples.lengths, config.encoder.max_length
        if fitted:
            self._lengths = padded_lengths(lengths, rows, config.data.buckets, longest)
        else:
            self._lengths = np.minimum([bucket(length) for length in lengths.tolist()], longest)

    def groups(self, order: np.ndarray) -> list[np.ndarray]:
        order = order[np.argsort(-self._lengths[order], kind="stable")]
        return np.split(order, range(self._rows, len(order), self._rows))

    def batch(self, group: np.ndarray) -> dict[str, Any]:
        examples = [self._examples[index] for index in group]
        return collate(examples, self._rows, self._choices, self._lengths[group[0]])


class TaskDataset(Dataset):
    """Every example once an epoch. Both the batches' members and their order are drawn anew."""

    config: TaskConfig

    def __init__(self, config: TaskConfig, examples: Examples) -> None:
        super().__init__(config)
        self.examples = len(examples)
        self._steps_per_epoch = math.ceil(self.examples / config.train.batch_size)
        self._epoch, self._groups = -1, list[np.ndarray]()
        self.use(examples)

    def use(self, examples: Examples) -> None:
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
        return jax.tree.map(lambda values: values[rows.start : rows.stop], whole)

    def tokens(self, batch: Batch) -> int:
        return int(batch["inputs"]["length"].sum())


def inference_batches(
    examples: Examples, config: TaskConfig, fitted: bool = True
) -> Iterator[tuple[np.ndarray, Batch]]:
    """Batches without targets, each with the indices of its examples.

    Lengths that are not `fitted` to the examples are the same few for any, so calls share programs.
    """
    if examples:
        choices = int(examples.choices.max())
        rows = min(bucket(len(examples), smallest=1), max(_INFERENCE_ROWS // choices, 1))
        bare = Lazy(lambda index: Example(examples.items[index].inputs), range(len(examples)))
        grouper = _Grouper(dataclasses.replace(examples, items=bare), rows, config, fitted)
        for group in grouper.groups(np.arange(len(examples))):
            yield group, grouper.batch(group)
