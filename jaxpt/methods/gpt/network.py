"""GPT-2's network: learned positions, pre-norm blocks, a final norm and a tied output matrix."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxpt.core.mesh import constrain
from jaxpt.layers.basic import LayerNorm, TokenEmbedding, normal_param
from jaxpt.layers.dropout import Keys, dropout, fold
from jaxpt.layers.transformer import Transformer, TransformerSpec


def gpt2_spec(*, layers: int, **settings: Any) -> TransformerSpec:
    # The paper scales by 1/√N over N residual branches, and each layer has two.
    scale = (2 * layers) ** -0.5
    return TransformerSpec(
        layers=layers, causal=True, pre_norm=True, residual_init_scale=scale, **settings
    )


class GptNetwork(nnx.Module):
    def __init__(
        self, spec: TransformerSpec, vocab_size: int, context: int, dtype: str, rngs: nnx.Rngs
    ) -> None:
        self.tokens = TokenEmbedding(vocab_size, spec.dim, spec.init_deviation, rngs)
        self.positions = normal_param(rngs, (context, spec.dim), 0.01, (None, "embed"))
        self.transformer = Transformer(spec, rngs)
        self.final_norm = LayerNorm(spec.dim, spec.norm_eps)
        self.dtype = dtype

    def __call__(self, ids: jax.Array, keys: Keys = None) -> jax.Array:
        """(batch, length) ids to (batch, length, dim) states. Padding goes on the right."""
        return self.states(self.tokens(ids), keys)[0]

    def states(self, tokens: jax.Array, keys: Keys) -> tuple[jax.Array, jax.Array]:
        """From embedded tokens: the top layer's states, and every layer's, the input's first."""
        x = (tokens + self.positions[: tokens.shape[1]]).astype(self.dtype)
        x = dropout(constrain(x, "batch"), self.transformer.spec.dropout, fold(keys, 0))
        last, layers = self.transformer(x, keys=fold(keys, 1))
        top = self.final_norm(last)
        return top, jnp.concatenate([x[None], layers[:-1], top[None]])

    def logits(self, states: jax.Array) -> jax.Array:
        return constrain(self.tokens.logits(states), "batch", *[None] * (states.ndim - 2), "vocab")
