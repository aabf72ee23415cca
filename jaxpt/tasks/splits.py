"""A task's data: each file is read once, and split by content into training and validation rows."""

import array
import functools
import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from jaxpt.config import plain
from jaxpt.data import catalogue, held_out
from jaxpt.data.corpus import Source, files_of, fingerprints
from jaxpt.data.seen import Seen, example_keys, held_out_rows, seen_by_init
from jaxpt.encoder import Text
from jaxpt.tasks.configs import TaskConfig
from jaxpt.utils.console import progress
from jaxpt.utils.spool import in_groups, selected, spooled

_ROWS_AT_ONCE = 4096
# A text in more rows than this and than are held out, or in most rows, is an instruction.
_MAX_ROWS_OF_A_PASSAGE = 50
_MIXER = np.uint64(0x9E3779B97F4A7C15)  # odd, so multiplying by it permutes the keys


class Reader(Protocol):
    """What a split needs of a `Task`'s class."""

    def read(self, config: Any, file: str) -> Iterable[Any]: ...
    def read_scored(self, config: Any, file: str) -> Iterable[Any]: ...
    def scored_sources(self, source: str) -> list[str]: ...
    def texts_of(self, record: Any) -> Sequence[Text]: ...
    def passages_of(self, record: Any) -> Sequence[str]: ...
    def sampling_order(
        self, config: Any, records: Sequence[Any], order: np.ndarray
    ) -> np.ndarray: ...


class Table:
    """The records of some files, with a key for each that stands for its texts."""

    def __init__(self, task: Reader, config: TaskConfig, source: Source, scored: bool = False):
        self.files: list[tuple[str, slice]] = []
        self.published = 0  # the size that the files should have
        keys, passages, owners = [np.zeros(0, np.uint64)], array.array("Q"), array.array("q")

        def records() -> Iterator[Any]:
            count = 0
            for file in files_of(source):
                start, read = count, task.read_scored if scored else task.read
                for group in in_groups(read(config, file), _ROWS_AT_ONCE):
                    keys.append(example_keys(_joined(task.texts_of(one)) for one in group))
                    for row, record in enumerate(group, count):
                        if shared := [[text] for text in task.passages_of(record) if text]:
                            passages.extend(example_keys(shared).tolist())
                            owners.extend([row] * len(shared))
                    count += len(group)
                    yield from group
                self.files.append((file, slice(start, count)))
                self.published += catalogue.check_size(file, count - start) or count - start

        with progress("Reading"):
            self.records = spooled(records())
        self.keys = np.concatenate(keys)
        self._passages, self._owners = np.array(passages, np.uint64), np.array(owners, np.int64)

    def digests(self, known: Collection[str]) -> list[str]:
        return [digest for file, _ in self.files for digest in fingerprints(file, known).values()]

    def shared_with(self, other: "Table") -> np.ndarray:
        """Marks the rows that `other` has too. Two splits of a named set stay as published."""
        is_shared = np.zeros(len(self.keys), bool)
        for file, rows in self.files:
            theirs = [
                other.keys[their_rows]
                for their_file, their_rows in other.files
                if not held_out.are_published_splits(file, their_file)
            ]
            if theirs:
                is_shared[rows] = np.isin(self.keys[rows], np.concatenate(theirs))
        return is_shared

    def seen_in(self, seen: Seen) -> np.ndarray:
        """Marks the rows that a model may have been trained on."""
        is_seen = seen.suspects(self.keys)
        for file, rows in self.files if seen.unkeyed_files else ():
            if seen.unkeyed_files.intersection(fingerprints(file, seen.unkeyed_files).values()):
                is_seen |= np.isin(self.keys, self.keys[rows])
        return is_seen

    def groups(self, max_rows: int) -> np.ndarray:
        """Per row, a key that it shares with its copies and with the other rows on its passage."""
        if not len(self._passages):
            return self.keys
        from scipy.sparse import coo_array, csgraph

        rows = len(self.keys)
        _, passages, uses = np.unique(self._passages, return_inverse=True, return_counts=True)
        links = uses[passages] <= max_rows
        edges = self._owners[links], rows + passages[links]
        graph = coo_array((np.ones(links.sum(), bool), edges), shape=(rows + len(uses),) * 2)
        group = csgraph.connected_components(graph, directed=False)[1][:rows]
        lowest, sizes = np.full(group.max() + 1, self.keys.max()), np.bincount(group)[group]
        np.minimum.at(lowest, group, self.keys)
        # The lowest of many keys is low, so unmixed it would favour large groups.
        return np.where((sizes > 1) & (sizes <= max_rows), lowest[group] * _MIXER, self.keys)


