"""`jaxpt table` as a study: its checks before any training, its folder, and its summaries.

`jaxpt.table` imports this module, so it imports JAX and Matplotlib only inside functions.
"""

import dataclasses
import glob
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from jaxpt.config import LENGTH_KEYS, Config, Mesh
from jaxpt.data import catalogue, hub, tfds
from jaxpt.data.cache import digest_of
from jaxpt.data.digests import hashing_buckets
from jaxpt.data.generated import is_generated, write_generated
from jaxpt.presets import apply_overrides
from jaxpt.registry import config_class, is_custom
from jaxpt.storage.metrics import read_log
from jaxpt.storage.outputs import write_summary
from jaxpt.studies import cells, comparing
from jaxpt.studies.as_code import is_written
from jaxpt.studies.cells import Filled, Sheet, TableFolder
from jaxpt.studies.inputs import Inputs, is_recorded, parts_of
from jaxpt.studies.jobs import (
    OF_A_RUN,
    Job,
    Outcome,
    Study,
    as_overrides,
    failure,
    key_of,
    kind_of,
    listed,
    not_given,
    preset_values,
    runs_behind,
    steps_to_score,
    values_of,
)
from jaxpt.studies.table import CHECKPOINT_KEYS, MACHINE_KEYS, machine_settings, plan
from jaxpt.studies.workers import environment_of, run_study
from jaxpt.utils import hosts
from jaxpt.utils.console import notice, printable, warn
from jaxpt.utils.errors import UserError, did_you_mean
from jaxpt.utils.files import PathLike, as_path, files_with_prefix

_Checked = dict[str, tuple[Config, dict[str, Any]]]  # by run: its config, and its data by key

_FORMATS = {"table.md": cells.markdown, "table.csv": cells.csv, "table.tex": cells.latex}
_NO_EFFECT_ON_RESULTS = ("mesh.", "log.", "profile.", "checkpoint.keep_steps")


class Source(NamedTuple):
    """A data set or a model that a table reads."""

    name: str
    state: str  # on disk, download, in TFDS, generated or missing
    remedy: str = ""


