"""A tagger for your own file: CoNLL's columns or CoNLL-U.

    jaxpt train tag --workdir runs/tagger init=MODEL data.train=train.conll

The encoder's recipe sets the rest.
"""

from ml_collections import ConfigDict

from jaxpt import base_config


def get_config() -> ConfigDict:
    return base_config("tag")
