"""A first run: skip-gram on the State of the Union addresses, from the `demo` extra.

    jaxpt train quickstart --workdir runs/quickstart

It needs no download, takes under a minute on two cores, and ends with some words' neighbours.
"""

from ml_collections import ConfigDict

from jaxpt.methods.word2vec import word2vec_config

VARIANTS = ("sotu",)


def get_config(variant: str = "sotu") -> ConfigDict:
    config = word2vec_config("word2vec")
    config.data.train = "sotu"
    config.train.epochs = 10.0
    config.optimizer.learning_rate = 0.05
    config.log.preview = ("france", "army", "taxes", "january", "three", "wheat", "schools")
    return config
