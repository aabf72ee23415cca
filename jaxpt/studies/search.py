"""Optuna's choice of the next settings, and of the trials to stop early.

Each question gets a new study in memory, filled from the sweep's folder. So there is no database to
share between machines or to repair, and the same history always gives the same answer.
"""

import math
import statistics
from collections.abc import Mapping, Sequence

import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)

from jaxpt.studies.space import Axis, Point, Range

_RANDOM_TRIALS = 6  # before Bayesian search has enough to go by
_TRIALS_BEFORE_STOPPING = 4
_DRAWS = 200  # to find settings that are new

# Settings that were tried, and their cost: infinite if they failed, None if it is not known yet.
History = Sequence[tuple[Point, float | None]]

optuna.logging.set_verbosity(optuna.logging.WARNING)


def propose(axes: Mapping[str, Axis], history: History, *, bayesian: bool) -> Point | None:
    """Settings that have not been tried, or None if none are to be found."""
    distributions = {key: _distribution(axis) for key, axis in axes.items()}
    seed = len(history)
    tpe = optuna.samplers.TPESampler(n_startup_trials=_RANDOM_TRIALS, seed=seed)
    at_random = optuna.samplers.RandomSampler(seed=seed)
    study = optuna.create_study(sampler=tpe if bayesian else at_random)
    for point, cost in history:
        if cost is not None:
            params = {
                key: point[key] if isinstance(axis, Range) else axis.index(point[key])
                for key, axis in axes.items()
            }
            study.add_trial(
                optuna.trial.create_trial(params=params, distributions=distributions, value=cost)
            )
    tried = [point for point, _ in history]
    for _ in range(_DRAWS):
        drawn = study.ask(distributions).params
        point = {
            key: axis.tidy(drawn[key]) if isinstance(axis, Range) else axis[drawn[key]]
            for key, axis in axes.items()
        }
        if point not in tried:
            return point
        study.sampler = at_random
    return None


def _distribution(axis: Axis) -> BaseDistribution:
    if not isinstance(axis, Range):  # by position, because Optuna's choices cannot be lists
        return CategoricalDistribution(list(range(len(axis))))
    if isinstance(axis.low, int):
        return IntDistribution(axis.low, int(axis.high), log=axis.log)
    return FloatDistribution(axis.low, axis.high, log=axis.log)


def cost_over_seeds(costs: Sequence[float | None]) -> float | None:
    known = [cost for cost in costs if cost is not None]
    return math.inf if math.inf in known else statistics.fmean(known) if known else None


def is_behind(costs: Sequence[float], finished: Sequence[Sequence[float]]) -> bool:
    """Whether a trial's best cost so far is above the finished trials' median at this validation.

    Validations are matched by their number, so that runs of different lengths compare.
    """
    pruner = optuna.pruners.MedianPruner(n_warmup_steps=1, n_startup_trials=_TRIALS_BEFORE_STOPPING)
    study = optuna.create_study(pruner=pruner, sampler=optuna.samplers.RandomSampler())
    for curve in filter(None, finished):
        study.add_trial(
            optuna.trial.create_trial(value=curve[-1], intermediate_values=dict(enumerate(curve)))
        )
    trial = study.ask()
    for number, cost in enumerate(costs):
        trial.report(cost, number)
    return trial.should_prune()
