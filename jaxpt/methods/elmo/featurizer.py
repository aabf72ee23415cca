"""ELMo for downstream tasks: each word's vector twice, then each layer's two directions.

The texts of a pair are read apart. The pooled vector of a text is the mean u of its words' top
states, and that of a pair is [u; v; |u - v|; u ⊙ v].
"""

import dataclasses
from collections.abc import Sequence
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxpt.core.featurizer import Featurizer, Packed, States, Text, Units
from jaxpt.core.method import Assets, Batch
from jaxpt.layers.dropout import Keys, fold
from jaxpt.layers.pooling import mean_pooled
from jaxpt.methods.elmo.network import ElmoEncoder, ElmoSpec
from jaxpt.methods.elmo.words import boundaries, spell
from jaxpt.methods.words import words_and_spans
from jaxpt.text.stored import store_fields, stored_fields
from jaxpt.text.words import WordSplitter

SPLITTER_FILE = "splitter.json"
_SPEC_FILE = "elmo.json"
_FORMAT = 1


class ElmoFeaturizer(Featurizer):
    name = "elmo"
    max_positions = None

    def __init__(self, spec: ElmoSpec, splitter: WordSplitter) -> None:
        self.spec, self.splitter = spec, splitter
        self.dim, self.layer_count = 2 * spec.dim, spec.layers + 1

    def tokenize(self, texts: Sequence[Text]) -> list[Units]:
        return [self._units(text) for text in texts]

    def _units(self, text: Text) -> Units:
        words, spans = words_and_spans(text, self.splitter)
        return Units(spell(words, self.spec.max_characters), spans, np.arange(len(words)))

    def pack(self, first: Units, second: Units | None = None) -> Packed:
        start, end = boundaries(self.spec.max_characters)[:, None]
        texts = [first] if second is None else [first, second]
        spellings = np.concatenate([part for text in texts for part in (start, text.values, end)])
        if second is None:
            return Packed({"spellings": spellings}, len(spellings), (1,))
        arrays = {"spellings": spellings, "in_second": np.arange(len(spellings)) >= len(first) + 2}
        return Packed(arrays, len(spellings), (1, len(first) + 3))

    def build(self, rngs: nnx.Rngs, precision: str) -> ElmoEncoder:
        return ElmoEncoder(self.spec, precision, rngs)

    def apply(self, network: ElmoEncoder, batch: Batch, keys: jax.Array | None) -> States:
        spellings, lengths = batch["spellings"], batch["length"]
        if "in_second" in batch:
            return _read_pair(network, spellings, lengths, batch["in_second"], keys)
        layers, _ = network(spellings, lengths, keys=keys)
        return States(layers[-1], layers, _mean_of_words(layers[-1], lengths))

    def to_assets(self) -> Assets:
        return {
            _SPEC_FILE: store_fields(_FORMAT, **dataclasses.asdict(self.spec)),
            SPLITTER_FILE: self.splitter.to_bytes(),
        }

    @classmethod
    def from_assets(cls, assets: Assets) -> Self:
        with stored_fields(assets.get(_SPEC_FILE, b""), "description of ELMo", _FORMAT) as fields:
            return cls(ElmoSpec(**fields), WordSplitter.from_bytes(assets[SPLITTER_FILE]))


def _read_pair(
    network: ElmoEncoder, spellings: jax.Array, lengths: jax.Array, in_second: jax.Array, keys: Keys
) -> States:
    """Each text takes a row of its own, and the second's states move back behind the first's."""
    rows, positions, size = spellings.shape
    second = in_second.sum(1)
    first = lengths - second
    shift = jax.vmap(lambda row, by: jnp.roll(row, by, axis=-2))
    texts = jnp.stack([spellings, shift(spellings, -first)], 1).reshape(-1, positions, size)
    if keys is not None:
        keys = jnp.stack(jax.tree.leaves([fold(keys, 0), fold(keys, 1)]), 1).reshape(-1)
    layers, _ = network(texts, jnp.stack([first, second], 1).reshape(-1), keys=keys)
    one, other = jnp.unstack(layers.reshape(len(layers), rows, 2, positions, -1), axis=2)
    moved = shift(other.swapaxes(0, 1), first).swapaxes(0, 1)
    layers = jnp.where(in_second[..., None], moved, one)
    u, v = _mean_of_words(one[-1], first), _mean_of_words(other[-1], second)
    return States(layers[-1], layers, jnp.concatenate([u, v, jnp.abs(u - v), u * v], -1))


def _mean_of_words(states: jax.Array, lengths: jax.Array) -> jax.Array:
    return mean_pooled(states[:, 1:], lengths - 2, None)  # without the two boundaries
