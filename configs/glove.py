"""GloVe: word vectors from co-occurrence counts.

    jaxpt train glove --workdir runs/glove data.train=text8

default   100 dimensions, window 10, x_max 10, 15 epochs
paper     Pennington et al. (2014): 300 dimensions, x_max 100, 400,000 words, 100 epochs
tiny      for a quick trial

On 17 million words of Wikipedia, the default takes about two minutes on two cores and answers
about 31% of the Google analogies.
"""

from typing import Any

from ml_collections import ConfigDict

from jaxpt import base_config

VARIANTS: dict[str, dict[str, Any]] = {
    "default": {},
    "paper": {
        "data.max_words": 400_000,
        "model.dim": 300,
        "model.x_max": 100.0,
        "train.epochs": 100.0,
        "optimizer.learning_rate": 0.05,
        "schedule.name": "constant",
    },
    "tiny": {"data.min_count": 1, "model.dim": 16, "train.batch_size": 256},
}


def get_config(variant: str = "default") -> ConfigDict:
    config = base_config("glove")
    config.train.epochs = 15.0
    config.optimizer.update(name="adagrad", learning_rate=0.35)
    config.schedule.name = "linear"
    config.update_from_flattened_dict(VARIANTS[variant])
    return config
