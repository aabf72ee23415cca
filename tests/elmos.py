"""A tiny ELMo with random weights, for tests."""

import functools

import numpy as np

from jaxpt.methods.elmo import RESERVED, ElmoLanguageModel, ElmoNetwork, ElmoSpec
from jaxpt.text.words import Vocabulary, WordSplitter
from tests.encoders import WORDS, _random

SPEC = ElmoSpec(layers=2, dim=4, cells=6, filters=[[1, 3], [3, 5]], highways=1, character_dim=3)


@functools.cache
def random_elmo():
    network = _random(lambda rngs: ElmoNetwork(SPEC, RESERVED + len(WORDS), 2, "float32", rngs))
    vocabulary = Vocabulary(WORDS, np.ones(len(WORDS)))
    return ElmoLanguageModel(network, WordSplitter(lowercase=False), vocabulary)
