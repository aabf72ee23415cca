"""CoVe: the encoder of an attentional LSTM translator, trained over fixed word vectors.

    loss = - mean over t of log P(y_t | y before t, BiLSTM(vectors of x))
    CoVe(x) = BiLSTM(vectors of x)

McCann, Bradbury, Xiong and Socher (2017), "Learned in Translation: Contextualized Word Vectors".
"""

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from ml_collections import ConfigDict

from jaxpt.encoder import Encoder, Featurizer, Packed, States, Text, Tokens
from jaxpt.inference.decoding import Step
from jaxpt.layers.attention import masked_softmax
from jaxpt.layers.basic import Keys, Linear, TokenEmbedding, dropout, fold
from jaxpt.layers.lstm import LSTM, BiLSTM, LSTMState
from jaxpt.layers.mix import mean_pooled
from jaxpt.layers.transformer import Memory
from jaxpt.method import Assets, Batch
from jaxpt.methods.embeddings import Vectors, VectorTables, WordEmbeddings, vector_assets
from jaxpt.methods.translation import BeamTranslator, TranslationMethod
from jaxpt.models import Model, WordVectors
from jaxpt.sharding import Frozen
from jaxpt.text.words import WordSplitter, dummy_words
from jaxpt.utils.errors import UserError
from jaxpt.utils.files import store_fields, stored_fields

# CoVe for downstream tasks: a word's state is [its vector; the BiLSTM's top output].
#
# A pair takes two passes.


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

    words: Vectors
    cells: int  # in each direction
    layers: int
    dropout: float = 0.0

    def __post_init__(self) -> None:
        self.dim = self.words.dim + 2 * self.cells

    def tokenize_texts(self, texts: Sequence[Text]) -> list[Tokens]:
        return self.words.tokenize_texts(texts)

    def pack_tokens(self, first: Tokens, second: Tokens | None = None) -> Packed:
        return self.words.pack_tokens(first, second)

    def build_network(self, rngs: nnx.Rngs, precision: str) -> CoveEncoder:
        lstm = BiLSTM(self.words.dim, self.cells, rngs, layers=self.layers, dropout=self.dropout)
        return CoveEncoder(self.words.with_keys({"precision": precision}).build(rngs), lstm)

    def vectors(self, network: CoveEncoder, batch: Batch) -> jax.Array:
        return self.words.encoder_states(network.words, batch, None).top

    def encoder_states(self, network: CoveEncoder, batch: Batch, keys: Keys) -> States:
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

    def spec_assets(self) -> Assets:
        spec = store_fields(_FORMAT, cells=self.cells, layers=self.layers, dropout=self.dropout)
        return {_SPEC_FILE: spec, **self.words.assets}

    @classmethod
    def from_assets(cls, assets: Assets) -> Self:
        with stored_fields(assets.get(_SPEC_FILE, b""), "description of CoVe", _FORMAT) as fields:
            return cls(Vectors.from_assets(assets), **fields)


def _rolled(states: jax.Array, shifts: jax.Array) -> jax.Array:
    return jax.vmap(lambda row, shift: jnp.roll(row, shift, 0))(states, shifts)


def as_static(vectors: Model) -> WordEmbeddings:
    """Any word vectors, as the encoder that CoVe's is built on."""
    if not isinstance(vectors, WordVectors):
        raise UserError(f"CoVe reads word vectors, not {vectors.description}.")
    return WordEmbeddings.of(vectors)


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


# The attentional LSTM translator. With H the encoder's outputs and z a target token's embedding:
#
# h_t = LSTM([z_t-1; c_t-1], h_t-1)
# α_t = softmax(H (W1 h_t + b1))
# c_t = tanh(W2 [Hᵀ α_t; h_t] + b2)
# P(y_t) = softmax(W c_t + b)


class DecoderState(NamedTuple):
    layers: list[LSTMState]
    context: jax.Array  # c, which the next step is fed


class Decoder(nnx.Module):
    def __init__(self, cells: int, layers: int, vocab_size: int, rate: float, rngs: nnx.Rngs):
        dim = 2 * cells  # as wide as the encoder, whose last states it starts from
        self.tokens = TokenEmbedding(vocab_size, cells, 0.3, rngs)
        input_dims = [cells + dim] + [dim] * (layers - 1)
        self.lstms = nnx.List([LSTM(input_dim, dim, rngs) for input_dim in input_dims])
        self.query = Linear((dim, dim), ("embed", None), dim**-0.5, rngs)
        self.combine = Linear((2 * dim, dim), (None, "embed"), (2 * dim) ** -0.5, rngs)
        self.output = TokenEmbedding(vocab_size, dim, dim**-0.5, rngs)
        self.bias = nnx.Param(jnp.zeros(len(self.output.embedding)), axes=("vocab",))
        self.dropout = rate

    def step(
        self, state: DecoderState, token: jax.Array, memory: Memory, keys: Keys = None
    ) -> tuple[DecoderState, jax.Array]:
        """The next state and α. Neighbouring rows, a sentence's beams, may share a memory."""
        source, lengths = memory
        x, layers = jnp.concatenate([token.astype(source.dtype), state.context], -1), []
        for index, (lstm, before) in enumerate(zip(self.lstms, state.layers, strict=True)):
            x, after = lstm.step(
                dropout(x, self.dropout, fold(keys, index)) if index else x, before
            )
            layers.append(after)
        query = self.query(x).reshape(len(source), -1, x.shape[-1])
        scores = jnp.einsum("bqd,bkd->bqk", query, source, preferred_element_type=jnp.float32)
        weights = masked_softmax(scores, jnp.arange(source.shape[1]) < lengths[:, None, None])
        attended = (weights.astype(x.dtype) @ source).reshape(x.shape)
        context = jnp.tanh(self.combine(jnp.concatenate([attended, x], -1)))
        context = dropout(context, self.dropout, fold(keys, 0))
        return DecoderState(layers, context), weights.reshape(len(x), -1)

    def __call__(
        self, state: DecoderState, inputs: jax.Array, memory: Memory, keys: Keys = None
    ) -> tuple[jax.Array, jax.Array]:
        """c and α after each of the (batch, length) inputs."""

        def advance(state: DecoderState, one: tuple[jax.Array, ...]) -> tuple[DecoderState, tuple]:
            token, position = one
            state, weights = self.step(state, token, memory, fold(fold(keys, 1), position))
            return state, (state.context, weights)

        tokens = dropout(self.tokens(inputs), self.dropout, fold(keys, 0)).swapaxes(0, 1)
        _, (contexts, weights) = jax.lax.scan(advance, state, (tokens, jnp.arange(len(tokens))))
        return contexts.swapaxes(0, 1), weights.swapaxes(0, 1)

    def logits(self, contexts: jax.Array) -> jax.Array:
        flat = contexts.reshape(-1, contexts.shape[-1])
        return self.output.logits(flat) + self.bias[...].astype(flat.dtype)


