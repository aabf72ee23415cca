"""What sweeps and tables share: jobs, their outcomes, and the folder that holds them.

A study (a sweep or a table) lists jobs and summarises their results. `work.py` does the jobs, in
the processes that `workers.py` starts. Nothing here imports JAX.
"""

import abc
import contextlib
import dataclasses
import math
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from fractions import Fraction
from types import MappingProxyType
from typing import Any, ClassVar, Generic, Literal, NamedTuple, TypeVar

from etils import epath
from ml_collections import ConfigDict

from jaxpt.config import Config, flatten, plain, unset_by
from jaxpt.presets import apply_overrides, load_config, users_keys
from jaxpt.storage.lease import Lease
from jaxpt.storage.metrics import Scores, last_values, read_log
from jaxpt.studies.paid import Paid, paid_for
from jaxpt.utils.console import printable
from jaxpt.utils.errors import JaxptError, UserError
from jaxpt.utils.files import PathLike, as_path, make_folder, read_versioned, write_json

FORMAT_VERSION = 1  # of every JSON file that a study writes
COST = "cost"  # stands for a task in `cost/parameters`, `cost/tokens`, `cost/flops`, `cost/seconds`
LOG = "log"  # likewise, in `log/NAME`: what a run has logged
FIT = "fit"  # and in `fit/NAME`: a scaling law of several runs
OF_A_RUN = (COST, LOG, FIT)  # these read no data, and a MODEL has none of them
TRAINED = ("trials", "runs")  # the kinds of job that are runs
SEVERAL = "*"  # what a worker announces in place of a job's folder, while it has several jobs

Point = dict[str, Any]  # values of dotted config keys, as they read back from JSON
Status = Literal["finished", "stopped early", "failed", "paused"]  # the last is never final
Record = TypeVar("Record")
Summary = TypeVar("Summary")


@dataclasses.dataclass
class Job:
    """Work with a folder of its own. Its name is that folder, and starts with its kind.

    trials/, runs/   trains `arguments` (CONFIG and overrides), starting from `models`
    choices/         picks the best of `models`
    scores/          evaluates its one model on the task in `arguments`, with `options`;
                     or fits a law to `models`, less the first if it `predicts` that one

    A model is the name of a job that must end first, or else a MODEL or a catalogue name.
    """

    arguments: list[str] = dataclasses.field(default_factory=list)
    models: list[str] = dataclasses.field(default_factory=list)
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    flops: float | None = None  # a run's budget
    step: int | None = None  # the checkpoint to evaluate

    def needs(self, jobs: Mapping[str, "Job"]) -> list[str]:
        return [model for model in self.models if model in jobs]


def kind_of(job: str) -> str:
    return job.partition("/")[0]


def runs_behind(jobs: Mapping[str, Job], model: str) -> list[str]:
    """The runs that one of a job's models is, or may turn out to be."""
    if model not in jobs:
        return []
    return jobs[model].models if kind_of(model) == "choices" else [model]


def steps_to_score(jobs: Mapping[str, Job], run: str) -> set[int]:
    """The checkpoints of a run that other jobs evaluate."""
    return {j.step for j in jobs.values() if j.step and run in runs_behind(jobs, j.models[0])}


@dataclasses.dataclass(frozen=True)
class Outcome:
    """How a job ended."""

    status: Status
    step: int
    metrics: dict[str, float | None]  # the last value of each
    reason: str  # why it failed
    is_mistake: bool  # whether the failure was a UserError
    ended: float  # in seconds since 1970


