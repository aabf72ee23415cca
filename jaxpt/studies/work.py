"""One worker's part in a sweep: it takes whichever trial is free, until all have ended."""

import math
import time
from collections.abc import Callable

from jaxpt.studies import search, space
from jaxpt.studies.folder import Record, SweepFolder, Trial
from jaxpt.studies.outcomes import Outcome, Scores, read_log
from jaxpt.studies.plan import Plan
from jaxpt.studies.summary import require_metric
from jaxpt.studies.sweep import Request
from jaxpt.studies.trial import attempt
from jaxpt.utils.console import notice, printable

_SECONDS_BETWEEN_LOOKS = 1.0


def work(request: Request, announce: Callable[[str], None]) -> None:
    """`announce` is told the folder of each trial before its training starts."""
    _Worker(request, announce).run()


class _Worker:
    def __init__(self, request: Request, announce: Callable[[str], None]) -> None:
        self._request, self._announce = request, announce
        self._plan, self._folder = Plan(request), SweepFolder(request.workdir)
        self._goal = self._plan.goal
        is_search = self._plan.trials is not None
        self._stops_early = is_search if request.early_stopping is None else request.early_stopping
        self._curves: dict[str, list[float]] = {}  # of finished trials

    def run(self) -> None:
        plan, ended, was_waiting = self._plan, set[str](), False
        with self._folder.editing(plan.blank_record()) as record:
            plan.join(record, self._folder)
            if plan.trials is None:
                plan.add(record, space.grid(plan.axes))
            else:  # the seeds may be more than before
                for point, _ in self._history(record):
                    self._add_seeds(record, point)
        while True:
            own = plan.own_trials(record)
            for name, trial in own.items():
                if name not in ended and self._attempt(name, trial, record):
                    ended.add(name)
            if plan.trials is not None:
                record = self._extended(plan.trials)
                if len(plan.own_trials(record)) > len(own):
                    continue
            if ended.issuperset(own):
                return
            if not was_waiting:
                notice("Waiting for the trials that other workers have.")
            was_waiting = True
            time.sleep(_SECONDS_BETWEEN_LOOKS)

    def _attempt(self, name: str, trial: Trial, record: Record) -> Outcome | None:
        folder, is_trained_here = self._folder.trial(name), False

        def on_start() -> None:
            nonlocal is_trained_here
            is_trained_here = True
            self._announce(str(folder))
            settings = space.as_overrides(self._plan.point(trial))
            notice(printable(f"Trial {name}: {' '.join(settings)}"))

        outcome = attempt(
            self._plan.config(trial),
            folder,
            trust_code=self._request.trust_code,
            retry_before=self._request.retry_before,
            is_hopeless=lambda log: self._stops_early and self._is_behind(log, record),
            on_start=on_start,
        )
        if outcome and is_trained_here:
            self._announce("")
            score = self._goal.score(outcome.metrics)
            result = outcome.reason if score is None else f"{self._goal.metric} {score:.4f}"
            notice(printable(f"Trial {name} {outcome.status}. {result}".rstrip()))
        if outcome:
            require_metric(self._goal, outcome)
        return outcome

    def _costs(self, log: list[Scores]) -> list[float]:
        scores = map(self._goal.score, log)
        return [self._goal.cost(score) for score in scores if score is not None]

    def _is_behind(self, log: list[Scores], record: Record) -> bool:
        for name in record.named().keys() - self._curves.keys():
            outcome = self._folder.outcome(name)
            if outcome and outcome.status == "finished":
                self._curves[name] = self._costs(read_log(self._folder.trial(name)))
        return search.is_behind(self._costs(log), list(self._curves.values()))

    def _cost(self, name: str) -> float | None:
        outcome = self._folder.outcome(name)
        if outcome is None:
            return None
        score = self._goal.score(outcome.metrics)
        return math.inf if score is None else self._goal.cost(score)

    def _history(self, record: Record) -> search.History:
        points, costs = {}, dict[str, list[float | None]]()
        for name, trial in self._plan.own_trials(record).items():
            point = space.without_seed(self._plan.point(trial))
            points[space.identity(point)] = point
            costs.setdefault(space.identity(point), []).append(self._cost(name))
        return [(points[key], search.cost_over_seeds(costs[key])) for key in points]

    def _add_seeds(self, record: Record, point: space.Point) -> None:
        seeds = {key: axis for key, axis in self._plan.axes.items() if key == "seed"}
        self._plan.add(record, (point | seed for seed in space.grid(seeds)))

    def _extended(self, wanted: int) -> Record:
        """The record, with one more setting if the search is short of any."""
        record = self._folder.read()
        if len(self._history(record)) >= wanted:
            return record
        with self._folder.editing(record) as record:
            history, axes = self._history(record), space.without_seed(self._plan.axes)
            is_bayesian = self._request.search != "random"
            if len(history) < wanted and (
                point := search.propose(axes, history, bayesian=is_bayesian)
            ):
                self._add_seeds(record, point)
        return record
