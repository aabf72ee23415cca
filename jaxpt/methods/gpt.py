"""GPT, GPT-2 and GPT-3: left-to-right Transformer language models.

    loss = - mean over t of log P(token t | tokens before t)

Radford, Narasimhan, Salimans and Sutskever (2018), "Improving Language Understanding by Generative
Pre-Training". Radford, Wu, Child, Luan, Amodei and Sutskever (2019), "Language Models are
Unsupervised Multitask Learners". Brown et al. (2020), "Language Models are Few-Shot Learners".
"""

import functools
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from ml_collections import ConfigDict

from jaxpt.config import Range
from jaxpt.data.datasets import BatchRamp, Windows
from jaxpt.data.mixture import is_validated_by_source, mixed
from jaxpt.data.store import subword_store, trained_bpe
from jaxpt.data.token_files import are_token_files, token_stores
from jaxpt.encoder import (
    Encoder,
    EncoderMethod,
    Packed,
    States,
    Text,
    Tokens,
    joined_spans,
    refuse_bypass,
)
from jaxpt.inference.generation_config import GenerationConfig
from jaxpt.inference.language_model import CausalLanguageModel
from jaxpt.inference.scoring import causal_states
from jaxpt.layers.basic import (
    Keys,
    LayerNorm,
    TokenEmbedding,
    dropout,
    fold,
    log_probabilities,
    normal_param,
)
from jaxpt.layers.cross_entropy import Head, fused_sums, tied_head, z_loss
from jaxpt.layers.packing import Packing
from jaxpt.layers.transformer import AttentionFn, Transformer, TransformerSpec, is_stock
from jaxpt.method import (
    Assets,
    Batch,
    Context,
    Dataset,
    Pretrained,
    Term,
    fastest_logits,
    fused_head,
    note_another_method,
    offers,
    outputs_differ,
    require_logit_scale,
    require_methods,
    require_shapes,
)
from jaxpt.methods.configs import GptConfig, GptSpec
from jaxpt.models import Model, require
from jaxpt.optimizers.mup import Mup
from jaxpt.sharding import constrain, current_shard_count
from jaxpt.text.bpe import Bpe, ByteBpe, WordBpe, dummy_bpe
from jaxpt.utils.errors import UserError

_STD = 0.02  # of the first weights
_START, _DELIMITER, _END = -1, -2, -3  # the special tokens of fine-tuning
_DROPOUT = 0.1  # in fine-tuning
_PAPERS_TASKS = ("classify", "multiple_choice")


