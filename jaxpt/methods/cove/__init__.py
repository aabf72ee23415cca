"""CoVe: the encoder of an attentional LSTM translator, trained over fixed word vectors.

    loss = - mean over t of log P(y_t | y before t, BiLSTM(vectors of x))
    CoVe(x) = BiLSTM(vectors of x)

McCann, Bradbury, Xiong and Socher (2017), "Learned in Translation: Contextualized Word Vectors".
"""

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from ml_collections import ConfigDict

from jaxpt.core.encoder import Encoder
from jaxpt.core.errors import UserError
from jaxpt.core.interfaces import Model
from jaxpt.core.method import Assets, Batch
from jaxpt.layers.dropout import Keys
from jaxpt.methods.cove.featurizer import CoveFeaturizer, as_static
from jaxpt.methods.cove.network import CoveNetwork
from jaxpt.methods.static.featurizer import VectorFeaturizer
from jaxpt.methods.static.vectors import StaticVectors
from jaxpt.methods.translation.method import TranslationMethod
from jaxpt.methods.translation.translator import BeamTranslator
from jaxpt.text.stand_ins import stand_in_words
from jaxpt.text.words import WordSplitter

_PAPERS_WORDS, _PAPERS_DIM = 2_200_000, 300  # GloVe 840B


class CoveTranslator(BeamTranslator):
    description = "a CoVe translator"

    def source_labels(self, text: str) -> list[str]:
        (units,) = self.featurizer().tokenize([text])
        return [text[start:stop] for start, stop in units.spans]


class Cove(TranslationMethod):
    """`init` is the word vectors, or a CoVe that has its own."""

    shares_vocabulary = False

    @classmethod
    def settle(
        cls, config: ConfigDict, init: Model | None, sources: Iterable[str] | None
    ) -> Assets:
        if init is None and sources is None:
            words = stand_in_words(_PAPERS_WORDS)
            return VectorFeaturizer(words, _PAPERS_DIM, WordSplitter()).to_assets()
        if init is None:
            raise UserError(
                "CoVe reads the source language through fixed word vectors. Name them: "
                "init=VECTORS, a file of vectors or a word2vec, GloVe or fastText run."
            )
        if cove := _cove_featurizer(init):
            config.model.update(dim=cove.cells, layers=cove.layers)
            return cove.words.to_assets()
        return _with_composed_words(as_static(init), sources or ()).to_assets()

    @functools.cached_property
    def _featurizer(self) -> CoveFeaturizer:
        model, words = self.config.model, VectorFeaturizer.from_assets(self.assets)
        return CoveFeaturizer(words, model.dim, model.layers, model.dropout)

    def warm_start(self, init: Model) -> Mapping[str, Any]:
        if isinstance(init, CoveTranslator):
            return init.weights()
        if isinstance(init, Encoder) and _cove_featurizer(init):
            return {f"encoder.{name}": array for name, array in init.encoder_weights().items()}
        vectors = as_static(init)
        weights = dict(vectors.encoder_weights())
        if composed := self._featurizer.words.words[len(vectors) :]:
            weights["vectors"] = np.concatenate([weights["vectors"], vectors[composed]])
        return {f"encoder.words.{name}": array for name, array in weights.items()}

    def encode_sources(self, sentences: Sequence[str]) -> list[np.ndarray]:
        featurizer = self._featurizer
        return [featurizer.pack(units).arrays["rows"] for units in featurizer.tokenize(sentences)]

    def build(self, rngs: nnx.Rngs) -> CoveNetwork:
        return CoveNetwork(self._featurizer, self.pieces.vocab_size, self.config.precision, rngs)

    def logits(self, model: CoveNetwork, batch: Batch, inputs: jax.Array, keys: Keys) -> jax.Array:
        none = jnp.zeros_like(batch["source"][:, :1])  # a word without a row is a vector of zeros
        source = {"rows": batch["source"], "length": batch["source_length"]}
        return model(self._featurizer, {**source, "parts": none, "owners": none}, inputs, keys)

    def publish(self, model: CoveNetwork) -> CoveTranslator:
        longest = self.config.data.max_length
        return CoveTranslator(model, self._featurizer, self.pieces, self.languages, longest)


def _cove_featurizer(model: Model) -> CoveFeaturizer | None:
    featurizer = model.featurizer() if isinstance(model, Encoder) else None
    return featurizer if isinstance(featurizer, CoveFeaturizer) else None


def _with_composed_words(vectors: StaticVectors, sources: Iterable[str]) -> VectorFeaturizer:
    """Gives a row to each word that fastText would compose, so that a source is only its rows."""
    featurizer = vectors.featurizer()
    if not featurizer.ngrams:
        return featurizer
    seen = {word for source in sources for word in featurizer.splitter.split(source)}
    composed = [w for w in sorted(seen) if w not in vectors and vectors.get(w) is not None]
    return dataclasses.replace(featurizer, words=[*featurizer.words, *composed])
