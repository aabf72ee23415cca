"""The Transformer's encoder for downstream tasks: text </s>, or text </s> text </s>.

The pooled vector is the mean of the top states.
"""

import dataclasses
from collections.abc import Sequence
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxpt.core.featurizer import Featurizer, Packed, States, Text, Units
from jaxpt.core.method import Assets, Batch
from jaxpt.methods.transformer.network import SourceEncoder, TranslatorSpec
from jaxpt.text.pieces import Pieces
from jaxpt.text.stored import store_fields, stored_fields

_FORMAT = 1
_SPEC_FILE = "transformer.json"


class TransformerFeaturizer(Featurizer):
    name = "transformer"

    def __init__(self, spec: TranslatorSpec, pieces: Pieces) -> None:
        self.spec, self.pieces = spec, pieces
        self.dim, self.layer_count, self.max_positions = spec.dim, spec.layers + 1, spec.max_length

    def tokenize(self, texts: Sequence[Text]) -> list[Units]:
        return [self.pieces.units(text) for text in texts]

    def pack(self, first: Units, second: Units | None = None) -> Packed:
        texts = [first] if second is None else [first, second]
        ids = np.concatenate([np.append(text.values, self.pieces.end) for text in texts])
        return Packed({"ids": ids.astype(np.int32)}, len(ids), (0, len(first) + 1)[: len(texts)])

    def build(self, rngs: nnx.Rngs, precision: str) -> SourceEncoder:
        return SourceEncoder(self.spec, self.pieces.vocab_size, precision, rngs)

    def apply(self, network: SourceEncoder, batch: Batch, keys: jax.Array | None) -> States:
        (top, lengths), layers = network(batch["ids"], batch["length"], keys)
        real = jnp.arange(top.shape[1]) < lengths[:, None]
        return States(top, layers, top.mean(1, where=real[..., None]))

    def to_assets(self) -> Assets:
        spec = store_fields(_FORMAT, **dataclasses.asdict(self.spec))
        return {_SPEC_FILE: spec, **self.pieces.to_assets()}

    @classmethod
    def from_assets(cls, assets: Assets) -> Self:
        content = assets.get(_SPEC_FILE, b"")
        with stored_fields(content, "description of the Transformer", _FORMAT) as fields:
            return cls(TranslatorSpec(**fields), Pieces.from_assets(assets))
