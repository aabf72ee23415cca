"""The Transformer: an encoder and a decoder that are made of attention alone.

    loss = - mean over t of (1 - ε) log P(y_t | y before t, x) + ε mean over v of log P(v | ...)

Vaswani, Shazeer, Parmar, Uszkoreit, Jones, Gomez, Kaiser and Polosukhin (2017), "Attention Is All
You Need".
"""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from ml_collections import ConfigDict

from jaxpt.encoder import Featurizer, Packed, States, Text, Tokens
from jaxpt.inference.decoding import Step
from jaxpt.layers.basic import Keys, LayerNorm, TokenEmbedding, dropout, fold, normal_param
from jaxpt.layers.kv_cache import Cache, cache_memory, empty_cache, extend, separate_blocks
from jaxpt.layers.transformer import Memory, TransformerSpec
from jaxpt.layers.transformer import Transformer as Blocks
from jaxpt.method import Assets, Batch
from jaxpt.methods.pieces import Pieces
from jaxpt.methods.translation import BeamTranslator, TranslationMethod
from jaxpt.models import Model, require
from jaxpt.sharding import constrain
from jaxpt.utils.files import store_fields, stored_fields

POSITIONS = ("sinusoidal", "learned")


@dataclasses.dataclass(frozen=True, kw_only=True)
class TranslatorSpec:
    layers: int  # in the encoder, and again in the decoder
    dim: int
    heads: int
    mlp_dim: int
    max_length: int
    key_size: int | None = None
    positions: str = "sinusoidal"
    pre_norm: bool = False
    dropout: float = 0.0
    attention_dropout: float = 0.0
    scan: bool = False
    remat: bool = False

    def blocks(self, decoder: bool) -> TransformerSpec:
        settings = dataclasses.asdict(self)
        del settings["max_length"], settings["positions"]
        return TransformerSpec(
            **settings,
            causal=decoder,
            cross_attention=decoder,
            activation="relu",
            norm_eps=1e-5,
            init_std=(2 / (5 * self.dim)) ** 0.5,  # Glorot's, for a dim x 4 dim matrix
        )


