"""Linear maps, embeddings, layer normalisation, dropout and the cross-entropy.

Weights are float32, with logical axis names. Each layer computes in the type of its input, so a
model sets its precision once, at the embedding.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxpt.layers import cpu_kernels, gpu_kernels
from jaxpt.optimizers.mup import times
from jaxpt.sharding import Axes, constrain, current_shard_count

Keys = jax.Array | None  # (batch,) random keys in training; None switches dropout off

_MOST_PARTS = 3  # of one projection: queries, keys and values


def normal_param(rngs: nnx.Rngs, shape: tuple[int, ...], std: float, axes: Axes) -> nnx.Param:
    return nnx.Param(std * jax.random.normal(rngs.params(), shape), axes=tuple(axes))


def linear(x: jax.Array, kernel: jax.Array, bias: jax.Array) -> jax.Array:
    """(..., dim) times (dim, ...), plus the bias, in the type of `x`."""
    kernel, bias = kernel.astype(x.dtype), bias.astype(x.dtype)
    is_large = cpu_kernels.applies(x) or gpu_kernels.applies(x)
    if is_large and kernel.ndim == 3 and len(bias) <= _MOST_PARTS:
        # The caller takes these apart again, so neither they nor their gradients are joined.
        parts = zip(jnp.unstack(kernel, axis=1), jnp.unstack(bias), strict=True)
        return jnp.stack([cpu_kernels.linear(x, *part) for part in parts], axis=-2)
    return cpu_kernels.linear(x, kernel, bias)


class Linear(nnx.Module):
    """Maps the last axis to `shape[1:]`."""

    is_linear = True  # so LoRA may adapt it

    def __init__(self, shape: tuple[int, ...], axes: Axes, std: float, rngs: nnx.Rngs):
        self.kernel = normal_param(rngs, shape, std, axes)
        self.bias = nnx.Param(jnp.zeros(shape[1:]), axes=tuple(axes[1:]))

    def __call__(self, x: jax.Array) -> jax.Array:
        return linear(x, self.kernel[...], self.bias[...])


def _standardise(x: jax.Array, eps: float) -> tuple[jax.Array, jax.Array]:
    """In float32. Also gives the inverse of the standard deviation."""
    mean = gpu_kernels.statistic(x.mean(-1, keepdims=True, dtype=jnp.float32))
    centred = x.astype(jnp.float32) - mean
    scale = gpu_kernels.statistic(jax.lax.rsqrt(jnp.square(centred).mean(-1, keepdims=True) + eps))
    return centred * scale, scale


class LayerNorm(nnx.Module):
    def __init__(self, dim: int, eps: float) -> None:
        self.scale = nnx.Param(jnp.ones(dim))
        self.bias = nnx.Param(jnp.zeros(dim))
        self.eps = eps

    def __call__(self, x: jax.Array) -> jax.Array:
        return gpu_kernels.rowwise(self._normalise, x, self.scale[...], self.bias[...])

    def _normalise(self, x: jax.Array, scale: jax.Array, bias: jax.Array) -> jax.Array:
        formula = functools.partial(_standardise, eps=self.eps)
        if cpu_kernels.applies(x):
            normalised = cpu_kernels.standardised(formula, x.astype(jnp.float32))
        else:
            normalised, _ = formula(x)
        return (normalised * scale + bias).astype(x.dtype)


def gelu(x: jax.Array, approximate: bool) -> jax.Array:
    """`jax.nn.gelu`. The backward pass keeps only `x`, where autodiff would keep four arrays."""
    formula = _tanh_gelu if approximate else _exact_gelu
    if gpu_kernels.applies(x):
        return gpu_kernels.rowwise(lambda x: formula(x.astype(jnp.float32)).astype(x.dtype), x)
    if cpu_kernels.applies(x) and x.dtype == jnp.float32:
        return jax.checkpoint(formula, prevent_cse=False)(x)
    return jax.nn.gelu(x, approximate)


_tanh_gelu = functools.partial(jax.nn.gelu, approximate=True)


def _exact_gelu(x: jax.Array) -> jax.Array:
    # JAX's has erfc, which is three polynomials and an exponential. This is PyTorch's form.
    return x * (1 + jax.lax.erf(x * math.sqrt(0.5))) / 2


def look_up(table: jax.Array, ids: jax.Array) -> jax.Array:
    """Rows of a table whose axes are `vocab` and `embed`."""
    if current_shard_count("embed") == 1 or not ids.ndim:
        return table[ids]
    # This avoids all-gathering the table under FSDP: each device looks up its own columns.
    columns = constrain(table, "vocab", "embed")[constrain(ids, "replica")]  # and so its gradient
    return constrain(constrain(columns, "replica", *[None] * (ids.ndim - 1), "embed"), "batch")


class TokenEmbedding(nnx.Module):
    """Token vectors, which also serve as the output matrix."""

    # Accelerators multiply such sizes much faster, and they divide among devices.
    ROW_MULTIPLE = 128

    def __init__(
        self, vocab_size: int, dim: int, std: float, rngs: nnx.Rngs, logit_scale: float = 1.0
    ) -> None:
        rows = vocab_size + -vocab_size % self.ROW_MULTIPLE
        self.embedding = normal_param(rngs, (rows, dim), std, ("vocab", "embed"))
        self.vocab_size, self.logit_scale = vocab_size, logit_scale

    def __call__(self, ids: jax.Array) -> jax.Array:
        return look_up(self.embedding[...], ids)

    def logits(self, x: jax.Array) -> jax.Array:
        """One logit per row of the table. The rows past the vocabulary get no probability."""
        table, (examples, tokens) = self.embedding[...].astype(x.dtype), ("batch", "vocab")
        x = times(x, self.logit_scale)
        if current_shard_count("embed") > 1 and len(table) % current_shard_count("outputs") == 0:
            # This avoids all-gathering the table under FSDP: each device scores its own rows.
            examples, tokens = "replica", "outputs"
            table, x = constrain(table, tokens), constrain(x, examples)
        leading = [examples, *[None] * x.ndim][: x.ndim - 1]
        logits = constrain(cpu_kernels.scores(x, table), *leading, tokens)
        if len(table) == self.vocab_size:
            return logits
        return jnp.where(jnp.arange(len(table)) < self.vocab_size, logits, -jnp.inf)


def argmax(logits: jax.Array) -> jax.Array:
    """Like `jnp.argmax`, which on a sharded vocabulary would exchange an index per logit."""
    is_best = logits == logits.max(-1, keepdims=True)
    return jnp.where(is_best, jnp.arange(logits.shape[-1]), logits.shape[-1]).min(-1)


def log_probabilities(logits: jax.Array, targets: jax.Array) -> jax.Array:
    """The float32 log-probability of each target, with no float32 copy of the logits."""
    # A mask, unlike a gather, fuses with the sums and works on a sharded vocabulary.
    is_target = jnp.arange(logits.shape[-1]) == targets[..., None]
    chosen = jnp.where(is_target, logits, 0).sum(-1, dtype=jnp.float32)
    return chosen - jax.nn.logsumexp(logits.astype(jnp.float32), axis=-1)


def scramble(bits: jax.Array) -> jax.Array:
    """MurmurHash3's finaliser on uint32: every input bit affects every output bit."""
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)


