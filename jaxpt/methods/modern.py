"""Today's Transformer language model. Each difference from GPT-2 is a key, so it can be ablated.

    x ← x + Attention(RMSNorm(x));  x ← x + relu(RMSNorm(x) W)² W';  logits = c tanh(x Eᵀ / c)

Queries and keys are normalised in each head, and rotated by their positions (Su et al., 2021).
Several query heads may share keys and values (Ainslie et al., 2023). The defaults are those of
modded-nanogpt's Muon baseline.

The one network is causal, masked or both. A hybrid predicts a masked token from the position before
it, so that one head serves both kinds of row (Charpentier and Samuel, 2024).
"""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxpt.config import Range
from jaxpt.encoder import Encoder, LinearHead, Packed, States, Tokens, refuse_bypass
from jaxpt.inference.generation_config import GenerationConfig
from jaxpt.inference.language_model import CausalLanguageModel
from jaxpt.inference.masked import MaskedLanguageModel
from jaxpt.layers.attention import attend
from jaxpt.layers.basic import Keys, TokenEmbedding, dropout, fold, linear, look_up, normal_param
from jaxpt.layers.bigrams import BigramEmbedding
from jaxpt.layers.cross_entropy import Head, tied_head
from jaxpt.layers.gpu_kernels import rowwise, statistic
from jaxpt.layers.mix import mean_pooled
from jaxpt.layers.packing import Packing
from jaxpt.layers.taps import only_rows
from jaxpt.layers.transformer import ACTIVATIONS, AttentionFn, BlockStack, is_stock, unstacked
from jaxpt.method import (
    Assets,
    Batch,
    Context,
    Dataset,
    Pretrained,
    Term,
    accepts,
    note_another_method,
    offers,
)
from jaxpt.methods.gpt import Gpt, token_terms
from jaxpt.methods.modern_batches import MASK, ModernBatches, extended
from jaxpt.methods.modern_configs import ModernConfig, ModernSpec
from jaxpt.methods.modern_published import PUBLISHED_FILE, Published, published_recipe
from jaxpt.models import require
from jaxpt.optimizers.mup import Mup, times
from jaxpt.sharding import Axes, constrain
from jaxpt.utils.errors import UserError

_ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = ACTIVATIONS | {
    "relu_squared": functools.partial(rowwise, lambda x: jnp.square(jax.nn.relu(x))),
    "silu": jax.nn.silu,
}
_VARIANCE = 0.33  # of a first weight, times its number of inputs
_TIED_STD = 0.02
_NARROW = 128  # so narrow an encoder tags far worse under a linear head
_GATE_INPUTS = 32  # the features that a value embedding's gate reads


class Projection(nnx.Module):
    """A linear map from the last axis to `shape[1:]`."""

    is_linear = True  # so LoRA may adapt it

    def __init__(
        self,
        shape: tuple[int, ...],
        axes: Axes,
        rngs: nnx.Rngs,
        zero: bool = False,
        bias: bool = False,
    ):
        self.kernel = normal_param(rngs, shape, 0 if zero else (_VARIANCE / shape[0]) ** 0.5, axes)
        self.bias = nnx.Param(jnp.zeros(shape[1:]), axes=tuple(axes[1:])) if bias else None

    def __call__(self, x: jax.Array) -> jax.Array:
        bias = jnp.zeros(self.kernel.shape[1:]) if self.bias is None else self.bias[...]
        return linear(x, self.kernel[...], bias)


def rms_normalised(x: jax.Array, eps: float) -> jax.Array:
    """In float32."""
    x = x.astype(jnp.float32)
    return x * statistic(jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + eps))


class Norm(nnx.Module):
    """RMSNorm, or a LayerNorm without a bias."""

    def __init__(self, spec: ModernSpec) -> None:
        self.scale = nnx.Param(jnp.ones(spec.dim)) if spec.norm_gains else None
        self.centres, self.eps = spec.norm == "layer", spec.norm_eps

    def __call__(self, x: jax.Array) -> jax.Array:
        return rowwise(self._normalise, x, None if self.scale is None else self.scale[...])

    def _normalise(self, x: jax.Array, scale: jax.Array | None) -> jax.Array:
        centred = x - x.mean(-1, keepdims=True, dtype=jnp.float32) if self.centres else x
        y = rms_normalised(centred, self.eps)
        return (y if scale is None else y * scale).astype(x.dtype)


