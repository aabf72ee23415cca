"""Heads that give each word of a window a logit per tag: (rows, words, tags)."""

import functools
import itertools
import zlib
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from ml_collections import ConfigDict

from jaxpt.layers.basic import Linear, normal_param
from jaxpt.layers.convolution import Convolutions
from jaxpt.layers.dropout import Keys, dropout, fold
from jaxpt.tasks.network import Features, LinearOutput

_CLUES, _CLUE_ROWS, _CLUE_DIM = 3, 4096, 32
_DISTANCES = (1, 2)


def head_inputs(words: Sequence[str], positions: np.ndarray) -> dict[str, np.ndarray]:
    """What the heads read about a window's words. Positions count from 1, as padding is 0."""
    return {
        "tag.positions": (positions + 1).astype(np.int32),
        "tag.spelling": np.array([_spelling(word) for word in words], np.int32).reshape(-1, _CLUES),
    }


@functools.lru_cache(maxsize=1 << 16)
def _spelling(word: str) -> list[int]:
    """Hashes of a word's shape, such as Xx-d, and of its last two and three letters."""
    kinds = (
        "X" if c.isupper() else "x" if c.isalpha() else "d" if c.isdigit() else c for c in word
    )
    shape = "".join(kind for kind, _ in itertools.groupby(kinds))
    clues = (shape, word[-2:].lower(), word[-3:].lower())
    return [zlib.crc32(clue.encode(), seed) % _CLUE_ROWS for seed, clue in enumerate(clues)]


def _word_states(features: Features) -> jax.Array:
    positions = jnp.maximum(features.inputs["tag.positions"] - 1, 0)
    return jnp.take_along_axis(features.states, positions[..., None], 1)


class LinearTagHead(nnx.Module):
    def __init__(self, dim: int, tags: int, settings: ConfigDict, rngs: nnx.Rngs) -> None:
        self.output = LinearOutput(dim, tags, settings.dropout, rngs)

    def __call__(self, features: Features, keys: Keys) -> jax.Array:
        return self.output(_word_states(features), keys)


class DeepTagHead(nnx.Module):
    """Convolutions over three words each side, after Collobert et al. (2011).

    Like theirs it is told of capitals and suffixes, which lower-cased vectors have lost.
    """

    def __init__(self, dim: int, tags: int, settings: ConfigDict, rngs: nnx.Rngs) -> None:
        self.clues = None
        if settings.spelling:
            self.clues = nnx.data(normal_param(rngs, (_CLUE_ROWS, _CLUE_DIM), 0.3, (None, None)))
            dim += _CLUES * _CLUE_DIM
        self.read = Linear((dim, settings.dim), (None, None), dim**-0.5, rngs)
        self.context = Convolutions(settings.dim, _DISTANCES, settings.dropout, rngs)
        self.output = LinearOutput(settings.dim, tags, settings.dropout, rngs)
        self.dropout_rate = settings.dropout

    def __call__(self, features: Features, keys: Keys) -> jax.Array:
        x = _word_states(features)
        if self.clues is not None:
            clues = self.clues[...][features.inputs["tag.spelling"]].reshape(*x.shape[:2], -1)
            x = jnp.concatenate([x, clues.astype(x.dtype)], -1)
        x = self.read(dropout(x, self.dropout_rate, fold(keys, 0)))
        x = self.context(x, features.inputs["tag.positions"] > 0, fold(keys, 1))
        return self.output(x, fold(keys, 2))
