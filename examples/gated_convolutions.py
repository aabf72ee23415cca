"""A network of one's own: a language model without attention (Dauphin et al., 2017).

    x = x + (a ⊙ sigmoid(b)) W,  with a and b causal convolutions of the normalised x

jaxpt train examples/gated_convolutions.py --workdir runs/conv data.train=plays.txt model.kernel=5
"""

from typing import Any

import jax
from flax import nnx
from ml_collections import ConfigDict

import jaxpt


def get_config() -> ConfigDict:
    config = jaxpt.load_config("gpt2:tiny")
    config.method = GatedConvolutions
    with config.unlocked():
        config.model.kernel = 4  # a new key, which overrides and sweeps can set
    return config


class Block(nnx.Module):
    def __init__(self, dim: int, kernel: int, dtype: str, rngs: nnx.Rngs) -> None:
        self.norm = nnx.RMSNorm(dim, dtype=dtype, rngs=rngs)
        self.conv = nnx.Conv(dim, 2 * dim, kernel, padding="CAUSAL", dtype=dtype, rngs=rngs)
        self.out = nnx.Linear(dim, dim, dtype=dtype, rngs=rngs)
        # Logical axis names let mesh.fsdp and mesh.model shard a weight.
        self.conv.kernel.set_metadata(axes=("embed", "mlp"))
        self.out.kernel.set_metadata(axes=("mlp", "embed"))

    def __call__(self, x: jax.Array) -> jax.Array:
        return x + self.out(jax.nn.glu(self.conv(self.norm(x))))


class Network(nnx.Module):
    def __init__(self, model: Any, vocab_size: int, dtype: str, rngs: nnx.Rngs) -> None:
        self.tokens = nnx.Embed(vocab_size, model.dim, dtype=dtype, rngs=rngs)
        self.blocks = nnx.List(
            [Block(model.dim, model.kernel, dtype, rngs) for _ in range(model.layers)]
        )
        self.norm = nnx.RMSNorm(model.dim, dtype=dtype, rngs=rngs)

    def __call__(self, ids: jax.Array, keys: jax.Array | None = None) -> jax.Array:
        """(batch, length) ids to (batch, length, dim) states."""
        x = self.tokens(ids)
        for block in self.blocks:
            x = block(x)
        return self.norm(x)

    def logits(self, states: jax.Array) -> jax.Array:
        return self.tokens.attend(states)


class GatedConvolutions(jaxpt.Gpt):
    def build(self, rngs: nnx.Rngs) -> Network:
        return Network(self.config.model, self.tokenizer.vocab_size, self.config.precision, rngs)
