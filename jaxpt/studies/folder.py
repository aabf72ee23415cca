"""The files of a sweep. docs/sweeps.md describes the format."""

import contextlib
import dataclasses
import random
import time
from collections.abc import Iterator
from typing import Any

from etils import epath

from jaxpt.storage.lease import InUse, Lease
from jaxpt.studies.outcomes import Goal, Outcome, read_outcome, store, stored
from jaxpt.studies.space import Point
from jaxpt.utils.errors import UserError
from jaxpt.utils.files import PathLike, as_path, make_folder


@dataclasses.dataclass
class Trial:
    settings: Point  # of every key that the sweep has ever varied
    arguments: list[str]  # for `jaxpt train`: CONFIG, and its overrides


@dataclasses.dataclass
class Record:
    """All that was ever asked of a sweep's folder. Trials are only added."""

    goal: Goal
    shared: Point  # the keys that are not varied
    data: dict[str, Any] = dataclasses.field(default_factory=dict)  # digests, by source
    commands: list[list[str]] = dataclasses.field(default_factory=list)  # of `jaxpt sweep`
    keys: list[str] = dataclasses.field(default_factory=list)  # that are varied
    trials: list[Trial] = dataclasses.field(default_factory=list)

    def named(self) -> dict[str, Trial]:
        return {f"{number:04}": trial for number, trial in enumerate(self.trials, 1)}


class SweepFolder:
    def __init__(self, path: PathLike) -> None:
        self.path = as_path(path)
        self.record_file = self.path / "sweep.json"
        self.summary_file = self.path / "summary.csv"
        self._final: dict[str, Outcome] = {}

    def is_sweep(self) -> bool:
        return self.record_file.exists()

    def trial(self, name: str) -> epath.Path:
        return self.path / "trials" / name

    def outcome(self, name: str) -> Outcome | None:
        outcome = self._final.get(name) or read_outcome(self.trial(name))
        if outcome and outcome.status != "failed":  # a failure may be retried
            self._final[name] = outcome
        return outcome

    def read(self) -> Record:
        with stored(self.record_file) as fields:
            fields["trials"] = [Trial(**trial) for trial in fields["trials"]]
            fields["goal"] = Goal(*fields["goal"])
            return Record(**fields)

    @contextlib.contextmanager
    def editing(self, blank: Record) -> Iterator[Record]:
        """The record, for one worker at a time to change. A new sweep starts as `blank`."""
        self._make()
        with contextlib.ExitStack() as stack:
            while True:
                try:
                    lease = stack.enter_context(Lease(self.path).held())
                    break
                except InUse:
                    time.sleep(random.uniform(0.05, 0.5))
                    self._make()  # the holder may turn out to be a single run
            record = self.read() if self.is_sweep() else blank
            yield record
            lease.check()
            store(self.record_file, record)

    def _make(self) -> None:
        names = ("run.json", self.summary_file.name, "trials")
        found = [name for name in names if (self.path / name).exists()]
        if found and not self.is_sweep():
            raise UserError(
                f"{self.path} holds {found[0]}, and is not a sweep (it has no sweep.json). "
                "Choose another --workdir."
            )
        make_folder(self.path, "choose another --workdir")
