"""The values that a sweep tries: `key=a,b,c`, `key=log:LOW:HIGH` and `key=uniform:LOW:HIGH`."""

import copy
import dataclasses
import itertools
import json
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ml_collections import ConfigDict

from jaxpt.config import flatten, plain
from jaxpt.presets import apply_overrides, split_commas
from jaxpt.utils.errors import UserError

Point = dict[str, Any]  # a value for each of some keys, as it reads back from JSON

# Setting either unsets the other.
OTHER_LENGTH = {"train.steps": "train.epochs", "train.epochs": "train.steps"}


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


def as_text(value: Any) -> str:
    """A value as it is written after `key=`."""
    return value if isinstance(value, str) else repr(value)


def as_overrides(point: Mapping[str, Any]) -> list[str]:
    return [f"{key}={as_text(value)}" for key, value in point.items()]


def identity(point: Mapping[str, Any]) -> str:
    return json.dumps(point, sort_keys=True)


def values_of(config: ConfigDict) -> Point:
    return flatten(plain(config))


def configured(config: ConfigDict, point: Mapping[str, Any]) -> ConfigDict:
    """A copy of the config, changed just as `jaxpt train` would with these arguments."""
    result = copy.deepcopy(config)
    apply_overrides(result, as_overrides(point))
    return result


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
        axes.pop(OTHER_LENGTH.get(key, key), None)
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


def without_seed(point: Mapping[str, Any]) -> Point:
    return {key: value for key, value in point.items() if key != "seed"}
