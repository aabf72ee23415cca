"""Checkpoint averaging (Vaswani et al., 2017): a model that is the mean of a run's last saves."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp

from jaxpt.core import hosts
from jaxpt.core.checkpoints import Checkpoints, find_damage, read_arrays
from jaxpt.core.progress import warn
from jaxpt.core.weights import Weights


def stored_weights(
    checkpoints: Checkpoints, step: int, wanted: Mapping[str, jax.ShapeDtypeStruct], average: int
) -> Weights:
    """The mean over up to `average` checkpoints that end at `step`. Integers are that step's."""

    def read(step: int) -> Weights:
        named = {f"weights.{name}": value for name, value in wanted.items()}
        arrays = read_arrays(checkpoints.path(step), named)
        return {name: arrays[f"weights.{name}"] for name in wanted}

    means, count = read(step), 1
    steps = hosts.on_leader(checkpoints.steps)
    for earlier in [saved for saved in steps if saved <= step][-average:-1]:
        if damage := find_damage(checkpoints.path(earlier)):
            warn(f"checkpoint {checkpoints.path(earlier)} is left out of the average: {damage}.")
            continue
        count += 1
        for name, value in read(earlier).items():
            if jnp.issubdtype(value.dtype, jnp.floating):
                means[name] += (value - means[name]) / count
    return means