class GptNetwork(nnx.Module):
    """Learned positions, causal blocks, and an output matrix that is tied to the embedding.

    GPT normalises after each sum. GPT-2 and GPT-3 do so before each branch, and once at the top.
    """

    markers: nnx.Param  # the special tokens' embeddings, in a copy from `with_special_tokens`

    def __init__(self, spec: GptSpec, vocab_size: int, dtype: str, rngs: nnx.Rngs) -> None:
        # GPT-2 scales by 1/√N over N residual branches, and each layer has two.
        scale = (2 * (spec.base_layers or spec.layers)) ** -0.5 if spec.pre_norm else 1.0
        blocks = TransformerSpec.of(spec, causal=True, init_std=_STD, residual_init_scale=scale)
        self.tokens = TokenEmbedding(vocab_size, spec.dim, _STD, rngs, blocks.mup.logits)
        std = 0.01 if spec.pre_norm else _STD
        self.positions = normal_param(rngs, (spec.context, spec.dim), std, (None, "embed"))
        self.transformer = Transformer(blocks, rngs)
        self.final_norm = LayerNorm(spec.dim, spec.norm_eps) if spec.pre_norm else None
        self.context, self.dropout, self.dtype = spec.context, spec.dropout, dtype
        self.vocab_size = vocab_size

    def __call__(
        self,
        ids: jax.Array,
        keys: Keys = None,
        *,
        positions: jax.Array | None = None,
        attention_fn: AttentionFn | None = None,
    ) -> jax.Array:
        """(batch, length) ids to (batch, length, dim) states. Padding goes on the right.

        The last two arguments are how a KV cache and packed sequences are read.
        """
        return self._states(ids, keys, positions, attention_fn)[-1]

    def logits(self, states: jax.Array) -> jax.Array:
        return self.padded_logits(states)[..., : self.vocab_size]

    def padded_logits(self, states: jax.Array) -> jax.Array:
        return self.tokens.logits(states)

    def output_layer(self, states: jax.Array) -> Head | None:
        return tied_head(self.tokens, states)

    def hidden_states(
        self,
        ids: jax.Array,
        keys: Keys = None,
        *,
        positions: jax.Array | None = None,
        segments: jax.Array | None = None,
    ) -> list[jax.Array]:
        """The embeddings, and each layer's states. The last two arguments are a `Packing`'s."""
        return self._states(ids, keys, positions, None, segments)

    def _states(
        self,
        ids: jax.Array,
        keys: Keys,
        positions: jax.Array | None,
        attention_fn: Any,
        segments: jax.Array | None = None,
    ) -> list[jax.Array]:
        x = self.tokens(ids)
        if hasattr(self, "markers"):
            x = jnp.where(ids[..., None] < 0, self.markers[...][jnp.minimum(ids, -1)], x)
        x += self.positions[: ids.shape[1]] if positions is None else self.positions[...][positions]
        x = dropout(constrain(x.astype(self.dtype), "batch"), self.dropout, fold(keys, 0))
        if attention_fn is None:
            packed: dict[str, Any] = {} if segments is None else {"segments": segments}
            top, layers = self.transformer(x, keys=fold(keys, 1), **packed)
            below = list(layers[:-1])
        else:
            *below, top = self.transformer.attend_with(x, attention_fn)
        return [x, *below, top if self.final_norm is None else self.final_norm(top)]

    def with_special_tokens(self, vocab_size: int, end_of_text: int) -> "GptNetwork":
        """A copy with three new embeddings, for the ids -3 to -1.

        The paper draws them at random, but a frozen model must read them untrained. So the start is
        the end-of-text token, which opens every document, and the other two are the mean token.
        """
        copy, table = nnx.clone(self), self.tokens.embedding[:vocab_size]
        rows = jnp.stack([table.mean(0), table.mean(0), table[end_of_text]])
        copy.markers = nnx.Param(rows, axes=(None, "embed"))
        return copy


def token_terms(
    name: str, model: Any, states: jax.Array, targets: jax.Array, mask: jax.Array, context: Context
) -> dict[str, Term]:
    """The cross-entropy, and any z-loss, where `mask` is true. It may also hold weights."""
    z_weight, z = context.z_weight, None
    if z_weight is None and offers(model, "cross_entropy", over="logits"):
        total = (model.cross_entropy(states, targets) * mask).sum(where=mask != 0)
    elif head := fused_head(model, states):
        total, _, z = fused_sums(*head, targets, mask, z_weight)
    else:
        logits = fastest_logits(model, states)
        total = (-log_probabilities(logits, targets) * mask).sum(where=mask != 0)
        z = None if z_weight is None else z_loss(logits, mask)
    count = mask.sum()
    return {name: Term(total, count)} | context.z_terms(z, count)


