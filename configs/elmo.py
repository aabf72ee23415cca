"""ELMo: forward and backward LSTM language models over a character CNN.

    jaxpt train elmo:small --workdir runs/elmo data.train=sentences.txt

original   the paper's model and recipe: 10 epochs, meant for a billion words
small      for two CPU cores and about ten million words; smaller than the published "small"
tiny       for a quick trial

The text has a sentence a line.
"""

from typing import Any

from ml_collections import ConfigDict

from jaxpt import base_config

_SHORT_RUN = {
    "model.highways": 1,
    "model.dropout": 0.0,  # under one epoch, so nothing overfits
    "optimizer.name": "adam",
    "optimizer.b2": 0.99,
    "optimizer.clip_norm": 1.0,
    "schedule.name": "linear",
    "schedule.warmup": 0.03,
}
VARIANTS: dict[str, dict[str, Any]] = {
    "original": {"checkpoint.every_steps": 1250, "log.every_steps": 100},
    "small": _SHORT_RUN
    | {
        "model.dim": 128,
        "model.cells": 256,
        "model.filters": ((1, 16), (2, 32), (3, 80), (4, 128), (5, 128)),
        "data.max_words": 25_000,
        "objective.negatives": 512,
        "train.batch_size": 64,
        "train.steps": 4000,
        "optimizer.learning_rate": 4e-3,
    },
    "tiny": _SHORT_RUN
    | {
        "model.dim": 32,
        "model.cells": 64,
        "model.filters": ((1, 8), (2, 16), (3, 32), (4, 40)),
        "data.min_count": 1,
        "data.max_words": 5000,
        "objective.negatives": 256,
        "train.batch_size": 32,
        "train.steps": 2000,
        "optimizer.learning_rate": 1e-2,
    },
}


def get_config(variant: str = "original") -> ConfigDict:
    config = base_config("elmo")
    config.train.update(batch_size=384, epochs=10.0)
    # The original multiplies the loss by 20, and has an accumulator of 1 and clips gradients at 10.
    config.optimizer.update(
        name="adagrad", learning_rate=0.2, initial_accumulator=1 / 20**2, clip_norm=10 / 20
    )
    config.update_from_flattened_dict(VARIANTS[variant])
    return config
