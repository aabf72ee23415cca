"""Heads that give each position two logits, for an answer's start and end: (rows, positions, 2)."""

import jax
import jax.numpy as jnp
from flax import nnx
from ml_collections import ConfigDict

from jaxpt.layers.basic import Linear, normal_param
from jaxpt.layers.convolution import Convolutions
from jaxpt.layers.dropout import Keys, dropout, fold
from jaxpt.tasks.network import Features, LinearOutput

OTHER, QUESTION, PASSAGE, ECHO = range(
    4
)  # `span.roles`; an echo is a passage's unit that was asked
_DISTANCES = (1, 2, 4, 8)


class LinearSpanHead(nnx.Module):
    def __init__(self, dim: int, settings: ConfigDict, rngs: nnx.Rngs) -> None:
        self.output = LinearOutput(dim, 2, settings.dropout, rngs)

    def __call__(self, features: Features, keys: Keys) -> jax.Array:
        return self.output(features.states, keys)


class DeepSpanHead(nnx.Module):
    """The inputs of DrQA (Chen, Fisch, Weston and Bordes, 2017), with convolutions for its LSTMs.

    A unit of the passage learns whether the question has it too, what it attends to there, and what
    the question as a whole asks for. A frozen encoder may have read the two apart.
    """

    def __init__(self, dim: int, settings: ConfigDict, rngs: nnx.Rngs) -> None:
        hidden, rate = settings.dim, settings.dropout
        self.read = Linear((dim, hidden), (None, None), dim**-0.5, rngs)
        self.roles = normal_param(rngs, (ECHO + 1, hidden), 1.0, (None, None))
        self.phrases = Convolutions(hidden, (1,), rate, rngs)
        self.focus = Linear((hidden, 1), (None, None), hidden**-0.5, rngs)
        self.compare = Linear((4 * hidden, hidden), (None, None), (4 * hidden) ** -0.5, rngs)
        self.context = Convolutions(hidden, _DISTANCES, rate, rngs)
        self.output = LinearOutput(hidden, 2, rate, rngs)
        self.dropout_rate = rate

    def __call__(self, features: Features, keys: Keys) -> jax.Array:
        roles = features.inputs["span.roles"]
        words = self.read(dropout(features.states, self.dropout_rate, fold(keys, 0)))
        x = words + self.roles[...][roles].astype(words.dtype)
        x = jax.nn.standardize(self.phrases(x, roles != OTHER, fold(keys, 1)))

        def from_question(scores: jax.Array) -> jax.Array:
            return jax.nn.softmax(jnp.where(roles[:, None] == QUESTION, scores, -1e4)) @ x

        aligned = from_question(words @ words.mT * words.shape[-1] ** -0.5)
        asked = from_question(self.focus(x).mT)
        x = self.compare(jnp.concatenate([x, aligned, x * aligned, x * asked], -1))
        x = self.context(x, roles >= PASSAGE, fold(keys, 2))
        return self.output(x, fold(keys, 3))