class Rotation(NamedTuple):
    """Features i and i + size / 2 of a head turn together, by an angle that grows with position."""

    cos: jax.Array  # (batch or 1, length, 1, size / 2)
    sin: jax.Array

    @classmethod
    def at(cls, positions: jax.Array, spec: ModernSpec) -> "Rotation":
        pairs = spec.head_size // 2
        turning = max(round(spec.rotary_fraction * pairs), 1)
        frequencies = np.array(
            [spec.rotary_base ** (-i / turning) * (i < turning) for i in range(pairs)]
        )
        low, high, length = spec.rotary_ramp or (1, 2, 0)  # without a ramp, all are divided
        turns = frequencies * length / (2 * math.pi)
        frequencies *= np.interp(turns, [low, high], [1 / spec.rotary_factor, 1])
        angles = positions[..., None, None] * jnp.array(frequencies, jnp.float32)
        return cls(jnp.cos(angles), jnp.sin(angles))

    def __call__(self, x: jax.Array) -> jax.Array:
        (first, second), (cos, sin) = jnp.split(x, 2, -1), self
        return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)


class TokenValues(NamedTuple):
    """What a layer adds to its attention's values."""

    values: jax.Array  # (batch, length, kv heads x size)
    gate: jax.Array  # (features, kv heads)


class ValueEmbedding(nnx.Module):
    def __init__(self, spec: ModernSpec, rows: int, rngs: nnx.Rngs) -> None:
        shape = rows, spec.kv_heads * spec.head_size
        self.embedding = normal_param(rngs, shape, _VARIANCE**0.5, ("vocab", "embed"))
        self.gate = nnx.Param(jnp.zeros((min(_GATE_INPUTS, spec.dim), spec.kv_heads)))

    def __call__(self, ids: jax.Array, dtype: str) -> TokenValues:
        """A special token, whose id is negative, adds nothing."""
        values = jnp.where(ids[..., None] < 0, 0, look_up(self.embedding[...], jnp.maximum(ids, 0)))
        return TokenValues(values.astype(dtype), self.gate[...].astype(dtype))


class Attention(nnx.Module):
    def __init__(self, spec: ModernSpec, rngs: nnx.Rngs) -> None:
        dim, bias = spec.dim, spec.qkv_bias
        inner, shared = spec.heads * spec.head_size, spec.kv_heads * spec.head_size
        self.query = Projection((dim, inner), ("embed", "heads"), rngs, bias=bias)
        self.key_value = Projection((dim, 2, shared), ("embed", None, "heads"), rngs, bias=bias)
        self.out = Projection((inner, dim), ("heads", "embed"), rngs, spec.zero_init, spec.out_bias)
        self.spec = spec

    def __call__(
        self,
        x: jax.Array,
        attention_fn: AttentionFn,
        rotation: Rotation | None,
        added: TokenValues | None,
    ) -> jax.Array:
        spec = self.spec

        def heads(y: jax.Array) -> jax.Array:
            y = y.reshape(*y.shape[:2], -1, spec.head_size)
            return constrain(y, "batch", None, "heads")

        def placed(y: jax.Array) -> jax.Array:
            y = rms_normalised(y, spec.norm_eps) if spec.qk_norm else y
            return (y if rotation is None else rotation(y)).astype(x.dtype)

        query, key, value = map(heads, (self.query(x), *jnp.unstack(self.key_value(x), axis=2)))
        if added is not None:
            gate = 2 * jax.nn.sigmoid(x[..., : len(added.gate)] @ added.gate)
            value += gate[..., None] * heads(added.values)
        query = times(rowwise(placed, query), Mup.of(spec).attention)  # a norm would undo it
        attended = attention_fn(query, rowwise(placed, key), value)
        return self.out(attended.reshape(*x.shape[:2], -1))


