"""A first run: skip-gram on the State of the Union addresses, from the `demo` extra.

    jaxpt train quickstart --workdir runs/quickstart

It needs no download, takes under a minute on two cores, and ends with some words' neighbours.
"""

from ml_collections import ConfigDict

from jaxpt import load_config

VARIANTS = ("sotu",)


def get_config(variant: str = "sotu") -> ConfigDict:
    config = load_config("word2vec:skipgram").unlock()
    config.data.train = "sotu"
    config.train.epochs = 10.0
    config.optimizer.learning_rate = 0.05
    config.log.preview = ("france", "army", "taxes", "january", "three", "wheat", "schools")
    return config