def _joined(texts: Sequence[Text]) -> list[str]:
    return [text if isinstance(text, str) else " ".join(text) for text in texts]


class Split(NamedTuple):
    """Rows of `data.train`, in order."""

    training: np.ndarray
    held_out: np.ndarray
    lacks_unseen: bool = False  # whether `init` was trained on all that could have been held out


class Sources:
    """The files that a config names. Each is read when it is first needed."""

    def __init__(self, task: Reader, config: TaskConfig) -> None:
        self._task, self.config = task, config

    def serves(self, config: TaskConfig) -> bool:
        return all(plain(config[key]) == plain(self.config[key]) for key in ("data", "eval"))

    @functools.cached_property
    def train(self) -> Table:
        return Table(self._task, self.config, self.config.data.train)

    @functools.cached_property
    def valid(self) -> Table:
        return Table(self._task, self.config, self.config.data.valid)

    @functools.cached_property
    def usable(self) -> np.ndarray:
        """The rows of `data.train` that are neither in `data.valid` nor scored by `eval.tasks`."""
        data, is_barred = self.config.data, np.zeros(len(self.train.keys), bool)
        if data.hold_out == "by_content":
            if data.valid and (is_barred := self.train.shared_with(self.valid)).all():
                raise held_out.all_in_training(data.valid, data.train)
            for table in self._evaluated():
                # If the score is on all of the training rows, that was meant, and it says so.
                if not (more := is_barred | self.train.shared_with(table)).all():
                    is_barred = more
        return np.flatnonzero(~is_barred)

    def _evaluated(self) -> Iterator[Table]:
        for entry in self.config.eval.tasks:
            options: Mapping[str, Any] = entry if hasattr(entry, "get") else {"task": entry}
            name = str(options.get("task")).removeprefix("glue:")
            source = options.get("data") or (name if name in catalogue.CATALOGUE else None)
            files = self._task.scored_sources(str(source)) if source else []
            pairs = itertools.product(self.train.files, files)
            if not all(held_out.are_published_splits(own, file) for (own, _), file in pairs):
                yield Table(self._task, with_options(self.config, options), files, scored=True)

    def split(self, seed: int, seen: Seen) -> Split:
        """`seen` is what `init` was trained on. A larger sample adds to a smaller one."""
        data, rows = self.config.data, self.usable
        count = 0 if data.valid else min(int(data.valid_share * len(rows)), data.valid_limit)
        order, lacks_unseen = np.random.default_rng([seed, 0]).permutation(len(rows)), False
        is_held_out = is_copy = np.zeros(len(rows), bool)
        if data.hold_out == "by_seed":
            is_held_out = np.isin(np.arange(len(rows)), order[:count])
        elif count:
            groups = self.train.groups(min(max(count, _MAX_ROWS_OF_A_PASSAGE), len(rows) // 2))
            groups, is_seen = groups[rows], self.train.seen_in(seen)[rows]
            is_held_out = held_out_rows(groups, count, is_seen)
            if not is_held_out.any():  # every group is far larger than was asked for
                smallest = np.unique(groups, return_counts=True)[1].min()
                if 4 * smallest <= len(rows):
                    is_held_out = held_out_rows(groups, smallest, is_seen)
            lacks_unseen = bool(is_seen.any() and not is_held_out.any())
            # A sentence of a held-out document may stand in other documents too.
            is_copy = np.isin(self.train.keys[rows], self.train.keys[rows[is_held_out]])
        if data.train_examples:
            order = self._task.sampling_order(
                self.config, selected(self.train.records, rows), order
            )
        training = order[~(is_held_out | is_copy)[order]][: data.train_examples]
        return Split(rows[np.sort(training)], rows[is_held_out], lacks_unseen)

    def unseen_valid(self, seen: Seen) -> np.ndarray:
        """The rows of `data.valid` that `init` was not trained on."""
        data, is_seen = self.config.data, np.zeros(len(self.valid.keys), bool)
        if data.hold_out == "by_content":
            is_seen = self.valid.seen_in(seen)
            for file, rows in self.valid.files:
                # A published split keeps the few rows that it has in common with the training set.
                if catalogue.is_named(file) and is_seen[rows].mean() < 0.5:
                    is_seen[rows] = False
            if is_seen.mean() > 0.5:
                raise seen_by_init(data.valid)
        return np.flatnonzero(~is_seen)


def with_options(config: TaskConfig, options: Mapping[str, Any]) -> TaskConfig:
    """The config under an evaluation's options, such as `tag_column`, that are keys of `data`."""
    given = {name: options[name] for name in config.data if options.get(name) is not None}
    return config.replace({f"data.{name}": value for name, value in given.items()})
