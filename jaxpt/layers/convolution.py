"""Residual convolutions over positions, dilated as in Strubell et al. (2017)."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx

from jaxpt.layers.basic import Linear
from jaxpt.layers.dropout import Keys, dropout, fold


class Convolutions(nnx.Module):
    """Each layer reads a position and the two at its distance, so their distances add up."""

    def __init__(
        self, dim: int, distances: Sequence[int], dropout_rate: float, rngs: nnx.Rngs
    ) -> None:
        self.layers = nnx.List(
            [Linear((3 * dim, dim), (None, None), (3 * dim) ** -0.5, rngs) for _ in distances]
        )
        self.distances, self.dropout_rate = tuple(distances), dropout_rate

    def __call__(self, x: jax.Array, real: jax.Array, keys: Keys) -> jax.Array:
        """(batch, positions, dim) to the same. Positions that are not `real` are read as zeros."""
        positions = x.shape[1]
        for index, (layer, distance) in enumerate(zip(self.layers, self.distances, strict=True)):
            read = dropout(jax.nn.standardize(x), self.dropout_rate, fold(keys, index))
            read = jnp.pad(read * real[..., None], [(0, 0), (distance, distance), (0, 0)])
            taps = [read[:, tap * distance :][:, :positions] for tap in range(3)]
            x += jax.nn.relu(layer(jnp.concatenate(taps, -1)))
        return x
