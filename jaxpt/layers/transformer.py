"""The Transformer block that every Transformer here shares, and a stack of them.

States are (batch, length, dim).
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxpt.core.mesh import constrain
from jaxpt.layers.attention import attend
from jaxpt.layers.basic import LayerNorm, Linear
from jaxpt.layers.dropout import Keys, dropout, fold

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
    "relu": jax.nn.relu,
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class TransformerSpec:
    layers: int
    dim: int
    heads: int
    mlp_dim: int
    causal: bool
    pre_norm: bool  # normalise each branch's input, or else each sum
    activation: str
    norm_eps: float
    dropout: float = 0.0
    attention_dropout: float = 0.0
    init_deviation: float = 0.02
    residual_init_scale: float = 1.0  # on the two matrices that write to the residual stream
    scan: bool = True  # compile one layer for all; unrolled layers compile slower and run faster
    remat: bool = False  # recompute each layer in the backward pass, to save memory


class SelfAttention(nnx.Module):
    def __init__(self, spec: TransformerSpec, rngs: nnx.Rngs) -> None:
        dim, deviation = spec.dim, spec.init_deviation
        self.qkv = Linear((dim, 3, dim), ("embed", None, "heads"), deviation, rngs)
        self.out = Linear(
            (dim, dim), ("heads", "embed"), deviation * spec.residual_init_scale, rngs
        )
        self.spec = spec

    def __call__(
        self, x: jax.Array, lengths: jax.Array | None, keys: Keys, outputs: int | None = None
    ) -> jax.Array:
        spec = self.spec
        qkv = self.qkv(x).reshape(*x.shape[:2], 3, spec.heads, -1)
        query, key, value = (constrain(qkv[:, :, i], "batch", None, "heads") for i in range(3))
        mixed = attend(
            query[:, :outputs],
            key,
            value,
            causal=spec.causal,
            lengths=lengths,
            dropout_rate=spec.attention_dropout,
            keys=keys,
        )
        return self.out(mixed.reshape(*mixed.shape[:2], -1))


class Mlp(nnx.Module):
    def __init__(self, spec: TransformerSpec, rngs: nnx.Rngs) -> None:
        dim, wide, deviation = spec.dim, spec.mlp_dim, spec.init_deviation
        self.up = Linear((dim, wide), ("embed", "mlp"), deviation, rngs)
        self.down = Linear(
            (wide, dim), ("mlp", "embed"), deviation * spec.residual_init_scale, rngs
        )
        self.spec = spec

    def __call__(self, x: jax.Array) -> jax.Array:
        hidden = constrain(self.up(x), "batch", None, "mlp")
        return self.down(ACTIVATIONS[self.spec.activation](hidden))


class Block(nnx.Module):
    def __init__(self, spec: TransformerSpec, rngs: nnx.Rngs) -> None:
        self.attention_norm = LayerNorm(spec.dim, spec.norm_eps)
        self.attention = SelfAttention(spec, rngs)
        self.mlp_norm = LayerNorm(spec.dim, spec.norm_eps)
        self.mlp = Mlp(spec, rngs)
        self.spec = spec

    def __call__(
        self, x: jax.Array, lengths: jax.Array | None, keys: Keys, outputs: int | None = None
    ) -> jax.Array:
        """Given `outputs`, only that many positions are computed, from the first."""
        attention = functools.partial(
            self.attention, lengths=lengths, keys=fold(keys, 0), outputs=outputs
        )
        x = self._residual(x, attention, self.attention_norm, fold(keys, 1))
        return self._residual(x, self.mlp, self.mlp_norm, fold(keys, 2))

    def _residual(
        self, x: jax.Array, branch: Callable[[jax.Array], jax.Array], norm: LayerNorm, keys: Keys
    ) -> jax.Array:
        change = branch(norm(x) if self.spec.pre_norm else x)
        x = constrain(x[:, : change.shape[1]] + dropout(change, self.spec.dropout, keys), "batch")
        return x if self.spec.pre_norm else norm(x)


class Transformer(nnx.Module):
    """Blocks in sequence. Their weights are stacked on a first axis, scanned or not."""

    def __init__(self, spec: TransformerSpec, rngs: nnx.Rngs) -> None:
        keys = jax.random.split(rngs.params(), spec.layers)
        self.blocks = nnx.vmap(lambda key: Block(spec, nnx.Rngs(key)))(keys)
        self.spec = spec

    def __call__(
        self, x: jax.Array, lengths: jax.Array | None = None, keys: Keys = None
    ) -> tuple[jax.Array, jax.Array]:
        """The top layer's states, and every layer's. The compiler drops whichever is not used."""
        return self.with_first(x, lengths, keys)[:2]

    def with_first(
        self, x: jax.Array, lengths: jax.Array | None, keys: Keys
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Also the top state of position 0. A caller that uses only this saves most of a layer."""
        graph, stacked = nnx.split(self.blocks)

        def layer(x: jax.Array, weights_and_index: Any) -> tuple[jax.Array, jax.Array]:
            weights, index = weights_and_index
            x = nnx.merge(graph, weights)(x, lengths, fold(keys, index))
            return x, x

        if self.spec.remat:
            layer = jax.checkpoint(layer, prevent_cse=not self.spec.scan)
        per_layer = (stacked, jnp.arange(self.spec.layers))
        if self.spec.scan:
            top, every = jax.lax.scan(layer, x, per_layer)
            return top, every, top[:, 0]
        # The gradient of `unstack` is one concatenation; that of indexing is a sum of paddings.
        leaves, structure = jax.tree.flatten(per_layer)
        states = [x]
        for one_layer in zip(*map(jnp.unstack, leaves), strict=True):
            weights, index = jax.tree.unflatten(structure, one_layer)
            states.append(layer(states[-1], (weights, index))[0])
        first = nnx.merge(graph, weights)(states[-2], lengths, fold(keys, index), outputs=1)
        return states[-1], jnp.stack(states[1:]), first[:, 0]
