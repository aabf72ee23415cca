"""How a study's run ended, and who may train it. Nothing here needs JAX."""

import contextlib
import dataclasses
import json
import math
import time
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

from etils import epath

from jaxpt.storage.lease import InUse, Lease
from jaxpt.utils.errors import UserError
from jaxpt.utils.files import make_folder, read_versioned, write_json

FORMAT_VERSION = 1  # of outcome.json, sweep.json, table.json and result.json

Scores = Mapping[str, Any]  # a line of metrics.jsonl, or the last value of each metric
Status = Literal["finished", "stopped early", "failed"]


@dataclasses.dataclass(frozen=True)
class Outcome:
    status: Status
    step: int
    metrics: dict[str, float | None]  # the last value of each
    reason: str  # why it failed
    is_mistake: bool  # whether that is the user's to mend
    ended: float  # in seconds since 1970


class Goal(NamedTuple):
    """The score that trials are ranked by."""

    metric: str
    mode: str  # min or max

    def score(self, scores: Scores) -> float | None:
        value = scores.get(self.metric)
        return value if isinstance(value, int | float) and math.isfinite(value) else None

    def cost(self, score: float) -> float:
        """The score, turned so that lower is better."""
        return score if self.mode == "min" else -score


@contextlib.contextmanager
def stored(path: epath.Path) -> Iterator[dict[str, Any]]:
    """The fields of one of a study's files. Whatever fails in using them is reported as damage."""
    fields = read_versioned(path, FORMAT_VERSION)
    del fields["format_version"]
    try:
        yield fields
    except (LookupError, TypeError) as error:
        raise UserError(f"{path} is damaged ({error!r}). Restore it from a copy.") from None


def store(path: epath.Path, value: Any) -> None:
    write_json(path, {"format_version": FORMAT_VERSION, **dataclasses.asdict(value)})


def outcome_file(folder: epath.Path) -> epath.Path:
    return folder / "outcome.json"


def read_outcome(folder: epath.Path) -> Outcome | None:
    """None if the run has not ended."""
    if not outcome_file(folder).exists():
        return None
    with stored(outcome_file(folder)) as fields:
        return Outcome(**fields)


def conclude(
    folder: epath.Path, status: Status, reason: str = "", *, is_mistake: bool = False
) -> Outcome:
    """Records how a run ended. Only the holder of its claim may."""
    latest = last_values(read_log(folder))
    step = latest.pop("step", 0)
    metrics = {} if status == "failed" else latest
    outcome = Outcome(status, step, metrics, " ".join(reason.split()), is_mistake, time.time())
    store(outcome_file(folder), outcome)
    return outcome


def claim(folder: epath.Path) -> contextlib.AbstractContextManager[Lease]:
    """The sole right to train a run and to record its outcome. It raises `InUse`.

    The run's own lease would not do, as it ends before the outcome is known.
    """
    place = folder / ".claim"
    make_folder(place)
    return Lease(place).held()


def has_something_to_lose(folder: epath.Path) -> bool:
    """Whether a run has logged a step, or a worker is about to make it."""
    if not folder.exists():
        return False
    try:
        with claim(folder):
            return bool(read_log(folder))
    except InUse:
        return True


def read_log(folder: epath.Path) -> list[Scores]:
    """The lines of a run's metrics.jsonl, less any that a killed process left half written."""
    file, lines = folder / "metrics.jsonl", list[Scores]()
    for text in file.read_bytes().splitlines() if file.exists() else ():
        with contextlib.suppress(ValueError):
            line = json.loads(text)
            if isinstance(line, dict) and isinstance(line.get("step"), int):
                lines.append(line)
    return lines


def last_values(log: list[Scores]) -> dict[str, Any]:
    return {name: value for line in log for name, value in line.items()}
