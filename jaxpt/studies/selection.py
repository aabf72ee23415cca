"""Which score ranks a sweep. It is one on validation data, and never on test data."""

from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from jaxpt import loading
from jaxpt.data import catalogue, tfds
from jaxpt.studies.outcomes import Goal
from jaxpt.utils.errors import UserError

_MODES = {
    **dict.fromkeys(("loss", "perplexity", "rmse", "error", "bits"), "min"),
    **dict.fromkeys(("accuracy", "f1", "matthews", "pearson", "spearman", "bleu"), "max"),
    **dict.fromkeys(("precision", "recall", "match"), "max"),
}


def choose_goal(config: ConfigDict, metric: str | None, mode: str | None) -> Goal:
    """By default, the score that picks the config's best checkpoint."""
    if metric in (None, config.checkpoint.best_metric):
        return Goal(config.checkpoint.best_metric, mode or config.checkpoint.best_mode)
    assert metric is not None
    _require_prefix(config, metric)
    words = metric.rpartition("/")[2].split("_")
    mode = mode or next((_MODES[word] for word in reversed(words) if word in _MODES), None)
    if mode is None:
        raise UserError(f"Say whether a low or a high {metric} is better: --mode min or max.")
    return Goal(metric, mode)


def require_validation_data(config: ConfigDict, goal: Goal) -> None:
    _require_prefix(config, goal.metric)
    name = goal.metric.rpartition("/")[0]
    if goal.metric.startswith("valid/"):
        read = loading.method_class(config.method).sources(config)  # a method may choose the split
        source, remedy = read.get("data.valid", config.data.valid), "data.valid"
    else:
        source, remedy = (
            _evaluators(config)[name].get("data"),
            f"the 'data' of {name} in eval.tasks",
        )
        if not source:
            raise UserError(
                f"{goal.metric} is scored on {name}'s own data, which may be a test set, and a "
                f"sweep selects on validation data only. Set {remedy} to a file of your own or to "
                "NAME:valid, or rank by --metric valid/loss."
            )
    if tests := [one for one in _listed(source) if _may_be_test(one)]:
        raise UserError(
            f"{goal.metric} would be scored on {tests[0]}, which is or has a test set, and a sweep "
            f"selects on validation data only. Set {remedy} to a file of your own or to NAME:valid."
        )


def _evaluators(config: ConfigDict) -> dict[str, Mapping[str, Any]]:
    entries = [e if isinstance(e, Mapping) else {"task": e} for e in config.eval.tasks]
    return {str(entry.get("name", entry.get("task"))): entry for entry in entries}


def _require_prefix(config: ConfigDict, metric: str) -> None:
    if not metric.startswith("valid/") and metric.rpartition("/")[0] not in _evaluators(config):
        raise UserError(
            f"A sweep cannot rank by {metric!r}: it selects on validation data only. Give a "
            "--metric such as valid/loss or valid/accuracy, or NAME/METRIC of one of eval.tasks."
        )


def _listed(source: Any) -> list[Any]:
    return list(source) if isinstance(source, list | tuple) else [source]


def _may_be_test(source: Any) -> bool:
    if isinstance(source, str) and source.startswith(tfds.PREFIX):
        return "test" in source.removeprefix(tfds.PREFIX).partition(":")[2]
    if not catalogue.is_named(source):
        return False
    name, _, split = source.partition(":")
    return any("test" in one for one in ([split] if split else catalogue.CATALOGUE[name].splits))
