"""The values that a sweep tries, and Optuna's choice among them and of the trials to stop early.

A key is swept by `key=a,b,c`, `key=log:LOW:HIGH` or `key=uniform:LOW:HIGH`. Each question to Optuna
gets a new study in memory, filled from the sweep's folder. So there is no database to share between
machines or to repair, and the same history always gives the same answer.
"""

import copy
import dataclasses
import itertools
import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from ml_collections import ConfigDict

from jaxpt.config import unset_by
from jaxpt.presets import apply_overrides, split_commas
from jaxpt.studies.jobs import Point, as_text
from jaxpt.utils.errors import UserError

_RANDOM_TRIALS = 6  # before Bayesian search has enough to go by
_TRIALS_BEFORE_STOPPING = 4
_MAX_DRAWS = 200  # to find settings that are new

# Settings that were tried, and their cost: infinite if they failed, None if it is not known yet.
History = Sequence[tuple[Point, float | None]]


@dataclasses.dataclass(frozen=True)
class Range:
    low: float  # an int, if the key takes whole numbers
    high: float
    log: bool

    def __contains__(self, value: Any) -> bool:
        return isinstance(value, int | float) and self.low <= value <= self.high

    def tidy(self, value: float) -> float:
        """Rounds to about a thousandth of the range, or of the value if that is less."""
        scale = min(value, self.high - self.low) if self.log else self.high - self.low
        return min(max(round(value, 3 - math.floor(math.log10(scale))), self.low), self.high)


Axis = list[Any] | Range


def read_arguments(
    config: ConfigDict, declared: Mapping[str, Any], arguments: Iterable[str]
) -> tuple[Point, dict[str, Axis]]:
    """The keys that have one value, and those that are swept. Arguments replace declared keys."""
    entries = [
        (key, list(map(as_text, value)) if isinstance(value, list | tuple) else as_text(value))
        for key, value in declared.items()
    ]
    for argument in arguments:
        key, equals, text = argument.removeprefix("--config.").partition("=")
        if not equals or key.startswith("-"):
            raise UserError(f"Cannot read {argument!r}. Write key=a,b,c, such as seed=0,1,2.")
        entries.append((key, text))

    scratch, axes = copy.deepcopy(config), dict[str, Axis]()
    for key, written in entries:
        for replaced in unset_by(key) or [key]:
            axes.pop(replaced, None)
        axes[key] = _axis(scratch, key, written)
    fixed = {key: a[0] for key, a in axes.items() if isinstance(a, list) and len(a) == 1}
    return fixed, {key: axis for key, axis in axes.items() if key not in fixed}


def _axis(scratch: ConfigDict, key: str, written: str | list[str]) -> Axis:
    if isinstance(written, str):
        if written.startswith(("log:", "uniform:")):
            return _range(scratch, key, written)
        written = (split_commas(written) if "," in written else None) or [written]
    if not written:
        raise UserError(f"The sweep gives {key} no values. Give it one or more.")
    values = (_value(scratch, key, text) for text in written)
    return list({json.dumps(value): value for value in values}.values())


def _value(scratch: ConfigDict, key: str, text: str) -> Any:
    apply_overrides(scratch, [f"{key}={text}"])
    value = json.loads(json.dumps(scratch[key], default=str))
    is_quoted = value == text and len(text) > 1 and text[0] + text[-1] in ("''", '""')
    return text[1:-1] if is_quoted else value


def _range(scratch: ConfigDict, key: str, text: str) -> Range:
    scale, *ends = text.split(":")
    bounds = [_value(scratch, key, end) for end in ends]
    if len(bounds) != 2 or any(type(bound) not in (int, float) for bound in bounds):
        raise UserError(
            f"Cannot read {key}={text}. A range is {scale}:LOW:HIGH, for a key that is a number."
        )
    low, high = bounds
    if low >= high or (scale == "log" and low <= 0):
        rule = "0 < LOW < HIGH" if scale == "log" else "LOW < HIGH"
        raise UserError(f"{key}={text} is no range: {scale}:LOW:HIGH needs {rule}.")
    if key == "seed":
        raise UserError("Seeds are repeated, not searched. List them: seed=0,1,2.")
    return Range(low, high, log=scale == "log")


def extremes(axis: Axis) -> list[Any]:
    """A list's values, or a range's ends."""
    return [axis.low, axis.high] if isinstance(axis, Range) else axis


def grid_size(axes: Mapping[str, Axis]) -> int:
    return math.prod(len(extremes(axis)) for axis in axes.values())


def grid(axes: Mapping[str, Axis]) -> Iterator[Point]:
    for values in itertools.product(*map(extremes, axes.values())):
        yield dict(zip(axes, values, strict=True))


def each_value(axes: Mapping[str, Axis]) -> Iterator[Point]:
    """The grid's first point, with one key at a time set to each of its values."""
    yield (first := next(grid(axes)))
    for key, axis in axes.items():
        yield from (first | {key: value} for value in extremes(axis)[1:])


def without_seed(point: Mapping[str, Any]) -> Point:
    return {key: value for key, value in point.items() if key != "seed"}


def identity(point: Mapping[str, Any]) -> str:
    return json.dumps(point, sort_keys=True)


def propose(axes: Mapping[str, Axis], history: History, *, bayesian: bool) -> Point | None:
    """Settings that have not been tried, or None if none are to be found."""
    optuna = _optuna()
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
    for _ in range(_MAX_DRAWS):
        drawn = study.ask(distributions).params
        point = {
            key: axis.tidy(drawn[key]) if isinstance(axis, Range) else axis[drawn[key]]
            for key, axis in axes.items()
        }
        if point not in tried:
            return point
        study.sampler = at_random
    return None


def _distribution(axis: Axis) -> Any:
    kinds = _optuna().distributions
    if not isinstance(axis, Range):  # by position, because Optuna's choices cannot be lists
        return kinds.CategoricalDistribution(list(range(len(axis))))
    if isinstance(axis.low, int):
        return kinds.IntDistribution(axis.low, int(axis.high), log=axis.log)
    return kinds.FloatDistribution(axis.low, axis.high, log=axis.log)


def is_behind(costs: Sequence[float], finished: Sequence[Sequence[float]]) -> bool:
    """Whether a trial's best cost so far is above the finished trials' median at this validation.

    Validations are matched by their number, so that runs of different lengths compare.
    """
    optuna = _optuna()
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


def _optuna() -> Any:
    import optuna  # on first use, since it would double the time to report a mistyped key

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    return optuna
