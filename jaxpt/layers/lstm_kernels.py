"""The LSTM's loop over time, with a custom gradient that sums over time only at the end.

Autodiff through a scan adds an outer product to each weight's gradient at every step, and so reads
and writes the whole matrix each time. Here the backward scan carries only the state's gradient,
and each weight's gradient is one product over all steps. Arrays are (time, batch, ...).
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxpt.layers import cpu_kernels, cpu_product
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
    activations: list[jax.Array]  # see `_in_parts`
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


def _in_parts(gates: Any) -> list[Any]:
    """The four gates apart for a CPU, which does not vectorise slices of a scan's input."""
    size = gates.shape[-1] // (4 if platform() == "cpu" else 1)
    return [gates[..., start : start + size] for start in range(0, gates.shape[-1], size)]


def _gate(
    activations: list[jax.Array], cell: jax.Array, limit: float | None
) -> tuple[jax.Array, jax.Array]:
    """The output before any projection, and the next cell."""
    i, f, g, o = activations if len(activations) == 4 else jnp.split(activations[0], 4, axis=-1)
    cell = _clip((f + 1) / 2 * cell + (i + 1) / 2 * g, limit)
    return (o + 1) / 2 * jnp.tanh(cell), cell


class _CpuKernel:
    """Replaces a kernel in `x @ kernel`. It is transposed and rounded once, for all steps.

    A CPU's product first copies its right operand into tiles, so a large kernel goes on the left.
    So does any in bfloat16, where that copy would undo the gain.
    """

    def __init__(self, kernel: jax.Array) -> None:
        dtype = cpu_product.operand_type(kernel.dtype)
        self._is_left = kernel.size >= _BEYOND_THE_CACHE or dtype == jnp.bfloat16
        self._matrix = cpu_product.as_operand(kernel.T if self._is_left else kernel, dtype)

    def __rmatmul__(self, x: jax.Array) -> jax.Array:
        rows = cpu_product.as_operand(x, self._matrix.dtype)
        if self._is_left:
            return cpu_product.multiply(self._matrix, rows, transposed=True).T.astype(x.dtype)
        return cpu_product.multiply(rows, self._matrix, transposed=False).astype(x.dtype)


def _for_many_steps(kernels: Kernels) -> Kernels:
    if not cpu_kernels.on_one_cpu():
        return kernels
    return jax.tree.map(lambda array: _CpuKernel(array) if array.ndim == 2 else array, kernels)


def advance(
    clips: Clips, kernels: Kernels, state: LSTMState, gate_input: jax.Array
) -> tuple[LSTMState, _Trace]:
    """One step. `gate_input` is x W, the input's term of the gates."""
    before = state._replace(hidden=state.hidden.astype(gate_input.dtype))
    gates = gate_input + before.hidden @ kernels.recurrent + kernels.bias
    activations = _in_parts(jnp.tanh(gates.astype(jnp.float32) * _slopes(gates)))
    hidden, cell = _gate(activations, state.cell, clips.cell)
    activations = [part.astype(gate_input.dtype) for part in activations]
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
    if cpu_kernels.applies(inputs):
        return cpu_product.summed_outer(inputs, gradients)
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
        gate = functools.partial(_gate, limit=clips.cell)
        activations = [part.astype(jnp.float32) for part in trace.activations]
        _, ungate = jax.vjp(gate, activations, trace.before.cell)
        d_activations, d_cell = ungate((d_hidden, _where(is_live, d_after.cell, 0)))
        parts = zip(d_activations, activations, _in_parts(_slopes(kernels.bias)), strict=True)
        d_gates = jnp.concatenate([d * (1 - a**2) * slope for d, a, slope in parts], axis=-1)
        d_gates = d_gates.astype(d_output.dtype)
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
