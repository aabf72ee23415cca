"""The runs of any folders, as named series of seeds. Reading them runs none of their code."""

import collections
import dataclasses
import functools
import itertools
import json
import math
import os
import re
import statistics
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxpt.config import Config
from jaxpt.data.cache import digest_of
from jaxpt.registry import BUILT_IN, config_class
from jaxpt.storage.costs import PREFIX, Spent
from jaxpt.storage.metrics import last_values, read_log
from jaxpt.storage.run_folder import RunFolder
from jaxpt.studies.cells import TableFolder, TableRecord
from jaxpt.studies.costs import Costs
from jaxpt.studies.jobs import Goal, OverSeeds, Point, as_text, read_outcome, runs_behind, values_of
from jaxpt.studies.names import paths_in, short_names, without_paths
from jaxpt.studies.ranking import Ranking, Row
from jaxpt.studies.sweep_folder import SweepFolder
from jaxpt.utils.errors import UserError
from jaxpt.utils.files import PathLike, as_path, is_local, read_json

# Facts that are no keys of a config.
VALIDATION, TOKENIZER, LOSS_WEIGHTS = "validation data", "tokenizer/", "weights of the loss's terms"
# Runs may differ in these and still be seeds of one experiment.
_INCIDENTAL = ("seed", "mesh.", "log.", "profile.", "checkpoint.keep", "train.micro_batch_size")
BY_LAYER = "diagnostics/"  # and then KIND/LAYER, in a log
_NO_SCORES = (PREFIX, BY_LAYER)
_DIGITS = 7  # of a digest that people read


class Fact(NamedTuple):
    """The value of a key, or what a run recorded of its data or its code."""

    identity: str  # files are known by their content
    text: str


class Run:
    """A run's folder. A sweep's trial may not have begun, and then has only the values `asked`."""

    def __init__(
        self, path: PathLike, asked: Point | None = None, varied: Iterable[str] = ()
    ) -> None:
        self.folder = RunFolder(path)
        self.path, self.outcome = self.folder.path, read_outcome(self.folder.path)
        self.has_begun = self.folder.config_file.exists()
        self.info = self.folder.info() if self.has_begun else {}
        self.counts_flops = False  # where it has not logged them, which takes its data
        self._asked, self._varied = asked or {}, list(varied)

    @functools.cached_property
    def config(self) -> Config:
        """A custom method's own dataclass is code, so its run has the plain one."""
        if not self.has_begun:
            return _config_class(self._asked.get("method"))().replace(self._asked)
        stored = self.folder.config()
        return _config_class(stored.method).of(stored)

    @functools.cached_property
    def values(self) -> Point:
        values = values_of(self.config)
        if values["method"] not in BUILT_IN:
            return values
        # The plain dataclass has added keys that this method lacks.
        return {key: values.get(key) for key in _keys_of(values["method"])}

    @functools.cached_property
    def results(self) -> dict[str, Any]:
        return read_json(self.folder.results_file) if self.folder.results_file.exists() else {}

    @functools.cached_property
    def facts(self) -> dict[str, Fact]:
        if not self.has_begun:  # and so nothing has been filled in
            return {key: _fact(self._asked[key]) for key in self._varied}
        facts = {key: _fact(value) for key, value in self.values.items()}
        # A method's file may move.
        facts["method"] = Fact(self.values["method"].rpartition("/")[2], self.values["method"])
        for key, files in self.info.get("data", {}).items():
            text = facts[key].text if key in facts else " ".join(files)
            facts[key] = Fact(digest_of(list(files.values())), text)
        digests = {VALIDATION: self.info.get("validation")}
        if self.config.get("tokenizer"):
            digests |= {TOKENIZER + name: one for name, one in self.info.get("assets", {}).items()}
        if self.folder.code_file.exists():
            digests["code of the method"] = self.folder.code_file.read_bytes().hex()
        facts |= {name: _fact(digest_of(one)[:_DIGITS]) for name, one in digests.items() if one}
        if weights := self.results.get("loss_weights"):
            facts[LOSS_WEIGHTS] = _fact({name: one for name, one in weights.items() if one})
        versions = self.info.get("versions", {})
        facts |= {f"version of {name}": _fact(one) for name, one in versions.items()}
        if commit := self.info.get("commit"):
            facts["commit of jaxpt"] = Fact(
                commit, commit[:_DIGITS] + "-dirty" * ("dirty" in commit)
            )
        return facts

    @functools.cached_property
    def _log(self) -> tuple[dict[str, np.ndarray], dict[str, Any], Costs]:
        log, points = read_log(self.path), collections.defaultdict[str, dict[int, float]](dict)
        for line in log:
            for name, value in line.items():
                if _is_number(value) and name != "step" and not name.startswith(PREFIX):
                    points[name][line["step"]] = value
        curves = {name: np.array(sorted(one.items()), float).T for name, one in points.items()}
        return curves, last_values(log), Costs(self.path, log, count=self.counts_flops)

    @property
    def curves(self) -> dict[str, np.ndarray]:
        """The steps and the finite values of each name in the log."""
        return self._log[0]

    @property
    def costs(self) -> Costs:
        return self._log[2]

    @functools.cached_property
    def latest(self) -> dict[str, Any]:
        """The last value of each name. An outcome saves reading the log."""
        if self.outcome and self.outcome.metrics:
            return {"step": self.outcome.step, **self.outcome.metrics}
        return {"step": 0, **self._log[1]}

    @functools.cached_property
    def scores(self) -> dict[str, float]:
        """The last training loss, and the last of each validation score and evaluator's."""
        names = (
            n for n in self.latest if n == "loss" or ("/" in n and not n.startswith(_NO_SCORES))
        )
        return {name: self.latest[name] for name in names if _is_number(self.latest[name])}

    @property
    def spent(self) -> Spent:
        spent = Spent.of_line(self.latest)
        return self.costs.total if spent.flops is None else spent

    @property
    def status(self) -> str:
        if self.outcome:
            return self.outcome.status
        is_finished = self.results and self.results.get("step", 0) >= self.latest["step"]
        return "finished" if is_finished else "unfinished"

    def state(self) -> str:
        """Its status, and why or where it ended early."""
        if self.outcome and self.outcome.reason:
            return f"{self.status}: {self.outcome.reason}"
        is_early = self.status != "finished"
        return self.status + f" at step {self.latest['step']:,}" * is_early


