"""Skip-gram and CBOW on tiles: which vectors predict which words, and how much each counts."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import optimization_barrier

from jaxpt.methods.word2vec.objectives import Objective, Predictions, Scored
from jaxpt.methods.word2vec.tiles import Tiles

ARCHITECTURES = ("skipgram", "cbow")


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

    def score(
        self, inputs: jax.Array, table: jax.Array, constants: Any, tiles: Tiles
    ) -> tuple[Scored, jax.Array]:
        """Loss and gradients for `inputs` (tiles, width, dim), and the number of predictions."""
        objective = functools.partial(self.objective.score, table, constants, tiles.draws)
        score = self._skipgram if self.architecture == "skipgram" else self._cbow
        return score(inputs, tiles, objective)

    def _weights(self, offsets: np.ndarray, width: int) -> np.ndarray:
        """The weights of pairs of words that are some offsets apart.

        The original draws a radius from 1 to `window`, so it uses a pair at distance d with chance
        (window - d + 1) / window. A tile holds that pair with chance (width - d) / width.
        """
        distance = np.abs(offsets)
        used = np.where(distance > 0, np.maximum(self.window - distance + 1, 0) / self.window, 0)
        return (used * width / (width - distance)).astype(np.float32)

    def _skipgram(
        self, inputs: jax.Array, tiles: Tiles, objective: Callable[[Predictions], Scored]
    ) -> tuple[Scored, jax.Array]:
        positions = np.arange(inputs.shape[1])
        lines = optimization_barrier(tiles.lines.astype(jnp.float32))
        same_line = jnp.maximum(1 - jnp.abs(lines[:, :, None] - lines[:, None, :]), 0)
        pairs = same_line * self._weights(positions[:, None] - positions, len(positions))
        return objective(Predictions(inputs, tiles.words, pairs)), pairs.sum()

    def _cbow(
        self, inputs: jax.Array, tiles: Tiles, objective: Callable[[Predictions], Scored]
    ) -> tuple[Scored, jax.Array]:
        offsets = np.r_[-self.window : 0, 1 : self.window + 1]
        same_line = jnp.stack(_neighbours(tiles.lines, offsets)) == tiles.lines
        weights = same_line * self._weights(offsets, inputs.shape[1])[:, None, None]
        weights = optimization_barrier(weights)  # (offsets, tiles, width)

        def around(vectors: jax.Array) -> Any:
            shifted = _neighbours(vectors, offsets)
            return sum(weights[k, :, :, None] * shifted[k] for k in range(len(offsets)))

        sizes = weights.sum(axis=0)
        shares = optimization_barrier(1 / jnp.maximum(sizes, 1e-9))
        means = optimization_barrier(around(inputs) * shares[:, :, None])
        predicted = jnp.where(sizes > 0, 1.0, 0.0)
        scored = objective(Predictions(means, tiles.words, predicted))
        # As in the original, a context word gets the mean's gradient undivided.
        d_inputs = optimization_barrier(around(scored.d_hidden))
        return scored._replace(d_hidden=d_inputs), predicted.sum()
