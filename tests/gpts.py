"""A tiny GPT of any of the three kinds, with random weights."""

import jax
import numpy as np

from jaxpt.methods.gpt import GptLanguageModel, GptNetwork, gpt2_spec
from jaxpt.sharding import AbstractModel
from jaxpt.text.bpe import WordBpe

TEXT = "So what? The cat sat on the mat, and the other cats sat on hats.\n" * 3


def random_gpt(**settings):
    tokenizer = WordBpe.train([TEXT], 80)
    sizes = {"layers": 2, "dim": 8, "heads": 2, "mlp_dim": 32}
    spec = gpt2_spec(**sizes | settings, activation="gelu_tanh", norm_eps=1e-5)
    abstract_model = AbstractModel(
        lambda rngs: GptNetwork(spec, tokenizer.vocab_size, 16, "float32", rngs)
    )
    draw, shapes = np.random.default_rng(0).normal, abstract_model.abstract()
    weights = {name: np.float32(draw(0, 0.5, array.shape)) for name, array in shapes.items()}
    weights["tokens.embedding"][tokenizer.vocab_size :] = 0
    return GptLanguageModel(abstract_model.merge(jax.device_put(weights)), tokenizer)
