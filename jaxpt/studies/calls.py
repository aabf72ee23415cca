"""`jaxpt.sweep` and `jaxpt.table`: the two commands, for a script or a notebook."""

import contextlib
import shlex
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ml_collections import ConfigDict

from jaxpt.config import Config, flatten
from jaxpt.presets import split_commas
from jaxpt.studies.as_code import code_of_config, code_of_tables, plain_value, written
from jaxpt.studies.cells import TableFolder
from jaxpt.studies.frames import frame_of, read_results
from jaxpt.studies.jobs import as_text
from jaxpt.studies.search import each_value
from jaxpt.studies.sweep import Sweep
from jaxpt.studies.sweep_folder import SweepFolder
from jaxpt.studies.table import SCALES, Table
from jaxpt.studies.table_study import TableStudy
from jaxpt.studies.workers import require_one_host
from jaxpt.utils import hosts
from jaxpt.utils.console import notice, printable
from jaxpt.utils.errors import UserError, require_choice
from jaxpt.utils.files import PathLike

if TYPE_CHECKING:
    from pandas import DataFrame

Settings = Mapping[str, Any] | Sequence[str]


def sweep(
    config: Config | ConfigDict | PathLike,
    workdir: PathLike,
    settings: Settings = (),
    *,
    metric: str | None = None,
    mode: str | None = None,
    ranking: bool = True,
    trials: int | None = None,
    search: str | None = None,
    early_stopping: bool | None = None,
    halving: bool = False,
    rungs: str | Sequence[float | str] | None = None,
    vectorise: int | None = None,
    workers: int | None = 0,
    retry_failed: bool = False,
    trust_code: bool = False,
) -> "DataFrame":
    """Runs or resumes `jaxpt sweep`, and returns its `read_results`: a row for each trial.

    `config` is a preset, a file, or a config that was edited in Python. In `settings` a list has a
    key's values to try, as in `{"optimizer.learning_rate": [1e-3, 3e-3], "seed": range(3)}`, and
    text is read as by the command, as in `"log:1e-4:1e-2"`. A list of `key=a,b` also serves.

    The options are the command's. Trials run in this process unless `workers` is a number of other
    processes, or None for one on each device. Ctrl-C saves, and raises `Interrupted`.
    """
    require_one_host()
    for name, count in {"trials": trials, "vectorise": vectorise}.items():
        _require_count(name, count, 1)
    _require_count("workers", workers, 0)
    require_choice("mode", mode or "min", ("min", "max"))
    require_choice("search", search or "bayes", ("bayes", "random"))
    arguments = _arguments(settings, is_swept=True)
    with contextlib.ExitStack() as stack:
        if isinstance(config, Config | ConfigDict):
            config = stack.enter_context(written(code_of_config(config), SweepFolder(workdir)))
        study = Sweep(
            str(config),
            workdir,
            arguments,
            metric=metric,
            mode=mode,
            ranking=ranking,
            trials=trials and int(trials),
            sampler=search,
            early_stopping=early_stopping,
            halving=halving,
            rungs=rungs,
            vectorise=vectorise and int(vectorise),
        )
        with _working(workers, _methods(study)):
            found = study.run(workers=workers, retry_failed=retry_failed, trust_code=trust_code)
    if steps := found.steps():
        notice(str(steps))
    found.require_success()
    if found.unranked or found.verdict:
        notice(printable(found.verdict or f"The trials are not ranked. {found.unranked}"))
    return read_results(workdir)


def table(
    name: Table | Sequence[Table] | PathLike,
    workdir: PathLike | None = None,
    settings: Settings = (),
    *,
    scale: str = "small",
    dry_run: bool = False,
    workers: int | None = 0,
    retry_failed: bool = False,
    trust_code: bool = False,
) -> "DataFrame":
    """Runs or resumes `jaxpt table`, and returns its `read_results`: a row for each cell.

    `name` is a built-in table, a file, or one or more `Table`, which need a `workdir`. `settings`
    has the table's keys, as in `{"data.train": "corpus.txt"}`. `workers` and Ctrl-C are as in
    `sweep`. With `dry_run`, there is a row for each run, and `attrs` has the `sources` and the
    estimated `cost`.
    """
    require_choice("scale", scale, SCALES)
    _require_count("workers", workers, 0)
    if hosts.are_named() and workers != 0:
        raise UserError("Several hosts do one job at a time, together. Leave out workers.")
    arguments = _arguments(settings, is_swept=False)
    with contextlib.ExitStack() as stack:
        if isinstance(name, Table | list | tuple):
            if workdir is None:
                raise UserError("Tables that were made in Python have no name. Give a workdir.")
            code = code_of_tables([name] if isinstance(name, Table) else name)
            home = stack.enter_context(tempfile.TemporaryDirectory()) if dry_run else workdir
            name = stack.enter_context(written(code, TableFolder(home)))
        if dry_run:
            return _plan(TableStudy(str(name), scale, workdir, arguments))
        hosts.join()
        study = TableStudy(str(name), scale, workdir, arguments)
        study.warn_of_untrusted_code(trust_code)
        with _working(workers, study.methods()):
            tables = study.run(workers=workers, retry_failed=retry_failed, trust_code=trust_code)
    hosts.on_leader(lambda: study.require_a_score(tables))
    return read_results(study.folder.path)


