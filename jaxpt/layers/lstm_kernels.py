"""The LSTM's loop over time, with a custom gradient that sums over time only at the end.

Autodiff through a scan adds an outer product to each weight's gradient at every step, and so reads
and writes the whole matrix each time. Here the backward scan carries only the state's gradient,
and each weight's gradient is one product over all steps. Arrays are (time, batch, ...).
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxpt.sharding import platform

_BEYOND_THE_CACHE = 1 << 20  # weights


class LSTMState(NamedTuple):
    """Both are float32, whatever the precision of the products."""

    hidden: jax.Array  # (batch, dim): the last output
    cell: jax.Array  # (batch, cells)


class Kernels(NamedTuple):
    recurrent: jax.Array  # (dim, 4 * cells)
    bias: jax.Array  # added at each step, which spares a pass over the gates of all steps
    projection: jax.Array | None  # (cells, dim)


class Clips(NamedTuple):
    cell: float | None
    projection: float | None


class _Trace(NamedTuple):
    """What the gradient needs of a step."""

    before: LSTMState
    activations: jax.Array
    unprojected: jax.Array | None
    unclipped: jax.Array | None


def _clip(x: jax.Array, limit: float | None) -> jax.Array:
    return x if limit is None else jnp.clip(x, -limit, limit)


def _where(live: jax.Array | None, new: jax.Array, old: jax.Array | float) -> jax.Array:
    return new if live is None else jnp.where(live[:, None], new, old)


def _slopes(gates: jax.Array) -> np.ndarray:
    """With these, one tanh activates all four gates: sigmoid(x) = (tanh(x / 2) + 1) / 2.

    A CPU vectorises that, and not a loop with a function for each.
    """
    return np.repeat(np.array([0.5, 0.5, 1, 0.5], np.float32), gates.shape[-1] // 4)


def _gate(
    activations: jax.Array, cell: jax.Array, limit: float | None
) -> tuple[jax.Array, jax.Array]:
    """The output before any projection, and the next cell."""
    i, f, g, o = jnp.split(activations, 4, axis=-1)
    cell = _clip((f + 1) / 2 * cell + (i + 1) / 2 * g, limit)
    return (o + 1) / 2 * jnp.tanh(cell), cell


@dataclasses.dataclass
class _OnTheLeft:
    """Replaces a kernel in `x @ kernel`, and computes the transpose of `kernel.T @ x.T`.

    A CPU's product first copies its right operand into tiles, and that should be the small one.
    """

    transposed: jax.Array

    def __rmatmul__(self, x: jax.Array) -> jax.Array:
        keep = jax.lax.optimization_barrier  # or XLA would undo the transposes
        return keep(self.transposed @ keep(x.T)).T


def _for_many_steps(kernels: Kernels) -> Kernels:
    def prepared(kernel: jax.Array) -> Any:
        if platform() != "cpu" or kernel.ndim != 2 or kernel.size < _BEYOND_THE_CACHE:
            return kernel
        return _OnTheLeft(jax.lax.optimization_barrier(kernel.T))

    return jax.tree.map(prepared, kernels)


def advance(
    clips: Clips, kernels: Kernels, state: LSTMState, gate_input: jax.Array
) -> tuple[LSTMState, _Trace]:
    """One step. `gate_input` is x W, the input's term of the gates."""
    before = state._replace(hidden=state.hidden.astype(gate_input.dtype))
    gates = gate_input + before.hidden @ kernels.recurrent + kernels.bias
    activations = jnp.tanh(gates.astype(jnp.float32) * _slopes(gates))
    hidden, cell = _gate(activations, state.cell, clips.cell)
    activations = activations.astype(gate_input.dtype)
    if kernels.projection is None:
        return LSTMState(hidden, cell), _Trace(before, activations, None, None)
    unprojected = hidden.astype(gate_input.dtype)
    unclipped = (unprojected @ kernels.projection).astype(jnp.float32)
    state = LSTMState(_clip(unclipped, clips.projection), cell)
    return state, _Trace(before, activations, unprojected, unclipped)


