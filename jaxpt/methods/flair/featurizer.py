"""Contextual string embeddings: the character models' states at the boundaries of words.

The forward model reads a newline, then each word and a space. The backward model reads a newline,
then each word from the last, spelt backwards, and a space. A word's state joins their outputs at
the spaces that follow it. So `Stop!`, as two words, is read as `Stop ! `. A pair takes two passes.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxpt.core.featurizer import Featurizer, Packed, States, Text, Units
from jaxpt.core.method import Assets, Batch
from jaxpt.layers.dropout import Keys, fold
from jaxpt.layers.pooling import mean_pooled
from jaxpt.methods.flair.network import CharacterModel, FlairNetwork, FlairSpec
from jaxpt.methods.words import words_and_spans
from jaxpt.text.characters import Alphabet
from jaxpt.text.stored import store_fields, stored_fields

_FORMAT = 1
_LONGEST_WORD = 256  # a longer one loses its middle, or its whole batch would be padded to it
_ROW = 8  # characters; most texts then have fewer rows than words, and need no shape of their own
_STRETCH = 32  # characters that are read at a time


@dataclasses.dataclass(eq=False)
class FlairFeaturizer(Featurizer):
    name = "flair"
    layer_count = 1
    max_positions = None

    spec: FlairSpec
    alphabet: Alphabet
    start: str = "\n"  # Flair's `document_delimiter`

    def __post_init__(self) -> None:
        self.dim = self.spec.state_dim * len(self.spec.directions)

    def tokenize(self, texts: Sequence[Text]) -> list[Units]:
        tokenised = []
        for words, spans in map(words_and_spans, texts):
            values = np.array([_shortened(word) for word in words], object)
            tokenised.append(Units(values, spans, np.arange(len(words))))
        return tokenised

    def pack(self, first: Units, second: Units | None = None) -> Packed:
        length = len(first) + (0 if second is None else len(second))
        in_second = np.arange(length) >= len(first)
        arrays = {"first": self._readings(first.values, 0), "in_second": in_second}
        if second is None:
            return Packed(arrays, length, (0,))
        arrays["second"] = self._readings(second.values, len(first))
        return Packed(arrays, length, (0, len(first)))

    def _readings(self, words: np.ndarray, offset: int) -> np.ndarray:
        """(rows, `_ROW`, directions, 2): each character's id, and 1 + the position that it ends."""
        sizes = np.array([len(word) + 1 for word in words], np.int32)
        length = len(self.start) + sizes.sum()
        readings = np.zeros((length + -length % _ROW, len(self.spec.directions), 2), np.int32)
        positions = offset + np.arange(len(words))
        for index, direction in enumerate(self.spec.directions):
            order = slice(None, None, 1 if direction == "forward" else -1)
            text = self.start + "".join(f"{word[order]} " for word in words[order])
            readings[:length, index, 0] = self.alphabet.encode(text)
            spaces = len(self.start) + sizes[order].cumsum() - 1
            readings[spaces, index, 1] = positions[order] + 1
        return readings.reshape(-1, _ROW, *readings.shape[1:])

    def build(self, rngs: nnx.Rngs, precision: str) -> FlairNetwork:
        return FlairNetwork(self.spec, len(self.alphabet), precision, rngs, decoder=False)

    def apply(self, network: FlairNetwork, batch: Batch, keys: Keys) -> States:
        halves = []
        for index, model in enumerate(network.models().values()):
            states = jnp.zeros((*batch["in_second"].shape, self.spec.state_dim), model.dtype)
            for number, text in enumerate(name for name in ("first", "second") if name in batch):
                own_keys = fold(keys, 2 * index + number)
                states = _read(model, batch[text][..., index, :], states, own_keys)
            halves.append(states)
        top = jnp.concatenate(halves, -1)
        in_second = batch["in_second"] if "second" in batch else None
        return States(top, top[None], mean_pooled(top, batch["length"], in_second))

    def to_assets(self) -> Assets:
        fields = store_fields(_FORMAT, spec=dataclasses.asdict(self.spec), start=self.start)
        return {"flair.json": fields, "alphabet.json": self.alphabet.to_bytes()}

    @classmethod
    def from_assets(cls, assets: Assets) -> Self:
        with stored_fields(assets.get("flair.json", b""), "Flair description", _FORMAT) as fields:
            alphabet = Alphabet.from_bytes(assets["alphabet.json"])
            return cls(FlairSpec(**fields["spec"]), alphabet, fields["start"])


def _shortened(word: str) -> str:
    half = _LONGEST_WORD // 2
    return word if len(word) <= _LONGEST_WORD else word[:half] + word[-half:]


def _read(model: CharacterModel, reading: jax.Array, words: jax.Array, keys: Keys) -> jax.Array:
    """Adds the outputs at the words' ends to `words`, (batch, positions, dim).

    Going a stretch at a time keeps no output per character, and skips what is only padding.
    """
    batch = len(reading)
    flat = reading.reshape(batch, -1, 2)
    flat = jnp.pad(flat, [(0, 0), (0, -flat.shape[1] % _STRETCH), (0, 0)])
    stretches = flat.reshape(batch, -1, _STRETCH, 2).swapaxes(0, 1)
    ids, owners = stretches[..., 0], stretches[..., 1]
    is_needed = jax.lax.cummax(owners.max((1, 2)), reverse=True) > 0
    nothing = jnp.zeros((batch, _STRETCH, words.shape[-1]), words.dtype)

    @jax.checkpoint  # or fine-tuning would keep a copy of the weights for each stretch
    def advance(carried: Any, stretch: Any) -> Any:
        (state, words), (number, ids, owners, is_needed) = carried, stretch
        outputs, state = jax.lax.cond(
            is_needed, lambda: model(ids, state, fold(keys, number)), lambda: (nothing, state)
        )
        places = jnp.where(owners > 0, owners - 1, words.shape[1])
        add = jax.vmap(lambda row, at, new: row.at[at].add(new, mode="drop"))
        return (state, add(words, places, outputs)), None

    inputs = jnp.arange(len(ids)), ids, owners, is_needed
    return jax.lax.scan(advance, (model.zero_state(batch), words), inputs)[0][1]
