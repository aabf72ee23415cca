"""Finds, without a network, the mistakes in a job that would show only on a rented TPU."""

import argparse
import contextlib
import dataclasses
import tempfile
import traceback
from collections.abc import Iterator, Sequence
from typing import Any

from ml_collections import ConfigDict

from jaxpt import cli
from jaxpt.cli.common import join_flag_values
from jaxpt.cli.studies import sweep_of, table_of
from jaxpt.config import Config
from jaxpt.data import hub
from jaxpt.data.corpus import dummy_text
from jaxpt.presets import checked, load_config
from jaxpt.registry import is_custom
from jaxpt.studies.jobs import OF_A_RUN, kind_of, listed
from jaxpt.studies.workers import environment_of, share_devices
from jaxpt.utils import cache_entries, hosts
from jaxpt.utils.accelerators import Accelerator
from jaxpt.utils.console import notice, warn
from jaxpt.utils.errors import JaxptError, UserError
from jaxpt.utils.files import NetworkNeeded, offline

from . import environment, trackers
from .reach import Reach


def parsed(job: Sequence[str]) -> argparse.Namespace:
    try:
        return cli.parse(job)
    except SystemExit:  # argparse has said why
        raise UserError("jaxpt would not take the arguments after `--`.") from None


def check_job(job: Sequence[str], accelerator: Accelerator, has_own_disks: bool) -> Reach:
    """Raises a `UserError` for a job that would fail. Returns what it reads."""
    args, reach = parsed(job), Reach(job, has_own_disks)
    for setting in (cache_entries.size_limit, cache_entries.page_limit, hosts.timeout_seconds):
        setting()  # the hosts get this shell's values
    with _as_on_a_host() as scratch:
        workdir, args.workdir = args.workdir, f"{scratch}/workdir"
        checker = _Checker(accelerator, reach)
        try:
            {"train": checker.train, "sweep": checker.sweep, "table": checker.table}[job[0]](args)
        except NetworkNeeded as error:
            warn(f"The job was checked only as far as its code reads {error}.")
        except JaxptError:
            raise
        except Exception as error:  # most likely in the user's own code
            notice(traceback.format_exc())
            raise UserError(f"The job would fail with {error!r}.") from None
    if workdir.rstrip("/") in {address.rstrip("/") for address in reach.in_buckets}:
        raise UserError(f"The job reads {workdir}. Give it a --workdir of its own.")
    return reach


@contextlib.contextmanager
def _as_on_a_host() -> Iterator[str]:
    """A new host starts in the checkout, with no data and an empty cache."""
    with tempfile.TemporaryDirectory(prefix="jaxpt-") as scratch:
        empty = dict.fromkeys(("JAXPT_CACHE_DIR", "JAXPT_DATA_DIR", "TFDS_DATA_DIR"), scratch)
        with (
            environment_of(empty | {"JAX_PLATFORMS": "cpu"}),
            contextlib.chdir(environment.CHECKOUT),
            offline(),
        ):
            yield scratch


