"""Several encoders as one: `init=[A,B]`.

    state of a word = [mix of A's layers; mix of B's layers]

Akbik, Blythe and Vollgraf (2018), "Contextual String Embeddings for Sequence Labeling".

The members agree on words and on nothing else. So a word takes as many of the stack's units as its
longest spelling in any member, all with the same state, and whatever fits the stack fits them all.
"""

import dataclasses
import pkgutil
from collections.abc import Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxpt.encoder import Encoder, Featurizer, Packed, States, Text, Tokens
from jaxpt.layers.basic import fold
from jaxpt.layers.mix import LayerMix, MixSpec
from jaxpt.method import Assets, Batch, Term
from jaxpt.methods import FEATURIZERS
from jaxpt.methods.words import words_and_spans
from jaxpt.utils.files import store_fields, stored_fields

_FORMAT = 2  # 1 has no `mix`
_PLAIN_MIX = MixSpec()


def _prefixed(index: int, named: Mapping[str, Any]) -> dict[str, Any]:
    return {f"{index}.{name}": value for name, value in named.items()}


def _unprefixed(index: int, named: Mapping[str, Any]) -> dict[str, Any]:
    prefix = f"{index}."
    return {n.removeprefix(prefix): value for n, value in named.items() if n.startswith(prefix)}


def _inputs_of(index: int, batch: Batch) -> Batch:
    own = _unprefixed(index, batch)
    return own | {"length": own["length"][:, 0]}


def _at_stack_positions(index: int, batch: Batch, array: jax.Array) -> jax.Array:
    """A member's (batch, its positions, ...) as (batch, the stack's positions, ...)."""
    return jax.vmap(lambda row, sources: row[sources])(array, batch["sources"][..., index])


class StackNetwork(nnx.Module):
    def __init__(
        self, members: Sequence[Featurizer], mix: MixSpec, rngs: nnx.Rngs, precision: str
    ) -> None:
        self.members = nnx.List([member.build(rngs, precision) for member in members])
        self.mix = nnx.List([LayerMix(member.layer_count, mix) for member in members])


class StackFeaturizer(Featurizer):
    name = "stack"
    layer_count = 1

    def __init__(self, members: Sequence[Featurizer], mix: MixSpec) -> None:
        self.members, self.mix = list(members), mix
        self.contextual = any(member.contextual for member in members)
        self.dim = sum(member.dim for member in members)
        limits = [member.max_positions for member in members if member.max_positions]
        self.max_positions = min(limits, default=None)

    def tokenize(self, texts: Sequence[Text]) -> list[Tokens]:
        split = [words_and_spans(text) for text in texts]
        spellings = [member.tokenize([words for words, _ in split]) for member in self.members]
        return [_aligned(own, spans) for (_, spans), *own in zip(split, *spellings, strict=True)]

    def pack(self, first: Tokens, second: Tokens | None = None) -> Packed:
        texts = [first] if second is None else [first, second]
        units = sum(map(len, texts))
        arrays: dict[str, np.ndarray] = {}
        sources, markers = [], 0
        for index, member in enumerate(self.members):
            own = [_spelling(text, index) for text in texts]
            packed = member.pack(*own)
            markers = max(markers, packed.length - sum(map(len, own)))
            arrays |= _prefixed(
                index, {**packed.arrays, "length": np.array([packed.length], np.int32)}
            )
            places = zip(texts, own, packed.starts, strict=True)
            sources.append(
                np.concatenate([at + _word_units(member, *pair) for *pair, at in places])
            )
        # The positions that make room for the members' markers come first, and read the first.
        arrays["sources"] = np.pad(np.stack(sources, 1), [(markers, 0), (0, 0)]).astype(np.int32)
        return Packed(arrays, markers + units, (markers, markers + len(first))[: len(texts)])

    def build(self, rngs: nnx.Rngs, precision: str) -> StackNetwork:
        return StackNetwork(self.members, self.mix, rngs, precision)

    def apply(self, network: StackNetwork, batch: Batch, keys: jax.Array | None) -> States:
        mixed, pooled = [], []
        auxiliary: dict[str, Term] = {}
        for index, member in enumerate(self.members):
            own = _inputs_of(index, batch)
            states = member.apply(network.members[index], own, fold(keys, index))
            mixed.append(_at_stack_positions(index, batch, network.mix[index](states.layers)))
            pooled.append(states.pooled)
            auxiliary |= _prefixed(index, states.auxiliary)
        top = jnp.concatenate(mixed, -1)
        return States(top, top[None], jnp.concatenate(pooled, -1), auxiliary)

    def fixed_states(self, network: StackNetwork, batch: Batch, depth: int) -> dict[str, jax.Array]:
        fixed = {}
        for index, member in enumerate(self.members):
            own, read = _inputs_of(index, batch), network.mix[index].depth
            for name, array in member.fixed_states(network.members[index], own, read).items():
                fixed[f"{index}.{name}"] = _at_stack_positions(index, batch, array)
        return fixed

    def layers_from(self, network: StackNetwork, fixed: Batch) -> jax.Array:
        layers = [
            member.layers_from(network.members[index], _unprefixed(index, fixed))
            for index, member in enumerate(self.members)
        ]
        mixed = [mix(own) for mix, own in zip(network.mix, layers, strict=True)]
        return jnp.concatenate(mixed, -1)[None]

    def to_assets(self) -> Assets:
        names, mix = [member.name for member in self.members], dataclasses.asdict(self.mix)
        assets = {"stack.json": store_fields(_FORMAT, members=names, mix=mix)}
        for index, member in enumerate(self.members):
            assets |= _prefixed(index, member.to_assets())
        return assets

    @classmethod
    def from_assets(cls, assets: Assets) -> Self:
        with stored_fields(assets.get("stack.json", b""), "list of encoders", _FORMAT) as fields:
            kinds = [pkgutil.resolve_name(FEATURIZERS[name]) for name in fields["members"]]
            mix = MixSpec(**fields.get("mix", {}))
        return cls([kind.from_assets(_unprefixed(i, assets)) for i, kind in enumerate(kinds)], mix)


