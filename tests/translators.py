"""A toy language pair, and tiny translators with random weights."""

import functools

import jax
import numpy as np

from jaxpt.data.parallel import Languages
from jaxpt.methods.cove import CoveFeaturizer, CoveNetwork, CoveTranslator
from jaxpt.methods.pieces import Words
from jaxpt.methods.transformer import (
    TransformerFeaturizer,
    TransformerNetwork,
    TransformerTranslator,
    TranslatorSpec,
)
from jaxpt.sharding import AbstractModel
from tests import encoders

LANGUAGES = Languages("en", "xx")
MAX_LENGTH = 12


def translated(sentence):
    """Each word is spelt backwards, and a full stop follows."""
    return " ".join(word[::-1].title() for word in sentence.split()) + "."


def write_pairs(prefix, count=400, seed=0):
    random = np.random.default_rng(seed)
    sources = [" ".join(random.permutation(encoders.NAMES)[: 2 + i % 3]) for i in range(count)]
    prefix.with_suffix(".en").write_text("".join(f"{line}\n" for line in sources))
    prefix.with_suffix(".xx").write_text("".join(f"{translated(line)}\n" for line in sources))
    return prefix


def translate_corpus(path):
    """Makes a text into a TSV of pairs, and writes vectors for its words beside it."""
    lines = [line for line in path.read_text().splitlines() if line]
    path.write_text("".join(f"{line}\t{translated(line)}\n" for line in lines))
    words = sorted({word for line in lines for word in line.split()})
    rows = zip(words, np.random.default_rng(0).normal(size=(len(words), 8)), strict=True)
    path.with_name("vectors.txt").write_text(
        "".join(f"{w} {' '.join(map(str, r))}\n" for w, r in rows)
    )


def _random(build):
    """Small biases, or the output would be the same word whatever the input."""
    abstract_model, random = AbstractModel(build), np.random.default_rng(4)
    kinds = {"bias": (0, 0.05), "scale": (1, 0.05), "embedding": (0, 1)}
    weights = {
        name: np.float32(random.normal(*kinds.get(name.split(".")[-1], (0, 0.5)), value.shape))
        for name, value in abstract_model.abstract().items()
    }
    return abstract_model.merge(jax.device_put(weights))


def _pieces():
    return Words.train([" ".join(encoders.WORDS)] * 2, 100)


@functools.cache
def transformer(**settings):
    spec = TranslatorSpec(layers=2, dim=8, heads=2, mlp_dim=12, max_length=MAX_LENGTH, **settings)
    pieces = _pieces()
    network = _random(lambda rngs: TransformerNetwork(spec, pieces.vocab_size, "float32", rngs))
    featurizer = TransformerFeaturizer(spec, pieces)
    return TransformerTranslator(network, featurizer, pieces, LANGUAGES, MAX_LENGTH)


@functools.cache
def cove():
    featurizer, pieces = CoveFeaturizer(encoders.vectors().featurizer(), 4, 2), _pieces()
    network = _random(lambda rngs: CoveNetwork(featurizer, pieces.vocab_size, "float32", rngs))
    return CoveTranslator(network, featurizer, pieces, LANGUAGES, MAX_LENGTH)
