"""One worker's part in a table: it takes whichever job is free and ready, until all have ended."""

import dataclasses
import math
import time
from collections.abc import Callable
from typing import Any

from ml_collections import ConfigDict

from jaxpt import loading
from jaxpt.data import catalogue
from jaxpt.evaluation.registry import evaluate
from jaxpt.models import Model
from jaxpt.storage.run_folder import RunFolder
from jaxpt.studies.outcomes import Goal, Status
from jaxpt.studies.tables.checks import config_of, parts_of
from jaxpt.studies.tables.folder import TableFolder
from jaxpt.studies.tables.record import COST, Job, Record, kind_of
from jaxpt.studies.trial import settle
from jaxpt.tasks.base import TaskModel
from jaxpt.training import train as resolving
from jaxpt.training import train as runner
from jaxpt.training.plan import cost_of, steps_within
from jaxpt.utils.console import notice, printable
from jaxpt.utils.errors import UserError

_SECONDS_BETWEEN_LOOKS = 1.0


@dataclasses.dataclass(frozen=True)
class Order:
    record: Record
    workdir: str
    started: float  # in seconds since 1970
    retry_failed: bool = False
    trust_code: bool = False


def work(order: Order, announce: Callable[[str], None]) -> None:
    """`announce` is told the folder of each job before it starts."""
    _Worker(order, announce).run()


class _Worker:
    def __init__(self, order: Order, announce: Callable[[str], None]) -> None:
        self._order, self._record, self._announce = order, order.record, announce
        self._folder = TableFolder(order.workdir)
        self._loaded: dict[str, Model] = {}  # the last one, for the next column of its row

    def run(self) -> None:
        pending, was_waiting = dict(self._record.jobs), False
        while pending:
            before = len(pending)
            for name in list(pending):
                if pending.keys().isdisjoint(self._record.needs(name)) and self._end(name):
                    del pending[name]
            if len(pending) == before:
                if not was_waiting:
                    notice("Waiting for the jobs that other workers have.")
                was_waiting = True
                time.sleep(_SECONDS_BETWEEN_LOOKS)

    def _end(self, name: str) -> bool:
        """Whether the job is over: done, failed, or impossible. If not, another worker has it."""
        folder, job, kind = self._folder, self._record.jobs[name], kind_of(name)
        needed = [folder.outcome(one) for one in self._record.needs(name)]
        ready = [bool(outcome and outcome.status == "finished") for outcome in needed]
        # A search goes on without a value that diverged, but waits for a mistake to be mended.
        is_settled = all(outcome and not outcome.is_mistake for outcome in needed)
        if not (all(ready) or (kind == "choices" and is_settled and any(ready))):
            return True
        earlier, is_done_here = folder.outcome(name), False
        # A mistake, such as a missing file, is quick to meet again, and may have been mended.
        is_retried = self._order.retry_failed or (earlier and earlier.is_mistake)

        def on_start() -> None:
            nonlocal is_done_here
            is_done_here = True
            self._announce(str(folder.job(name)))
            number = list(self._record.jobs).index(name) + 1
            notice(printable(f"[{number}/{len(self._record.jobs)}] {name}: {_summary(job)}"))

        def act() -> Status:
            {"runs": self._train, "choices": self._choose, "scores": self._score}[kind](name, job)
            return "finished"

        outcome = settle(folder.job(name), act, self._order.started if is_retried else 0, on_start)
        if outcome and is_done_here:
            self._announce("")
            if outcome.reason:
                notice(printable(f"{name} failed. {outcome.reason}"))
        return outcome is not None

    def _path(self, model: str) -> str:
        if model in self._record.jobs:
            return str(self._folder.job(self._folder.run_of(model)))
        if catalogue.is_named(parts_of(model)[0]):
            return "+".join(str(catalogue.locate(part)) for part in parts_of(model))
        return model

    def _train(self, name: str, job: Job) -> None:
        self._loaded.clear()
        config = config_of(job, [self._path(model) for model in job.models])
        run = RunFolder(self._folder.job(name))
        if run.has_trained():  # the table's folder may have moved since
            config.init = run.config().init
        if job.flops:
            steps = run.config().train.steps if run.has_trained() else None
            config.train.steps = steps or self._steps_within(job.flops, config)
        runner.train(config, run.path, trust_code=self._order.trust_code)

    def _steps_within(self, flops: float, config: ConfigDict) -> int:
        kind = resolving.check_keys(config)
        pretrained = resolving.load_pretrained(config, self._order.trust_code)
        resolved, _, assets = resolving.resolve(kind, config, pretrained)
        return steps_within(flops, loading.in_float32(kind, resolved, assets))

    def _choose(self, name: str, job: Job) -> None:
        """By validation; or by the training loss, for a method that holds nothing out."""

        def cost(run: str) -> float:
            outcome, keys = self._folder.outcome(run), RunFolder(self._folder.job(run)).config()
            assert outcome is not None
            goal = Goal(keys.checkpoint.best_metric, keys.checkpoint.best_mode)
            goal = goal if goal.metric in outcome.metrics else Goal("loss", "min")
            score = goal.score(outcome.metrics)
            return math.inf if score is None else goal.cost(score)

        best = min(filter(self._folder.is_finished, job.models), key=cost)
        self._folder.write_result(name, {"run": best})

    def _score(self, name: str, job: Job) -> None:
        (task,), path = job.arguments, self._path(job.models[0])
        if task == COST:
            self._folder.write_result(name, _cost(RunFolder(path), self._order.trust_code))
            return
        path = path if job.step is None else str(RunFolder(path).checkpoints.path(job.step))
        if path not in self._loaded:
            self._loaded.clear()
            self._loaded[path] = loading.load(path, trust_code=self._order.trust_code)
        model = self._loaded[path]
        result: dict[str, Any] = dict(evaluate(model, task, **job.options))
        if isinstance(model, TaskModel) and job.models[0] in self._record.jobs:
            result["trained_on"] = model.task.partial_training()
        self._folder.write_result(name, result)


def _cost(run: RunFolder, trust_code: bool) -> dict[str, Any]:
    config, step = run.config(), run.checkpoints.newest_sound()
    if step is None:
        raise UserError(f"{run.path} has no sound checkpoint. Delete it to train it again.")
    kind = loading.stored_method(run, trust_code)
    cost = cost_of(loading.in_float32(kind, config, loading.stored_assets(run, trust_code)))
    notes = run.checkpoints.notes(step)
    metrics = {"parameters": cost.parameters, "flops": cost.flops_per_step * step}
    return {"metrics": metrics | {name: notes[name] for name in ("tokens", "seconds")}}


def _summary(job: Job) -> str:
    options = [f"{key}={value}" for key, value in job.options.items()]
    return " ".join([*job.arguments, *options, *(f"of {model}" for model in job.models)])
