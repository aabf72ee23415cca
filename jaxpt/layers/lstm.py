"""The LSTM of every recurrent model, with the optional projection of Sak et al. (2014).

    i, f, g, o = split(x W + h U + b)
    c' = clip(sigmoid(f) c + sigmoid(i) tanh(g))
    h' = sigmoid(o) tanh(c'),  or with a projection  h' = clip(sigmoid(o) tanh(c') P)

Products are in the type of the input, and the state is float32.
"""

import jax
import jax.numpy as jnp
from flax import nnx

from jaxpt.layers import cpu_kernels
from jaxpt.layers.basic import Keys, dropout, fold
from jaxpt.layers.lstm_kernels import Clips, Kernels, LSTMState, advance, as_rows, recur
from jaxpt.sharding import Axes, constrain

__all__ = ["LSTM", "BiLSTM", "LSTMState"]


class LSTM(nnx.Module):
    """One layer in one direction. It starts as PyTorch's does, plus `forget_bias`."""

    def __init__(
        self,
        input_dim: int,
        cells: int,
        rngs: nnx.Rngs,
        *,
        projection: int | None = None,
        cell_clip: float | None = None,
        projection_clip: float | None = None,
        forget_bias: float = 0.0,
    ) -> None:
        def uniform(shape: tuple[int, int], axes: Axes) -> nnx.Param:
            values = jax.random.uniform(rngs.params(), shape, minval=-1) * cells**-0.5
            return nnx.Param(values, axes=axes)

        self.cells, self.dim = cells, projection or cells
        self.cell_clip, self.projection_clip = cell_clip, projection_clip
        self.input_kernel = uniform((input_dim, 4 * cells), ("embed", "mlp"))
        self.recurrent_kernel = uniform((self.dim, 4 * cells), ("embed", "mlp"))
        self.bias = nnx.Param(jnp.repeat(jnp.array([0.0, forget_bias, 0, 0]), cells), axes=("mlp",))
        self.projection = uniform((cells, projection), ("mlp", "embed")) if projection else None

    def zero_state(self, batch: int) -> LSTMState:
        return LSTMState(jnp.zeros((batch, self.dim)), jnp.zeros((batch, self.cells)))

    def __call__(
        self,
        x: jax.Array,
        lengths: jax.Array | None = None,
        state: LSTMState | None = None,
        *,
        reverse: bool = False,
    ) -> tuple[jax.Array, LSTMState]:
        """Maps (batch, time, input_dim) to (batch, time, dim), and gives the last state.

        A row is read up to its length, or with `reverse` from there back to its start. Outputs
        stay at their inputs' positions, and are zero in the padding.
        """
        batch, time, _ = x.shape
        # The input's term of the gates does not depend on the state: one product serves all steps.
        gate_inputs = self._gate_input(as_rows(x.swapaxes(0, 1))).reshape(time, batch, -1)
        live = None if lengths is None else jnp.arange(time)[:, None] < lengths
        first = self.zero_state(batch) if state is None else LSTMState(*state)
        outputs, last = recur(self._clips(), reverse, self._kernels(x), first, gate_inputs, live)
        return outputs.swapaxes(0, 1), last

    def step(self, x: jax.Array, state: LSTMState) -> tuple[jax.Array, LSTMState]:
        """Maps one position, (batch, input_dim), to (batch, dim), for decoding."""
        state, _ = advance(self._clips(), self._kernels(x), state, self._gate_input(x))
        return state.hidden.astype(x.dtype), state

    def _gate_input(self, x: jax.Array) -> jax.Array:
        kernel = self.input_kernel[...].astype(x.dtype)
        return cpu_kernels.matmul(x, kernel) if cpu_kernels.applies(x) else x @ kernel

    def _clips(self) -> Clips:
        return Clips(self.cell_clip, self.projection_clip)

    def _kernels(self, x: jax.Array) -> Kernels:
        # Shards of `fsdp` are gathered here, once, and not at every step.
        recurrent = constrain(self.recurrent_kernel[...].astype(x.dtype), None, "mlp")
        kernels = Kernels(recurrent, self.bias[...].astype(x.dtype), None)
        if self.projection is None:
            return kernels
        projection = constrain(self.projection[...].astype(x.dtype), "mlp", None)
        return kernels._replace(projection=projection)


class BiLSTM(nnx.Module):
    """Layers that each read both directions of the one below, with dropout between them."""

    def __init__(
        self, input_dim: int, cells: int, rngs: nnx.Rngs, *, layers: int = 1, dropout: float = 0.0
    ) -> None:
        self.dim, self.dropout = 2 * cells, dropout
        input_dims = [input_dim] + [self.dim] * (layers - 1)
        self.forward = nnx.List([LSTM(dim, cells, rngs) for dim in input_dims])
        self.backward = nnx.List([LSTM(dim, cells, rngs) for dim in input_dims])

    def __call__(
        self, x: jax.Array, lengths: jax.Array | None = None, keys: Keys = None
    ) -> tuple[list[jax.Array], list[LSTMState]]:
        """Per layer, the outputs (batch, time, dim) and the last state, the forward half first."""
        outputs, states = [], []
        for index, (forward, backward) in enumerate(zip(self.forward, self.backward, strict=True)):
            if index:
                x = dropout(x, self.dropout, fold(keys, index))
            halves = forward(x, lengths), backward(x, lengths, reverse=True)
            x, state = jax.tree.map(lambda *pair: jnp.concatenate(pair, axis=-1), *halves)
            outputs.append(x)
            states.append(state)
        return outputs, states
