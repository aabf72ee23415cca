"""A sweep: one config at many settings. Its trials, its folder, and their ranking."""

import contextlib
import dataclasses
import json
import random
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from etils import epath
from ml_collections import ConfigDict

from jaxpt.data import catalogue, tfds
from jaxpt.data.corpus import fingerprints
from jaxpt.presets import checked, config_file, load_config, users_keys
from jaxpt.storage.lease import InUse, Lease
from jaxpt.storage.migrations import migrate_sweep
from jaxpt.studies import search
from jaxpt.studies.jobs import (
    OTHER_LENGTH,
    Goal,
    Job,
    Outcome,
    OverSeeds,
    Point,
    Scores,
    Study,
    StudyFolder,
    as_overrides,
    as_text,
    claim,
    listed,
    not_given,
    outcome_file,
    preset_values,
    read_log,
    stored,
    values_of,
)
from jaxpt.studies.search import identity, without_seed
from jaxpt.studies.workers import run_study
from jaxpt.utils.console import csv_line, notice, printable, progress
from jaxpt.utils.errors import UserError, did_you_mean
from jaxpt.utils.files import PathLike, make_folder, write_bytes
from jaxpt.utils.user_code import import_file

MAX_TRIALS = 10_000
_MODES = {
    **dict.fromkeys(("loss", "perplexity", "rmse", "error", "bits"), "min"),
    **dict.fromkeys(("accuracy", "f1", "matthews", "pearson", "spearman", "bleu"), "max"),
    **dict.fromkeys(("precision", "recall", "match"), "max"),
}
_NOT_RESULTS = ("learning_rate", "tokens_per_second", "utilisation")


@dataclasses.dataclass
class Trial:
    settings: Point  # of every key that the sweep has ever varied
    arguments: list[str]  # for `jaxpt train`: CONFIG, and its overrides


@dataclasses.dataclass
class SweepRecord:
    """sweep.json: all that was ever asked of a sweep's folder. Trials are only added."""

    goal: Goal
    shared: Point  # the keys that are not varied
    data: dict[str, Any] = dataclasses.field(default_factory=dict)  # digests, by source
    commands: list[list[str]] = dataclasses.field(default_factory=list)  # of `jaxpt sweep`
    keys: list[str] = dataclasses.field(default_factory=list)  # that are varied
    trials: list[Trial] = dataclasses.field(default_factory=list)
    own_keys: list[str] = dataclasses.field(default_factory=list)  # that the user's config file set

    def named(self) -> dict[str, Trial]:
        return {f"trials/{number:04}": trial for number, trial in enumerate(self.trials, 1)}

    def pinned(self, config: str) -> Point:
        """The values that the trials took from a preset, where the preset has others today."""
        trials, then = [trial for trial in self.trials if trial.arguments[0] == config], Point()
        for trial in trials[:1]:
            then |= not_given(self.shared, trial.arguments)
        for trial in trials:
            then |= not_given(trial.settings, trial.arguments)
        today = preset_values(config)
        changed = (key for key in then if key in today and then[key] != today[key])
        return {key: then[key] for key in changed if key not in self.own_keys}


class SweepFolder(StudyFolder[SweepRecord]):
    noun = "sweep"

    def read(self) -> SweepRecord:
        with stored(self.record_file) as fields:
            fields = migrate_sweep(fields)
            fields["trials"] = [Trial(**trial) for trial in fields["trials"]]
            fields["goal"] = Goal(*fields["goal"])
            return SweepRecord(**fields)

    @contextlib.contextmanager
    def editing(self, blank: SweepRecord) -> Iterator[SweepRecord]:
        """The record, for one worker at a time to change. A new sweep starts as `blank`."""
        with contextlib.ExitStack() as stack:
            while True:
                self._make()  # each time, as the lease's holder may turn out to be a single run
                with contextlib.suppress(InUse):
                    lease = stack.enter_context(Lease(self.path).held())
                    break
                time.sleep(random.uniform(0.05, 0.5))
            record = self.read() if self.has_record() else blank
            yield record
            lease.check()
            self.write(record)

    def _make(self) -> None:
        found = [one for one in ("run.json", "summary.csv", "trials") if (self.path / one).exists()]
        if found and not self.has_record():
            raise UserError(
                f"{self.path} holds {found[0]}, and is not a sweep (it has no sweep.json). "
                "Choose another --workdir."
            )
        make_folder(self.path, "choose another --workdir")