class StudyFolder(abc.ABC, Generic[Record]):
    """A record of what was asked, in `NAME.json`, and a folder for each job."""

    noun: ClassVar[str]

    def __init__(self, path: PathLike) -> None:
        self.path = as_path(path)
        self.record_file = self.path / f"{self.noun}.json"
        self._final: dict[str, Outcome] = {}

    @abc.abstractmethod
    def read(self) -> Record: ...

    def write(self, record: Any) -> None:
        store(self.record_file, dataclasses.asdict(record))

    def has_record(self) -> bool:
        return self.record_file.exists()

    def job(self, name: str) -> epath.Path:
        return self.path / name

    def outcome(self, name: str) -> Outcome | None:
        outcome = self._final.get(name) or read_outcome(self.job(name))
        if outcome and outcome.status != "failed":  # a failure may be retried
            self._final[name] = outcome
        return outcome

    def is_finished(self, name: str) -> bool:
        outcome = self.outcome(name)
        return bool(outcome and outcome.status == "finished")

    def result(self, name: str) -> dict[str, Any]:
        """The result of a finished choice or evaluation."""
        with stored(self.job(name) / "result.json") as fields:
            return fields["result"]

    def write_result(self, name: str, result: dict[str, Any]) -> None:
        store(self.job(name) / "result.json", {"result": result})


class Study(abc.ABC, Generic[Summary]):
    """A source of jobs. Each worker gets a pickled copy, and the copies share only the folder."""

    folder: StudyFolder[Any]
    jobs: dict[str, Job]  # each after those that it needs
    pinned: dict[str, Point]  # by CONFIG: the values that the preset had when the study began
    # The varied settings of jobs that may train side by side, and how many may: None measures.
    points: Mapping[str, Point] = MappingProxyType({})
    vectorise: int | None = 1
    pause_at: Fraction | None = None  # of its steps, where each run now pauses
    commits_folder: epath.Path | None = None  # where its jobs record the hub's data sets' commits
    shares_steps: bool = True  # whether runs that begin alike may train those steps once
    job_noun: ClassVar[str]
    retries_mistakes: ClassVar[bool] = False  # whether a UserError is retried by every command

    def start(self) -> None:
        """Runs in each worker, before its first job."""

    def extend(self) -> bool:
        """Runs when a worker has no free job left. Returns whether it has added to `jobs`."""
        return False

    def earlier_jobs(self) -> dict[str, Job]:
        """Runs in the folder that this command may not ask for, and can take steps from."""
        return {}

    def next_round(self) -> bool:
        """Runs when all jobs have ended or paused. Returns whether `jobs` has some to go on."""
        return False

    def speed_up(self, kind: str, measure: Callable[[], float | None]) -> float | None:
        """What one kind of vectorised group gains."""
        return measure()

    def should_stop(self, log: list[Scores]) -> bool:
        """Whether to stop a run early, given its log up to a validation."""
        return False

    def paid(self) -> Paid:
        """What its runs took, and what they would have taken without trunks."""
        names = self.earlier_jobs() | self.jobs
        return paid_for(self.folder.job(name) for name in names if kind_of(name) in TRAINED)

    @abc.abstractmethod
    def describe(self, name: str) -> str:
        """The line that is printed when a job starts."""

    def job_started(self, name: str) -> None:
        """Runs in the worker that has claimed a job."""

    @abc.abstractmethod
    def job_ended(self, name: str, outcome: Outcome, is_new: bool) -> None:
        """Runs once for each job. `is_new` says whether this worker has just done it."""

    @abc.abstractmethod
    def summarise(self) -> Summary:
        """Writes the results so far into the folder, and returns them."""

    def config(self, arguments: Sequence[str], inits: Sequence[str] = ()) -> ConfigDict:
        """The config of `jaxpt train ARGUMENTS`, with the preset as it was when the study began."""
        name, *overrides = arguments
        config = load_config(name)
        with config.ignore_type():  # JSON has lists for tuples
            config.update_from_flattened_dict(not_given(self.pinned.get(name, {}), arguments))
        apply_overrides(config, overrides)
        if inits:
            config.init = inits[0] if len(inits) == 1 else list(inits)
        if config.branch:
            from jaxpt.training.branching import completed  # it imports JAX

            return completed(config)
        return config