def _aligned(spellings: Sequence[Tokens], spans: np.ndarray) -> Tokens:
    """One text's units. Each has a field per member for a unit of that member, or a gap."""
    counts = np.stack([np.bincount(units.words, minlength=len(spans)) for units in spellings])
    words = np.repeat(np.arange(len(spans)), counts.max(0))
    place_in_word = np.arange(len(words)) - np.searchsorted(words, words)
    fields = [(str(i), u.values.dtype, u.values.shape[1:]) for i, u in enumerate(spellings)]
    values = np.zeros(len(words), [("filled", bool, (len(spellings),)), *fields])
    values["filled"] = (place_in_word < counts[:, words]).T
    for index, units in enumerate(spellings):
        values[str(index)][values["filled"][:, index]] = units.values
    return Tokens(values, spans[words], words)


def _spelling(text: Tokens, index: int) -> Tokens:
    filled = text.values["filled"][:, index]
    return Tokens(text.values[str(index)][filled], text.spans[filled], text.words[filled])


def _word_units(member: Featurizer, text: Tokens, spelling: Tokens) -> np.ndarray:
    """Per unit of the stack, the member's unit that stands for its word.

    A window that opens inside a word may hold none of it. The next word then stands in.
    """
    chosen = member.word_units(spelling)
    return np.append(chosen, 0)[np.searchsorted(spelling.words[chosen], text.words)]


class Stack(Encoder):
    description = "a stack of encoders"

    def __init__(self, members: Sequence[Encoder], mix: MixSpec) -> None:
        super().__init__()
        self.members, self.mix = list(members), mix

    def featurizer(self) -> StackFeaturizer:
        return StackFeaturizer([member.featurizer() for member in self.members], self.mix)

    def encoder_weights(self) -> Mapping[str, Any]:
        return {
            f"members.{index}.{name}": value
            for index, member in enumerate(self.members)
            for name, value in member.encoder_weights().items()
        }


def stacked(encoders: Sequence[Encoder], mix: MixSpec = _PLAIN_MIX) -> Encoder:
    """The encoders side by side. One alone comes back as it is."""
    return encoders[0] if len(encoders) == 1 else Stack(encoders, mix)