class TableStudy(Study[list[Filled]]):
    """The arguments are those of `jaxpt table`.

    Making one finds every mistake that shows without training. It writes and downloads nothing.
    With `offline` it looks at no data or model either, so it cannot name the jobs for a run.
    """

    folder: TableFolder
    job_noun = "job"
    retries_mistakes = True  # a missing file is quick to meet again, and may be there now

    def __init__(
        self,
        name: str,
        scale: str,
        workdir: PathLike | None = None,
        settings: Sequence[str] = (),
        *,
        offline: bool = False,
    ) -> None:
        self.folder = TableFolder(workdir or f"runs/{as_path(name).stem}-{scale}")
        self.commits_folder = self.folder.path / "hub"
        hashes = self.folder.has_record() and self.folder.read().hashes_buckets
        self._inputs = Inputs(named_sets=scale != "smoke", hashes_buckets=hashes)
        with hashing_buckets(hashes):
            self.record = plan(name, scale, settings, None if offline else self._is_outdated)
        self.record.hashes_buckets = hashes
        self._machine = machine_settings(name, settings)
        self.jobs, self.pinned = self.record.jobs, {}
        self._require_usable_folder()
        self._pin_presets()
        self._repeat_runs_without_checkpoints()
        checked: _Checked = {}  # not kept, as each worker gets a copy of the study
        self.data, self.models = self._check_jobs(checked)
        self.sources = [] if offline else self._find_sources()
        self._doubts = self._check_searches(checked, offline)
        for slot in (slot for sheet in self.record.sheets for slot in sheet.slots):
            slot.notes += dict.fromkeys(note for one in slot.scores for note in self._notes(one))
        for sheet in self.record.sheets if scale != "smoke" else ():
            columns = dict.fromkeys(one.column for one in sheet.slots if one.scores[1:])
            modes = {column: self._mode(sheet, column, checked) for column in columns}
            sheet.modes = {column: mode for column, mode in modes.items() if mode}

    def run(
        self, *, workers: int | None = 1, retry_failed: bool = False, trust_code: bool = False
    ) -> list[Filled]:
        """Does what is unfinished, writes the tables in every format, and returns them."""
        for source in self.sources:
            if source.state == "missing":
                warn(f"{source.name} is missing, so its cells will stay empty. {source.remedy}")
        hosts.gathered()  # all have read the folder
        hosts.on_leader(self._write_record)
        if hosts.count() > 1:  # what is in a host's cache may have led it to other names
            jobs = hosts.on_leader(lambda: dataclasses.asdict(self.record)["jobs"])
            self.jobs = self.record.jobs = {name: Job(**job) for name, job in jobs.items()}
        generated = {"JAXPT_DATA_DIR": str(self.folder.path / "generated")}
        with environment_of(generated if self.record.is_smoke else {}):
            return run_study(self, workers, retry_failed, trust_code)

    def config(self, arguments: Sequence[str], inits: Sequence[str] = ()) -> ConfigDict:
        config = super().config(arguments, inits)
        # Averaging and annealing follow the checkpoints, which are then a part of the recipe.
        anneals = config.schedule.plateau_factor < 1 and not config.eval.every_steps
        kept = CHECKPOINT_KEYS if anneals or config.checkpoint.average > 1 else ()
        apply_overrides(config, [one for one in self._machine if key_of(one) not in kept])
        return config

    def start(self) -> None:
        """Refuses a mesh that these devices cannot have, which would fail every run in turn."""
        from jaxpt.sharding import make_mesh

        mesh = ConfigDict({"mesh": Mesh().editable()})
        apply_overrides(mesh, [one for one in self._machine if key_of(one).startswith("mesh.")])
        make_mesh(**mesh.mesh)

    def opens_custom_code(self) -> bool:
        """Whether some job opens the run of a custom method."""
        opened = {model for job in self.jobs.values() for model in job.models}
        runs = (job for name, job in self.record.of_kind("runs").items() if name in opened)
        methods = (self.config(job.arguments).method for job in runs)
        return any(is_custom(one) and not one.startswith("__main__:") for one in methods)

    def warn_of_untrusted_code(self, trust_code: bool) -> None:
        if not trust_code and self.opens_custom_code():
            warn("A custom method will train, but its cells stay empty without --trust-code.")

    def methods(self) -> set[str]:
        return {self.config(job.arguments).method for job in self.record.of_kind("runs").values()}

    def require_a_score(self, tables: Sequence[Filled]) -> None:
        if self.jobs and not any(one.values for table in tables for one in table.entries.values()):
            outcomes = map(self.folder.outcome, self.jobs)
            failed = [one for one in outcomes if one and one.status == "failed"]
            first = f"The first failure: {failed[0].reason}" if failed else "The notes say why."
            raise failure(failed, f"No cell has a score. {first}")

    def describe(self, name: str) -> str:
        job, number = self.jobs[name], list(self.jobs).index(name) + 1
        options = [f"{key}={value}" for key, value in job.options.items()]
        text = " ".join([*job.arguments, *options, *(f"of {model}" for model in job.models)])
        return f"[{number}/{len(self.jobs)}] {name}: {text}"

    def job_started(self, name: str) -> None:
        self._inputs.record(self.folder.job(name), name, self.jobs)

    def job_ended(self, name: str, outcome: Outcome, is_new: bool) -> None:
        if is_new and outcome.reason:
            notice(printable(f"{name} failed. {outcome.reason}"))
        if is_new or not is_recorded(self.folder.job(name)):
            self._inputs.record(self.folder.job(name), name, self.jobs)

    def summarise(self) -> list[Filled]:
        """Of several hosts, the leader alone has the tables."""
        from jaxpt.studies.plots import draw_table

        if not hosts.is_leader():
            return []
        tables = [Filled(sheet, self.record, self.folder) for sheet in self.record.sheets]
        for name, text_of in _FORMATS.items():
            write_summary(self.folder.path / name, text_of(tables).encode())
        for number, table in enumerate(tables, 1):
            for kind in ("svg", "pdf"):
                if image := draw_table(table, kind):
                    write_summary(self.folder.path / f"table-{number}.{kind}", image)
        return tables

    def _write_record(self) -> None:
        self.folder.write(self.record)
        if self.record.is_smoke:
            sets = {one.name.partition(":")[0] for one in self.sources if one.state == "generated"}
            write_generated(self.folder.path / "generated", sets)

    def _mode(self, sheet: Sheet, column: str, checked: _Checked) -> str | None:
        """Whether min or max is better in a column, if all its cells measure the same."""
        slots = [slot for slot in sheet.slots if slot.column == column and slot.scores]
        jobs = [self.jobs[slot.scores[0]] for slot in slots]
        first, metric = jobs[0], slots[0].metric
        if not all(
            (slot.metric, job.arguments, job.options, len(job.models))
            == (metric, first.arguments, first.options, 1)
            for slot, job in zip(slots, jobs, strict=True)
        ):
            return None
        behind = [runs_behind(self.jobs, job.models[0]) for job in jobs]
        configs = [checked[run][0] for some in behind for run in some]
        compares = comparing.measures_alike(
            first.arguments[0], metric, configs if all(behind) else None
        )
        return comparing.mode_of(metric) if compares else None

    def _is_outdated(self, name: str, job: Job, jobs: Mapping[str, Job]) -> bool:
        from jaxpt.storage.migrations import scored_differently

        is_scored = kind_of(name) == "scores" and self.folder.is_finished(name)
        if is_scored and scored_differently(self.folder.result(name)):
            return True
        return self._inputs.have_changed(self.folder.job(name), name, job, jobs)

    def _require_usable_folder(self) -> None:
        path, here = self.folder.path, self.record
        if self.folder.has_record():
            there = self.folder.read()
            if (_identity(there.name), there.scale) != (_identity(here.name), here.scale):
                raise UserError(
                    f"{path} holds the table {there.name} at the scale {there.scale}. "
                    "Choose another --workdir."
                )
        elif path.exists():
            names = [entry.name for entry in path.iterdir()] if path.is_dir() else [path.name]
            if visible := [
                name for name in names if not (name.startswith(".") or is_written(name))
            ]:
                raise UserError(
                    f"{path} holds {min(visible)}, and is not a table's folder (it has no "
                    "table.json). Choose another --workdir."
                )

    def _pin_presets(self) -> None:
        """Gives new runs the preset's values that the table's trained runs had, with a note.

        A job's digest has a preset's name and not its values, which a new release may change.
        """
        from jaxpt.storage.run_folder import RunFolder

        seen: dict[tuple[str, str], tuple[Any, str]] = {}  # by CONFIG and key: a value and its run
        for name, job in self.record.of_kind("runs").items():
            config, run = job.arguments[0], RunFolder(self.folder.job(name))
            if not run.has_trained() or run.config().branch:  # that has its parent's values
                continue
            kind = config_class(self.config(job.arguments).method)  # for the keys that are newer
            then = values_of(kind.of(run.config())) | run.info()["requested"]
            commanded = set(MACHINE_KEYS).intersection(run.info()["overrides"] or ())
            for key, today in _left_to_preset(job, preset_values(config)).items():
                if key in then.keys() - commanded and not key.startswith(_NO_EFFECT_ON_RESULTS):
                    value, other = seen.setdefault((config, key), (then[key], name))
                    if value != then[key]:
                        raise UserError(
                            f"{self.folder.job(other)} and {run.path} were trained with different "
                            f"versions of {config}: {key} was {value!r} and {then[key]!r}. Delete "
                            "one with the jobs that depend on it, or choose another --workdir."
                        )
                    if value != today:
                        self.pinned.setdefault(config, {})[key] = value

    def _repeat_runs_without_checkpoints(self) -> None:
        """A cell may be added when its run is past its step. The run is then trained once more."""
        from jaxpt.storage.run_folder import RunFolder

        jobs: dict[str, Job] = {}
        for name, job in self.jobs.items():
            if job.step and job.needs(self.jobs):
                run = job.models[0]
                if kind_of(run) == "choices" and self.folder.is_finished(run):
                    run = self.folder.result(run)["run"]
                saved = RunFolder(self.folder.job(run)).checkpoints.steps()
                lost = [s for s in steps_to_score(self.jobs, run) if s < max(saved, default=0)]
                lost = sorted(set(lost) - set(saved))
                if job.step in lost and not self.folder.is_finished(name):
                    again = f"{run}-again-{digest_of(lost)[:4]}"
                    jobs[again], job = self.jobs[run], dataclasses.replace(job, models=[again])
            jobs[name] = job
        self.jobs = self.record.jobs = jobs

    def _check_searches(self, checked: _Checked, offline: bool) -> dict[str, str]:
        """Refuses a search that cannot be ranked. If it has begun already, its cells say so."""
        doubts = {}
        for name, job in self.record.of_kind("choices").items():
            checks = [checked[run] for run in job.models]
            try:
                metric = comparing.goal_of_search([config for config, _ in checks]).metric
                for config, sources in checks:
                    if not (offline and hub.PREFIX in repr(config)):  # the hub knows the splits
                        comparing.require_no_test_data(config, sources, metric)
            except UserError as error:
                if not any(read_log(self.folder.job(run)) for run in job.models):
                    first = self.jobs[job.models[0]]
                    raise UserError(f"{error} (In {' '.join(first.arguments)}.)") from None
                doubts[name] = f"Its search cannot be relied on. {error}"
        return doubts

    def _notes(self, name: str) -> Iterable[str]:
        """How the jobs behind a score differ from today's presets, or from its rules."""
        job = self.jobs[name]
        if name in self._doubts:
            yield self._doubts[name]
        for needed in job.needs(self.jobs):
            yield from self._notes(needed)
        config = job.arguments[0] if kind_of(name) == "runs" else ""
        if values := as_overrides(_left_to_preset(job, self.pinned.get(config, {}))):
            yield f"With an earlier version of {config}, which had {' '.join(values)}."

    def _check_jobs(self, checked: _Checked) -> tuple[list[str], list[str]]:
        """Checks every job, fills in `checked`, and returns the data and models that they read."""
        from jaxpt.evaluation import registry
        from jaxpt.studies.work import check_run

        data, models = list[Any](), list[str]()
        for name, job in self.jobs.items():
            models += (part for one in job.models if one not in self.jobs for part in parts_of(one))
            try:
                if kind_of(name) == "runs":
                    asked = self.config(job.arguments, job.models)
                    config, read = checked[name] = check_run(asked, on_devices=False)
                    last = max(steps_to_score(self.jobs, name), default=0)
                    if last > (config.train.steps or last):
                        raise UserError(
                            f"A cell asks for step {last:,} of a run of {config.train.steps:,}."
                        )
                    data += (one for source in read.values() for one in listed(source))
                elif kind_of(name) == "scores" and (task := job.arguments[0]) in OF_A_RUN:
                    if not job.needs(self.jobs):
                        raise UserError(
                            f"Only a run of the table has a {task}, and {job.models[0]} is none."
                        )
                elif kind_of(name) == "scores":
                    registry.check_options(task, job.options)
                    data += listed(job.options.get("data")) or registry.task_data(task)
            except UserError as error:
                raise UserError(f"{error} (In {' '.join(job.arguments)}.)") from None
        return list(dict.fromkeys(map(str, data))), list(dict.fromkeys(models))

    def _find_sources(self) -> list[Source]:
        from jaxpt import loading

        sources = [self._data_source(source) for source in self.data]
        for model in self.models:
            if catalogue.is_named(model):
                sources.append(self._data_source(model))
            else:
                sources.append(
                    Source(model, "download" if loading.is_on_the_hub(model) else "on disk")
                )
        return sources

    def _data_source(self, source: str) -> Source:
        if catalogue.is_named(source):
            name, state = source.partition(":")[0], catalogue.availability(source)
            if self.record.is_smoke:
                if is_generated(name):
                    return Source(source, "generated")
                raise UserError(f"The scale smoke cannot generate {source}. Use another set there.")
            remedy = catalogue.preparation(name) or f"See `jaxpt data show {name}`."
            return Source(source, state, remedy if state == "missing" else "")
        if hub.is_uri(source):
            hub.parse(source)
            return Source(source, "download")
        if source.startswith(tfds.PREFIX):
            return Source(source, "in TFDS")
        if not (as_path(source).exists() or files_with_prefix(source) or glob.has_magic(source)):
            raise UserError(
                f"The catalogue lacks {source!r}, and there is no such file."
                f"{did_you_mean(source, catalogue.CATALOGUE)} Give a path, or a name from "
                "`jaxpt data list`."
            )
        return Source(source, "on disk")


def _identity(table: str) -> str:
    """A table's file may move, and tables that were made in Python may change."""
    return "" if is_written(table) else as_path(table).name


def _left_to_preset(job: Job, values: dict[str, Any]) -> dict[str, Any]:
    """The values of the keys that neither a run's arguments, nor its inits or budget, decide."""
    decided = ["init"] * bool(job.models) + list(LENGTH_KEYS) * bool(job.flops)
    return not_given(values, [*job.arguments, *decided])