def sinusoids(length: int, dim: int) -> np.ndarray:
    """Columns 2i and 2i + 1 are the sine and cosine of position / 10000^(2i / dim)."""
    columns = np.arange(dim)
    angles = np.arange(length)[:, None] / 10_000 ** (columns // 2 * 2 / dim)
    return np.where(columns % 2, np.cos(angles), np.sin(angles)).astype(np.float32)


class Side(nnx.Module):
    """Positions and blocks, for one of the two languages."""

    def __init__(self, spec: TranslatorSpec, decoder: bool, dtype: str, rngs: nnx.Rngs) -> None:
        shape, is_learned = (spec.max_length, spec.dim), spec.positions == "learned"
        # As large as the sinusoids, or the tokens would drown them.
        self.positions = (
            normal_param(rngs, shape, 0.5**0.5, (None, "embed")) if is_learned else None
        )
        self.transformer = Blocks(spec.blocks(decoder), rngs)
        self.final_norm = LayerNorm(spec.dim, 1e-5) if spec.pre_norm else None
        self.spec, self.dtype = spec, dtype

    def place(self, tokens: jax.Array, keys: Keys = None, start: int | jax.Array = 0) -> jax.Array:
        """The first block's input, from embedded tokens."""
        spec = self.spec
        learned = self.positions
        table = sinusoids(spec.max_length, spec.dim) if learned is None else learned[...]
        x = tokens * spec.dim**0.5 + jax.lax.dynamic_slice_in_dim(table, start, tokens.shape[1])
        return dropout(constrain(x.astype(self.dtype), "batch"), spec.dropout, keys)

    def finish(self, x: jax.Array) -> jax.Array:
        return x if self.final_norm is None else self.final_norm(x)


class SourceEncoder(Side):
    def __init__(self, spec: TranslatorSpec, vocab_size: int, dtype: str, rngs: nnx.Rngs) -> None:
        super().__init__(spec, False, dtype, rngs)
        self.tokens = TokenEmbedding(vocab_size, spec.dim, spec.dim**-0.5, rngs)

    def __call__(
        self, ids: jax.Array, lengths: jax.Array, keys: Keys = None
    ) -> tuple[Memory, jax.Array]:
        """The top states, and every layer's with the input's first."""
        lengths = jnp.maximum(lengths, 1)  # a spare row must attend to something
        x = self.place(self.tokens(ids), fold(keys, 0))
        last, layers = self.transformer(x, lengths, fold(keys, 1))
        top = self.finish(last)
        return Memory(top, lengths), jnp.concatenate([x[None], layers[:-1], top[None]])


class TransformerNetwork(nnx.Module):
    source_ids = "ids"

    def __init__(self, spec: TranslatorSpec, vocab_size: int, dtype: str, rngs: nnx.Rngs) -> None:
        self.encoder = SourceEncoder(spec, vocab_size, dtype, rngs)
        self.decoder = Side(spec, True, dtype, rngs)

    def __call__(
        self, source: jax.Array, lengths: jax.Array, inputs: jax.Array, keys: Keys = None
    ) -> jax.Array:
        """(batch x length, vocabulary) logits of the token after each of the decoder's inputs."""
        memory, _ = self.encoder(source, lengths, fold(keys, 0))
        x = self.decoder.place(self.encoder.tokens(inputs), fold(keys, 1))
        return self._logits(self.decoder.transformer(x, None, fold(keys, 2), memory)[0])

    def _logits(self, states: jax.Array) -> jax.Array:
        top = self.decoder.finish(states).reshape(-1, states.shape[-1])
        return self.encoder.tokens.logits(top)

    def decoding(self, featurizer: Any, batch: Batch, steps: int) -> tuple[Step, Cache]:
        blocks = separate_blocks(self.decoder.transformer)
        memory = cache_memory(blocks, self.encoder(batch["ids"], batch["length"])[0])

        def step(cache: Cache, tokens: jax.Array, position: jax.Array) -> tuple[jax.Array, Cache]:
            x = self.decoder.place(self.encoder.tokens(tokens[:, None]), start=position)
            states, cache = extend(blocks, x, cache, position, memory=memory)
            return self._logits(states), cache

        return step, empty_cache(blocks, len(batch["ids"]), steps, self.decoder.dtype)

    def attention(self, featurizer: Any, batch: Batch, inputs: jax.Array) -> dict[str, jax.Array]:
        memory, layers = self.encoder(batch["ids"], batch["length"])
        source = self.encoder.transformer.attention_maps(layers[0], memory.lengths)
        x = self.decoder.place(self.encoder.tokens(inputs))
        target = self.decoder.transformer.attention_maps(x, None, memory)
        return {"encoder": source["self"], "decoder": target["self"], "cross": target["cross"]}


# The Transformer's encoder for downstream tasks: text </s>, or text </s> text </s>.
#
# The pooled vector is the mean of the top states.


_FORMAT = 1
_SPEC_FILE = "transformer.json"


class TransformerFeaturizer(Featurizer):
    name = "transformer"

    def __init__(self, spec: TranslatorSpec, pieces: Pieces) -> None:
        self.spec, self.pieces = spec, pieces
        self.dim, self.layer_count, self.max_positions = spec.dim, spec.layers + 1, spec.max_length

    def tokenize_texts(self, texts: Sequence[Text]) -> list[Tokens]:
        return [self.pieces.units(text) for text in texts]

    def pack_tokens(self, first: Tokens, second: Tokens | None = None) -> Packed:
        texts = [first] if second is None else [first, second]
        ids = np.concatenate([np.append(text.values, self.pieces.end) for text in texts])
        return Packed({"ids": ids.astype(np.int32)}, len(ids), (0, len(first) + 1)[: len(texts)])

    def build_network(self, rngs: nnx.Rngs, precision: str) -> SourceEncoder:
        return SourceEncoder(self.spec, self.pieces.vocab_size, precision, rngs)

    def encoder_states(
        self, network: SourceEncoder, batch: Batch, keys: jax.Array | None
    ) -> States:
        (top, lengths), layers = network(batch["ids"], batch["length"], keys)
        real = jnp.arange(top.shape[1]) < lengths[:, None]
        return States(top, layers, top.mean(1, where=real[..., None]))

    def spec_assets(self) -> Assets:
        spec = store_fields(_FORMAT, **dataclasses.asdict(self.spec))
        return {_SPEC_FILE: spec, **self.pieces.to_assets()}

    @classmethod
    def from_assets(cls, assets: Assets) -> Self:
        content = assets.get(_SPEC_FILE, b"")
        with stored_fields(content, "description of the Transformer", _FORMAT) as fields:
            return cls(TranslatorSpec(**fields), Pieces.from_assets(assets))


_SHAPE_KEYS = ("layers", "dim", "heads", "mlp_dim", "key_size", "positions", "pre_norm")
_WARMUP_STEPS = 4000


class TransformerTranslator(BeamTranslator):
    description = "a Transformer translator"

    def source_labels(self, text: str) -> list[str]:
        return [self.pieces.label(i) for i in self.pieces.encode([text])[0]]


class Transformer(TranslationMethod):
    shares_vocabulary = True

    @classmethod
    def settle(
        cls, config: ConfigDict, init: Model | None, sources: Iterable[str] | None
    ) -> Assets:
        model, warmup = config.model, config.schedule.warmup
        if init is not None:
            spec = require(init, TransformerTranslator, "init").featurizer().spec
            model.update({key: getattr(spec, key) for key in _SHAPE_KEYS})
            if spec.positions == "learned":
                config.data.max_length = spec.max_length
        model.mlp_dim = model.mlp_dim or 4 * model.dim
        if config.optimizer.learning_rate is None:
            # The peak of the paper's dim^-0.5 min(step^-0.5, step warmup^-1.5).
            steps = warmup if warmup >= 1 else _WARMUP_STEPS
            config.optimizer.learning_rate = (model.dim * steps) ** -0.5
        return {}

    @functools.cached_property
    def _featurizer(self) -> TransformerFeaturizer:
        spec = TranslatorSpec(**self.config.model, max_length=self.config.data.max_length)
        return TransformerFeaturizer(spec, self.pieces)

    def encode_sources(self, sentences: Sequence[str]) -> list[list[int]]:
        return self.pieces.encode(sentences)

    def build(self, rngs: nnx.Rngs) -> TransformerNetwork:
        spec = self._featurizer.spec
        return TransformerNetwork(spec, self.pieces.vocab_size, self.config.precision, rngs)

    def logits(
        self, model: TransformerNetwork, batch: Batch, inputs: jax.Array, keys: Keys
    ) -> jax.Array:
        return model(batch["source"], batch["source_length"], inputs, keys)

    def publish(self, model: TransformerNetwork) -> TransformerTranslator:
        longest = self.config.data.max_length
        return TransformerTranslator(model, self._featurizer, self.pieces, self.languages, longest)
