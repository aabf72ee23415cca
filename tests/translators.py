"""A toy language pair, and tiny translators with random weights."""

import functools

import jax
import numpy as np

from jaxpt.methods.configs import CoveConfig, TransformerConfig
from jaxpt.methods.cove import Cove
from jaxpt.methods.transformer import Transformer
from jaxpt.sharding import AbstractModel
from jaxpt.text.reversible import WordTokenizer
from tests import encoders

MAX_LENGTH = 12
_KEYS = {"precision": "float32", "data": {"source": "en", "target": "xx", "max_length": MAX_LENGTH}}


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


def _random(method):
    """Small biases, or the output would be the same word whatever the input."""
    abstract_model, random = AbstractModel(method.build), np.random.default_rng(4)
    kinds = {"bias": (0, 0.05), "scale": (1, 0.05), "embedding": (0, 1)}
    weights = {
        name: np.float32(random.normal(*kinds.get(name.split(".")[-1], (0, 0.5)), value.shape))
        for name, value in abstract_model.abstract().items()
    }
    return method.as_model(abstract_model.merge(jax.device_put(weights)))


def _tokenizer_assets():
    return WordTokenizer.train([" ".join(encoders.WORDS)] * 2, 100).to_assets()


@functools.cache
def transformer(kind=Transformer, **settings):
    model = {"layers": 2, "dim": 8, "heads": 2, "mlp_dim": 12, "dropout": 0.0} | settings
    config = TransformerConfig.of({"method": "transformer", "model": model, **_KEYS})
    return _random(kind(config, _tokenizer_assets()))


@functools.cache
def cove():
    config = CoveConfig.of({"method": "cove", "model": {"dim": 4, "dropout": 0.0}, **_KEYS})
    return _random(Cove(config, encoders.vectors().as_encoder()[0].assets | _tokenizer_assets()))