class Sweep(Study["Ranking"]):
    """The arguments are those of `jaxpt sweep`, and None is an option's default.

    Making one checks each value of each key, and writes nothing. A worker's `start` checks the
    rest, which needs JAX, before it writes.
    """

    folder: SweepFolder
    job_noun = "trial"

    def __init__(
        self,
        config: str,
        workdir: PathLike,
        settings: Sequence[str] = (),
        *,
        trials: int | None = None,
        sampler: str | None = None,
        early_stopping: bool | None = None,
        metric: str | None = None,
        mode: str | None = None,
    ) -> None:
        options = {"trials": trials, "search": sampler, "metric": metric, "mode": mode}
        flags = [f"--{name}={value}" for name, value in options.items() if value is not None]
        if early_stopping is not None:
            flags.append("--early-stopping" if early_stopping else "--no-early-stopping")
        self._command = [config, *settings, *flags]

        self.folder, self.jobs, self._name = SweepFolder(workdir), {}, config
        declared, declared_trials = _declared(config)
        self._own_keys = sorted(users_keys(base := load_config(config)))
        self._fixed, self.axes = search.read_arguments(base, declared, settings)
        has_range = any(isinstance(axis, search.Range) for axis in self.axes.values())
        self._trials = trials or (declared_trials if has_range else None)  # None for a grid
        self._check_size(is_search=has_range or sampler is not None)
        self._is_bayesian = sampler != "random"
        self._stops_early = self._trials is not None if early_stopping is None else early_stopping

        self.pinned = {
            config: self.folder.read().pinned(config) if self.folder.has_record() else {}
        }
        for point in search.each_value(self.axes):
            with self._checking(point) as trial:
                for task in checked(trial).eval.tasks:
                    from jaxpt.evaluation.registry import check_options  # it imports NumPy

                    check_options(str(task.get("task") if isinstance(task, Mapping) else task), ())
        first = self.config(self._arguments(next(search.grid(self.axes))))
        self.goal, self._values = _choose_goal(first, metric, mode), values_of(first)
        self._points: dict[str, Point] = {}  # of `jobs`
        self._curves: dict[str, list[float]] = {}  # the validation costs of finished trials

    def run(
        self, *, workers: int | None = None, retry_failed: bool = False, trust_code: bool = False
    ) -> "Ranking":
        """Trains what is unfinished, writes summary.csv, and returns the ranking."""
        if workers is None and any(key.startswith("mesh.") for key in self._fixed | self.axes):
            workers = 1
        if kept := not_given(self.pinned[self._name], self._arguments(self.axes)):
            values = " ".join(as_overrides(kept))
            notice(printable(f"The preset has changed since the sweep began, which keeps {values}"))
        return run_study(self, workers, retry_failed, trust_code)

    def start(self) -> None:
        data = self._check_trials()
        blank = SweepRecord(self.goal, dict(self._values), data, own_keys=self._own_keys)
        with self.folder.editing(blank) as record:
            self._join(record, blank)
            self._follow(record)
            if self._trials is None:
                self._add(record, search.grid(self.axes))
            else:  # there may be more seeds than before
                self._add(record, self._with_seeds(point for point, _ in self._history()))

    def extend(self) -> bool:
        """Adds the next setting of a search, and learns of those that other workers have added."""
        if self._trials is None:
            return False
        before, record = len(self.jobs), self.folder.read()
        self._follow(record)
        if len(self._history()) < self._trials:
            with self.folder.editing(record) as record:
                self._follow(record)
                history, axes = self._history(), without_seed(self.axes)
                if len(history) < self._trials and (
                    point := search.propose(axes, history, bayesian=self._is_bayesian)
                ):
                    self._add(record, self._with_seeds([point]))
        return len(self.jobs) > before

    def should_stop(self, log: list[Scores]) -> bool:
        if not self._stops_early:
            return False
        for name in self._record.named().keys() - self._curves.keys():
            if self.folder.is_finished(name):
                self._curves[name] = self._costs(read_log(self.folder.job(name)))
        return search.is_behind(self._costs(log), list(self._curves.values()))

    def describe(self, name: str) -> str:
        return f"Trial {number_of(name)}: {' '.join(as_overrides(self._points[name]))}"

    def job_ended(self, name: str, outcome: Outcome, is_new: bool) -> None:
        metric, score = self.goal.metric, self.goal.score(outcome.metrics)
        if is_new:
            result = outcome.reason if score is None else f"{metric} {score:.4f}"
            notice(printable(f"Trial {number_of(name)} {outcome.status}. {result}".rstrip()))
        # Only a trained run can tell that a metric is misspelt.
        known = [one for one in outcome.metrics if one.startswith(metric.split("/")[0] + "/")]
        if known and metric not in known:
            raise UserError(
                f"The trials have no score {metric!r}.{did_you_mean(metric, known)} Give "
                f"--metric one of {', '.join(known)}. What has been trained is kept."
            )

    def summarise(self) -> "Ranking":
        ranking = Ranking(self.folder)
        write_bytes(self.folder.path / "summary.csv", ranking.csv().encode())
        return ranking

    def _arguments(self, point: Point) -> list[str]:
        return [self._name, *as_overrides(self._fixed | point)]

    def _follow(self, record: SweepRecord) -> None:
        """Takes as jobs those of the record's trials that this command asks for."""
        allowed = {key: [self._values.get(key)] for key in record.keys} | self.axes
        self._record = record
        self._points = {
            name: {key: trial.settings[key] for key in self.axes}
            for name, trial in record.named().items()
            if all(trial.settings[key] in values for key, values in allowed.items())
        }
        self.jobs = {name: Job(self._arguments(point)) for name, point in self._points.items()}

    def _add(self, record: SweepRecord, points: Iterable[Point]) -> None:
        """Adds the trials that the record lacks."""
        known = {identity(trial.settings) for trial in record.trials}
        for point in points:
            settings = {key: point.get(key, self._values.get(key)) for key in record.keys}
            if identity(settings) not in known:
                record.trials.append(Trial(settings, self._arguments(point)))
        self._follow(record)

    def _with_seeds(self, points: Iterable[Point]) -> list[Point]:
        seeds = {key: axis for key, axis in self.axes.items() if key == "seed"}
        return [point | seed for point in points for seed in search.grid(seeds)]

    def _history(self) -> search.History:
        """Each setting that has been tried, with its cost over the seeds that have ended."""
        costs: dict[str, tuple[Point, list[float]]] = {}
        for name, point in self._points.items():
            _, known = costs.setdefault(identity(without_seed(point)), (without_seed(point), []))
            if outcome := self.folder.outcome(name):
                known.append(self.goal.cost(self.goal.score(outcome.metrics)))
        return [(point, OverSeeds(known).mean) for point, known in costs.values()]

    def _costs(self, log: list[Scores]) -> list[float]:
        return [self.goal.cost(score) for score in map(self.goal.score, log) if score is not None]

    def _join(self, record: SweepRecord, blank: SweepRecord) -> None:
        """Widens the record to hold this command's keys. Refuses a different experiment."""
        varied = [*self.axes, *(OTHER_LENGTH[key] for key in self.axes if key in OTHER_LENGTH)]
        if differences := _differences(record, blank, varied):
            folders = [self.folder.job(name) for name in record.named()]
            if any(map(_has_something_to_lose, folders)):
                raise UserError(
                    f"{self.folder.path} holds a different sweep:\n  "
                    + "\n  ".join(differences)
                    + "\nGive the same settings and data, or sweep over both values (key=a,b), or "
                    "choose another --workdir."
                )
            for folder in folders:
                outcome_file(folder).unlink(missing_ok=True)
            vars(record).update(vars(blank))
        for key in varied:
            if key not in record.keys:
                record.keys.append(key)
                value = record.shared.pop(key, None)
                for trial in record.trials:
                    trial.settings[key] = value
        record.goal = self.goal
        record.data |= blank.data
        if self._command not in record.commands:
            record.commands.append(self._command)

    def _check_size(self, is_search: bool) -> None:
        if self._trials is None:
            if is_search:
                raise UserError("Say how many settings the search should try: --trials N.")
            size = search.grid_size(self.axes)
            factors = [f"{len(search.extremes(a)):,} of {key}" for key, a in self.axes.items()]
            what = f"The grid has {size:,} trials ({' x '.join(factors)})"
            remedy = "Give fewer values, or search among them with --trials N."
        elif not without_seed(self.axes):
            raise UserError("--trials needs a key to search, such as key=log:1e-5:1e-3.")
        else:
            size = self._trials * len(self._with_seeds([{}]))
            what, remedy = f"The search has {size:,} trials", "Ask for fewer --trials."
        if size > MAX_TRIALS:
            raise UserError(f"{what}, and a sweep takes at most {MAX_TRIALS:,}. {remedy}")

    def _check_trials(self) -> dict[str, list[str]]:
        """Checks every trial of a grid, or every corner of a search. Returns the data's digests."""
        from jaxpt import loading
        from jaxpt.studies.work import check_run

        data, models = dict[str, list[str]](), set[str]()
        is_small = search.grid_size(self.axes) <= MAX_TRIALS
        points = list(search.grid(self.axes) if is_small else search.each_value(self.axes))
        with progress("Checking the trials", len(points)) as bar:
            for point in points:
                with self._checking(point) as config:
                    sources = check_run(config, on_devices=True)
                    _require_validation_data(config, sources, self.goal.metric)
                    for source in sources.values():
                        if (name := json.dumps(source, default=str)) not in data:
                            data[name] = list(fingerprints(source).values())
                    for model in set(map(str, listed(config.init))) - models:
                        loading.require_model(model)
                        models.add(model)
                bar.advance()
        return data

    @contextlib.contextmanager
    def _checking(self, point: Point) -> Iterator[ConfigDict]:
        """A trial's config. An error in checking it says which trial that was."""
        try:
            yield self.config(self._arguments(point))
        except UserError as error:
            message = str(error)
            if message.startswith("mesh."):
                message += " With --workers 1, each trial has all of this machine's devices."
            where = f" (In the trial {' '.join(as_overrides(point))}.)" if point else ""
            raise UserError(message + where) from None


