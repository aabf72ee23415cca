"""Sequence tagging on your own file, in CoNLL or CoNLL-U format.

    jaxpt train tag --workdir runs/tagger init=MODEL data.train=train.conll

The encoder's recipe sets the hyperparameters.
"""

from ml_collections import ConfigDict

from jaxpt import base_config


def get_config() -> ConfigDict:
    return base_config("tag")
