"""A tiny ELMo with random weights, for tests."""

import functools

import numpy as np

from jaxpt.methods.configs import ElmoConfig, ElmoSpec
from jaxpt.methods.elmo import SPLITTER_FILE, VOCABULARY_FILE, Elmo
from jaxpt.text.words import Vocabulary, WordSplitter
from tests.encoders import WORDS, _random

SPEC = ElmoSpec(layers=2, dim=4, cells=6, filters=((1, 3), (3, 5)), highways=1, character_dim=3)


def new_elmo(kind=Elmo, has_softmax=True):
    config = ElmoConfig(method="elmo", precision="float32", model=SPEC)
    assets = {SPLITTER_FILE: WordSplitter(lowercase=False).to_bytes()}
    if has_softmax:
        assets[VOCABULARY_FILE] = Vocabulary(WORDS, np.ones(len(WORDS))).to_bytes()
    method = kind(config.replace({"train.batch_size": 2}), assets)
    return method.as_model(_random(method.build))


random_elmo = functools.cache(new_elmo)  # shared between tests, so never changed