def fold(keys: Keys, site: int | jax.Array) -> Keys:
    """Independent keys for one place in a model."""
    return None if keys is None else jax.vmap(jax.random.fold_in, (0, None))(keys, site)


def is_kept(position: jax.Array, first: jax.Array, second: jax.Array, rate: float) -> jax.Array:
    """Whether dropout keeps a position, under the two words of a random key. All are uint32."""
    # A keyed hash of the position costs a fifth of Threefry's operations, and fuses with its user.
    return scramble(scramble(position + first) ^ second) >= np.uint32(rate * 2**32)


def dropout(x: jax.Array, rate: float, keys: Keys) -> jax.Array:
    """Dropout on (batch, ...). With a key per example, no mask depends on micro-batches."""
    if keys is None or rate == 0:
        return x
    words = jax.random.key_data(keys).reshape(len(x), *[1] * (x.ndim - 1), -1)
    position = jnp.arange(math.prod(x.shape[1:]), dtype=jnp.uint32).reshape(x.shape[1:])
    return jnp.where(is_kept(position, words[..., 0], words[..., 1], rate), x / (1 - rate), 0)


def locked_dropout(x: jax.Array, rate: float, keys: Keys) -> jax.Array:
    """Drops the same features at every position of (batch, positions, dim)."""
    return x * dropout(jnp.ones_like(x[:, :1]), rate, keys)


def word_dropout(x: jax.Array, rate: float, keys: Keys) -> jax.Array:
    """Zeroes whole positions of (batch, positions, dim), and leaves the others as they are."""
    return x * (dropout(jnp.ones_like(x[..., :1]), rate, keys) > 0)