def number_of(trial: str) -> str:
    return trial.removeprefix("trials/")


def _declared(config: str) -> tuple[Mapping[str, Any], int | None]:
    """The `SWEEP` and `SWEEP_TRIALS` of a config's file."""
    file, _ = config_file(config)
    module = import_file(file)
    keys, trials = getattr(module, "SWEEP", {}), getattr(module, "SWEEP_TRIALS", None)
    if not isinstance(keys, Mapping):
        raise UserError(f"SWEEP in {file} must be a dictionary, such as {{'seed': [0, 1, 2]}}.")
    if trials is not None and (type(trials) is not int or trials < 1):
        raise UserError(f"SWEEP_TRIALS in {file} must be a whole number above 0, not {trials!r}.")
    return keys, trials


def _differences(there: SweepRecord, here: SweepRecord, varied: list[str]) -> list[str]:
    from jaxpt.training.resuming import FREE_TO_CHANGE

    differences = []
    for key in sorted(there.shared.keys() & here.shared.keys() - set(varied)):
        was, now = there.shared[key], here.shared[key]
        if key == "method":  # a method's file may move
            was, now = was.rpartition("/")[2], now.rpartition("/")[2]
        if was != now and (key in OTHER_LENGTH or not key.startswith(FREE_TO_CHANGE)):
            differences.append(f"{key}: {json.dumps(was)} there, {json.dumps(now)} now")
    changed = (one for one, digests in here.data.items() if there.data.get(one, digests) != digests)
    return differences + [f"the data in {source} has changed" for source in changed]