@dataclasses.dataclass(eq=False)
class Series:
    """Runs that differ only in their seed."""

    name: str
    runs: list[Run]

    @property
    def is_finished(self) -> bool:
        return all(run.status == "finished" for run in self.runs)

    @property
    def has_failed(self) -> bool:
        return any(run.status == "failed" for run in self.runs)

    def score(self, metric: str) -> OverSeeds:
        """None if a seed has failed or has no score: a mean of the survivors would flatter."""
        is_whole = not self.has_failed and all(metric in run.scores for run in self.runs)
        return OverSeeds([run.scores[metric] for run in self.runs] if is_whole else [])

    def spent(self) -> Spent:
        """The mean over its seeds."""
        columns = zip(*(run.spent for run in self.runs), strict=True)
        means: list[Any] = [None if None in one else statistics.fmean(one) for one in columns]
        return Spent(*(one and round(one) for one in means[:3]))._replace(seconds=means[3])

    def shortfalls(self) -> list[str]:
        """The statuses of its runs that have not finished."""
        return list(dict.fromkeys(run.status for run in self.runs if run.status != "finished"))

    def state(self) -> str:
        states = collections.Counter(run.state() for run in self.runs)
        return "; ".join(f"{n} " * (len(states) > 1) + state for state, n in states.items())


@dataclasses.dataclass
class Source:
    """One of the folders that were named. A sweep's series are in order of rank."""

    name: str
    series: list[Series]
    ranking: Ranking | None = None
    table: tuple[TableRecord, TableFolder] | None = None

    @property
    def is_run(self) -> bool:
        return not (self.ranking or self.table)


class Overlay:
    """Each run is in one series, even if it is named twice, and no two series share a name."""

    def __init__(self, folders: Sequence[PathLike]) -> None:
        real = {_real(folder): str(as_path(folder)) for folder in reversed(folders)}
        paths = [real[one] for one in dict.fromkeys(map(_real, folders))]
        names = short_names(paths)
        self.sources = [_source(path, names[path]) for path in paths]
        if len(self.sources) > 1:
            self._join()
        self.series = [series for source in self.sources for series in source.series]
        self.runs = [run for series in self.series for run in series.runs]
        taken = set[str]()
        for series in self.series:
            numbered = (f"{series.name} #{number}" for number in itertools.count(2))
            series.name = next(
                n for n in itertools.chain([series.name], numbered) if n not in taken
            )
            taken.add(series.name)

    def in_turn(self) -> list[Series]:
        """Each folder's first series, then each one's second: a sweep does not crowd out a run."""
        rounds = itertools.zip_longest(*(source.series for source in self.sources))
        return [series for one in rounds for series in one if series]

    def goal(self) -> Goal:
        """That of the first sweep, or else of the first run."""
        if goals := [source.ranking.goal for source in self.sources if source.ranking]:
            return goals[0]
        keys = (self.runs[0].config if self.runs else Config()).checkpoint
        return Goal(keys.best_metric, keys.best_mode)

    def _join(self) -> None:
        """Makes one series of single runs that are seeds of one experiment."""
        seen, experiments = set[str](), dict[str, tuple[Source, list[str]]]()
        for source in sorted(self.sources, key=lambda source: source.is_run):
            for series in source.series:
                series.runs = [run for run in series.runs if _real(run.path) not in seen]
                seen.update(_real(run.path) for run in series.runs)
                if not source.is_run:
                    series.name = f"{source.name}: {series.name}".removesuffix(": every seed")
            source.series = [series for series in source.series if series.runs]
            if not (source.is_run and source.series):
                continue
            (run,) = source.series[0].runs
            facts = {k: v.identity for k, v in run.facts.items() if not k.startswith(_INCIDENTAL)}
            facts.pop(LOSS_WEIGHTS, None)  # only a finished run has them
            if run.values.get("branch"):  # each seed has a parent of its own
                facts["branch"] = str((run.info.get("branched") or {}).get("step"))
            first, names = experiments.setdefault(digest_of(facts), (source, []))
            if first is source:
                names.append(source.name)
            elif run.config.seed not in (one.config.seed for one in first.series[0].runs):
                names.append(source.name)
                first.series[0].runs.append(run)
                first.name = first.series[0].name = _joined(names)
                source.series = []
        self.sources = [source for source in self.sources if source.series] or self.sources