class Mlp(nnx.Module):
    def __init__(self, spec: ModernSpec, rngs: nnx.Rngs) -> None:
        dim, wide, bias = spec.dim, spec.mlp_dim, spec.mlp_bias
        widening = functools.partial(Projection, (dim, wide), ("embed", "mlp"), rngs, bias=bias)
        self.up = widening()
        self.gate = widening() if spec.gated_mlp else None
        self.down = Projection((wide, dim), ("mlp", "embed"), rngs, spec.zero_init, bias)
        self.activation = spec.activation

    def __call__(self, x: jax.Array) -> jax.Array:
        activation, hidden = _ACTIVATIONS[self.activation], self.up(x)
        hidden = activation(hidden) if self.gate is None else activation(self.gate(x)) * hidden
        return self.down(constrain(hidden, "batch", None, "mlp"))


class Block(nnx.Module):
    def __init__(self, spec: ModernSpec, rngs: nnx.Rngs) -> None:
        self.attention_norm, self.attention = Norm(spec), Attention(spec, rngs)
        self.mlp_norm, self.mlp = Norm(spec), Mlp(spec, rngs)
        self.dropout, self.branch_scale = spec.dropout, Mup.of(spec).residual

    def __call__(
        self,
        x: jax.Array,
        attention_fn: AttentionFn,
        rotation: Rotation | None,
        added: TokenValues | None,
        keys: Keys = None,
    ) -> jax.Array:
        change = self.attention(self.attention_norm(x), attention_fn, rotation, added)
        x = self._added(x, change, fold(keys, 1))
        return self._added(x, self.mlp(self.mlp_norm(x)), fold(keys, 2))

    def _added(self, x: jax.Array, change: jax.Array, keys: Keys) -> jax.Array:
        return constrain(x + dropout(times(change, self.branch_scale), self.dropout, keys), "batch")


def _attend(*arrays: jax.Array, causal: bool | jax.Array, **options: Any) -> jax.Array:
    if isinstance(causal, bool):
        return attend(*arrays, causal=causal, **options)
    # No fused kernel takes a flag for each row, so all rows attend in both ways.
    with only_rows(causal, True):
        one_way = attend(*arrays, causal=True, **options)
    with only_rows(causal, False):
        both_ways = attend(*arrays, causal=False, **options)
    return jnp.where(causal[:, None, None, None], one_way, both_ways)