class Gpt(EncoderMethod):
    """A causal language model. A subclass's `build` may return any NNX module with these:

    - `__call__(ids, keys)`, from (batch, length) ids to (batch, length, dim) states, each of which
      depends on no later token;
    - `logits(states)`, from those to (batch, length, vocabulary).

    A batch has `inputs`, `targets` and `mask`, each (batch, length).
    """

    config_class = GptConfig
    config: GptConfig
    likelihood_term = "next_token"
    fine_tuning_keys = MappingProxyType(
        {"model.dropout": _DROPOUT, "model.attention_dropout": _DROPOUT}
    )

    def __init__(self, config: GptConfig | ConfigDict, assets: Assets) -> None:
        super().__init__(config, assets)
        self.max_positions = self.config.model.context

    @functools.cached_property
    def tokenizer(self) -> Bpe:
        """It has `vocab_size`, `end_of_text`, `encode(text)` and `decode(ids)`."""
        return Bpe.from_assets(self.assets)

    @functools.cached_property
    def truncates_left(self) -> bool:  # type: ignore[override]
        return self.tokenizer.truncates_left

    @property
    def mup(self) -> Mup:
        return Mup.of(self.config.model)

    def build(self, rngs: nnx.Rngs) -> Any:
        return GptNetwork(self.config.model, self.tokenizer.vocab_size, self.config.precision, rngs)

    def loss(self, model: Any, batch: Batch, context: Context) -> dict[str, Term]:
        states = model(batch["inputs"], context.keys)
        return token_terms("next_token", model, states, batch["targets"], batch["mask"], context)

    def activations(self, model: Any, batch: Batch) -> dict[str, jax.Array]:
        ids, has_layers = batch["inputs"], offers(model, "hidden_states", over="__call__")
        *below, top = model.hidden_states(ids, None) if has_layers else [model(ids, None)]
        layers = {f"layer {index}": states for index, states in enumerate(below)}
        return layers | {"top": top, "logits": model.logits(top)}

    def dataset(self) -> Dataset:
        config, ramp = self.config, self._ramp()
        if are_token_files(config.data.train):
            by_source, seen = is_validated_by_source(config), self.seen_by_init.unkeyed_files
            stores: Sequence[Any] = token_stores(config, self.tokenizer.vocab_size, by_source, seen)
            return mixed(config, [Windows(config, *pair) for pair in stores], ramp)
        store = functools.partial(
            subword_store,
            tokenizer=self.tokenizer,
            blank_lines_end_documents=config.data.blank_lines_end_documents,
        )
        return self.mixture(
            lambda train, valid: Windows(config, store(train), store(valid) if valid else None),
            ramp,
        )

    def _ramp(self) -> BatchRamp:
        train = self.config.train
        first = train.first_batch_size or train.batch_size
        ramp = BatchRamp(first, train.batch_size, train.ramp_steps)
        shards = current_shard_count("batch")
        if ramp.steps and first < train.batch_size and first % shards:
            raise UserError(
                f"The ramp's first batch of {first} does not divide among {shards} devices. "
                f"train.first_batch_size={first + -first % shards} would work."
            )
        return ramp

    @classmethod
    def resolve(cls, config: GptConfig, pretrained: Pretrained) -> tuple[GptConfig, Assets]:
        """Chooses or trains the tokenizer, and takes the sizes of `init`."""
        spec = config.model
        has_ids = are_token_files(config.data.train)
        corpus = None if has_ids else pretrained.training_text(config)
        inherited = {}
        if pretrained.init is not None:
            init = require(pretrained.init, GptLanguageModel, "init")
            note_another_method(cls, init.method)
            spec = spec.sized_as(init.config.model)
            tokenizer, inherited = init.tokenizer, init.generation.to_assets()
        elif pretrained.tokenizer is not None:
            tokenizer = Bpe.from_folder(pretrained.tokenizer)
        elif has_ids:
            raise UserError(
                "Token files do not name their tokenizer. For nanoGPT's and modded-nanogpt's, "
                "give tokenizer.source=gpt2."
            )
        elif corpus is None:
            tokenizer = dummy_bpe(config.tokenizer.vocab_size)
        else:
            bpe = ByteBpe if config.tokenizer.kind == "bytes" else WordBpe
            settings = config.tokenizer
            tokenizer = trained_bpe(corpus, settings.vocab_size, bpe, sampled=settings.sample)
        Range(at_most=spec.context).require("data.length", config.data.length)
        keys = {
            "model": spec.replace({"mlp_dim": spec.mlp_dim or 4 * spec.dim}),
            "tokenizer.vocab_size": tokenizer.vocab_size,
            "data.length": config.data.length or min(config.model.context, spec.context),
        }
        return config.replace(keys), tokenizer.to_assets() | inherited

    def warm_start(self, init: Model) -> Mapping[str, Any]:
        return self.matching_weights(init.weights())

    def stand_in_batch(self) -> Batch:
        shape = (self.config.train.batch_size, self.config.data.length)
        ids = jax.ShapeDtypeStruct(shape, np.int32)
        return {"inputs": ids, "targets": ids, "mask": jax.ShapeDtypeStruct(shape, bool)}

    def stand_in_tokens(self) -> int:
        return self.config.train.batch_size * self.config.data.length

    def check_network(self, model: Any) -> None:
        if type(self) is Gpt:
            return
        require_methods(self, model, {"__call__": ("ids", "keys"), "logits": ("states",)})
        ids = jnp.zeros((2, self.config.data.length), jnp.int32)
        require_shapes(model, ids, states := model(ids, None), self.tokenizer.vocab_size)
        require_logit_scale(
            self, lambda one: one.logits(jnp.zeros(states.shape)), self.tokenizer.vocab_size
        )

    def check_outputs(self, model: Any) -> None:
        if type(self).build is Gpt.build:
            return
        length = self.config.data.length
        cut = length // 2 | 1  # odd, so that it falls inside any block that is computed together
        ids = np.random.default_rng(0).integers(self.tokenizer.vocab_size - 1, size=(1, length))
        rows = ids, ids + (np.arange(length) >= cut)

        def beginnings(network: Any) -> Any:
            return [network.logits(network(jnp.asarray(row), None))[:, :cut] for row in rows]

        if outputs_differ(model, beginnings):
            raise UserError(
                f"{type(model).__name__} is not causal: its logits at a position depend on later "
                "tokens, so it would see what it predicts. Mask attention causally, pad "
                "convolutions on the left, and take no mean over positions."
            )

    def publish(self, model: Any) -> "GptLanguageModel":
        return GptLanguageModel(model, self)

    # As an encoder: [start] text [end], or [start] text [delimiter] text [end]. The state at the
    # end stands for the whole, and a task may add the language model's loss on its own text.

    def task_recipe(self, task: str) -> Mapping[str, Any]:
        return {
            "encoder.frozen": False,
            "encoder.max_length": min(self.config.model.context, 512),
            "encoder.auxiliary_weight": 0.5 if task in _PAPERS_TASKS else 0.0,
            "encoder.both_orders": True,
            "head.kind": "linear",
            "head.dropout": _DROPOUT,
            "train.batch_size": 32,
            "train.epochs": 3,
            "optimizer.name": "adamw",
            "optimizer.learning_rate": 6.25e-5,
            "optimizer.weight_decay": 0.01,
            "optimizer.clip_norm": 1.0,
            "schedule.name": "linear",
            "schedule.warmup": 0.002,
        }

    def tokenize_texts(self, texts: Sequence[Text]) -> list[Tokens]:
        running = iter(self.tokenizer.align(t for t in texts if isinstance(t, str)))
        return [
            _tokens(next(running)) if isinstance(t, str) else self._word_by_word(t) for t in texts
        ]

    def _word_by_word(self, words: Sequence[str]) -> Tokens:
        # A word takes the space before it. An empty one is that space, even at the start.
        pieces = [word if word and not index else f" {word}" for index, word in enumerate(words)]
        found = _tokens(self.tokenizer.align_split([pieces])[0])
        owners = found.words
        stops = np.array(joined_spans(words), np.int32).reshape(-1, 2)[:, 1]
        starts = stops - np.array([len(piece) for piece in pieces], np.int32)
        spans = found.spans + starts[owners, None]
        # GPT's tokenizer drops a word of only spaces or controls, but every word needs a token.
        dropped = np.setdiff1d(np.arange(len(words)), owners)
        places = np.searchsorted(owners, dropped)
        ids = np.insert(found.values, places, self.tokenizer.end_of_text)
        spans = np.insert(spans, places, np.stack([starts, stops], 1)[dropped], axis=0)
        return Tokens(ids, np.maximum(spans, 0), np.insert(owners, places, dropped))

    def pack_tokens(self, first: Tokens, second: Tokens | None = None) -> Packed:
        rest: list[Any] = [] if second is None else [[_DELIMITER], second.values]
        ids = np.concatenate([[_START], first.values, *rest, [_END]], dtype=np.int32)
        return Packed({"ids": ids}, len(ids), (1,) if second is None else (1, len(first) + 2))

    def encoder_network(self, model: Any) -> nnx.Module:
        if not offers(model, "with_special_tokens", over="__call__"):
            return model
        return model.with_special_tokens(self.tokenizer.vocab_size, self.tokenizer.end_of_text)

    def _readable(self, network: Any, ids: jax.Array) -> jax.Array:
        if offers(network, "with_special_tokens", over="__call__"):
            return ids
        return jnp.where(ids < 0, self.tokenizer.end_of_text, ids)

    def encoder_states(self, network: Any, batch: Batch, keys: jax.Array | None) -> States:
        ids = self._readable(network, batch["ids"])
        if offers(network, "hidden_states", over="__call__"):
            layers = network.hidden_states(ids, keys)
        else:
            layers = [causal_states(network, ids, keys, self.config.model.context)]
        has_context = jnp.arange(1, ids.shape[1]) < batch["length"][:, None]
        loss = _auxiliary_loss(network, layers[-1], batch["ids"], has_context)
        pooled = layers[-1][jnp.arange(len(ids)), batch["length"] - 1]
        return States(layers[-1], jnp.stack(layers), pooled, loss)

    def can_pack(self, network: Any) -> bool:
        is_offered = offers(self, "packed_states", over="encoder_states")
        return is_offered and type(network) is GptNetwork and is_stock(network, GptNetwork)

    def packed_states(
        self, network: Any, batch: Batch, packing: Packing, keys: jax.Array | None
    ) -> States:
        refuse_bypass(self, "packed_states", "encoder_states")
        refuse_bypass(network, "hidden_states", "__call__")
        ids = packing.pack(batch["ids"])
        layers = network.hidden_states(
            self._readable(network, ids),
            keys,
            positions=packing.positions,
            segments=packing.segments,
        )
        loss = _auxiliary_loss(network, layers[-1], ids, packing.positions[:, 1:] > 0)
        pooled = jnp.take_along_axis(layers[-1], packing.lasts[..., None], 1)
        return States(layers[-1], jnp.stack(layers), pooled, loss)


def _auxiliary_loss(
    network: Any, top: jax.Array, ids: jax.Array, has_context: jax.Array
) -> dict[str, Term]:
    """The loss of those `ids[:, 1:]` that follow a token of their own example."""
    # The special tokens are not in the output vocabulary, so they are never predicted.
    targets, mask = jnp.maximum(ids[:, 1:], 0), (ids[:, 1:] >= 0) & has_context
    return token_terms("next_token", network, top[:, :-1], targets, mask, Context(None, {}))


def _tokens(rows: np.ndarray) -> Tokens:
    return Tokens(rows[:, 0], rows[:, 2:], rows[:, 1])


class GptLanguageModel(CausalLanguageModel, Encoder):
    """A trained or imported GPT."""

    description = "a GPT language model"

    def __init__(self, module: nnx.Module, method: Gpt) -> None:
        context = method.config.model.context
        is_stock = type(method).build is Gpt.build
        super().__init__(module, method.tokenizer, context, is_tested=is_stock)
        self.method, self.generation = method, GenerationConfig.from_assets(method.assets)
