"""Word vectors as an encoder with one layer: a word's state is its vector, whatever surrounds it.

A word outside the vocabulary is the mean of its parts: its n-grams in a fastText model, and
otherwise the known words that the splitter cuts it into. With no parts it is zero. The pooled
vector of a text is the mean u of its words, and that of a pair is [u; v; |u - v|; u ⊙ v].
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxpt.core.featurizer import Featurizer, Packed, States, Text, Units
from jaxpt.core.method import Assets, Batch
from jaxpt.core.weights import Frozen
from jaxpt.layers.basic import look_up, normal_param
from jaxpt.layers.pooling import mean_pooled
from jaxpt.methods.words import words_and_spans
from jaxpt.text.ngrams import NgramHasher
from jaxpt.text.stored import store_fields, stored_fields
from jaxpt.text.words import WordSplitter

_FORMAT = 1
_UNKNOWN = -1
_WORD = np.dtype([("row", np.int32), ("parts", object)])  # only an unknown word has parts


class VectorTables(nnx.Module):
    def __init__(self, words: int, buckets: int, dim: int, dtype: str, rngs: nnx.Rngs) -> None:
        self.vectors = normal_param(rngs, (words, dim), dim**-0.5, ("vocab", "embed"))
        # Millions of rows that few words reach: not worth an optimizer's state.
        self.ngrams = Frozen(jnp.zeros((buckets, dim)), axes=("vocab", None)) if buckets else None
        self.dtype = dtype


@dataclasses.dataclass(eq=False)
class VectorFeaturizer(Featurizer):
    name = "vectors"
    contextual = False
    layer_count = 1
    max_positions = None

    words: Sequence[str]
    dim: int
    splitter: WordSplitter
    ngrams: NgramHasher | None = None

    def tokenize(self, texts: Sequence[Text]) -> list[Units]:
        split = [words_and_spans(text, self.splitter) for text in texts]
        distinct = list({word for words, _ in split for word in words})
        table, places = self._look_up(distinct), {word: i for i, word in enumerate(distinct)}
        return [
            Units(table[[places[word] for word in words]], spans, np.arange(len(words)))
            for words, spans in split
        ]

    def _look_up(self, words: Sequence[str]) -> np.ndarray:
        table = np.empty(len(words), _WORD)
        table["row"] = [self._row(word) for word in words]
        unknown = np.flatnonzero(table["row"] == _UNKNOWN).tolist()
        for index, parts in zip(unknown, self._parts([words[i] for i in unknown]), strict=False):
            table["parts"][index] = parts
        return table

    def _row(self, word: str) -> int:
        # A file of vectors does not say whether it is lower-cased. N-grams make up for either.
        may_lower = self.splitter.lowercase or not self.ngrams
        lowered = self._rows.get(word.lower(), _UNKNOWN) if may_lower else _UNKNOWN
        return self._rows.get(word, lowered)

    def _parts(self, words: Sequence[str]) -> list[np.ndarray]:
        if self.ngrams:
            cased = [word.lower() for word in words] if self.splitter.lowercase else words
            buckets, offsets = self.ngrams.buckets_of(cased)
            return np.split(buckets, offsets[1:-1])
        rows = (np.array([*map(self._row, self.splitter.split(word))], np.int32) for word in words)
        return [found[found != _UNKNOWN] for found in rows]

    @functools.cached_property
    def _rows(self) -> dict[str, int]:
        return {word: row for row, word in enumerate(self.words)}

    def pack(self, first: Units, second: Units | None = None) -> Packed:
        words = first.values if second is None else np.concatenate([first.values, second.values])
        unknown = np.flatnonzero(words["row"] == _UNKNOWN)
        parts = words["parts"][unknown]
        arrays = {  # rows and owners count from 1, because padding is 0
            "rows": words["row"] + 1,
            "parts": np.concatenate([np.zeros(0, np.int32), *parts]),
            "owners": np.repeat(unknown + 1, [len(part) for part in parts]).astype(np.int32),
        }
        if second is None:
            return Packed(arrays, len(words), (0,))
        in_second = np.arange(len(words)) >= len(first)
        return Packed({**arrays, "in_second": in_second}, len(words), (0, len(first)))

    def build(self, rngs: nnx.Rngs, precision: str) -> VectorTables:
        buckets = self.ngrams.buckets if self.ngrams else 0
        return VectorTables(len(self.words), buckets, self.dim, precision, rngs)

    def apply(self, network: VectorTables, batch: Batch, keys: jax.Array | None) -> States:
        rows, positions = batch["rows"], batch["rows"].shape[1]
        if network.ngrams is None:
            parts = look_up(network.vectors[...], batch["parts"])
        else:
            parts = network.ngrams[...][batch["parts"]]
        by_word = jax.vmap(functools.partial(jax.ops.segment_sum, num_segments=positions))
        totals = by_word(parts, batch["owners"] - 1)
        counts = by_word(jnp.ones_like(batch["owners"]), batch["owners"] - 1)
        composed = totals / jnp.maximum(counts, 1)[..., None]
        states = jnp.where(rows[..., None] > 0, look_up(network.vectors[...], rows - 1), composed)
        pooled = mean_pooled(states, batch["length"], batch.get("in_second"))
        states = states.astype(network.dtype)
        return States(states, states[None], pooled.astype(network.dtype))

    def to_assets(self) -> Assets:
        ngrams = self.ngrams and dataclasses.asdict(self.ngrams)
        fields = store_fields(_FORMAT, words=list(self.words), dim=self.dim, ngrams=ngrams)
        return {"vectors.json": fields, "splitter.json": self.splitter.to_bytes()}

    @classmethod
    def from_assets(cls, assets: Assets) -> Self:
        with stored_fields(assets.get("vectors.json", b""), "list of words", _FORMAT) as fields:
            splitter = WordSplitter.from_bytes(assets["splitter.json"])
            ngrams = fields["ngrams"] and NgramHasher(**fields["ngrams"])
            return cls(fields["words"], fields["dim"], splitter, ngrams)