def key_of(setting: str) -> str:
    return setting.removeprefix("--config.").partition("=")[0]


def not_given(values: Point, arguments: Sequence[str]) -> Point:
    """The values of the keys that `CONFIG key=value ...` leaves to the preset."""
    given = set(map(key_of, arguments[1:]))
    given |= set(unset_by(*given))
    return {key: value for key, value in values.items() if key not in given}


def preset_values(name: str) -> Point:
    """The values that CONFIG takes from a preset or a default, which a new release may change."""
    config = load_config(name)
    own = {"method", *users_keys(config)}
    return {key: value for key, value in values_of(config).items() if key not in own}


def values_of(config: Config | ConfigDict) -> Point:
    return flatten(plain(config))


def as_text(value: Any) -> str:
    """A value as it is written after `key=`."""
    return value if isinstance(value, str) else repr(value)


def as_overrides(point: Mapping[str, Any]) -> list[str]:
    return [f"{key}={as_text(value)}" for key, value in point.items()]


def listed(value: Any) -> list[Any]:
    """The items of a setting that takes none, one or several."""
    return [one for one in (value if isinstance(value, list | tuple) else [value]) if one]


class Goal(NamedTuple):
    """The metric that runs are ranked by."""

    metric: str
    mode: str  # min or max

    def score(self, scores: Scores) -> float | None:
        value = scores.get(self.metric)
        return value if isinstance(value, int | float) and math.isfinite(value) else None

    def cost(self, score: float | None) -> float:
        """The score, signed so that lower is better. No score is the worst."""
        return math.inf if score is None else score if self.mode == "min" else -score


@dataclasses.dataclass
class OverSeeds:
    values: list[float]  # one for each seed

    @property
    def mean(self) -> float | None:
        return statistics.fmean(self.values) if self.values else None

    @property
    def std(self) -> float | None:
        return statistics.stdev(self.values) if len(self.values) > 1 else None


def claim(folder: epath.Path) -> contextlib.AbstractContextManager[Lease]:
    """The sole right to do a job and to record its outcome. Raises `InUse` if it is taken.

    A run's own lease would not do, as it ends before the outcome is known.
    """
    make_folder(folder / ".claim")
    return Lease(folder / ".claim").held()


def conclude(
    folder: epath.Path, status: Status, reason: str = "", *, is_mistake: bool = False
) -> Outcome:
    """Records how a job ended. Only the holder of its claim may."""
    latest = last_values(read_log(folder))
    step = latest.pop("step", 0)
    metrics = {} if status == "failed" else latest
    outcome = Outcome(status, step, metrics, " ".join(reason.split()), is_mistake, time.time())
    store(outcome_file(folder), dataclasses.asdict(outcome))
    return outcome


def failure(outcomes: Sequence[Outcome], message: str) -> JaxptError:
    """The error of a study without a result. It is the user's if all the failures were."""
    kind = UserError if all(outcome.is_mistake for outcome in outcomes) else JaxptError
    return kind(printable(message))


def outcome_file(folder: epath.Path) -> epath.Path:
    return folder / "outcome.json"


def read_outcome(folder: epath.Path) -> Outcome | None:
    """None if the job has not ended."""
    if not outcome_file(folder).exists():
        return None
    with stored(outcome_file(folder)) as fields:
        return Outcome(**fields)


@contextlib.contextmanager
def stored(path: epath.Path) -> Iterator[dict[str, Any]]:
    """The fields of one of a study's files. Whatever fails in using them is reported as damage."""
    fields = read_versioned(path, FORMAT_VERSION)
    del fields["format_version"]
    try:
        yield fields
    except (LookupError, TypeError) as error:
        raise UserError(f"{path} is damaged ({error!r}). Restore it from a copy.") from None


def store(path: epath.Path, fields: Mapping[str, Any]) -> None:
    write_json(path, {"format_version": FORMAT_VERSION, **fields})
