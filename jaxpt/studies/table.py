"""A table: the classes that its file is written in, and how its cells become jobs.

A job is named by a digest of its arguments and of the user's files that it reads. `jaxpt.Table`
imports this module, so it does not import JAX.
"""

import dataclasses
import inspect
import itertools
import pathlib
import re
import shlex
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from ml_collections import ConfigDict

from jaxpt.config import plain
from jaxpt.data.cache import digest_of
from jaxpt.presets import preset_files, split_commas
from jaxpt.studies.cells import Sheet, Slot, TableRecord
from jaxpt.studies.inputs import naming_digests
from jaxpt.studies.jobs import (
    FIT,
    LOG,
    Job,
    key_of,
    listed,
)
from jaxpt.utils.errors import UserError, did_you_mean, require_choice
from jaxpt.utils.user_code import import_file

# Whether the folder of a name holds the job as done otherwise. It also gets the jobs so far.
_IsOutdated = Callable[[str, Job, Mapping[str, Job]], bool]

SCALES = ("smoke", "small", "paper")
_DIGITS = 10  # of a job's digest
# Every table takes these keys, and gives them to all its runs. They are no part of a job's name.
CHECKPOINT_KEYS = ("checkpoint.every_steps", "checkpoint.keep")
MACHINE_KEYS = ("mesh.data", "mesh.fsdp", "mesh.model", *CHECKPOINT_KEYS, "log.tracker")


@dataclasses.dataclass(frozen=True)
class Run:
    """`jaxpt train CONFIG SETTINGS`. Equal runs are trained once, however many cells use them."""

    config: str
    settings: str = ""  # key=value arguments, quoted as for a shell
    _: dataclasses.KW_ONLY
    init: "Run | str | Sequence[Run | str]" = ()  # runs, or MODELs
    seeds: int = 1  # cells show the mean and standard deviation over the seeds
    search: str = ""  # key=a,b,c: the value with the best validation score is used
    flops: float | None = None  # fewer steps are taken, if the settings would cost more
    note: str = ""  # how it falls short of the paper; every cell that depends on it says so


@dataclasses.dataclass(frozen=True)
class Cell:
    """A model's `TASK/METRIC`. Without a model, the cell has only the paper's figure."""

    model: Run | str | None = None
    metric: str = ""
    paper: float | None = None
    _: dataclasses.KW_ONLY
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # of `jaxpt.evaluate`
    step: int | None = None  # the model at this step, in place of the last
    note: str = ""
    fit: Sequence[Run] = ()  # the runs of the scaling law that a metric `fit/NAME` is of


@dataclasses.dataclass(frozen=True)
class Table:
    """Cells by row, then by column. A table's file returns a list of these from `get_tables`."""

    title: str
    rows: Mapping[str, Mapping[str, Cell]]
    _: dataclasses.KW_ONLY
    source: str = ""  # of the paper's figures
    note: str = ""
    # A picture of the scores against a column, or against a number for each column, and its axis.
    against: str | Sequence[float] = ()
    axis: str = ""


def table_files() -> dict[str, pathlib.Path]:
    return preset_files("experiments/tables")


def plan(
    name: str,
    scale: str,
    settings: Sequence[str] = (),
    is_outdated: _IsOutdated | None = lambda *_: False,
) -> TableRecord:
    """The jobs and cells of a built-in table, or of a Python file with `get_tables(scale)`.

    Without `is_outdated`, the jobs are named by their arguments alone, and no input is read.
    """
    module = _table_file(name)
    tables = module.get_tables(scale, **_keywords(name, module.get_tables, settings))
    if not (isinstance(tables, list | tuple) and all(isinstance(one, Table) for one in tables)):
        raise UserError(f"get_tables in {name} must return a list of jaxpt.Table.")
    planner = _Planner(is_outdated)
    sheets = [planner.sheet(table) for table in tables]
    estimate = getattr(module, "COST", {}).get(scale, "not stated")
    return TableRecord(name, scale, list(settings), estimate, planner.jobs, sheets)


def machine_settings(name: str, settings: Iterable[str]) -> list[str]:
    """Those of a command's settings that go to every run, and not to `get_tables`."""
    keys = set(MACHINE_KEYS) - _own_keys(_table_file(name).get_tables).keys()
    return [one for one in settings if key_of(one) in keys]


def _table_file(name: str) -> types.ModuleType:
    if not name.endswith(".py"):
        require_choice("The table", name, table_files())
    module = import_file(table_files().get(name, name))
    if not hasattr(module, "get_tables"):
        raise UserError(f"{name} is not a table: it must define get_tables(scale).")
    return module


def _own_keys(function: Callable[..., Any]) -> dict[str, str]:
    """A key of the command is a parameter of `get_tables`, with a dot for its underscore."""
    parameters = list(inspect.signature(function).parameters)[1:]
    return {parameter.replace("_", ".", 1): parameter for parameter in parameters}


def _keywords(name: str, function: Callable[..., Any], settings: Iterable[str]) -> dict[str, Any]:
    known, keywords = _own_keys(function), {}
    for setting in settings:
        key, equals, text = setting.removeprefix("--config.").partition("=")
        if not (equals and text) or key not in (keys := [*known, *MACHINE_KEYS]):
            raise UserError(
                f"The table {name} cannot take {setting!r}.{did_you_mean(key, keys)} "
                f"Write key=value. Its keys are: {', '.join(dict.fromkeys(keys))}."
            )
        if key in known:
            keywords[known[key]] = text
    return keywords


