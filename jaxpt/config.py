"""The keys that every config has, and the checks on their values."""

import copy
import json
import math
import os
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from jaxpt.utils.errors import UserError, did_you_mean, require_choice

_RUNNER_SECTIONS = ("optimizer.", "schedule.", "eval.", "checkpoint.", "log.", "mesh.", "profile.")


class _TrainKeys(ConfigDict):
    """Of `steps` and `epochs`, the one that is set last wins."""

    def __setitem__(self, key: str, value: Any) -> None:
        super().__setitem__(key, value)
        other = {"steps": "epochs", "epochs": "steps"}.get(key)
        if other and self[key] is not None and self.get(other) is not None:
            super().__setitem__(other, None)


def base_config(method: str) -> ConfigDict:
    """The keys that mean the same everywhere; docs/configs.md describes them.

    `method` is a built-in method's name, or `FILE.py:CLASS` for one outside the package.
    """
    return ConfigDict(
        {
            "method": method,
            "seed": 0,
            "init": placeholder(object),
            "precision": "auto",
            "data": {
                "train": placeholder(object),
                "valid": placeholder(object),
                "text_field": "text",
            },
            "model": {},
            "train": _TrainKeys(
                {
                    "steps": placeholder(int),
                    "epochs": placeholder(float),
                    "batch_size": placeholder(int),
                    "micro_batch_size": placeholder(int),
                }
            ),
            "optimizer": {
                "name": "adamw",
                "learning_rate": 1e-3,
                "momentum": 0.0,
                "initial_accumulator": 0.1,
                "b1": 0.9,
                "b2": 0.999,
                "eps": 1e-8,
                "bias_correction": True,
                "weight_decay": 0.0,
                "no_decay": ("bias", "scale"),
                "clip_norm": placeholder(float),
            },
            "schedule": {
                "name": "constant",
                "warmup": 0.0,
                "final_share": 0.0,
                "decay_end": 1.0,
                "plateau_factor": 1.0,
                "plateau_patience": 0,
            },
            "eval": {"tasks": (), "every_steps": placeholder(int)},
            "checkpoint": {
                "every_steps": placeholder(int),
                "keep": 3,
                "average": 1,
                "best_metric": "valid/loss",
                "best_mode": "min",
            },
            "log": {"every_steps": placeholder(int), "tensorboard": True, "preview": ()},
            "mesh": {"data": -1, "fsdp": 1, "model": 1},
            "profile": {"steps": placeholder(int)},
        }
    )


def flatten(config: ConfigDict | dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """The config's values by dotted key."""
    flat = {}
    for key, value in config.items():
        if isinstance(value, ConfigDict | dict):
            flat.update(flatten(value, f"{prefix}{key}."))
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def plain(config: ConfigDict) -> dict[str, Any]:
    """The config as it reads back from JSON."""

    def as_text(value: Any) -> str:
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        raise UserError(f"A config holds only numbers, text, paths and lists, not {value!r}.")

    return json.loads(json.dumps(config.to_dict(), default=as_text))


def changed(config: ConfigDict, values: Mapping[str, Any]) -> ConfigDict:
    """A copy of the config, with other values for some dotted keys."""
    result = copy.deepcopy(config)
    with result.ignore_type():
        for key, value in values.items():
            section, _, name = key.rpartition(".")
            (result[section] if section else result)[name] = value
    return result


def require_range(
    config: ConfigDict,
    *keys: str,
    at_least: float = -math.inf,
    above: float = -math.inf,
    at_most: float = math.inf,
    below: float = math.inf,
) -> None:
    """Refuses a number outside the bounds. Keys that are unset or absent pass."""
    values = flatten(config)
    for key in keys:
        value = values.get(key)
        if value is not None and not (at_least <= value <= at_most and above < value < below):
            bounds = {"at least": at_least, "above": above, "at most": at_most, "below": below}
            wanted = [f"{name} {bound:,}" for name, bound in bounds.items() if math.isfinite(bound)]
            raise UserError(f"{key} must be {' and '.join(wanted) or 'finite'}, not {value}.")


def check_common_keys(config: ConfigDict) -> None:
    known = flatten(base_config(config.method))
    for key in sorted(flatten(config).keys() - known.keys()):
        if key.startswith(_RUNNER_SECTIONS):
            raise UserError(
                f"The config has a key {key!r}, which nothing reads.{did_you_mean(key, known)} "
                "A method's own keys go under model, data or train, or in a new section."
            )
    require_choice("precision", config.precision, ("auto", "float32", "bfloat16"))
    require_choice("checkpoint.best_mode", config.checkpoint.best_mode, ("min", "max"))
    require_range(config, "seed", at_least=0, below=2**32)
    require_range(
        config,
        *("train.steps", "train.batch_size", "train.micro_batch_size", "model.dim"),
        *("eval.every_steps", "log.every_steps", "checkpoint.every_steps", "checkpoint.keep"),
        at_least=1,
    )
    require_range(config, "train.epochs", "optimizer.clip_norm", above=0)
    require_range(
        config,
        *("optimizer.learning_rate", "optimizer.weight_decay", "optimizer.eps"),
        *("optimizer.initial_accumulator", "schedule.warmup"),
        at_least=0,
    )
    require_range(config, "optimizer.momentum", "optimizer.b1", "optimizer.b2", at_least=0, below=1)
    require_range(config, "schedule.final_share", at_least=0, at_most=1)
    require_range(config, "schedule.decay_end", "schedule.plateau_factor", above=0, at_most=1)
    require_range(config, "schedule.plateau_patience", at_least=0)
    require_range(config, "checkpoint.average", "profile.steps", at_least=1)
    if config.checkpoint.average > config.checkpoint.keep:
        raise UserError(
            f"checkpoint.average={config.checkpoint.average} needs as many checkpoints, and "
            f"checkpoint.keep is {config.checkpoint.keep}. Make the two the same."
        )
