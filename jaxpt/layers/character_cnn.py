"""A word's vector from its spelling (Kim, Jernite, Sontag and Rush, 2016).

    x = f(max over positions of each filter's response + b)
    x = g relu(x W + b) + (1 - g) x,  with g = sigmoid(x W' + b'), once per highway

A linear map follows. Two short cuts leave the result as it is: a word that occurs several times is
computed once, and the filters stop at the first window that holds nothing but padding.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxpt.layers.basic import Linear, scramble
from jaxpt.sharding import constrain

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {"relu": jax.nn.relu, "tanh": jnp.tanh}

# Shapes are fixed, so words go through in blocks, and each block does only the work that it needs.
_MAX_BLOCKS, _SMALLEST_BLOCK = 16, 64
_SPANS = (12, 24)  # window positions that are enough for a block of short words


class Filters(nnx.Module):
    def __init__(self, width: int, dim: int, channels: int, rngs: nnx.Rngs) -> None:
        values = jax.random.uniform(rngs.params(), (width, dim, channels), minval=-1)
        self.kernel = nnx.Param(0.05 * values)
        self.bias = nnx.Param(jnp.zeros(channels))


class Highway(nnx.Module):
    def __init__(self, dim: int, rngs: nnx.Rngs) -> None:
        self.transform = Linear((dim, dim), ("embed", "mlp"), dim**-0.5, rngs)
        self.gate = Linear((dim, dim), ("embed", "mlp"), dim**-0.5, rngs)
        self.gate.bias[...] -= 2  # at first, most of the input passes unchanged

    def __call__(self, x: jax.Array) -> jax.Array:
        gate = jax.nn.sigmoid(self.gate(x))
        return gate * jax.nn.relu(self.transform(x)) + (1 - gate) * x


class CharacterCnn(nnx.Module):
    """`filters` holds (width, channels). Character 0 pads a word, and has a vector too."""

    def __init__(
        self,
        characters: int,
        character_dim: int,
        dim: int,
        rngs: nnx.Rngs,
        *,
        filters: Sequence[Sequence[int]],
        highways: int,
        activation: str,
        dtype: str,
    ) -> None:
        shape, channels = (characters, character_dim), sum(count for _, count in filters)
        self.characters = nnx.Param(jax.random.uniform(rngs.params(), shape, minval=-1))
        self.filters = nnx.List([Filters(width, character_dim, n, rngs) for width, n in filters])
        self.highways = nnx.List([Highway(channels, rngs) for _ in range(highways)])
        self.projection = Linear((channels, dim), ("mlp", "embed"), channels**-0.5, rngs)
        self.activation, self.dtype = activation, dtype

    def __call__(self, spellings: jax.Array) -> jax.Array:
        """(batch, ..., characters) to (batch, ..., dim). A word of no characters gives zeros."""
        *shape, size = spellings.shape
        words = spellings.reshape(-1, size).astype(jnp.int32)
        count = min(-(-len(words) // _SMALLEST_BLOCK), _MAX_BLOCKS)
        distinct, places = _distinct(words, len(words) + -len(words) % count)
        blocks = distinct.reshape(count, -1, size)

        longest = (blocks > 0).sum(-1).max(-1)
        spans = [span for span in _SPANS if span < size]
        pools = [functools.partial(self._pool, span) for span in (*spans, size)]
        pooled = _by_block(pools, (longest[:, None] >= np.array([1, *spans])).sum(-1), blocks)
        vectors = _by_block([self._combine], jnp.minimum(longest, 1), pooled)

        vectors = jnp.where(words[:, :1] > 0, vectors.reshape(len(distinct), -1)[places], 0)
        return constrain(vectors.reshape(*shape, -1), "batch")

    def _pool(self, span: int, words: jax.Array) -> jax.Array:
        """Each filter's greatest response among the first `span` windows, in one product."""
        kernels = [filters.kernel[...].astype(self.dtype) for filters in self.filters]
        widths = np.concatenate([np.full(kernel.shape[2], len(kernel)) for kernel in kernels])
        widest, size = int(widths.max()), words.shape[1]
        kernel = jnp.concatenate(
            [jnp.pad(kernel, [(0, widest - len(kernel)), (0, 0), (0, 0)]) for kernel in kernels], -1
        )
        read = jnp.pad(words, [(0, 0), (0, widest)])[:, : span + widest - 1]
        vectors = self.characters[...][read].astype(self.dtype)
        windows = jnp.concatenate([vectors[:, tap : tap + span] for tap in range(widest)], -1)
        responses = windows.reshape(len(words) * span, -1) @ kernel.reshape(-1, len(widths))
        responses = responses.reshape(len(words), span, -1)
        fits = np.arange(span)[:, None] + widths <= size
        return (responses if fits.all() else jnp.where(fits, responses, -jnp.inf)).max(1)

    def _combine(self, pooled: jax.Array) -> jax.Array:
        bias = jnp.concatenate([filters.bias[...] for filters in self.filters])
        x = ACTIVATIONS[self.activation](pooled + bias.astype(pooled.dtype))
        for highway in self.highways:
            x = highway(x)
        return self.projection(x)


def _distinct(words: jax.Array, rows: int) -> tuple[jax.Array, jax.Array]:
    """`rows` rows that hold the distinct words, longest first, then zeros; and each word's row."""
    salts = np.arange(words.shape[1], dtype=np.uint32) << 16
    hashes = scramble(words.astype(jnp.uint32) + salts).sum(-1)
    order = jnp.lexsort((hashes, -(words > 0).sum(-1)))
    ordered = words[order]
    # Spellings decide, so two words of one hash cost a row more and are never confused.
    places = jnp.pad((ordered[1:] != ordered[:-1]).any(-1).cumsum(), (1, 0))
    distinct = jnp.zeros((rows, words.shape[1]), words.dtype).at[places].set(ordered)
    return distinct, jnp.zeros_like(places).at[order].set(places)


def _by_block(
    functions: Sequence[Callable[[jax.Array], jax.Array]], choices: jax.Array, blocks: jax.Array
) -> jax.Array:
    """Each block under the function of its choice, counted from 1. Choice 0 gives zeros."""
    result = jax.eval_shape(functions[0], blocks[0])
    # The gradient recomputes a block. Otherwise each would store what any function might need.
    branches = [lambda _: jnp.zeros(result.shape, result.dtype), *map(jax.checkpoint, functions)]

    @jax.checkpoint
    def run(chosen: tuple[jax.Array, jax.Array]) -> jax.Array:
        choice, block = chosen
        return constrain(jax.lax.switch(choice, branches, constrain(block, "batch")), "batch")

    return jax.lax.map(run, (choices, blocks))
