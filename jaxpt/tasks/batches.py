"""A task's examples in batches: packed into one shape, or padded to a few lengths that suit them.

A padded batch has a row for each example. A packed one is (rows, slots, ...) of the same arrays,
and the examples of a row have no more positions in all than one is padded to.
"""

import array
import dataclasses
import functools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxpt.encoder import Packed, pad, positions_per_device
from jaxpt.method import Batch, Dataset
from jaxpt.sharding import current_shard_count
from jaxpt.tasks.configs import TaskConfig
from jaxpt.utils.bin_packing import Packer, Shape, cheapest_rows, occupied, spread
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
    by_choice = functools.partial(spread, where=real)
    batch: dict[str, Any] = {
        "inputs": jax.tree.map(by_choice, pad(packed, (len(packed), length))),
        "starts": by_choice(np.array([one.starts for one in packed], np.int32)),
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


def collate_packed(
    examples: Sequence[Example], where: np.ndarray, choices: int, width: int
) -> dict[str, Any]:
    """A packed batch, with the examples in order at the true places of (rows, slots)."""
    flat = collate(examples, len(examples), choices, width)
    return jax.tree.map(functools.partial(spread, where=where), flat)


def is_packed(batch: Batch) -> bool:
    return batch["real"].ndim == 3


def by_example(batch: Batch) -> Batch:
    """Any batch as `collate` lays it out. An empty slot becomes a spare row."""
    if not is_packed(batch):
        return batch
    return jax.tree.map(lambda x: x.reshape(x.shape[0] * x.shape[1], *x.shape[2:]), batch)


class _Strata:
    """Packed batches of one shape, whatever the seed and the epoch.

    The examples are sorted by length and cut into as many strata as a batch has examples, and a
    batch takes one from each. So all batches have nearly the same lengths, and one packing, of each
    stratum's longest, holds them all. It does not depend on the devices: they only add spare rows.
    """

    def __init__(self, examples: Examples, config: TaskConfig) -> None:
        self._examples, self._choices = examples, int(examples.choices.max())
        strata = min(config.train.batch_size, len(examples))
        self._bounds = np.arange(strata + 1) * len(examples) // strata
        longest = np.sort(examples.lengths)[::-1][self._bounds[:-1]]
        rows, width = cheapest_rows(longest, config.encoder.max_length)
        self.rows = _divisible(
            len(rows), current_shard_count("batch"), config.train.micro_batch_size
        )
        self._shape = Shape(self.rows, max(map(len, rows)), width)
        self._occupied, self._stratum_of_slot = occupied(rows, self._shape), np.concatenate(rows)

    def groups(self, order: np.ndarray) -> list[np.ndarray]:
        """Per batch, the example of each stratum. The last has -1 for a stratum that is used up."""
        ranks = np.empty_like(order)  # ties in length are broken at random
        ranks[np.argsort(-self._examples.lengths[order], kind="stable")] = np.arange(len(order))
        strata = np.searchsorted(self._bounds, ranks, side="right") - 1
        shuffled, sizes = order[np.argsort(strata, kind="stable")], np.diff(self._bounds)
        table = np.full((len(sizes), sizes.max()), -1)
        table[np.arange(sizes.max()) < sizes[:, None]] = shuffled
        return list(table.T)

    def batch(self, group: np.ndarray) -> dict[str, Any]:
        indices, where = group[self._stratum_of_slot], self._occupied.copy()
        where[self._occupied] = indices >= 0
        examples = [self._examples.items[index] for index in indices[indices >= 0]]
        return collate_packed(examples, where, self._choices, self._shape.width)


def _divisible(rows: int, shards: int, micro_batch_size: int | None) -> int:
    """The fewest rows that divide among the devices, and into as few micro-batches as can be."""
    per_device = math.ceil(rows / shards)
    micro_batches = math.ceil(per_device / max((micro_batch_size or rows * shards) // shards, 1))
    return shards * micro_batches * math.ceil(per_device / micro_batches)


class _Grouper:
    """Cuts examples into batches, longest first, so that only the last one is short of them."""

    def __init__(
        self, examples: Examples, rows: int, config: TaskConfig, fitted: bool = True, spare: int = 0
    ) -> None:
        self._examples, self._size = examples.items, rows
        self.rows = rows + spare
        self._choices = int(examples.choices.max())
        lengths, longest = examples.lengths, config.encoder.max_length
        if fitted:
            self._lengths = padded_lengths(lengths, rows, config.data.buckets, longest)
        else:
            self._lengths = np.minimum([bucket(length) for length in lengths.tolist()], longest)

    def groups(self, order: np.ndarray) -> list[np.ndarray]:
        order = order[np.argsort(-self._lengths[order], kind="stable")]
        return np.split(order, range(self._size, len(order), self._size))

    def batch(self, group: np.ndarray) -> dict[str, Any]:
        examples = [self._examples[index] for index in group]
        return collate(examples, self.rows, self._choices, self._lengths[group[0]])


class TaskDataset(Dataset):
    """Every example once an epoch. Both the batches' members and their order are drawn anew."""

    config: TaskConfig
    prefetch = True

    def __init__(self, config: TaskConfig, examples: Examples) -> None:
        super().__init__(config)
        self.examples = len(examples)
        self._steps_per_epoch = math.ceil(self.examples / config.train.batch_size)
        self._epoch, self._groups = -1, list[np.ndarray]()
        self.use(examples)

    def use(self, examples: Examples) -> None:
        """Sets the examples. With cached states in place of their ids, batches stay the same."""
        config, self.members = self.config, examples
        size = config.train.batch_size
        self._grouper = (
            _Strata(examples, config)
            if config.data.pack
            else _Grouper(examples, size, config, spare=-size % current_shard_count("batch"))
        )

    def batch_size(self, step: int) -> int:
        return self._grouper.rows

    def steps_for(self, epochs: float) -> int:
        return math.ceil(epochs * self._steps_per_epoch)

    def batch(self, step: int, rows: range) -> Batch:
        epoch, place = divmod(step, self._steps_per_epoch)
        if epoch != self._epoch:
            random = np.random.default_rng([self.config.seed, 1 + epoch])
            groups = self._grouper.groups(random.permutation(self.examples))
            self._epoch, self._groups = epoch, [groups[i] for i in random.permutation(len(groups))]
        whole = self._grouper.batch(self._groups[place])
        self._tokens_per_row = whole["inputs"]["length"].sum() / self._grouper.rows
        return jax.tree.map(lambda values: values[rows.start : rows.stop], whole)

    def tokens(self, batch: Batch) -> int:
        """A host's rows count as their share of the last batch, whose spare rows lie together."""
        if (rows := len(batch["real"])) < self._grouper.rows:
            return round(rows * self._tokens_per_row)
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


def packed_inference_batches(
    examples: Examples, config: TaskConfig, packer: Packer
) -> Iterator[tuple[np.ndarray, Batch]]:
    """The same, packed. The indices are those of the occupied slots, in order."""
    choices = int(examples.choices.max(initial=1))
    positions = max(positions_per_device() >> (choices - 1).bit_length(), 1) * current_shard_count(
        "batch"
    )
    lengths = examples.lengths.tolist()
    for rows, shape in packer.batches(lengths, config.encoder.max_length, positions):
        group = np.concatenate(rows)
        bare = [Example(examples.items[index].inputs) for index in group]
        yield group, collate_packed(bare, occupied(rows, shape), choices, shape.width)
