"""CoVe for downstream tasks: a word's state is [its vector; the BiLSTM's top output].

A pair takes two passes.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import nnx

from jaxpt.core.encoder import Encoder
from jaxpt.core.errors import UserError
from jaxpt.core.featurizer import Featurizer, Packed, States, Text, Units
from jaxpt.core.interfaces import Model
from jaxpt.core.method import Assets, Batch
from jaxpt.core.word_vectors import WordVectors
from jaxpt.layers.dropout import Keys, fold
from jaxpt.layers.lstm import BiLSTM
from jaxpt.layers.pooling import mean_pooled
from jaxpt.methods.static.featurizer import VectorFeaturizer, VectorTables
from jaxpt.methods.static.vectors import StaticVectors
from jaxpt.text.stored import store_fields, stored_fields

_FORMAT = 1
_SPEC_FILE = "cove.json"


class CoveEncoder(nnx.Module):
    def __init__(self, words: VectorTables, lstm: BiLSTM) -> None:
        self.words, self.lstm = words, lstm


@dataclasses.dataclass(eq=False)
class CoveFeaturizer(Featurizer):
    name = "cove"
    layer_count = 1
    max_positions = None

    words: VectorFeaturizer
    cells: int  # in each direction
    layers: int
    dropout: float = 0.0

    def __post_init__(self) -> None:
        self.dim = self.words.dim + 2 * self.cells

    def tokenize(self, texts: Sequence[Text]) -> list[Units]:
        return self.words.tokenize(texts)

    def pack(self, first: Units, second: Units | None = None) -> Packed:
        return self.words.pack(first, second)

    def build(self, rngs: nnx.Rngs, precision: str) -> CoveEncoder:
        lstm = BiLSTM(self.words.dim, self.cells, rngs, layers=self.layers, dropout=self.dropout)
        return CoveEncoder(self.words.build(rngs, precision), lstm)

    def vectors(self, network: CoveEncoder, batch: Batch) -> jax.Array:
        return self.words.apply(network.words, batch, None).top

    def apply(self, network: CoveEncoder, batch: Batch, keys: Keys) -> States:
        vectors, length, in_second = (
            self.vectors(network, batch),
            batch["length"],
            batch.get("in_second"),
        )
        firsts = length if in_second is None else length - in_second.sum(1)
        context = network.lstm(vectors, firsts, fold(keys, 0))[0][-1]
        if in_second is not None:
            second = network.lstm(_rolled(vectors, -firsts), length - firsts, fold(keys, 1))[0][-1]
            context += _rolled(second, firsts)  # each pass gives zeros beyond its own text
        top = jnp.concatenate([vectors, context], -1)
        return States(top, top[None], mean_pooled(top, length, in_second))

    def to_assets(self) -> Assets:
        spec = store_fields(_FORMAT, cells=self.cells, layers=self.layers, dropout=self.dropout)
        return {_SPEC_FILE: spec, **self.words.to_assets()}

    @classmethod
    def from_assets(cls, assets: Assets) -> Self:
        with stored_fields(assets.get(_SPEC_FILE, b""), "description of CoVe", _FORMAT) as fields:
            return cls(VectorFeaturizer.from_assets(assets), **fields)


def _rolled(states: jax.Array, shifts: jax.Array) -> jax.Array:
    return jax.vmap(lambda row, shift: jnp.roll(row, shift, 0))(states, shifts)


def as_static(vectors: Model) -> StaticVectors:
    """Any word vectors, as the encoder that CoVe's is built on."""
    if not isinstance(vectors, WordVectors):
        raise UserError(f"CoVe reads word vectors, not {vectors.description}.")
    return StaticVectors.of(vectors)


class ImportedCove(Encoder):
    """A translator's encoder, without the decoder that trained it."""

    description = "CoVe's encoder"

    def __init__(self, featurizer: CoveFeaturizer, weights: Mapping[str, Any]) -> None:
        super().__init__()
        self._featurizer, self._weights = featurizer, dict(weights)

    def weights(self) -> dict[str, Any]:
        return dict(self._weights)

    def featurizer(self) -> CoveFeaturizer:
        return self._featurizer

    def encoder_weights(self) -> Mapping[str, Any]:
        return self._weights