@dataclasses.dataclass
class _Checker:
    accelerator: Accelerator
    reach: Reach
    _traced: set[str] = dataclasses.field(default_factory=set)

    def train(self, args: argparse.Namespace) -> None:
        self.reach.code(args.config)
        self._run(load_config(args.config, join_flag_values(args.extra)), self.accelerator.chips)

    def sweep(self, args: argparse.Namespace) -> None:
        from jaxpt.studies import comparing

        self.reach.code(args.config)
        sweep = sweep_of(args)
        chips = self._chips_of_a_worker(sweep.default_workers(args.workers))
        for point in sweep.points_to_check():
            with sweep.checking(point) as trial:
                config, sources = self._run(trial, chips)
                if hub.PREFIX not in repr(config):  # only the hub knows such a source's splits
                    comparing.require_no_test_data(config, sources, sweep.goal.metric)

    def table(self, args: argparse.Namespace) -> None:
        from jaxpt.evaluation.registry import task_data

        if args.dry_run:
            raise UserError("A table's --dry-run needs no TPU. The launcher's goes before `--`.")
        if self.accelerator.hosts > 1 and args.workers > 1:
            raise UserError("Several hosts do one job at a time, together. Leave out --workers.")
        self.reach.code(args.name)
        study, chips = table_of(args, offline=True), self._chips_of_a_worker(args.workers)
        self.reach.generates_named_sets = study.record.is_smoke
        for model in study.models:
            self.reach.model("The model", model)
        for name, job in study.jobs.items():
            if kind_of(name) == "runs":
                try:
                    self.reach.code(job.arguments[0])
                    config = study.config(job.arguments, job.models)
                    self._run(config, chips, own_init=not job.models)
                except UserError as error:
                    raise UserError(f"{error} (In {' '.join(job.arguments)}.)") from None
            elif kind_of(name) == "scores" and (task := job.arguments[0]) not in OF_A_RUN:
                self.reach.code(task)
                data = listed(job.options.get("data")) or task_data(task)
                for source in (*data, *listed(job.options.get("demonstrations"))):
                    self.reach.data(f"The data of {task}", source, is_optional=True)

    def _chips_of_a_worker(self, workers: int | None) -> int:
        chips = self.accelerator.chips
        if workers in (0, 1):
            return chips
        share_devices("tpu", chips, workers)  # refuses more workers than chips
        return 1

    def _run(
        self, requested: ConfigDict, chips: int, own_init: bool = True
    ) -> tuple[Config, dict[str, Any]]:
        self.reach.method(requested.method)
        if tracker := checked(requested).log.tracker:  # most mistakes show before JAX is imported
            trackers.require_destination(tracker)
            self.reach.trackers.add(tracker)

        from jaxpt.evaluation.registry import task_data
        from jaxpt.registry import method_class
        from jaxpt.studies.work import check_run, models_of
        from jaxpt.training.resolving import check_mesh

        config, sources = check_run(requested, on_devices=False)
        for key, source in sources.items():
            for one in listed(source):
                self.reach.data(key, one)
        corpora = [one for source in sources.values() for one in listed(source)]
        self.reach.require_disk(corpora, config.token_unit)
        for key, model in models_of(config):
            if own_init or key != "init":
                self.reach.model(key, model)
        for entry in config.eval.tasks:
            options = dict(entry) if hasattr(entry, "get") else {"task": entry}
            self.reach.code(task := str(options["task"]))
            data = listed(options.get("data")) or task_data(task)
            for source in (*data, *listed(options.get("demonstrations"))):
                self.reach.data(f"The data of {task}", source)
        check_mesh(method_class(config.method), config, chips, resolved=False)
        if not config.init:  # which decides the network and the tokens, and is not opened
            for source in listed(config.data.train)[:1]:
                self.reach.store(str(source), config)
            self._network(config, chips)
        return config, sources

    def _network(self, config: Config, chips: int) -> None:
        """Traces the network, on made-up text and with a tokenizer of the configured size."""
        from jaxpt.training.memory import OutOfMemory
        from jaxpt.training.plan import require_room

        unset = [key for key in ("data.train", "data.valid", "tokenizer.source") if config.get(key)]
        keys: dict[str, Any] = dict.fromkeys(unset) | {"seed": 0, "eval.tasks": ()}
        if (count := len(listed(config.data.train))) > 1:  # a mixture has a weight for each
            keys["data.train"] = [dummy_text()] * count
        config = config.replace(keys)
        # A sweep's many learning rates make one network.
        if (key := repr(config.replace({"optimizer.learning_rate": 0.0}))) in self._traced:
            return
        self._traced.add(key)
        try:
            require_room(config.editable(), self.accelerator, chips)
        except NetworkNeeded as error:
            warn(f"The method's network is unchecked, as its code reads {error}.")
        except UserError as error:
            if isinstance(error, OutOfMemory) or not is_custom(config.method):
                raise
            warn(f"The method's network is unchecked, as it refused made-up text: {error}")
