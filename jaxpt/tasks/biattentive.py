"""The biattentive classification network.

    X, Y = BiLSTM(relu(f(first text))), BiLSTM(relu(f(second text)))
    A = X Yᵀ        Cx = softmax(A)ᵀ X        Cy = softmax(Aᵀ)ᵀ Y        (softmax down each column)
    X|y = BiLSTM([X; X - Cy; X ⊙ Cy])        Y|x = BiLSTM([Y; Y - Cx; Y ⊙ Cx])
    pool(Z) = [max Z; mean Z; min Z; Zᵀ softmax(Z v + d)]
    outputs = three maxout layers over [pool(X|y); pool(Y|x)]

McCann, Bradbury, Xiong and Socher (2017), "Learned in Translation: Contextualized Word Vectors".

A single text attends to itself, and has one side. The maxout layers normalise each example, where
the paper's normalise the batch, so that no result depends on the batch or on how it is divided.
That leaves each feature's mean in place, which dropout would turn into noise far louder than the
signal, so these layers have none.
"""

import jax
import jax.numpy as jnp
from flax import nnx
from ml_collections import ConfigDict

from jaxpt.layers.basic import LayerNorm, Linear
from jaxpt.layers.dropout import Keys, dropout, fold
from jaxpt.layers.lstm import BiLSTM
from jaxpt.tasks.network import Features

_MAXOUT_PIECES = 4


def _real(x: jax.Array, lengths: jax.Array) -> jax.Array:
    return jnp.arange(x.shape[1]) < lengths[:, None]


def _attended(scores: jax.Array, x: jax.Array, lengths: jax.Array) -> jax.Array:
    """Averages of x's real positions, for scores of (batch, averages, positions)."""
    real = _real(x, lengths)[:, None]
    shares = jax.nn.softmax(jnp.where(real, scores.astype(jnp.float32), -1e9)) * real
    return shares.astype(x.dtype) @ x


class Side(nnx.Module):
    """One text, conditioned on the other and pooled."""

    def __init__(self, dim: int, dropout_rate: float, rngs: nnx.Rngs) -> None:
        self.integrate = BiLSTM(3 * dim, dim // 2, rngs)
        self.focus = Linear((dim, 1), (None, None), dim**-0.5, rngs)
        self.dropout_rate = dropout_rate

    def __call__(
        self, x: jax.Array, context: jax.Array, lengths: jax.Array, keys: Keys
    ) -> jax.Array:
        joined = jnp.concatenate([x, x - context, x * context], -1)
        [z], _ = self.integrate(dropout(joined, self.dropout_rate, keys), lengths)
        real = _real(z, lengths)[..., None]
        pools = [
            z.max(1, where=real, initial=-1),  # an LSTM's outputs lie between -1 and 1
            z.sum(1) / jnp.maximum(lengths, 1)[:, None].astype(z.dtype),
            z.min(1, where=real, initial=1),
            _attended(self.focus(z).mT, z, lengths)[:, 0],
        ]
        return jnp.concatenate(pools, -1)


class Maxout(nnx.Module):
    def __init__(self, dim: int, outputs: int, rngs: nnx.Rngs) -> None:
        self.norm = LayerNorm(dim, 1e-5)
        self.pieces = Linear((dim, outputs, _MAXOUT_PIECES), (None,) * 3, (3 * dim) ** -0.5, rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.pieces(self.norm(x)).max(-1)


class BiattentiveHead(nnx.Module):
    def __init__(
        self, dim: int, texts: int, outputs: int, settings: ConfigDict, rngs: nnx.Rngs
    ) -> None:
        cells, rate = -(-settings.dim // 2), settings.dropout
        hidden = 2 * cells
        self.read = Linear((dim, hidden), (None, None), dim**-0.5, rngs)
        self.encode = BiLSTM(hidden, cells, rngs)
        self.sides = nnx.List([Side(hidden, rate, rngs) for _ in range(texts)])
        sizes = (4 * texts * hidden, hidden), (hidden, cells), (cells, outputs)
        self.maxouts = nnx.List([Maxout(inputs, width, rngs) for inputs, width in sizes])
        self.dropout_rate = rate

    def __call__(self, features: Features, keys: Keys) -> jax.Array:
        words = jax.nn.relu(self.read(dropout(features.states, self.dropout_rate, fold(keys, 0))))
        words = dropout(words, self.dropout_rate, fold(keys, 1))
        texts, lengths = [words], [features.length]
        if len(self.sides) == 2:  # the second text moves to the front of a row of its own
            split = features.starts[:, 1]
            moved = (jnp.arange(words.shape[1]) + split[:, None]) % words.shape[1]
            texts.append(jnp.take_along_axis(words, moved[..., None], 1))
            lengths = [split, features.length - split]
        encoded = [self.encode(*text)[0][0] for text in zip(texts, lengths, strict=True)]

        pooled = []
        for index, side in enumerate(self.sides):
            own, other = encoded[index], encoded[-1 - index]
            context = _attended(own @ other.mT, other, lengths[-1 - index])
            pooled.append(side(own, context, lengths[index], fold(keys, 2 + index)))
        x = jnp.concatenate(pooled, -1).astype(jnp.float32)
        for maxout in self.maxouts:
            x = maxout(x)
        return x
