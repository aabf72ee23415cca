"""From a table's file to its record. A job is named by all that decides its result."""

import dataclasses
import inspect
import pathlib
import re
import shlex
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from ml_collections import ConfigDict

from jaxpt.config import plain
from jaxpt.data.cache import digest_of
from jaxpt.presets import preset_files, split_commas
from jaxpt.studies.tables.declared import Cell, Run, Table
from jaxpt.studies.tables.inputs import input_digests
from jaxpt.studies.tables.record import Job, Record, Sheet, Slot
from jaxpt.utils.errors import UserError, did_you_mean, require_choice
from jaxpt.utils.user_code import import_file

_DIGITS = 10  # of a job's digest


def table_files() -> dict[str, pathlib.Path]:
    return preset_files("experiments/tables")


def plan(name: str, scale: str, settings: Sequence[str] = ()) -> Record:
    """`name` is a built-in table, or a Python file with `get_tables(scale)`."""
    if not name.endswith(".py"):
        require_choice("The table", name, table_files())
    module = import_file(table_files().get(name, name))
    if not hasattr(module, "get_tables"):
        raise UserError(f"{name} is not a table: it must define get_tables(scale).")
    tables = module.get_tables(scale, **_keywords(name, module.get_tables, settings))
    if not (isinstance(tables, list | tuple) and all(isinstance(one, Table) for one in tables)):
        raise UserError(f"get_tables in {name} must return a list of jaxpt.Table.")
    planner = _Planner()
    sheets = [planner.sheet(table) for table in tables]
    estimate = getattr(module, "COST", {}).get(scale, "not stated")
    return Record(name, scale, list(settings), estimate, planner.jobs, sheets)


def _keywords(name: str, function: Callable[..., Any], settings: Iterable[str]) -> dict[str, Any]:
    """A key of the command is a parameter of `get_tables`, with a dot for its underscore."""
    known = {
        key.replace("_", ".", 1): key for key in list(inspect.signature(function).parameters)[1:]
    }
    keywords = {}
    for setting in settings:
        key, equals, text = setting.removeprefix("--config.").partition("=")
        if not (equals and text) or key not in known:
            raise UserError(
                f"The table {name} cannot take {setting!r}.{did_you_mean(key, known)} "
                f"Write key=value. Its keys are: {', '.join(known) or 'none'}."
            )
        keywords[known[key]] = text
    return keywords


class _Planner:
    def __init__(self) -> None:
        self.jobs: dict[str, Job] = {}

    def sheet(self, table: Table) -> Sheet:
        slots = [
            self._slot(str(row), str(column), cell)
            for row, cells in table.rows.items()
            for column, cell in cells.items()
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
        if cell.model and not (task and metric):
            raise UserError(
                f"{row}, {column}: write the metric as TASK/METRIC, such as analogy/accuracy, not "
                f"{cell.metric!r}."
            )
        options = plain(ConfigDict({k: v for k, v in cell.options.items() if v is not None}))
        scores = [
            self._add("scores", Job([task], [model], options, step=cell.step))
            for model in (self._models(cell.model) if cell.model else ())
        ]
        notes = dict.fromkeys(filter(None, [*_notes(cell.model), cell.note]))
        return Slot(row, column, scores, metric, cell.paper, list(notes))

    def _models(self, model: Run | str) -> list[str]:
        """One for each seed."""
        if not isinstance(model, Run):
            return [str(model)]
        try:
            settings = shlex.split(model.settings)
        except ValueError as error:
            raise UserError(f"Cannot split the settings {model.settings!r}: {error}.") from None
        inits = [self._models(init) for init in _inits(model)]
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
        digest = digest_of([fields, input_digests(kind, job, self.jobs)])[:_DIGITS]
        label = re.sub(
            r"[^a-z0-9]+", "-", (job.arguments or ["best"])[0].rpartition("/")[2].lower()
        )
        name = f"{kind}/{label[:40].strip('-')}-{digest}"
        self.jobs.setdefault(name, job)
        return name


def _inits(run: Run) -> list[Run | str]:
    inits: Any = run.init if isinstance(run.init, list | tuple) else [run.init]
    return [init for init in inits if init]


def _notes(model: Run | str | None) -> list[str]:
    if not isinstance(model, Run):
        return []
    return [*(note for init in _inits(model) for note in _notes(init)), model.note]