def _methods(study: Sweep) -> Iterator[str]:
    for point in each_value(study.axes):
        with study.checking(point) as config:
            yield config.method


def _plan(study: TableStudy) -> "DataFrame":
    rows = []
    for name, job in study.record.of_kind("runs").items():
        state = outcome.status if (outcome := study.folder.outcome(name)) else "to do"
        rows.append([name, state, job.models, shlex.join(job.arguments), job.flops])
    frame = frame_of(rows, ["run", "state", "init", "arguments", "flops"])
    frame.attrs = {
        "sources": [one._asdict() for one in study.sources],
        "cost": study.record.estimate,
    }
    return frame


def _require_count(name: str, count: Any, least: int) -> None:
    is_whole = hasattr(count, "__index__") and not isinstance(count, bool)
    if count is not None and not (is_whole and count >= least):
        raise UserError(f"{name} must be a whole number, at least {least}, not {count!r}.")


def _arguments(settings: Settings, is_swept: bool) -> list[str]:
    """As for the command, which the study's record then has."""
    if isinstance(settings, list | tuple) and all(isinstance(one, str) for one in settings):
        return list(settings)
    if not isinstance(settings, Mapping | ConfigDict):
        raise UserError(
            f"settings cannot be {settings!r}. Give a dictionary such as {{'seed': [0, 1]}}, or a "
            "list such as ['seed=0,1']."
        )
    arguments = []
    for key, given in flatten(settings).items():
        value = plain_value(given, key)
        if isinstance(value, list | tuple):
            if not value:
                raise UserError(f"{key} has no values. Give it one or more.")
            texts = [
                _item(key, one, is_alone=len(value) == 1) if is_swept else as_text(one)
                for one in value
            ]
            text = ",".join(texts)
        elif is_swept and not isinstance(given, str):  # a path is one value, commas and all
            text = _item(key, value, is_alone=True)
        else:
            text = as_text(value)
        arguments.append(f"{key}={text}")
    return arguments


def _item(key: str, value: Any, is_alone: bool) -> str:
    """One of a key's values, in quotes if it would otherwise split or swallow the next."""
    text = as_text(value)
    if is_alone and "," not in text:
        return text
    for written_as in (text, f"'{text}'", f'"{text}"'):
        if split_commas(f"{written_as},next") == [written_as, "next"]:
            return written_as
    raise UserError(f"{key} cannot be swept over {value!r}, with its commas and quotes.")


@contextlib.contextmanager
def _working(workers: int | None, methods: Iterable[str]) -> Iterator[None]:
    """Refuses workers that could not do the jobs. Without any, the runs share their programs."""
    if workers != 0:
        _require_workers_can(methods)
        yield
        return
    import jax
    from jax.experimental.compilation_cache.compilation_cache import reset_cache

    if jax.config.values["jax_compilation_cache_dir"] or hosts.count() > 1:
        yield
        return

    def configure(values: Mapping[str, Any]) -> None:
        for name, value in values.items():
            jax.config.update(name, value)
        reset_cache()

    with tempfile.TemporaryDirectory(prefix="jaxpt-") as scratch:
        ours = {
            "jax_compilation_cache_dir": scratch,
            "jax_persistent_cache_min_compile_time_secs": 0,
        }
        theirs = {name: jax.config.values[name] for name in ours}
        configure(ours)
        try:
            yield
        finally:
            configure(theirs)


def _require_workers_can(methods: Iterable[str]) -> None:
    for method in methods:
        if method.startswith("__main__:") or "<locals>" in method:
            raise UserError(
                f"Other processes cannot find the method {method.rpartition(':')[2]}, which was "
                "defined in a notebook, a script or a function. Leave out workers, or move the "
                "class to a file of its own."
            )
    bridge = sys.modules.get("jax._src.xla_bridge")  # any public call would start the back end
    if bridge and bridge.backends_are_initialized() and bridge.default_backend() != "cpu":
        raise UserError(
            f"This process holds the {bridge.default_backend().upper()}, so workers could not "
            "have it. Leave out workers, or call this before anything computes with JAX."
        )
