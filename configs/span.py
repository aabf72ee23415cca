"""Extractive question answering on your own file in SQuAD's format.

    jaxpt train span --workdir runs/answers init=MODEL data.train=train.json

The encoder's recipe sets the hyperparameters.
"""

from ml_collections import ConfigDict

from jaxpt import base_config


def get_config() -> ConfigDict:
    return base_config("span")
