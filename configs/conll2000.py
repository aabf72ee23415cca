"""Chunks or parts of speech of CoNLL-2000 (Tjong Kim Sang and Buchholz, 2000), for any encoder.

    jaxpt train conll2000 --workdir runs/chunks init=MODEL

The set has no development split, so a tenth of the training sentences is held out.
"""

from ml_collections import ConfigDict

from jaxpt import base_config

VARIANTS = {"chunk": None, "pos": 2}  # the column


def get_config(variant: str = "chunk") -> ConfigDict:
    config = base_config("tag")
    config.data.update(train="conll2000:train", tag_column=VARIANTS[variant])
    return config