class _Planner:
    """Turns tables into sheets, and gathers the jobs that their cells need."""

    def __init__(self, is_outdated: _IsOutdated | None) -> None:
        self.jobs: dict[str, Job] = {}
        self._is_outdated = is_outdated

    def sheet(self, table: Table) -> Sheet:
        slots = [
            self._slot(str(row), str(column), cell)
            for row, columns in table.rows.items()
            for column, cell in columns.items()
        ]
        against = table.against if isinstance(table.against, str) else list(table.against)
        columns = {slot.column for slot in slots}
        if against and not (
            against in columns if isinstance(against, str) else len(against) == len(columns)
        ):
            raise UserError(
                f"{table.title}: `against` must be a column's name, or a number for each column."
            )
        return Sheet(table.title, table.source, table.note, against, table.axis, slots)

    def _slot(self, row: str, column: str, cell: Cell) -> Slot:
        if not isinstance(cell, Cell) or not isinstance(cell.paper, int | float | None):
            raise UserError(
                f"{row}, {column}: give a jaxpt.Cell, with a number as the paper's figure, not "
                f"{cell!r}."
            )
        task, _, metric = cell.metric.rpartition("/")
        if cell.metric.startswith((f"{LOG}/", "valid/")):
            task, metric = LOG, cell.metric.removeprefix(f"{LOG}/")
        if cell.fit or cell.metric.startswith(f"{FIT}/"):
            return self._slot_of_law(row, column, cell)
        if cell.model and not (task and metric):
            raise UserError(
                f"{row}, {column}: write the metric as TASK/METRIC, such as analogy/accuracy, not "
                f"{cell.metric!r}."
            )
        if cell.step is not None and (type(cell.step) is not int or cell.step < 1):
            raise UserError(f"{row}, {column}: step is a whole number above 0, not {cell.step!r}.")
        options = plain(ConfigDict({k: v for k, v in cell.options.items() if v is not None}))
        scores = [
            self._add("scores", Job([task], [model], options, step=cell.step))
            for model in (self._models(cell.model) if cell.model else ())
        ]
        notes = dict.fromkeys(filter(None, [*_notes(cell.model), cell.note]))
        return Slot(row, column, scores, metric, cell.paper, list(notes))

    def _slot_of_law(self, row: str, column: str, cell: Cell) -> Slot:
        task, _, metric = cell.metric.partition("/")
        are_runs = all(isinstance(run, Run) for run in [*listed(cell.fit), *listed(cell.model)])
        if not (task == FIT and cell.fit and are_runs) or cell.step or cell.options:
            raise UserError(
                f"{row}, {column}: a cell of a scaling law has the metric fit/NAME, a list of runs "
                "as `fit`, and as its model None or the run to predict. It has no step or options."
            )
        fitted = list(dict.fromkeys(one for run in listed(cell.fit) for one in self._models(run)))
        predicted = [[one] for one in self._models(cell.model)] if cell.model else [[]]
        scores = [
            self._add("scores", Job([FIT], [*one, *fitted], {"predicts": bool(one)}))
            for one in predicted
        ]
        notes = [note for run in (*listed(cell.fit), cell.model) for note in _notes(run)]
        notes = list(dict.fromkeys(filter(None, [*notes, cell.note])))
        return Slot(row, column, scores, metric, cell.paper, notes)

    def _models(self, model: Run | str) -> list[str]:
        """The job, or the MODEL, for each seed."""
        if not isinstance(model, Run):
            return [str(model)]
        try:
            settings = shlex.split(model.settings)
        except ValueError as error:
            raise UserError(f"Cannot split the settings {model.settings!r}: {error}.") from None
        inits = [self._models(init) for init in listed(model.init)]
        if any(len(seeds) != 1 for seeds in inits) or model.seeds < 1:
            raise UserError(f"{model.config}: a run needs a seed, and each of its inits just one.")
        key, _, values = model.search.partition("=")
        searched = [[f"{key}={value}"] for value in split_commas(values)] or [[]]
        models = []
        for seed in range(model.seeds):
            arguments = [model.config, *settings, *[f"seed={seed}"] * bool(seed)]
            runs = [
                self._add("runs", Job(arguments + one, [i for (i,) in inits], flops=model.flops))
                for one in searched
            ]
            models.append(runs[0] if len(runs) == 1 else self._add("choices", Job(models=runs)))
        return models

    def _add(self, kind: str, job: Job) -> str:
        # A field with its default is left out, so that a new field renames no stored job.
        fields = {key: value for key, value in dataclasses.asdict(job).items() if value}
        is_outdated = self._is_outdated or (lambda *_: False)
        contents = naming_digests(kind, job, self.jobs) if self._is_outdated else []
        digest = digest_of([fields, contents])[:_DIGITS]
        label = re.sub(
            r"[^a-z0-9]+", "-", (job.arguments or ["best"])[0].rpartition("/")[2].lower()
        )
        first = f"{kind}/{label[:40].strip('-')}-{digest}"
        names = itertools.chain([first], (f"{first}-{number}" for number in itertools.count(2)))
        name = next(n for n in names if n in self.jobs or not is_outdated(n, job, self.jobs))
        self.jobs.setdefault(name, job)
        return name


def _notes(model: Run | str | None) -> list[str]:
    if not isinstance(model, Run):
        return []
    return [*(note for init in listed(model.init) for note in _notes(init)), model.note]