def _has_something_to_lose(trial: epath.Path) -> bool:
    """Whether a trial has logged a step, or a worker is about to make it."""
    if not trial.exists():
        return False
    try:
        with claim(trial):
            return bool(read_log(trial))
    except InUse:
        return True


def _choose_goal(config: ConfigDict, metric: str | None, mode: str | None) -> Goal:
    """The metric to rank by. By default it is the one that picks the best checkpoint."""
    if metric is None or metric == config.checkpoint.best_metric:
        return Goal(config.checkpoint.best_metric, mode or config.checkpoint.best_mode)
    _evaluator_of(config, metric)
    words = metric.rpartition("/")[2].split("_")
    mode = mode or next((_MODES[word] for word in reversed(words) if word in _MODES), None)
    if mode is None:
        raise UserError(f"Say whether a low or a high {metric} is better: --mode min or max.")
    return Goal(metric, mode)


def _evaluator_of(config: ConfigDict, metric: str) -> Mapping[str, Any] | None:
    """The entry of `eval.tasks` that gives a metric. None for `valid/...`; others are refused."""
    if metric.startswith("valid/"):
        return None
    for entry in (one if isinstance(one, Mapping) else {"task": one} for one in config.eval.tasks):
        if str(entry.get("name", entry.get("task"))) == metric.rpartition("/")[0]:
            return entry
    raise UserError(
        f"A sweep cannot rank by {metric!r}: it selects on validation data only. Give a "
        "--metric such as valid/loss or valid/accuracy, or NAME/METRIC of one of eval.tasks."
    )


def _require_validation_data(config: ConfigDict, sources: Mapping[str, Any], metric: str) -> None:
    """Refuses to rank by a score on test data. A method may choose its split, in `sources`."""
    name, evaluator = metric.rpartition("/")[0], _evaluator_of(config, metric)
    key = f"the 'data' of {name} in eval.tasks" if evaluator else "data.valid"
    source = evaluator.get("data") if evaluator else sources.get(key, config.data.valid)
    rule = f"a sweep selects on validation data only. Set {key} to a file of your own or to "
    if evaluator and not source:
        raise UserError(
            f"{metric} is scored on {name}'s own data, which may be a test set, and {rule}"
            "NAME:valid, or rank by --metric valid/loss."
        )
    if tests := list(filter(_may_be_test, listed(source))):
        raise UserError(
            f"{metric} would be scored on {tests[0]}, which is or has a test set, and {rule}"
            "NAME:valid."
        )