def _scan(step: Any, first: Any, inputs: Any, reverse: bool) -> Any:
    # Unrolling saves an accelerator its launches. On a CPU it only lengthens compilation.
    unroll = 1 if platform() == "cpu" else 10
    return jax.lax.scan(step, first, inputs, reverse=reverse, unroll=unroll)


def _forward(
    clips: Clips,
    reverse: bool,
    kernels: Kernels,
    first: LSTMState,
    gate_inputs: jax.Array,
    live: jax.Array | None,
) -> tuple[tuple[jax.Array, LSTMState], Any]:
    prepared = _for_many_steps(kernels)

    def step(state: LSTMState, inputs: Any) -> tuple[LSTMState, Any]:
        gate_input, is_live = inputs
        after, trace = advance(clips, prepared, state, gate_input)
        output = _where(is_live, after.hidden, 0).astype(gate_input.dtype)
        return jax.tree.map(functools.partial(_where, is_live), after, state), (output, trace)

    last, (outputs, traces) = _scan(step, first, (gate_inputs, live), reverse)
    return (outputs, last), (kernels, traces, live)


def as_rows(x: jax.Array) -> jax.Array:
    """Merges time and batch, for a CPU's faster products, unless that would gather a batch."""
    return x if jax.sharding.get_abstract_mesh().size > 1 else x.reshape(-1, x.shape[-1])


def _summed_outer(inputs: jax.Array, gradients: jax.Array) -> jax.Array:
    inputs, gradients = as_rows(inputs), as_rows(gradients)
    leading = tuple(range(inputs.ndim - 1))
    return jnp.tensordot(inputs, gradients, (leading, leading))


def _backward(clips: Clips, reverse: bool, saved: Any, given: Any) -> tuple[Any, ...]:
    kernels, traces, live = saved
    d_outputs, d_last = given
    transposed = _for_many_steps(jax.tree.map(jnp.transpose, kernels))

    def step(d_after: LSTMState, inputs: Any) -> tuple[LSTMState, Any]:
        trace, d_output, is_live = inputs
        d_hidden, d_projected = _where(is_live, d_after.hidden + d_output, 0), None
        if kernels.projection is not None:
            _, unclip = jax.vjp(lambda x: _clip(x, clips.projection), trace.unclipped)
            d_projected = unclip(d_hidden)[0].astype(d_output.dtype)
            d_hidden = (d_projected @ transposed.projection).astype(jnp.float32)
        gate, activations = (
            functools.partial(_gate, limit=clips.cell),
            jnp.float32(trace.activations),
        )
        _, ungate = jax.vjp(gate, activations, trace.before.cell)
        d_activations, d_cell = ungate((d_hidden, _where(is_live, d_after.cell, 0)))
        d_gates = (d_activations * (1 - activations**2) * _slopes(activations)).astype(
            d_output.dtype
        )
        d_before = LSTMState((d_gates @ transposed.recurrent).astype(jnp.float32), d_cell)
        d_before = jax.tree.map(functools.partial(_where, is_live), d_before, d_after)
        return d_before, (d_gates, d_projected)

    d_first, (d_gates, d_projected) = _scan(step, d_last, (traces, d_outputs, live), not reverse)
    d_kernels = Kernels(
        _summed_outer(traces.before.hidden, d_gates),
        d_gates.sum((0, 1)),
        None if d_projected is None else _summed_outer(traces.unprojected, d_projected),
    )
    return d_kernels, d_first, d_gates, None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def recur(
    clips: Clips,
    reverse: bool,
    kernels: Kernels,
    first: LSTMState,
    gate_inputs: jax.Array,
    live: jax.Array | None,
) -> tuple[jax.Array, LSTMState]:
    """Every step's output, and the last state. A step that is not live keeps the state."""
    return _forward(clips, reverse, kernels, first, gate_inputs, live)[0]


recur.defvjp(_forward, _backward)
