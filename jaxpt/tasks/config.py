"""The config keys that every task has, and how the unset ones are filled in."""

import math
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from jaxpt.config import require_range
from jaxpt.encoder import BaseEncoderMethod
from jaxpt.layers.mix import MixSpec
from jaxpt.presets import base_config
from jaxpt.utils.errors import UserError

_FINE_TUNING = {
    "encoder.auxiliary_weight": 0.0,
    "encoder.both_orders": False,
    "encoder.mix": "learned",
    "head.kind": "linear",
    "head.dropout": 0.1,
    "train.batch_size": 32,
    "train.epochs": 3.0,
    "optimizer.name": "adamw",
    "optimizer.learning_rate": 1e-4,
    "optimizer.weight_decay": 0.01,
    "optimizer.clip_norm": 1.0,
    "optimizer.eps": 1e-8,
    "optimizer.bias_correction": True,
    "schedule.name": "linear",
    "schedule.warmup": 0.1,
}
FROZEN = _FINE_TUNING | {
    "head.kind": "deep",
    "head.dropout": 0.2,
    "train.epochs": 8.0,
    "optimizer.learning_rate": 2e-3,
    "optimizer.clip_norm": 5.0,
    "schedule.warmup": 0.05,
}
# What differs from FROZEN under these heads.
_HEAD_RECIPES: dict[str, dict[str, Any]] = {
    "bilstm_crf": {"head.dropout": 0.25, "train.epochs": 5.0, "optimizer.learning_rate": 4e-3},
    "biattentive": {"train.epochs": 6.0, "optimizer.learning_rate": 1e-3},
}
_MAX_LENGTH = 512

# A recipe's epochs suit thousands of examples. Fewer get more epochs, to reach enough steps.
_FEWEST_STEPS, _MAX_EPOCHS = 200, 50
# Scoring and saving a large encoder is slow, so a short run does it only a few times.
_CHECKPOINTS_PER_RUN, _MAX_STEPS_BETWEEN_CHECKPOINTS = 3, 2000


def task_config(method: str) -> ConfigDict:
    """The keys that are unset here come from the recipe of the encoder that `init` names."""
    return base_config(method)  # TRANSITION


def mix_spec(config: ConfigDict) -> MixSpec:
    return MixSpec(config.encoder.mix == "top", config.encoder.layer_norm, config.encoder.gamma)


def fill_in_recipe(
    config: ConfigDict,
    encoder_method: BaseEncoderMethod,
    task: str,
    frozen_defaults: Mapping[str, Any],
) -> None:
    recipe = dict(encoder_method.task_recipe(task))
    usually_frozen = recipe.pop("encoder.frozen", False)
    length = recipe.pop("encoder.max_length", _MAX_LENGTH)
    frozen = usually_frozen if config.encoder.frozen is None else config.encoder.frozen
    values = {
        "encoder.frozen": frozen,
        "encoder.max_length": min(length, encoder_method.max_positions or length),
    }
    if frozen and not usually_frozen:
        recipe = {}
    if frozen or usually_frozen:  # if it learns, then along with the head that it needs when frozen
        head = config.head.kind or recipe.get("head.kind") or frozen_defaults["head.kind"]
        values |= {**frozen_defaults, **_HEAD_RECIPES.get(head, {}), **recipe}
    else:
        values |= _FINE_TUNING | recipe
    if config.train.steps is not None:
        del values["train.epochs"]
    for key, value in values.items():
        section, _, name = key.partition(".")
        if name in config[section] and config[section][name] is None:
            config[section][name] = value
    if frozen and config.encoder.get("auxiliary_weight"):
        raise UserError(
            "encoder.auxiliary_weight has no effect on a frozen encoder. "
            "Leave it out, or set encoder.frozen=false."
        )
    require_range(config, "encoder.max_length", at_most=encoder_method.max_positions or math.inf)


def lengthen_if_short(config: ConfigDict, examples: int) -> None:
    needed = math.ceil(_FEWEST_STEPS / math.ceil(examples / config.train.batch_size))
    config.train.epochs = max(config.train.epochs, float(min(needed, _MAX_EPOCHS)))


def fill_in_cadence(config: ConfigDict, examples: int) -> None:
    steps = config.train.steps or config.train.epochs * math.ceil(
        examples / config.train.batch_size
    )
    if config.checkpoint.every_steps is None:
        config.checkpoint.every_steps = min(
            math.ceil(steps / _CHECKPOINTS_PER_RUN), _MAX_STEPS_BETWEEN_CHECKPOINTS
        )
