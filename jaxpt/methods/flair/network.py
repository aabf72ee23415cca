"""Flair's character models: an embedding, LSTM layers, an optional linear map, and a softmax."""

import dataclasses
from collections.abc import Sequence

import jax
from flax import nnx

from jaxpt.layers.basic import Linear, normal_param
from jaxpt.layers.dropout import Keys, dropout, fold
from jaxpt.layers.lstm import LSTM, LSTMState

DIRECTIONS = ("forward", "backward")
FLAIR_DEVIATION = 0.1 / 3**0.5  # that of Flair's uniform draws from ±0.1


@dataclasses.dataclass(frozen=True)
class FlairSpec:
    """The keys under `model`."""

    dim: int
    layers: int
    embedding_dim: int
    output_dim: int | None  # Flair's `nout`
    dropout: float
    directions: Sequence[str]
    embedding_deviation: float = FLAIR_DEVIATION  # at the start of training

    def __post_init__(self) -> None:
        ordered = tuple(name for name in DIRECTIONS if name in self.directions)
        object.__setattr__(self, "directions", ordered)

    @property
    def state_dim(self) -> int:
        """Of one direction's output."""
        return self.output_dim or self.dim


class CharacterModel(nnx.Module):
    """One direction. The backward model differs only in the text that it is given."""

    def __init__(
        self, spec: FlairSpec, characters: int, dtype: str, rngs: nnx.Rngs, *, decoder: bool
    ) -> None:
        def linear(inputs: int, outputs: int, deviation: float) -> Linear:
            return Linear((inputs, outputs), ("embed", None), deviation, rngs)

        self.dropout, self.dtype = spec.dropout, dtype
        shape = characters, spec.embedding_dim
        self.embedding = normal_param(rngs, shape, spec.embedding_deviation, ())
        inputs = [spec.embedding_dim] + [spec.dim] * (spec.layers - 1)
        self.lstms = nnx.List([LSTM(dim, spec.dim, rngs) for dim in inputs])
        deviation = (spec.dim + spec.state_dim) ** -0.5
        self.output = linear(spec.dim, spec.output_dim, deviation) if spec.output_dim else None
        self.decoder = linear(spec.state_dim, characters, FLAIR_DEVIATION) if decoder else None

    def zero_state(self, batch: int) -> list[LSTMState]:
        return [lstm.zero_state(batch) for lstm in self.lstms]

    def __call__(
        self,
        ids: jax.Array,
        state: Sequence[LSTMState],
        keys: Keys = None,
        lengths: jax.Array | None = None,
    ) -> tuple[jax.Array, list[LSTMState]]:
        """The output after each of (batch, time) characters, and each layer's last state."""
        x, last = self.embedding[...][ids].astype(self.dtype), []
        for index, lstm in enumerate(self.lstms):
            x, after = lstm(dropout(x, self.dropout, fold(keys, index)), lengths, state[index])
            last.append(after)
        if self.output is not None:
            x = self.output(x)
        return dropout(x, self.dropout, fold(keys, len(self.lstms))), last

    def logits(self, outputs: jax.Array) -> jax.Array:
        assert self.decoder is not None
        return self.decoder(outputs)


class FlairNetwork(nnx.Module):
    """The models of the spec's directions, which share nothing."""

    def __init__(
        self, spec: FlairSpec, characters: int, dtype: str, rngs: nnx.Rngs, *, decoder: bool
    ) -> None:
        self.forward, self.backward = (
            CharacterModel(spec, characters, dtype, rngs, decoder=decoder)
            if name in spec.directions
            else None
            for name in DIRECTIONS
        )

    def models(self) -> dict[str, CharacterModel]:
        both = zip(DIRECTIONS, (self.forward, self.backward), strict=True)
        return {name: model for name, model in both if model is not None}
