"""An encoder from outside the package: two functions give its network every task.

A task's run must open by itself, so it stores the method's code, config and assets.
"""

import abc
import functools
import inspect
import itertools
import sys
from collections.abc import Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from ml_collections import ConfigDict

from jaxpt.config import changed, plain
from jaxpt.encoder import Encoder, Featurizer, Packed, States, Text, Tokens
from jaxpt.layers.mix import mean_pooled
from jaxpt.method import Assets, Batch, Method
from jaxpt.methods.words import words_and_spans
from jaxpt.utils.errors import UserError
from jaxpt.utils.files import store_fields, stored_fields
from jaxpt.utils.user_code import ENCODER_CODE, import_source

_DESCRIPTION, _FORMAT = "outside.json", 1
_OWN = "own."  # before the names of the method's assets


class EncoderMethod(Method):
    """A method whose network reads a row of ids, and so can be any task's `init`."""

    max_positions: int | None = None  # the most ids that `states` can take in a row

    @abc.abstractmethod
    def word_ids(self, word: str) -> Sequence[int]:
        """One id or more. The state at the last of them stands for the word."""

    @abc.abstractmethod
    def states(
        self, model: Any, ids: jax.Array, lengths: jax.Array, keys: jax.Array | None
    ) -> Sequence[jax.Array]:
        """Each layer's (batch, positions, dim), the top one last, for ids padded on the right.

        Padding must not change a real position's state. Without keys there is no dropout.
        """

    def publish(self, model: Any) -> Encoder:
        return OutsideEncoder(self, model)


class OutsideEncoder(Encoder):
    def __init__(self, method: EncoderMethod, network: nnx.Module) -> None:
        super().__init__(network)
        self._method = method

    def featurizer(self) -> "OutsideFeaturizer":
        return OutsideFeaturizer(self._method)

    def encoder_weights(self) -> Mapping[str, Any]:
        return self.weights()


class OutsideFeaturizer(Featurizer):
    """A pair is one row, with no marker between its texts. The pooled vector is the mean."""

    name = "outside"

    def __init__(self, method: EncoderMethod) -> None:
        self._method, self.max_positions = method, method.max_positions
        self._word_ids = functools.lru_cache(maxsize=1 << 16)(self._checked_ids)

        def layers() -> Sequence[jax.Array]:
            ids, lengths = jnp.zeros((2, 3), jnp.int32), jnp.full(2, 3, jnp.int32)
            return method.states(method.build(nnx.Rngs(0)), ids, lengths, None)

        found = jax.eval_shape(layers)
        shapes = [x.shape for x in found] if isinstance(found, list | tuple) else []
        if len(set(shapes)) != 1 or shapes[0][:-1] != (2, 3):
            raise UserError(
                f"{type(method).__name__}.states must return a list of arrays, each of one shape "
                f"(batch, positions, dim). For 2 rows of 3 ids it gave {found}."
            )
        self.dim, self.layer_count = shapes[0][-1], len(shapes)

    def tokenize(self, texts: Sequence[Text]) -> list[Tokens]:
        return [self._units(text) for text in texts]

    def _units(self, text: Text) -> Tokens:
        words, spans = words_and_spans(text)
        ids = [self._word_ids(word) for word in words]
        owners = np.repeat(np.arange(len(words), dtype=np.int32), [len(own) for own in ids])
        values = np.fromiter(itertools.chain.from_iterable(ids), np.int32)
        return Tokens(values, spans[owners], owners)

    def _checked_ids(self, word: str) -> Sequence[int]:
        ids = self._method.word_ids(word)
        if len(ids) == 0:
            raise UserError(
                f"{type(self._method).__name__}.word_ids gave no id for {word!r}. Give every word "
                "one or more."
            )
        return ids

    def word_units(self, text: Tokens) -> np.ndarray:
        """If the network reads from left to right, only a word's last unit has read all of it."""
        return np.flatnonzero(np.diff(text.words, append=-1))

    def pack(self, first: Tokens, second: Tokens | None = None) -> Packed:
        if second is None:
            return Packed({"ids": first.values}, len(first), (0,))
        ids = np.concatenate([first.values, second.values])
        return Packed({"ids": ids}, len(ids), (0, len(first)))

    def build(self, rngs: nnx.Rngs, precision: str) -> nnx.Module:
        config = changed(self._method.config, {"precision": precision})
        return type(self._method)(config, self._method.assets).build(rngs)

    def apply(self, network: nnx.Module, batch: Batch, keys: jax.Array | None) -> States:
        lengths = jnp.maximum(batch["length"], 1)  # a row that only fills a batch has none
        layers = jnp.stack(self._method.states(network, batch["ids"], lengths, keys))
        return States(layers[-1], layers, mean_pooled(layers[-1], batch["length"], None))

    def to_assets(self) -> Assets:
        kind = type(self._method)
        module, config = sys.modules[kind.__module__], plain(self._method.config)
        return {
            _DESCRIPTION: store_fields(_FORMAT, name=kind.__name__, config=config),
            ENCODER_CODE: getattr(module, "__source__", None) or inspect.getsource(module).encode(),
            **{_OWN + name: content for name, content in self._method.assets.items()},
        }

    @classmethod
    def from_assets(cls, assets: Assets) -> Self:
        with stored_fields(assets.get(_DESCRIPTION, b""), "outside encoder", _FORMAT) as fields:
            name, config, code = fields["name"], ConfigDict(fields["config"]), assets[ENCODER_CODE]
        own = {n.removeprefix(_OWN): file for n, file in assets.items() if n.startswith(_OWN)}
        return cls(getattr(import_source(code, ENCODER_CODE), name)(config, own))
