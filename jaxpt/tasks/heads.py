"""Heads that read a whole text or pair, for classification and multiple choice."""

import functools

import jax
import jax.numpy as jnp
from flax import nnx
from ml_collections import ConfigDict

from jaxpt.core.encoding import pad
from jaxpt.core.featurizer import Featurizer
from jaxpt.core.method import Term
from jaxpt.layers.basic import Linear, log_probabilities
from jaxpt.layers.dropout import Keys, dropout, fold
from jaxpt.tasks.biattentive import BiattentiveHead
from jaxpt.tasks.network import Features, LinearOutput

TEXT_HEADS = ("linear", "deep", "biattentive")


def class_terms(logits: jax.Array, truth: jax.Array, real: jax.Array) -> dict[str, Term]:
    losses, hits = -log_probabilities(logits, truth), logits.argmax(-1) == truth
    return {
        "label": Term(losses.sum(where=real), real.sum()),
        "accuracy": Term(hits.sum(where=real), real.sum(), weight=0),
    }


def text_head(
    featurizer: Featurizer, texts: int, outputs: int, config: ConfigDict, rngs: nnx.Rngs
) -> nnx.Module:
    if config.head.kind == "linear":
        return PooledHead(_pooled_size(featurizer, texts), outputs, config.head.dropout, rngs)
    kind = DeepHead if config.head.kind == "deep" else BiattentiveHead
    return kind(featurizer.dim, texts, outputs, config.head, rngs)


@functools.lru_cache(maxsize=2)  # a model is built several times, and this traces its encoder
def _pooled_size(featurizer: Featurizer, texts: int) -> int:
    empty = featurizer.pack(*featurizer.tokenize([""] * texts))
    batch = pad([empty], (1, max(empty.length, 1)))

    def pooled() -> jax.Array:
        network = featurizer.build(nnx.Rngs(0), "float32")
        return featurizer.apply(network, jax.tree.map(jnp.asarray, batch), None).pooled

    return jax.eval_shape(pooled).shape[-1]


class PooledHead(nnx.Module):
    reads_pooled = True

    def __init__(self, dim: int, outputs: int, dropout_rate: float, rngs: nnx.Rngs) -> None:
        self.output = LinearOutput(dim, outputs, dropout_rate, rngs)

    def __call__(self, features: Features, keys: Keys) -> jax.Array:
        return self.output(features.pooled, keys)


def _linear(inputs: int, outputs: int, rngs: nnx.Rngs) -> Linear:
    return Linear((inputs, outputs), (None, None), inputs**-0.5, rngs)


class DeepHead(nnx.Module):
    """A hidden layer at each position, its mean and maximum over each text, and another layer.

    In a pair, each position is first compared with what it attends to in the other text (Parikh,
    Täckström, Das and Uszkoreit, 2016), because a frozen encoder may have read the two apart.
    """

    def __init__(
        self, dim: int, texts: int, outputs: int, settings: ConfigDict, rngs: nnx.Rngs
    ) -> None:
        hidden = settings.dim
        self.read = _linear(dim, hidden, rngs)
        self.compare = _linear(3 * hidden, hidden, rngs) if texts == 2 else None
        self.combine = _linear(2 * texts * hidden, hidden, rngs)
        self.output = LinearOutput(hidden, outputs, settings.dropout, rngs)
        self.dropout_rate = settings.dropout

    def __call__(self, features: Features, keys: Keys) -> jax.Array:
        x = self.read(dropout(features.states, self.dropout_rate, fold(keys, 0)))
        positions = jnp.arange(x.shape[1])
        real = positions < features.length[:, None]
        masks = [real]
        if self.compare is not None:
            second = positions >= features.starts[:, 1:]
            masks = [real & ~second, real & second]
            other = real[:, None, :] & (second[:, :, None] != second[:, None, :])
            likeness = jnp.einsum("bpd,bqd->bpq", x, x) * x.shape[-1] ** -0.5
            aligned = jax.nn.softmax(jnp.where(other, likeness, -1e4)) * other @ x
            x = self.compare(jnp.concatenate([x, jnp.abs(x - aligned), x * aligned], -1))
        pooled = []
        for mask in masks:
            kept = jax.nn.relu(x) * mask[..., None]
            pooled += [kept.sum(1) / jnp.maximum(mask.sum(1, keepdims=True), 1), kept.max(1)]
        hidden = jax.nn.relu(self.combine(jnp.concatenate(pooled, -1)))
        return self.output(hidden, fold(keys, 1))
