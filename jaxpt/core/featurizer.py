"""How an encoder turns text into states, apart from its weights.

On the host, a text becomes units (subwords or words), and one text or a pair is packed into
arrays. Then a pure function gives the states. Truncation and sliding windows work on units, between
the two host steps, so they are the same for every encoder.
"""

import abc
import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxpt.core.method import Assets, Batch, Term

Text = str | Sequence[str]  # running text, or words that are already split


def joined_spans(words: Sequence[str]) -> list[tuple[int, int]]:
    """Where each word starts and stops, once spaces join them."""
    stops = itertools.accumulate(len(word) + 1 for word in words)
    return [(stop - 1 - len(word), stop - 1) for word, stop in zip(words, stops, strict=True)]


@dataclasses.dataclass(frozen=True)
class Units:
    """One text, tokenised. Given words, each has at least one unit, and spaces join them."""

    values: np.ndarray  # (units, ...): the featurizer's own business, such as ids
    spans: np.ndarray  # (units, 2): character offsets into the text
    words: np.ndarray  # (units,): the index of the word that each unit is part of

    def __len__(self) -> int:
        return len(self.words)

    def __getitem__(self, part: slice) -> "Units":
        return Units(self.values[part], self.spans[part], self.words[part])


@dataclasses.dataclass(frozen=True)
class Packed:
    """One example. Its states will have one position per unit, and one per marker like `[SEP]`."""

    arrays: Mapping[str, np.ndarray]  # a batch pads the first axis of each with zeros
    length: int  # positions
    starts: tuple[int, ...]  # per text, the position of its first unit; the others follow it


class States(NamedTuple):
    """The compiler drops the fields that a caller does not use."""

    top: jax.Array  # (batch, positions, dim)
    layers: jax.Array  # (layers, batch, positions, dim): the embeddings first, the top layer last
    pooled: jax.Array  # (batch, any size): the whole text or pair
    auxiliary: Mapping[str, Term] = {}  # losses that are trained along with a task's


class Featurizer(abc.ABC):
    """An encoder without its weights. A task's run stores it as assets."""

    name: ClassVar[str]  # its key in `jaxpt.methods.FEATURIZERS`

    contextual: bool = True  # false for a look-up, whose states are not worth storing

    dim: int
    layer_count: int  # of `States.layers`
    max_positions: int | None

    def recipe(self, task: str) -> Mapping[str, Any]:
        """Values for the config keys that a task's user left unset, such as `encoder.frozen`."""
        return {"encoder.frozen": True}

    @abc.abstractmethod
    def tokenize(self, texts: Sequence[Text]) -> list[Units]: ...

    def word_units(self, text: Units) -> np.ndarray:
        """Per word, the index of the unit whose state stands for it: the first, as in BERT."""
        return np.flatnonzero(np.diff(text.words, prepend=-1))

    @abc.abstractmethod
    def pack(self, first: Units, second: Units | None = None) -> Packed:
        """Adds the same number of markers whatever the units, even none, and truncates nothing."""

    @abc.abstractmethod
    def build(self, rngs: nnx.Rngs, precision: str) -> nnx.Module:
        """The network, with random weights."""

    @abc.abstractmethod
    def apply(self, network: Any, batch: Batch, keys: jax.Array | None) -> States:
        """The states of padded `Packed.arrays`, with each example's positions under `length`.

        Padding changes no real position's state, and a row of zeros gives finite states. Without
        keys there is no dropout.
        """

    def fixed_states(self, network: Any, batch: Batch, depth: int) -> dict[str, jax.Array]:
        """What a task stores of the top `depth` layers when frozen, as (batch, positions, ...).

        A network with weights that are `always_trained` stops short of them here, and applies
        them in `layers_from`.
        """
        return {"layers": jnp.moveaxis(self.apply(network, batch, None).layers[-depth:], 0, 2)}

    def layers_from(self, network: Any, fixed: Batch) -> jax.Array:
        """Those layers of `States.layers`. Each position is computed from its own arrays alone."""
        return jnp.moveaxis(fixed["layers"], 2, 0)

    @abc.abstractmethod
    def to_assets(self) -> Assets: ...

    @classmethod
    @abc.abstractmethod
    def from_assets(cls, assets: Assets) -> Self: ...
