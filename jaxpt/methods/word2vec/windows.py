"""Skip-gram and CBOW on tiles: which vectors predict which words, and how much each counts."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import optimization_barrier

from jaxpt.methods.word2vec.objectives import Objective, Predictions, Scored
from jaxpt.methods.word2vec.sampling import random_bits
from jaxpt.methods.word2vec.tiles import Tiles

ARCHITECTURES = ("skipgram", "cbow")


class Draws(NamedTuple):
    radii: jax.Array | None  # (tiles, width), in CBOW
    objective: Any  # (tiles, ...)


def _neighbours(values: jax.Array, offsets: np.ndarray) -> list[jax.Array]:
    """Per offset, each position's neighbour in its tile, or 0 beyond the edges."""
    margin, width = offsets.max(), values.shape[1]
    margins = [(0, 0), (margin, margin)] + [(0, 0)] * (values.ndim - 2)
    padded = optimization_barrier(jnp.pad(values, margins))
    return [padded[:, start : start + width] for start in margin + offsets]


@dataclasses.dataclass(frozen=True)
class Predictor:
    """Barriers make a CPU compute a value once, where it would do so anew for each of its uses."""

    architecture: str
    window: int
    objective: Objective

    @property
    def tile_width(self) -> int:
        """Wider tiles cut fewer windows short, but waste more scores and make updates noisier."""
        width = self.objective.least_width * math.ceil(self.window / 6)
        return width if self.architecture == "skipgram" else 2 * width

    def draw(self, constants: Any, key: jax.Array, shape: tuple[int, ...]) -> Draws:
        """The random choices for an array of tiles."""
        radii = None
        if self.architecture == "cbow":
            bits = random_bits(~key, (*shape, self.tile_width))
            radii = 1 + (bits % self.window).astype(jnp.int32)
        return Draws(radii, self.objective.draw(constants, key, shape))

    def score(
        self, inputs: jax.Array, table: jax.Array, constants: Any, tiles: Tiles
    ) -> tuple[Scored, jax.Array]:
        """Loss and gradients for `inputs` (tiles, width, dim), and the number of predictions."""
        objective = functools.partial(self.objective.score, table, constants, tiles.draws.objective)
        score = self._skipgram if self.architecture == "skipgram" else self._cbow
        return score(inputs, tiles, objective)

    def _skipgram(
        self, inputs: jax.Array, tiles: Tiles, objective: Callable[[Predictions], Scored]
    ) -> tuple[Scored, jax.Array]:
        """The loss is a sum over pairs, so the random radius gives way to its expectation."""
        width = inputs.shape[1]
        distance = np.abs(np.arange(width)[:, None] - np.arange(width))
        within_radius = np.maximum(self.window - distance + 1, 0) / self.window * (distance > 0)
        within_tile = (width - distance) / width
        lines = optimization_barrier(tiles.lines.astype(jnp.float32))
        same_line = jnp.maximum(1 - jnp.abs(lines[:, :, None] - lines[:, None, :]), 0)
        pairs = same_line * (within_radius / within_tile).astype(np.float32)
        return objective(Predictions(inputs, tiles.words, pairs)), pairs.sum()

    def _cbow(
        self, inputs: jax.Array, tiles: Tiles, objective: Callable[[Predictions], Scored]
    ) -> tuple[Scored, jax.Array]:
        offsets = np.r_[-self.window : 0, 1 : self.window + 1]
        same_line = jnp.stack(_neighbours(tiles.lines, offsets)) == tiles.lines

        def within(radii: jax.Array) -> jax.Array:
            """(offsets, tiles, width): 1 where the neighbour at an offset counts."""
            near = np.abs(offsets)[:, None, None] <= radii
            return optimization_barrier((same_line & near).astype(jnp.float32))

        def total(weights: jax.Array, vectors: jax.Array) -> Any:
            shifted = _neighbours(vectors, offsets)
            return sum(weights[k, :, :, None] * shifted[k] for k in range(len(offsets)))

        sees = within(tiles.draws.radii)
        seen_by = within(jnp.stack(_neighbours(tiles.draws.radii, offsets)))
        sizes = sees.sum(axis=0)
        shares = optimization_barrier(1 / jnp.maximum(sizes, 1))
        means = optimization_barrier(total(sees, inputs) * shares[:, :, None])
        predicted = jnp.minimum(sizes, 1)
        scored = objective(Predictions(means, tiles.words, predicted))
        # As in the original, a context word gets the mean's gradient undivided.
        d_inputs = optimization_barrier(total(seen_by, scored.d_hidden))
        return scored._replace(d_hidden=d_inputs), predicted.sum()