class ModernNetwork(BlockStack):
    """Embeddings, pre-norm blocks whose weights are stacked on a first axis, and a head."""

    markers: nnx.Param  # the embeddings of special tokens, whose ids are negative

    def __init__(
        self, spec: ModernSpec, vocab_size: int, dtype: str, rngs: nnx.Rngs, has_mask: bool = False
    ) -> None:
        dim, std = spec.dim, _TIED_STD if spec.tied_head else 1.0
        table = functools.partial(TokenEmbedding, vocab_size, dim, logit_scale=Mup.of(spec).logits)
        self.tokens = table(std, rngs)
        self.position_embedding = (
            normal_param(rngs, (spec.context, dim), std / 2, (None, "embed"))
            if spec.positions == "learned"
            else None
        )
        self.embedding_norm = Norm(spec) if spec.embedding_norm else None
        self.bigrams = BigramEmbedding(spec.bigram_rows, dim) if spec.bigram_rows else None
        rows = len(self.tokens.embedding)
        self.value_embeddings = nnx.List(
            [ValueEmbedding(spec, rows, rngs) for _ in spec.value_layers]
        )
        keys = jax.random.split(rngs.params(), spec.layers)
        self.blocks = nnx.vmap(lambda key: Block(spec, nnx.Rngs(key)))(keys)
        self.final_norm = Norm(spec)
        head_std = 0.0 if spec.zero_init else (_VARIANCE / spec.tuned_dim) ** 0.5
        self.head = None if spec.tied_head else table(head_std, rngs)
        if has_mask:
            self.markers = normal_param(rngs, (1, dim), std, (None, "embed"))
        self.spec, self.vocab_size, self.dtype = spec, vocab_size, dtype

    def __call__(self, ids: jax.Array, keys: Keys = None, **reading: Any) -> jax.Array:
        """(batch, length) ids to (batch, length, dim) states. See `hidden_states`."""
        return self.hidden_states(ids, keys, **reading)[-1]

    def logits(self, states: jax.Array) -> jax.Array:
        return self.padded_logits(states)[..., : self.vocab_size]

    def padded_logits(self, states: jax.Array) -> jax.Array:
        logits, cap = (self.head or self.tokens).logits(states), self.spec.soft_cap
        if cap is None:
            return logits
        capped = cap * jnp.tanh(logits.astype(jnp.float32) / cap)
        return jnp.where(jnp.arange(logits.shape[-1]) < self.vocab_size, capped, -jnp.inf)

    def output_layer(self, states: jax.Array) -> Head | None:
        head = tied_head(self.head or self.tokens, states)
        return head and (head[0]._replace(soft_cap=self.spec.soft_cap), head[1])

    def with_special_tokens(self, vocab_size: int, end_of_text: int) -> "ModernNetwork":
        """A copy with GPT's three embeddings for tasks: the end, the delimiter and the start."""
        copy, table = nnx.clone(self), self.tokens.embedding[:vocab_size]
        rows = jnp.stack([table.mean(0), table.mean(0), table[end_of_text]])
        copy.markers = nnx.Param(rows, axes=(None, "embed"))
        if copy.bigrams is not None:
            copy.bigrams.fallback_id = end_of_text
        return copy

    def hidden_states(
        self,
        ids: jax.Array,
        keys: Keys = None,
        *,
        causal: bool | jax.Array = True,
        lengths: jax.Array | None = None,
        positions: jax.Array | None = None,
        segments: jax.Array | None = None,
        attention_fn: AttentionFn | None = None,
    ) -> list[jax.Array]:
        """The embeddings, and each layer's states. Padding goes on the right.

        `causal` may be one flag for each row. Without it, `lengths` must keep the padding out.
        Sequences that share a row have their own `positions`, and a number each in `segments`.
        A KV cache is read through `positions` and `attention_fn`.
        """
        spec, x = self.spec, self.tokens(ids)
        if hasattr(self, "markers"):
            x = jnp.where(ids[..., None] < 0, self.markers[...][jnp.minimum(ids, -1)], x)
        if positions is None:
            positions = jnp.arange(ids.shape[1])[None]
        rotation = Rotation.at(positions, spec) if spec.positions == "rotary" else None
        if self.position_embedding is not None:
            x += self.position_embedding[...][positions]
        x = constrain(x.astype(self.dtype), "batch")
        x = x if self.embedding_norm is None else self.embedding_norm(x)
        if self.bigrams is not None:
            x += self.bigrams(ids, positions, attention_fn).astype(x.dtype)
        states = [dropout(x, spec.dropout, fold(keys, 0))]
        tables = dict(zip(spec.value_layers, self.value_embeddings, strict=True))
        added = [tables[i](ids, self.dtype) if i in tables else None for i in range(spec.layers)]
        if attention_fn is None:
            own = functools.partial(_attend, causal=causal, lengths=lengths, segments=segments)
            states += self._whole_rows(states[0], own, rotation, added, fold(keys, 1))
        else:
            for index, block in enumerate(self.layers()):
                windowed = functools.partial(attention_fn, window=spec.window_of(index))
                states.append(block(states[-1], windowed, rotation, added[index]))
        return [*states[:-1], self.final_norm(states[-1])]

    def _whole_rows(
        self,
        x: jax.Array,
        attention_fn: AttentionFn,
        rotation: Rotation | None,
        added: list[TokenValues | None],
        keys: Keys,
    ) -> list[jax.Array]:
        """Each layer's states. A scan goes over the periods in which the kinds of layer repeat."""
        spec, (graph, stacked) = self.spec, nnx.split(self.blocks)
        period = math.lcm(spec.full_every if spec.window else 1, 2 if spec.value_embeddings else 1)
        scan = spec.scan and spec.layers % period == 0 and not spec.window_layers

        def layer(x: jax.Array, one: Any, added: TokenValues | None, window: int | None) -> Any:
            weights, own_keys = one[0], fold(keys, one[1])
            dropping = {"dropout_rate": spec.attention_dropout, "keys": fold(own_keys, 0)}
            windowed = functools.partial(attention_fn, window=window, **dropping)
            return nnx.merge(graph, weights)(x, windowed, rotation, added, own_keys)

        if spec.remat:
            layer = jax.checkpoint(layer, prevent_cse=not scan, static_argnums=3)

        def unrolled(x: jax.Array, layers: Any) -> tuple[jax.Array, list[jax.Array]]:
            states = [x]
            for index, one in enumerate(zip(unstacked(layers[0]), layers[1], strict=True)):
                states.append(layer(states[-1], *one, spec.window_of(index)))
            return states[-1], states[1:]

        numbered = stacked, jnp.arange(spec.layers)
        if not scan:
            return unrolled(x, (numbered, added))[1]
        periods = (
            jax.tree.map(lambda a: a.reshape(-1, period, *a.shape[1:]), numbered),
            [jax.tree.map(lambda *a: jnp.stack(a), *added[i::period]) for i in range(period)],
        )
        top, every = jax.lax.scan(unrolled, x, periods)
        return [*(every[i % period][i // period] for i in range(spec.layers - 1)), top]


class Modern(Gpt):
    """`Gpt` with today's network, and with sizes and learning rates that follow from its depth.

    Under `objective.kind=masked` or `hybrid`, a network's `__call__` must also take `causal` and
    `lengths`, and read the id -1 as the mask token. A batch then has `corrupted` inputs too, the
    `positions` that were chosen, which of these are `scored`, and for a hybrid `is_causal`.
    """

    config_class = ModernConfig  # type: ignore[assignment]
    config: ModernConfig

    def build(self, rngs: nnx.Rngs) -> Any:
        config, words = self.config, self.tokenizer.vocab_size
        return ModernNetwork(config.model, words, config.precision, rngs, not self._is_causal)

    @property
    def _is_causal(self) -> bool:
        return self.config.objective.kind == "causal"

    def loss(self, model: Any, batch: Batch, context: Context) -> dict[str, Term]:
        objective, keys = self.config.objective, context.keys
        if objective.kind == "causal":
            terms = super().loss(model, batch, context)
        elif objective.kind == "masked":
            terms = self._masked_loss(model, batch, context)
        elif keys is not None:
            terms = self._hybrid_loss(model, batch, context)
        else:  # validation reads every row in both ways
            masked = self._masked_loss(model, batch, context)["masked_token"]
            causal, share = (
                super().loss(model, batch, context)["next_token"],
                objective.causal_share,
            )
            terms = {
                "masked_token": Term(masked.total, masked.count, 1 - share),
                "next_token": Term(causal.total, causal.count, share),
            }
        if (entropies := batch.get("unigram_entropy")) is None:  # a subclass's own dataset
            return terms
        return terms | {"unigram_entropy": Term(entropies.sum(), len(entropies), 0.0)}

    def _masked_loss(self, model: Any, batch: Batch, context: Context) -> dict[str, Term]:
        positions, lengths = batch["positions"], jnp.maximum(batch["mask"].sum(1), 1)
        states = model(batch["corrupted"], context.keys, causal=False, lengths=lengths)
        sources = jnp.maximum(positions - self.config.objective.shift, 0)
        chosen = jnp.take_along_axis(states, sources[..., None], 1)
        targets = jnp.take_along_axis(batch["inputs"], positions, 1)
        return token_terms("masked_token", model, chosen, targets, batch["scored"], context)

    def _hybrid_loss(self, model: Any, batch: Batch, context: Context) -> dict[str, Term]:
        """Each row counts by its length, however many of its tokens are predicted."""
        is_causal, real = batch["is_causal"], batch["mask"]
        ids = jnp.where(is_causal[:, None], batch["inputs"], batch["corrupted"])
        states = model(ids, context.keys, causal=is_causal, lengths=jnp.maximum(real.sum(1), 1))
        rows, sources = jnp.arange(len(ids))[:, None], batch["positions"] - 1
        before_chosen = jnp.zeros(ids.shape).at[rows, sources].add(batch["scored"])
        predicts = jnp.where(is_causal[:, None], real, before_chosen)
        weights = predicts * (real.sum(1) / jnp.maximum(predicts.sum(1), 1))[:, None]
        return token_terms("token", model, states, batch["targets"], weights, context)

    def dataset(self) -> Dataset:
        return ModernBatches(self.config, super().dataset())

    def stand_in_batch(self) -> Batch:
        zeros = {n: np.zeros(a.shape, a.dtype) for n, a in super().stand_in_batch().items()}
        return extended(self.config, zeros, 0, np.arange(self.config.train.batch_size), ())

    @classmethod
    def resolve(cls, config: Any, pretrained: Pretrained) -> tuple[ModernConfig, Assets]:
        """Chooses or trains the tokenizer, and takes the sizes of `init` or of the depth."""
        if pretrained.init is None:
            config, assets = super().resolve(config.with_sizes(), pretrained)
            return config.with_training(), assets
        init = require(pretrained.init, ModernModel, "init")
        note_another_method(cls, init.method)
        spec = config.model.sized_as(init.config.model)
        Range(at_most=spec.context).require("data.length", config.data.length)
        keys = {
            "model": spec,
            "tokenizer.vocab_size": init.method.tokenizer.vocab_size,
            "data.length": config.data.length or min(config.model.context, spec.context),
        }
        config, assets = config.replace(keys), init.method.tokenizer.to_assets()
        if (published := Published.from_assets(init.method.assets)) is None:
            return config.with_training(), assets
        assets |= GenerationConfig.from_assets(init.method.assets).to_assets()
        return config.with_careful_training(), assets | published.to_assets()

    def check_network(self, model: Any) -> None:
        if type(self).build is Modern.build:
            return
        if not (self._is_causal or accepts(model.__call__, "causal", "lengths")):
            raise UserError(
                f"Under objective.kind={self.config.objective.kind}, {type(model).__name__}"
                ".__call__ must take the keywords causal and lengths."
            )
        super().check_network(model)

    def check_outputs(self, model: Any) -> None:
        if type(self).build is not Modern.build and self.config.objective.kind != "masked":
            super().check_outputs(model)

    def publish(self, model: Any) -> Any:
        return _MODELS[self.config.objective.kind](model, self)

    # As an encoder, a causal model is a GPT. Any other reads in both directions, with end-of-text
    # around its texts, and the mean of its states stands for the whole.

    @functools.cached_property
    def published(self) -> Published | None:
        """How a causal model that came from transformers reads texts instead."""
        return Published.from_assets(self.assets) if self._is_causal else None

    @property
    def has_pooled_bias(self) -> bool:  # type: ignore[override]
        return self.published is None

    @classmethod
    def keys_under_task(cls, assets: Assets) -> Mapping[str, Any]:
        return {} if PUBLISHED_FILE in assets else super().keys_under_task(assets)

    def task_recipe(self, task: str) -> Mapping[str, Any]:
        if PUBLISHED_FILE in self.assets:
            return {**super().task_recipe(task), **published_recipe(self.config.model.dim)}
        # A narrow model needs a higher rate, as BERT does, and Muon leaves it larger weights too.
        rate = 1e-4 * min(max(768 / self.config.model.dim, 1), 6) ** 2
        recipe = {**super().task_recipe(task), "optimizer.learning_rate": float(f"{rate:.2g}")}
        if self._is_causal:
            return recipe
        if task == "tag" and self.config.model.dim <= _NARROW:
            recipe |= {"head.kind": "bilstm_crf", "optimizer.learning_rate": 1e-3}
        return recipe | {"encoder.auxiliary_weight": 0.0, "encoder.both_orders": False}

    def word_tokens(self, text: Tokens) -> np.ndarray:
        # With a bigram table, a word's last token also stands for the one before it.
        reads_back = self._is_causal or self.config.model.bigram_rows
        if reads_back and not (self.published and self.published.first_tokens):
            return super().word_tokens(text)
        return np.flatnonzero(np.diff(text.words, prepend=-1))

    def pack_tokens(self, first: Tokens, second: Tokens | None = None) -> Packed:
        if self.published is None:
            return super().pack_tokens(first, second)
        texts = (text.values for text in (first, second) if text is not None)
        ids, starts = self.published.framing(self.tokenizer).join(*texts)
        return Packed({"ids": ids}, len(ids), starts)

    def _as_published(self, states: States, batch: Batch, firsts: jax.Array | int = 0) -> States:
        if self.published is None:
            return states
        return states._replace(pooled=self.published.pooled(states.top, batch, firsts))

    def encoder_network(self, model: Any) -> nnx.Module:
        if self.published:
            return model
        if self._is_causal:
            return super().encoder_network(model)
        if type(model) is not ModernNetwork:
            return model
        copy = nnx.clone(model)
        copy.head = None
        return copy

    def encoder_states(self, network: Any, batch: Batch, keys: jax.Array | None) -> States:
        if self._is_causal:
            return self._as_published(super().encoder_states(network, batch, keys), batch)
        layers = self._both_ways(
            network, batch["ids"], keys, lengths=jnp.maximum(batch["length"], 1)
        )
        return States(layers[-1], layers, mean_pooled(layers[-1], batch["length"], None))

    def can_pack(self, network: Any) -> bool:
        tables = ValueEmbedding, BigramEmbedding, nnx.List
        parts = ModernNetwork, Block, Attention, Mlp, Norm, Projection, *tables
        is_offered = offers(self, "packed_states", over="encoder_states")
        return is_offered and type(network) is ModernNetwork and is_stock(network, *parts)

    def packed_states(
        self, network: Any, batch: Batch, packing: Packing, keys: jax.Array | None
    ) -> States:
        if self._is_causal:
            states = super().packed_states(network, batch, packing, keys)
            return self._as_published(states, batch, packing.firsts)
        refuse_bypass(self, "packed_states", "encoder_states")
        reading = {"positions": packing.positions, "segments": packing.segments}
        layers = self._both_ways(network, packing.pack(batch["ids"]), keys, **reading)
        members = jax.nn.one_hot(packing.segments, packing.lengths.shape[1], dtype=layers.dtype)
        sums = jnp.einsum("rps,rpd->rsd", members, layers[-1])
        counts = jnp.maximum(packing.lengths, 1)[..., None].astype(sums.dtype)
        return States(layers[-1], layers, sums / counts)

    def _both_ways(self, network: Any, ids: jax.Array, keys: Keys, **reading: Any) -> jax.Array:
        ids = jnp.where(ids < 0, self.tokenizer.end_of_text, ids)
        if offers(network, "hidden_states", over="__call__"):
            return jnp.stack(network.hidden_states(ids, keys, causal=False, **reading))
        return network(ids, keys, causal=False, **reading)[None]


class ModernModel(Encoder):
    description = "a model of the method modern"
    method: Modern
    imported_head: LinearHead | None = None  # `load` then makes it the model of that task

    def linear_head(self) -> LinearHead | None:
        return self.imported_head


class ModernLanguageModel(CausalLanguageModel, ModernModel):
    description = "a causal language model"

    def __init__(self, module: nnx.Module, method: Modern) -> None:
        is_own = type(method).build is Modern.build
        super().__init__(module, method.tokenizer, method.config.model.context, is_tested=is_own)
        self.method, self.generation = method, GenerationConfig.from_assets(method.assets)


class ModernMaskedModel(MaskedLanguageModel, ModernModel):
    description = "a masked language model"
    mask_id, shift = MASK, 0

    def __init__(self, module: nnx.Module, method: Modern) -> None:
        super().__init__(module, method)
        self.tokenizer, self.context_length = method.tokenizer, method.config.model.context


class ModernHybridModel(ModernLanguageModel, MaskedLanguageModel):
    description = "a causal and masked language model"
    mask_id, shift = MASK, 1


_MODELS = {"causal": ModernLanguageModel, "masked": ModernMaskedModel, "hybrid": ModernHybridModel}
