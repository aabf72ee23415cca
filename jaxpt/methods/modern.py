"""Today's Transformer language model. Each difference from GPT-2 is a key, so it can be ablated.

    x ← x + Attention(RMSNorm(x));  x ← x + relu(RMSNorm(x) W)² W';  logits = c tanh(x Eᵀ / c)

Queries and keys are normalised in each head, and rotated by their positions (Su et al., 2021).
Several query heads may share keys and values (Ainslie et al., 2023). The defaults are those of
modded-nanogpt's Muon baseline, and the rules that follow the depth are nanochat's.
"""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from jaxpt.config import Range
from jaxpt.encoder import Encoder
from jaxpt.inference.language_model import CausalLanguageModel
from jaxpt.layers import cpu_kernels
from jaxpt.layers.attention import attend
from jaxpt.layers.basic import Keys, TokenEmbedding, dropout, fold, look_up, normal_param
from jaxpt.layers.cross_entropy import Head, tied_head
from jaxpt.layers.transformer import ACTIVATIONS, AttentionFn, BlockStack, unstacked
from jaxpt.method import Assets, Pretrained
from jaxpt.methods.configs import ModernConfig, ModernSpec
from jaxpt.methods.gpt import Gpt
from jaxpt.models import require
from jaxpt.sharding import Axes, constrain
from jaxpt.utils.console import notice

_ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = ACTIVATIONS | {
    "relu_squared": lambda x: jnp.square(jax.nn.relu(x)),
    "silu": jax.nn.silu,
}
_VARIANCE = 0.33  # of a first weight, times its number of inputs
_TIED_STD = 0.02
_GATE_INPUTS = 32  # the features that a value embedding's gate reads


class Projection(nnx.Module):
    """A linear map from the last axis to `shape[1:]`, without a bias."""

    def __init__(self, shape: tuple[int, ...], axes: Axes, rngs: nnx.Rngs, zero: bool = False):
        self.kernel = normal_param(rngs, shape, 0 if zero else (_VARIANCE / shape[0]) ** 0.5, axes)

    def __call__(self, x: jax.Array) -> jax.Array:
        y = cpu_kernels.matmul(x.reshape(-1, x.shape[-1]), self.kernel[...].astype(x.dtype))
        return y.reshape(*x.shape[:-1], *y.shape[1:])


def rms_normalised(x: jax.Array, eps: float) -> jax.Array:
    """In float32."""
    x = x.astype(jnp.float32)
    return x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + eps)


class Norm(nnx.Module):
    """RMSNorm, or a LayerNorm without a bias."""

    def __init__(self, spec: ModernSpec) -> None:
        self.scale = nnx.Param(jnp.ones(spec.dim)) if spec.norm_gains else None
        self.centres, self.eps = spec.norm == "layer", spec.norm_eps

    def __call__(self, x: jax.Array) -> jax.Array:
        centred = x - x.mean(-1, keepdims=True, dtype=jnp.float32) if self.centres else x
        y = rms_normalised(centred, self.eps)
        return (y if self.scale is None else y * self.scale[...]).astype(x.dtype)


class Rotation(NamedTuple):
    """Features i and i + size / 2 of a head turn together, by an angle that grows with position."""

    cos: jax.Array  # (batch or 1, length, 1, size / 2)
    sin: jax.Array

    @classmethod
    def at(cls, positions: jax.Array, spec: ModernSpec) -> "Rotation":
        pairs = spec.dim // spec.heads // 2
        turning = max(round(spec.rotary_fraction * pairs), 1)
        frequencies = [spec.rotary_base ** (-i / turning) * (i < turning) for i in range(pairs)]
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
        shape = rows, spec.kv_heads * spec.dim // spec.heads
        self.embedding = normal_param(rngs, shape, _VARIANCE**0.5, ("vocab", "embed"))
        self.gate = nnx.Param(jnp.zeros((min(_GATE_INPUTS, spec.dim), spec.kv_heads)))

    def __call__(self, ids: jax.Array, dtype: str) -> TokenValues:
        """A special token, whose id is negative, adds nothing."""
        values = jnp.where(ids[..., None] < 0, 0, look_up(self.embedding[...], jnp.maximum(ids, 0)))
        return TokenValues(values.astype(dtype), self.gate[...].astype(dtype))


