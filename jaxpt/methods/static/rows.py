"""Optimizers that touch only the rows of a table that a step has used."""

import dataclasses
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from ml_collections import ConfigDict

from jaxpt.core.mesh import constrain, shard_count

OPTIMIZERS = ("sgd", "adagrad")

# The originals update a row after every use. Here a step's updates are all computed from the same
# weights, and many of them summed would overshoot.
MOST_USES = 2
_COUNTERS = 2**16

# An array, or several that stand for their concatenation, which a CPU makes slowly.
Parts = jax.Array | tuple[jax.Array, ...]


def gather(table: jax.Array, ids: jax.Array) -> jax.Array:
    """The rows for `ids`, spread over the mesh. An id past the table's end is padding."""
    mesh = jax.sharding.get_abstract_mesh()
    if not mesh.empty and shard_count(mesh, "rows") > 1:
        ids = constrain(ids)  # each device looks all of them up in its part of the table
    return constrain(table.at[ids].get(mode="clip"), "batch")


def _uses(parts: list[jax.Array], rows: int) -> list[jax.Array]:
    """How often each id occurs. Rare rows share counters, so that the cost stays bounded."""
    counters = min(rows, _COUNTERS)
    slots = [jnp.where(i < counters, i, counters - 1 - i % (_COUNTERS // 2)) for i in parts]
    counted = jnp.zeros(counters)
    for ids, places in zip(parts, slots, strict=True):
        counted = counted.at[places].add(jnp.where(ids < rows, 1.0, 0.0))
    return [counted[places] for places in slots]


@dataclasses.dataclass(frozen=True)
class RowOptimizer:
    """SGD or row-wise AdaGrad, on gradients that come as (ids, rows).

    sgd:      row -= rate * sum(gradients) * min(1, MOST_USES / number of gradients)
    adagrad:  G += sum(mean(gradient^2));  row -= rate * sum(gradients) / sqrt(G)
    """

    name: str
    initial_accumulator: float = 0.1

    @classmethod
    def from_config(cls, config: ConfigDict) -> "RowOptimizer":
        return cls(config.optimizer.name, config.optimizer.initial_accumulator)

    def init(self, tables: dict[str, jax.Array]) -> dict[str, jax.Array]:
        """One accumulator per row of each table, or none for SGD."""
        if self.name == "sgd":
            return {}
        return {
            name: jnp.full(len(table), self.initial_accumulator, jnp.float32)
            for name, table in tables.items()
        }

    def apply(
        self,
        tables: dict[str, jax.Array],
        accumulators: dict[str, jax.Array],
        gradients: Mapping[str, tuple[Parts, ...]],
        rate: jax.Array,
    ) -> tuple[dict[str, jax.Array], dict[str, jax.Array]]:
        """Takes a step. `gradients` maps a table's name to ids (...) and their rows (..., dim).

        The rows' mean squares (...) may follow, from a caller that has a quick way to them.
        """
        tables, accumulators = dict(tables), dict(accumulators)
        for name, gradient in gradients.items():
            # Every device gets every row, and applies those it holds: no table is ever exchanged.
            ids, rows, *known = ([constrain(a) for a in jax.tree.leaves(p)] for p in gradient)
            if self.name == "sgd":
                uses = _uses(ids, len(tables[name]))
                scales = [MOST_USES / jnp.maximum(part, MOST_USES) for part in uses]
            else:
                squares = known[0] if known else [jnp.mean(part * part, axis=-1) for part in rows]
                for part, square in zip(ids, squares, strict=True):
                    accumulators[name] = accumulators[name].at[part].add(square, mode="drop")
                sums = [accumulators[name].at[part].get(mode="clip") for part in ids]
                scales = [jax.lax.rsqrt(part + 1e-12) for part in sums]
            for part, scale, values in zip(ids, scales, rows, strict=True):
                steps = (-rate * scale)[..., None] * values
                tables[name] = tables[name].at[part].add(steps, mode="drop")
        return tables, accumulators