def _source(path: str, name: str) -> Source:
    if (sweep := SweepFolder(path)).has_record():
        ranking = Ranking(sweep)
        return Source(name, _sweep_series(ranking), ranking=ranking)
    if (table := TableFolder(path)).has_record():
        record = table.read()
        return Source(name, _table_series(record, table), table=(record, table))
    if (run := RunFolder(path)).is_run():
        run.config()  # which says so if it is missing
        return Source(name, [Series(name, [Run(path)])])
    raise UserError(
        f"{path} has neither a run's run.json, nor a sweep's sweep.json, nor a table's table.json. "
        "Give the --workdir of `jaxpt train`, `jaxpt sweep` or `jaxpt table`."
    )


def _sweep_series(ranking: Ranking) -> list[Series]:
    keys, shared = [key for key in ranking.keys if key != "seed"], ranking.record.shared

    names = {key: re.sub(r"^(model|optimizer|train)\.(?!name$)", "", key) for key in keys}
    if len(set(names.values())) < len(keys):
        names = {key: key for key in keys}

    def run(row: Row) -> Run:
        return Run(ranking.folder.job(row.name), shared | row.trial.settings, row.trial.settings)

    settings = [
        [f"{names[k]}={_brief(one.settings[k])}" for k in keys if one.settings[k] is not None]
        or [f"{names[k]}=None" for k in keys]
        for one in ranking.groups
    ]
    return [
        Series(label or "every seed", list(map(run, group.rows)))
        for label, group in zip(_labels(settings), ranking.groups, strict=True)
    ]


def _table_series(record: TableRecord, folder: TableFolder) -> list[Series]:
    """A series takes the name of its row if it has one to itself, or else its own arguments."""
    rows = collections.defaultdict[str, set[str]](set)
    for slot in (slot for sheet in record.sheets for slot in sheet.slots):
        for model, *more in (record.jobs[score].models for score in slot.scores):
            for name in [] if more else runs_behind(record.jobs, model):  # a law is of many runs
                rows[name].add(slot.row)
    groups = collections.defaultdict[tuple[str, ...], dict[str, Run]](dict)
    for name, job in record.of_kind("runs").items():
        if (run := Run(folder.job(name))).has_begun:
            unseeded = [one for one in job.arguments if not one.startswith("seed=")]
            more = [f"init={model}" for model in job.models]
            more += [f"flops={job.flops:g}"] if job.flops else []
            groups[(*unseeded, *more)][name] = run
    shared = {config: set(arguments) for config, *arguments in groups}
    for config, *arguments in groups:
        shared[config] &= set(arguments)
    labels = _labels([[c, *(one for one in rest if one not in shared[c])] for c, *rest in groups])
    own_rows = [min(one) if len(one := rows[min(runs)]) == 1 else "" for runs in groups.values()]
    return [
        Series(row if row and own_rows.count(row) == 1 else label, list(runs.values()))
        for row, label, runs in zip(own_rows, labels, groups.values(), strict=True)
    ]


def _labels(settings: Sequence[Sequence[str]]) -> list[str]:
    texts = [" ".join(one) for one in settings]
    return list(map(without_paths(texts, paths_in(itertools.chain(*settings))), texts))


def _joined(names: Sequence[str]) -> str:
    return ", ".join(names) if len(names) <= 3 else f"{names[0]} and {len(names) - 1} more seeds"


def _brief(value: Any) -> str:
    """A search's values have more digits than a label has room for."""
    return f"{value:.4g}" if isinstance(value, float) else as_text(value)


def _config_class(method: Any) -> type[Config]:
    return config_class(method) if method in BUILT_IN else Config


@functools.cache
def _keys_of(method: str) -> list[str]:
    return list(values_of(config_class(method)()))


def _fact(value: Any) -> Fact:
    is_whole = isinstance(value, float) and value.is_integer()
    return Fact(json.dumps(int(value) if is_whole else value, sort_keys=True), as_text(value))


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


def _real(path: PathLike) -> str:
    return os.path.realpath(as_path(path)) if is_local(path) else str(as_path(path))
