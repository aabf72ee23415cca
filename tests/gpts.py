"""A tiny GPT of any of the three kinds, with random weights."""

import jax
import numpy as np

from jaxpt.methods.configs import GptConfig, GptSpec
from jaxpt.methods.gpt import Gpt
from jaxpt.sharding import AbstractModel
from jaxpt.text.bpe import WordBpe

TEXT = "So what? The cat sat on the mat, and the other cats sat on hats.\n" * 3


def random_gpt(tokenizer=None, kind=Gpt, **settings):
    tokenizer = tokenizer or WordBpe.train([TEXT], 80)
    spec = GptSpec.of({"layers": 2, "dim": 8, "heads": 2, "mlp_dim": 32, "context": 16} | settings)
    config = GptConfig(method="gpt", precision="float32", model=spec)
    method = kind(config, {"tokenizer.json": tokenizer.to_bytes()})
    built, draw = AbstractModel(method.build), np.random.default_rng(0).normal
    weights = {name: np.float32(draw(0, 0.5, a.shape)) for name, a in built.abstract().items()}
    if "tokens.embedding" in weights:
        weights["tokens.embedding"][tokenizer.vocab_size :] = 0
    return method.as_model(built.merge(jax.device_put(weights)))
