"""A sweep's trials, grouped over seeds and ranked."""

import dataclasses
import statistics
from typing import Any, NamedTuple

from jaxpt.studies.folder import SweepFolder, Trial
from jaxpt.studies.outcomes import Goal, Outcome
from jaxpt.studies.space import Point, as_text, identity, without_seed
from jaxpt.utils.console import csv_line
from jaxpt.utils.errors import UserError, did_you_mean

_NOT_RESULTS = ("learning_rate", "tokens_per_second", "utilisation")


class Table(NamedTuple):
    header: list[str]
    rows: list[list[Any]]


@dataclasses.dataclass(frozen=True)
class Row:
    name: str
    trial: Trial
    outcome: Outcome | None
    score: float | None

    @property
    def status(self) -> str:
        return self.outcome.status if self.outcome else "unfinished"


@dataclasses.dataclass
class Group:
    """The trials that differ only in their seed."""

    settings: Point
    rows: list[Row] = dataclasses.field(default_factory=list)
    rank: int | None = None  # only if every seed finished: a mean of survivors would flatter

    @property
    def scores(self) -> list[float]:
        return [row.score for row in self.rows if row.score is not None]

    @property
    def mean(self) -> float | None:
        return statistics.fmean(self.scores) if self.scores else None

    @property
    def deviation(self) -> float | None:
        return statistics.stdev(self.scores) if len(self.scores) > 1 else None

    @property
    def is_complete(self) -> bool:
        return all(row.status == "finished" and row.score is not None for row in self.rows)


class Summary:
    def __init__(self, folder: SweepFolder) -> None:
        self.folder, self.record = folder, folder.read()
        self.goal = goal = self.record.goal
        settings = [trial.settings for trial in self.record.trials]
        self.keys = [k for k in self.record.keys if any(s[k] != settings[0][k] for s in settings)]

        groups: dict[str, Group] = {}
        for name, trial in self.record.named().items():
            outcome, shared = folder.outcome(name), without_seed(trial.settings)
            row = Row(name, trial, outcome, goal.score(outcome.metrics) if outcome else None)
            groups.setdefault(identity(shared), Group(shared)).rows.append(row)
        self.groups = sorted(
            groups.values(), key=lambda g: (not g.is_complete, not g.scores, goal.cost(g.mean or 0))
        )
        for rank, group in enumerate(self.groups, 1):
            group.rank = rank if group.is_complete else None
        self.rows = [row for group in self.groups for row in group.rows]

    @property
    def best(self) -> Group | None:
        return next((group for group in self.groups if group.rank), None)

    def ranking(self) -> Table:
        """A row for each setting, the best first."""
        keys = [key for key in self.keys if key != "seed"]
        spread = ["deviation", "seeds"] if "seed" in self.keys else []
        rows = [
            [
                group.rank,
                *(as_text(group.settings[key]) for key in keys),
                group.mean,
                *([group.deviation, len(group.scores)] if spread else []),
                " ".join(row.name for row in group.rows),
                _note(group),
            ]
            for group in self.groups
        ]
        return Table(["rank", *keys, self.goal.metric, *spread, "trials", ""], rows)

    def metrics(self) -> list[str]:
        """The names of what trials have measured, the goal first."""
        names = {name for row in self.rows if row.outcome for name in row.outcome.metrics}
        return [self.goal.metric, *sorted(names - {self.goal.metric, *_NOT_RESULTS})]

    def csv(self) -> str:
        """A row for each trial."""
        keys, (goal, *others) = self.record.keys, self.metrics()
        spread = ["mean", "deviation", "seeds"]
        lines = [["rank", "trial", "status", *keys, goal, *spread, "step", *others, "reason"]]
        for group in self.groups:
            for row in group.rows:
                outcome = row.outcome
                line: list[Any] = [group.rank, f"trials/{row.name}", row.status]
                line += [row.trial.settings[key] for key in keys]
                line += [row.score, group.mean, group.deviation, len(group.scores)]
                if outcome:
                    line += [outcome.step, *map(outcome.metrics.get, others), outcome.reason]
                lines.append(line + [None] * (len(lines[0]) - len(line)))
        return "".join(map(csv_line, lines))


def _note(group: Group) -> str:
    """What befell the trials that did not finish. They are named unless all fared alike."""
    names: dict[str, list[str]] = {}
    for row in group.rows:
        fate = row.status
        if fate != "finished":
            if outcome := row.outcome:
                fate += f": {outcome.reason}" if outcome.reason else f" at step {outcome.step:,}"
            names.setdefault(fate, []).append(row.name)
    return "; ".join(
        fate if len(some) == len(group.rows) else f"{' '.join(some)} {fate}"
        for fate, some in names.items()
    )


def require_metric(goal: Goal, outcome: Outcome) -> None:
    """Refuses a misspelt metric. Only a trained run can tell which there are."""
    scores = [name for name in outcome.metrics if name.startswith(goal.metric.split("/")[0] + "/")]
    if scores and goal.metric not in scores:
        raise UserError(
            f"The trials have no score {goal.metric!r}.{did_you_mean(goal.metric, scores)} Give "
            f"--metric one of {', '.join(scores)}. What has been trained is kept."
        )