class CoveNetwork(nnx.Module):
    source_ids = "rows"

    def __init__(self, featurizer: CoveFeaturizer, vocab_size: int, dtype: str, rngs: nnx.Rngs):
        self.encoder = featurizer.build_network(rngs, dtype)
        words: Any = self.encoder.words
        words.vectors = Frozen(words.vectors[...], axes=words.vectors.get_metadata()["axes"])
        cells, layers, rate = featurizer.cells, featurizer.layers, featurizer.dropout
        self.decoder = Decoder(cells, layers, vocab_size, rate, rngs)

    def __call__(
        self, featurizer: CoveFeaturizer, batch: Batch, inputs: jax.Array, keys: Keys = None
    ) -> jax.Array:
        """(batch x length, vocabulary) logits of the token after each of the decoder's inputs."""
        memory, state = self._read(featurizer, batch, fold(keys, 0))
        return self.decoder.logits(self.decoder(state, inputs, memory, fold(keys, 1))[0])

    def _read(
        self, featurizer: CoveFeaturizer, batch: Batch, keys: Keys = None
    ) -> tuple[Memory, DecoderState]:
        vectors = featurizer.vectors(self.encoder, batch)
        vectors = dropout(vectors, featurizer.dropout, fold(keys, 0))
        outputs, last = self.encoder.lstm(vectors, batch["length"], fold(keys, 1))
        top = dropout(outputs[-1], featurizer.dropout, fold(keys, 2))
        return Memory(top, batch["length"]), DecoderState(last, jnp.zeros_like(top[:, 0]))

    def decoding(
        self, featurizer: CoveFeaturizer, batch: Batch, steps: int
    ) -> tuple[Step, DecoderState]:
        memory, first = self._read(featurizer, batch)

        def step(
            state: DecoderState, tokens: jax.Array, position: jax.Array
        ) -> tuple[jax.Array, DecoderState]:
            state, _ = self.decoder.step(state, self.decoder.tokens(tokens), memory)
            return self.decoder.logits(state.context), state

        return step, first

    def attention(
        self, featurizer: CoveFeaturizer, batch: Batch, inputs: jax.Array
    ) -> dict[str, jax.Array]:
        memory, state = self._read(featurizer, batch)
        return {"cross": self.decoder(state, inputs, memory)[1][None, :, None]}


_PAPERS_WORDS, _PAPERS_DIM = 2_200_000, 300  # GloVe 840B


class CoveTranslator(BeamTranslator):
    description = "a CoVe translator"

    def source_labels(self, text: str) -> list[str]:
        (units,) = self.featurizer().tokenize_texts([text])
        return [text[start:stop] for start, stop in units.spans]


class Cove(TranslationMethod):
    """`init` is the word vectors, or a CoVe that has its own."""

    shares_vocabulary = False

    @classmethod
    def settle(
        cls, config: ConfigDict, init: Model | None, sources: Iterable[str] | None
    ) -> Assets:
        if init is None and sources is None:
            words = dummy_words(_PAPERS_WORDS)
            return vector_assets(words, _PAPERS_DIM, WordSplitter())
        if init is None:
            raise UserError(
                "CoVe reads the source language through fixed word vectors. Name them: "
                "init=VECTORS, a file of vectors or a word2vec, GloVe or fastText run."
            )
        if cove := _cove_featurizer(init):
            config.model.update(dim=cove.cells, layers=cove.layers)
            return cove.words.assets
        return _with_composed_words(as_static(init), sources or ())

    @functools.cached_property
    def _featurizer(self) -> CoveFeaturizer:
        model, words = self.config.model, Vectors.from_assets(self.assets)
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
        return [
            featurizer.pack_tokens(units).arrays["rows"]
            for units in featurizer.tokenize_texts(sentences)
        ]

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


def _with_composed_words(vectors: WordEmbeddings, sources: Iterable[str]) -> Assets:
    """Gives a row to each word that fastText would compose, so that a source is only its rows."""
    featurizer = vectors.featurizer()
    if not featurizer.ngrams:
        return featurizer.assets
    seen = {word for source in sources for word in featurizer.splitter.split(source)}
    composed = [w for w in sorted(seen) if w not in vectors and vectors.get(w) is not None]
    words = [*featurizer.words, *composed]
    return vector_assets(words, featurizer.dim, featurizer.splitter, featurizer.ngrams)