class Attention(nnx.Module):
    def __init__(self, spec: ModernSpec, rngs: nnx.Rngs) -> None:
        dim, shared = spec.dim, spec.kv_heads * spec.dim // spec.heads
        self.query = Projection((dim, dim), ("embed", "heads"), rngs)
        self.key_value = Projection((dim, 2, shared), ("embed", None, "heads"), rngs)
        self.out = Projection((dim, dim), ("heads", "embed"), rngs, zero=spec.zero_init)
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
            y = y.reshape(*y.shape[:2], -1, spec.dim // spec.heads)
            return constrain(y, "batch", None, "heads")

        def placed(y: jax.Array) -> jax.Array:
            y = rms_normalised(y, spec.norm_eps) if spec.qk_norm else y
            return (y if rotation is None else rotation(y)).astype(x.dtype)

        query, key, value = map(heads, (self.query(x), *jnp.unstack(self.key_value(x), axis=2)))
        if added is not None:
            gate = 2 * jax.nn.sigmoid(x[..., : len(added.gate)] @ added.gate)
            value += gate[..., None] * heads(added.values)
        return self.out(attention_fn(placed(query), placed(key), value).reshape(x.shape))


class Mlp(nnx.Module):
    def __init__(self, spec: ModernSpec, rngs: nnx.Rngs) -> None:
        dim, wide = spec.dim, spec.mlp_dim
        self.up = Projection((dim, wide), ("embed", "mlp"), rngs)
        self.gate = Projection((dim, wide), ("embed", "mlp"), rngs) if spec.gated_mlp else None
        self.down = Projection((wide, dim), ("mlp", "embed"), rngs, zero=spec.zero_init)
        self.activation = spec.activation

    def __call__(self, x: jax.Array) -> jax.Array:
        activation, hidden = _ACTIVATIONS[self.activation], self.up(x)
        hidden = activation(hidden) if self.gate is None else activation(self.gate(x)) * hidden
        return self.down(constrain(hidden, "batch", None, "mlp"))


class Block(nnx.Module):
    def __init__(self, spec: ModernSpec, rngs: nnx.Rngs) -> None:
        self.attention_norm, self.attention = Norm(spec), Attention(spec, rngs)
        self.mlp_norm, self.mlp = Norm(spec), Mlp(spec, rngs)
        self.dropout = spec.dropout

    def __call__(
        self,
        x: jax.Array,
        attention_fn: AttentionFn,
        rotation: Rotation | None,
        added: TokenValues | None,
        keys: Keys = None,
    ) -> jax.Array:
        change = self.attention(self.attention_norm(x), attention_fn, rotation, added)
        x = constrain(x + dropout(change, self.dropout, fold(keys, 1)), "batch")
        change = self.mlp(self.mlp_norm(x))
        return constrain(x + dropout(change, self.dropout, fold(keys, 2)), "batch")


class ModernNetwork(BlockStack):
    """Embeddings, pre-norm blocks whose weights are stacked on a first axis, and a head."""

    markers: nnx.Param  # the embeddings of special tokens, whose ids are negative

    def __init__(self, spec: ModernSpec, vocab_size: int, dtype: str, rngs: nnx.Rngs) -> None:
        dim, std = spec.dim, _TIED_STD if spec.tied_head else 1.0
        self.tokens = TokenEmbedding(vocab_size, dim, std, rngs)
        self.position_embedding = (
            normal_param(rngs, (spec.context, dim), std / 2, (None, "embed"))
            if spec.positions == "learned"
            else None
        )
        self.embedding_norm = Norm(spec) if spec.embedding_norm else None
        rows = len(self.tokens.embedding)
        self.value_embeddings = nnx.List(
            [ValueEmbedding(spec, rows, rngs) for _ in spec.value_layers]
        )
        keys = jax.random.split(rngs.params(), spec.layers)
        self.blocks = nnx.vmap(lambda key: Block(spec, nnx.Rngs(key)))(keys)
        self.final_norm = Norm(spec)
        std = 0.0 if spec.zero_init else (_VARIANCE / dim) ** 0.5
        self.head = None if spec.tied_head else TokenEmbedding(vocab_size, dim, std, rngs)
        self.spec, self.vocab_size, self.dtype = spec, vocab_size, dtype

    def __call__(
        self,
        ids: jax.Array,
        keys: Keys = None,
        *,
        positions: jax.Array | None = None,
        attention_fn: AttentionFn | None = None,
        segments: jax.Array | None = None,
    ) -> jax.Array:
        """(batch, length) ids to (batch, length, dim) states. Padding goes on the right.

        A KV cache is read through `positions` and `attention_fn`. Sequences that share a row have
        their own `positions`, and a number each in `segments`.
        """
        return self._states(ids, keys, positions, attention_fn, segments)[-1]

    def hidden_states(
        self,
        ids: jax.Array,
        keys: Keys = None,
        *,
        positions: jax.Array | None = None,
        segments: jax.Array | None = None,
    ) -> list[jax.Array]:
        """The embeddings, and each layer's states."""
        return self._states(ids, keys, positions, None, segments)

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
        return head and (head[0]._replace(soft_cap=self.spec.soft_cap), states)

    def with_special_tokens(self, vocab_size: int, end_of_text: int) -> "ModernNetwork":
        """A copy with GPT's three embeddings for tasks: the end, the delimiter and the start."""
        copy, table = nnx.clone(self), self.tokens.embedding[:vocab_size]
        rows = jnp.stack([table.mean(0), table.mean(0), table[end_of_text]])
        copy.markers = nnx.Param(rows, axes=(None, "embed"))
        return copy

    def _states(
        self,
        ids: jax.Array,
        keys: Keys,
        positions: jax.Array | None,
        attention_fn: AttentionFn | None,
        segments: jax.Array | None,
    ) -> list[jax.Array]:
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
        states = [dropout(x, spec.dropout, fold(keys, 0))]
        tables = dict(zip(spec.value_layers, self.value_embeddings, strict=True))
        added = [tables[i](ids, self.dtype) if i in tables else None for i in range(spec.layers)]
        if attention_fn is None:
            own = functools.partial(attend, causal=True, segments=segments)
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
        scan = spec.scan and spec.layers % period == 0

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
    """`Gpt` with today's network, and with sizes and learning rates that follow from its depth."""

    config_class = ModernConfig
    config: ModernConfig

    def build(self, rngs: nnx.Rngs) -> Any:
        config = self.config
        return ModernNetwork(config.model, self.tokenizer.vocab_size, config.precision, rngs)

    @classmethod
    def resolve(cls, config: Any, pretrained: Pretrained) -> tuple[ModernConfig, Assets]:
        """Chooses or trains the tokenizer, and takes the sizes of `init` or of the depth."""
        if pretrained.init is None:
            config, assets = super().resolve(config.with_sizes(), pretrained)
            return config.with_training(), assets
        init = require(pretrained.init, ModernModel, "init")
        if not issubclass(cls, kind := type(init.method)) and kind.__name__ != cls.__name__:
            notice(f"init was trained as {kind.__name__}. Only its weights are taken.")
        spec = config.model.sized_as(init.config.model)
        Range(at_most=spec.context).require("data.length", config.data.length)
        keys = {
            "model": spec,
            "tokenizer.vocab_size": init.method.tokenizer.vocab_size,
            "data.length": config.data.length or min(config.model.context, spec.context),
        }
        return config.replace(keys).with_training(), init.method.tokenizer.to_assets()

    def check_outputs(self, model: Any) -> None:
        if type(self).build is not Modern.build:
            super().check_outputs(model)

    def publish(self, model: Any) -> Any:
        return ModernLanguageModel(model, self)

    def task_recipe(self, task: str) -> Mapping[str, Any]:
        # As with BERT, the rate of a model 768 wide barely moves a narrow one.
        rate = 1e-4 * max(768 / self.config.model.dim, 1)
        return {**super().task_recipe(task), "optimizer.learning_rate": float(f"{rate:.2g}")}


class ModernModel(Encoder):
    description = "a model of the method modern"
    method: Modern


class ModernLanguageModel(CausalLanguageModel, ModernModel):
    description = "a modern language model"

    def __init__(self, module: nnx.Module, method: Modern) -> None:
        is_stock = type(method).build is Modern.build
        super().__init__(module, method.tokenizer, method.config.model.context, is_tested=is_stock)
        self.method = method
