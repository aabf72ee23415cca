"""Many small steps in one call, compiled once."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxpt.core.method import State, Term

MOST_STEPS = 4096  # in one call

# (state, data, the batch's place in the data, learning rate) to (state, total loss, count)
Step = Callable[[State, Any, jax.Array, jax.Array], tuple[State, jax.Array, jax.Array]]


class StepLoop:
    """Repeats a step on the device.

    The number of steps is a run-time argument, so every call runs the same program and the result
    does not depend on how steps are cut into calls.
    """

    def __init__(self, step: Step) -> None:
        def run(
            state: State, data: Any, first: jax.Array, steps: jax.Array, rates: jax.Array
        ) -> tuple[State, jax.Array, jax.Array]:
            def body(i: jax.Array, carry: Any) -> Any:
                state, totals, counts = carry
                state, total, count = step(state, data, first + i, rates[i])
                return state, totals.at[i].set(total), counts.at[i].set(count)

            zeros = jnp.zeros(MOST_STEPS)
            return jax.lax.fori_loop(0, steps, body, (state, zeros, zeros))

        self.run = jax.jit(run, donate_argnums=0)

    def __call__(
        self, state: State, data: Any, first: int, rates: np.ndarray
    ) -> tuple[State, Term]:
        """Takes a step per rate, on batches `first`, `first + 1`, ... of `data`."""
        padded = np.zeros(MOST_STEPS, np.float32)
        padded[: len(rates)] = rates
        state, totals, counts = self.run(state, data, np.int32(first), np.int32(len(rates)), padded)
        return state, Term(totals, counts)