def _may_be_test(source: Any) -> bool:
    if isinstance(source, str) and source.startswith(tfds.PREFIX):
        return "test" in source.removeprefix(tfds.PREFIX).partition(":")[2]
    if not catalogue.is_named(source):
        return False
    name, _, split = source.partition(":")
    return any("test" in one for one in ([split] if split else catalogue.CATALOGUE[name].splits))


class Row(NamedTuple):
    name: str
    trial: Trial
    outcome: Outcome | None
    score: float | None

    @property
    def status(self) -> str:
        return self.outcome.status if self.outcome else "unfinished"


@dataclasses.dataclass
class Group(OverSeeds):
    """The trials that differ only in their seed, and their scores."""

    settings: Point
    rows: list[Row]
    rank: int | None = None  # only if every seed finished: a mean of survivors would flatter

    @property
    def is_complete(self) -> bool:
        return all(row.status == "finished" and row.score is not None for row in self.rows)

    def note(self) -> str:
        """What happened to the trials that did not finish. They are named, unless all are alike."""
        numbers: dict[str, list[str]] = {}
        for row in self.rows:
            if (text := row.status) != "finished":
                if outcome := row.outcome:
                    text += (
                        f": {outcome.reason}" if outcome.reason else f" at step {outcome.step:,}"
                    )
                numbers.setdefault(text, []).append(number_of(row.name))
        return "; ".join(
            text if len(some) == len(self.rows) else f"{' '.join(some)} {text}"
            for text, some in numbers.items()
        )


class Ranking:
    """A sweep's trials so far, grouped over seeds, the best first."""

    def __init__(self, folder: SweepFolder) -> None:
        self.folder, self.record = folder, folder.read()
        self.goal = goal = self.record.goal
        settings = [trial.settings for trial in self.record.trials]
        self.keys = [k for k in self.record.keys if any(s[k] != settings[0][k] for s in settings)]

        groups: dict[str, Group] = {}
        for name, trial in self.record.named().items():
            outcome, shared = folder.outcome(name), without_seed(trial.settings)
            score = goal.score(outcome.metrics) if outcome else None
            group = groups.setdefault(identity(shared), Group([], shared, []))
            group.rows.append(Row(name, trial, outcome, score))
            group.values += [] if score is None else [score]
        self.groups = sorted(groups.values(), key=lambda g: (not g.is_complete, goal.cost(g.mean)))
        for rank, group in enumerate(self.groups, 1):
            group.rank = rank if group.is_complete else None
        self.rows = [row for group in self.groups for row in group.rows]
        self.best = next((group for group in self.groups if group.rank), None)

    def table(self) -> list[list[Any]]:
        """A header, and a row for each setting."""
        keys = [key for key in self.keys if key != "seed"]
        spread = ["deviation", "seeds"] if "seed" in self.keys else []
        rows = [
            [
                group.rank,
                *(as_text(group.settings[key]) for key in keys),
                group.mean,
                *([group.std, len(group.values)] if spread else []),
                " ".join(number_of(row.name) for row in group.rows),
                group.note(),
            ]
            for group in self.groups
        ]
        return [["rank", *keys, self.goal.metric, *spread, "trials", ""], *rows]

    def metrics(self) -> list[str]:
        """The names of what the trials have measured, the goal first."""
        names = {name for row in self.rows if row.outcome for name in row.outcome.metrics}
        return [self.goal.metric, *sorted(names - {self.goal.metric, *_NOT_RESULTS})]

    def csv(self) -> str:
        """A header, and a line for each trial."""
        keys, (goal, *others) = self.record.keys, self.metrics()
        spread = ["mean", "deviation", "seeds"]
        lines = [["rank", "trial", "status", *keys, goal, *spread, "step", *others, "reason"]]
        for group in self.groups:
            for row in group.rows:
                line: list[Any] = [group.rank, row.name, row.status]
                line += [row.trial.settings[key] for key in keys]
                line += [row.score, group.mean, group.std, len(group.values)]
                if outcome := row.outcome:
                    line += [outcome.step, *map(outcome.metrics.get, others), outcome.reason]
                lines.append(line + [None] * (len(lines[0]) - len(line)))
        return "".join(map(csv_line, lines))
