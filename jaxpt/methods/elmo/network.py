"""ELMo's network: one character CNN under two LSTM stacks, and one softmax over both."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx

from jaxpt.core.weights import Carry
from jaxpt.layers.character_cnn import CharacterCnn
from jaxpt.layers.dropout import Keys, dropout, fold
from jaxpt.layers.lstm import LSTM, LSTMState
from jaxpt.layers.sampled_softmax import SampledSoftmax
from jaxpt.methods.elmo.words import BACKWARD, CHARACTERS, DIRECTIONS


@dataclasses.dataclass(frozen=True, kw_only=True)
class ElmoSpec:
    """The keys of `config.model`."""

    layers: int
    dim: int  # of a word's vector, and of a layer's output in one direction
    cells: int
    filters: Sequence[Sequence[int]]  # (width, channels)
    highways: int
    character_dim: int = 16
    max_characters: int = 50
    activation: str = "relu"
    cell_clip: float | None = 3.0
    projection_clip: float | None = 3.0
    skip_connections: bool = True
    dropout: float = 0.1

    def __post_init__(self) -> None:
        # JSON gives lists, and a compiled function's static arguments must be hashable.
        object.__setattr__(self, "filters", tuple(map(tuple, self.filters)))

    def zero_state(self, *rows: int) -> LSTMState:
        """The state of a stack: (*rows, layers, size)."""
        return LSTMState(*(jnp.zeros((*rows, self.layers, n)) for n in (self.dim, self.cells)))


class LstmStack(nnx.Module):
    def __init__(self, spec: ElmoSpec, rngs: nnx.Rngs) -> None:
        def layer() -> LSTM:
            return LSTM(
                spec.dim,
                spec.cells,
                rngs,
                projection=spec.dim,
                cell_clip=spec.cell_clip,
                projection_clip=spec.projection_clip,
                forget_bias=1.0,
            )

        self.layers = nnx.List([layer() for _ in range(spec.layers)])
        self.spec = spec

    def __call__(
        self,
        x: jax.Array,
        state: LSTMState,
        lengths: jax.Array | None = None,
        keys: Keys = None,
        *,
        reverse: bool = False,
    ) -> tuple[list[jax.Array], LSTMState]:
        """Each layer's outputs, shaped like `x`, (batch, time, dim), and the last state."""
        outputs, last = [], []
        for index, layer in enumerate(self.layers):
            x = dropout(x, self.spec.dropout, fold(keys, index))
            y, after = layer(x, lengths, _column(state, index), reverse=reverse)
            x = x + y if index and self.spec.skip_connections else y
            outputs.append(x)
            last.append(after)
        return outputs, _side_by_side(last)


class ElmoEncoder(nnx.Module):
    """What the published weights hold: everything but the softmax."""

    def __init__(self, spec: ElmoSpec, dtype: str, rngs: nnx.Rngs) -> None:
        self.words = CharacterCnn(
            CHARACTERS,
            spec.character_dim,
            spec.dim,
            rngs,
            filters=spec.filters,
            highways=spec.highways,
            activation=spec.activation,
            dtype=dtype,
        )
        self.stacks = nnx.List([LstmStack(spec, rngs) for _ in DIRECTIONS])
        self.spec = spec

    def __call__(
        self,
        spellings: jax.Array,
        lengths: jax.Array,
        state: LSTMState | None = None,
        keys: Keys = None,
    ) -> tuple[jax.Array, LSTMState]:
        """Reads sentences, (batch, words, characters), from both ends.

        Gives (layers + 1, batch, words, 2 dim), and the last state, (batch, 2, layers, size).
        """
        first = self.spec.zero_state(len(spellings), 2) if state is None else state
        vectors = self.words(spellings)
        halves, last = [], []
        for way, stack in enumerate(self.stacks):
            outputs, after = stack(
                vectors, _column(first, way), lengths, fold(keys, way), reverse=way == BACKWARD
            )
            halves.append(jnp.stack([vectors, *outputs]))
            last.append(after)
        return jnp.concatenate(halves, -1), _side_by_side(last)


class ElmoNetwork(nnx.Module):
    """The encoder with its softmax, and the state that each row of a training batch has reached."""

    def __init__(self, spec: ElmoSpec, words: int, rows: int, dtype: str, rngs: nnx.Rngs) -> None:
        self.encoder = ElmoEncoder(spec, dtype, rngs)
        self.softmax = SampledSoftmax(words, spec.dim, rngs)
        self.hidden, self.cell = map(Carry, spec.zero_state(rows, 2))

    def read_on(self, spellings: jax.Array, keys: Keys) -> jax.Array:
        """The top states after the next words of each row's two streams, (batch, 2, time, ...).

        Each stream is in the order in which its direction reads it.
        """
        spec, first = self.encoder.spec, LSTMState(self.hidden[...], self.cell[...])
        vectors = self.encoder.words(spellings)
        tops, last = [], []
        for way, stack in enumerate(self.encoder.stacks):
            outputs, after = stack(vectors[:, way], _column(first, way), keys=fold(keys, way))
            tops.append(outputs[-1])
            last.append(after)
        self.hidden[...], self.cell[...] = _side_by_side(last)
        return dropout(jnp.stack(tops, 1), spec.dropout, fold(keys, len(DIRECTIONS)))


def _column(state: LSTMState, index: int) -> LSTMState:
    return LSTMState(state.hidden[:, index], state.cell[:, index])


def _side_by_side(states: Sequence[LSTMState]) -> LSTMState:
    return jax.tree.map(lambda *parts: jnp.stack(parts, 1), *states)
