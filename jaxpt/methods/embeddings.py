"""Word embeddings as a model and as an encoder: what word2vec, GloVe, fastText and files give.

`Vectors` is the encoder that a task builds and stores. `WordEmbeddings` and `SubwordVectors` are
the models. They look words up in NumPy arrays, which go to a device only when something needs that.
"""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import ArrayLike

from jaxpt.config import Config
from jaxpt.encoder import BaseEncoderMethod, Encoder, Packed, States, Text, Tokens, words_and_spans
from jaxpt.layers.basic import look_up, normal_param
from jaxpt.layers.mix import mean_pooled
from jaxpt.method import Assets, BaseMethod, Batch
from jaxpt.models import UnknownWord, WordVectors
from jaxpt.sharding import Frozen, to_host
from jaxpt.text.words import NgramHasher, WordSplitter
from jaxpt.utils.errors import UserError
from jaxpt.utils.files import PathLike, store_fields, stored_fields

VECTORS_FILE, SPLITTER_FILE = "vectors.json", "splitter.json"
_ORIGIN_FILE = "origin.json"  # in a saved model: what it knows beyond what an encoder needs
_FORMAT = 1
_WORDS_AT_ONCE = 1 << 15
_UNKNOWN = -1
_WORD = np.dtype([("row", np.int32), ("parts", object)])  # only an unknown word has parts


@dataclasses.dataclass(frozen=True, kw_only=True)
class VectorsConfig(Config):
    """The words and the sizes are assets, so there are no keys to add."""

    method: Any = "vectors"


class VectorTables(nnx.Module):
    def __init__(self, vectors: ArrayLike, ngrams: ArrayLike | None, dtype: str) -> None:
        self.vectors = nnx.Param(vectors, axes=("vocab", "embed"))
        # Millions of rows that few words reach: not worth an optimizer's state.
        self.ngrams = None if ngrams is None else Frozen(ngrams, axes=("vocab", None))
        self.dtype = dtype

    def __call__(self, batch: Batch) -> jax.Array:
        """Each word's vector, as (batch, positions, dim) in float32."""
        rows, positions = batch["rows"], batch["rows"].shape[1]
        if self.ngrams is None:
            parts = look_up(self.vectors[...], batch["parts"])
        else:
            parts = self.ngrams[...][batch["parts"]]
        by_word = jax.vmap(functools.partial(jax.ops.segment_sum, num_segments=positions))
        totals = by_word(parts, batch["owners"] - 1)
        counts = by_word(jnp.ones_like(batch["owners"]), batch["owners"] - 1)
        composed = totals / jnp.maximum(counts, 1)[..., None]
        return jnp.where(rows[..., None] > 0, look_up(self.vectors[...], rows - 1), composed)


class Vectors(BaseEncoderMethod):
    """Word vectors as an encoder with one layer: a word's state is its vector, in any context.

    A word outside the vocabulary is the mean of its parts: its n-grams in a fastText model, and
    otherwise the known words that the splitter cuts it into. With no parts it is zero. The pooled
    vector of a text is the mean u of its words, and that of a pair is [u; v; |u - v|; u ⊙ v].
    """

    config_class = VectorsConfig
    config: VectorsConfig
    contextual = False

    def __init__(self, config: VectorsConfig, assets: Assets) -> None:
        super().__init__(config, assets)
        with stored_fields(assets.get(VECTORS_FILE, b""), "list of words", _FORMAT) as fields:
            self.words: list[str] = fields["words"]
            self.dim: int = fields["dim"]
            self.ngrams = NgramHasher(**fields["ngrams"]) if fields["ngrams"] else None
            self.splitter = WordSplitter.from_bytes(assets[SPLITTER_FILE])

    @classmethod
    def from_assets(cls, assets: Assets, precision: str = "float32") -> Self:
        """The method whose two files are among these, as they are among CoVe's."""
        own = {name: assets[name] for name in (VECTORS_FILE, SPLITTER_FILE) if name in assets}
        return cls(VectorsConfig.of({"precision": precision}), own)

    def build(self, rngs: nnx.Rngs) -> VectorTables:
        vectors = normal_param(rngs, (len(self.words), self.dim), self.dim**-0.5, ())
        ngrams = jnp.zeros((self.ngrams.buckets, self.dim)) if self.ngrams else None
        return VectorTables(vectors.get_value(), ngrams, self.config.precision)

    def tokenize_texts(self, texts: Sequence[Text]) -> list[Tokens]:
        split = [words_and_spans(text, self.splitter) for text in texts]
        distinct = list({word for words, _ in split for word in words})
        table, places = self._look_up(distinct), {word: i for i, word in enumerate(distinct)}
        return [
            Tokens(table[[places[word] for word in words]], spans, np.arange(len(words)))
            for words, spans in split
        ]

    def known_words(self, texts: Sequence[Text]) -> np.ndarray:
        row = functools.cache(self._row)
        words = (word for text in texts for word in words_and_spans(text, self.splitter)[0])
        return np.fromiter((row(word) != _UNKNOWN for word in words), bool)

    def _look_up(self, words: Sequence[str]) -> np.ndarray:
        table = np.empty(len(words), _WORD)
        table["row"] = [self._row(word) for word in words]
        unknown = np.flatnonzero(table["row"] == _UNKNOWN).tolist()
        for index, parts in zip(unknown, self._parts([words[i] for i in unknown]), strict=False):
            table["parts"][index] = parts
        return table

    def _row(self, word: str) -> int:
        for spelling in self._spellings(word):
            if spelling in self._rows:
                return self._rows[spelling]
        return _UNKNOWN

    def _spellings(self, word: str) -> Iterator[str]:
        yield word
        if self.splitter.lowercase:
            yield self.splitter.fold(word)
        elif not self.ngrams:  # they make up for a difference in case
            # A file of vectors does not say whether it is lower-cased, or how.
            yield word.lower()
            yield self.splitter.fold(word)

    def _parts(self, words: Sequence[str]) -> list[np.ndarray]:
        if self.ngrams:
            buckets, offsets = self.ngrams.buckets_of([*map(self.splitter.cased, words)])
            return np.split(buckets, offsets[1:-1])
        rows = (np.array([*map(self._row, self.splitter.split(word))], np.int32) for word in words)
        return [found[found != _UNKNOWN] for found in rows]

    @functools.cached_property
    def _rows(self) -> dict[str, int]:
        if self.ngrams and not self.splitter.lowercase:
            return {word: row for row, word in enumerate(self.words)}
        return self.splitter.index(self.words)

    def pack_tokens(self, first: Tokens, second: Tokens | None = None) -> Packed:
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

    def encoder_states(self, network: VectorTables, batch: Batch, keys: jax.Array | None) -> States:
        states = network(batch)
        pooled = mean_pooled(states, batch["length"], batch.get("in_second"))
        states = states.astype(network.dtype)
        return States(states, states[None], pooled.astype(network.dtype))

    def publish(self, model: VectorTables) -> "WordEmbeddings":
        options: dict[str, Any] = {"splitter": self.splitter}
        if _ORIGIN_FILE in self.assets:
            with stored_fields(self.assets[_ORIGIN_FILE], "origin of vectors", _FORMAT) as fields:
                options |= fields
        options |= {"module": model, "method": self}
        vectors = to_host(model.vectors.get_value())
        if self.ngrams is None or model.ngrams is None:
            return WordEmbeddings(self.words, vectors, **options)
        ngram_rows = to_host(model.ngrams.get_value())
        return SubwordVectors(
            self.words, vectors, ngram_rows, self.ngrams, composed=True, **options
        )


def vector_assets(
    words: Sequence[str], dim: int, splitter: WordSplitter, ngrams: NgramHasher | None = None
) -> Assets:
    """The assets of `Vectors`."""
    hasher = ngrams and dataclasses.asdict(ngrams)
    fields = store_fields(_FORMAT, words=list(words), dim=dim, ngrams=hasher)
    return {VECTORS_FILE: fields, SPLITTER_FILE: splitter.to_bytes()}


class WordEmbeddings(WordVectors, Encoder):
    """Word vectors with their splitter, their words' counts and their training tables.

    Those that no method trained, such as a file's, get `Vectors` as their method on first use.
    """

    def __init__(
        self,
        words: Sequence[str],
        vectors: np.ndarray,
        *,
        splitter: WordSplitter | None = None,
        counts: np.ndarray | None = None,
        tables: Mapping[str, np.ndarray] | None = None,
        settings: Mapping[str, Any] | None = None,
        module: nnx.Module | None = None,
        method: BaseMethod | None = None,
    ) -> None:
        """`settings` are training arguments for a `.bin` to record, under fastText's names."""
        super().__init__(words, vectors)
        self.splitter = splitter
        self.counts = None if counts is None else np.asarray(counts, np.int64)
        self.settings = dict(settings or {})
        self._tables = dict(tables or {})
        if method is not None:
            self.module, self.method = module, method

    @staticmethod
    def of(vectors: WordVectors) -> "WordEmbeddings":
        """Any word vectors, such as a custom method's, as an encoder."""
        if isinstance(vectors, WordEmbeddings):
            return vectors
        return WordEmbeddings(vectors.words, vectors.vectors)

    @functools.cached_property
    def method(self) -> Any:
        origin = {"counts": None if self.counts is None else self.counts.tolist()}
        origin |= {} if self.splitter else {"splitter": None}
        stored = {_ORIGIN_FILE: store_fields(_FORMAT, settings=self.settings, **origin)}
        return Vectors(VectorsConfig(precision="float32"), {**self._encoder_assets(), **stored})

    def _default_module(self) -> VectorTables:
        return self._on_device

    def save(self, path: PathLike) -> None:
        # A file's tables may take gigabytes, so they are written from where they are.
        self.method.save(self._on_host() if self._module is None else self._module, path)

    def weights(self) -> dict[str, Any]:
        """The training tables, from which `init=` goes on. Vectors from a file have none."""
        self._refresh()
        return dict(self._tables)

    def as_encoder(self) -> tuple[Vectors, VectorTables]:
        return self._encoder, self._on_host()

    def _run(
        self, method: BaseEncoderMethod, network: nnx.Module, examples: Sequence[Packed], field: str
    ) -> Iterator[tuple[int, np.ndarray]]:
        # Tables on the host would be copied for every batch.
        return super()._run(method, self._on_device, examples, field)

    @functools.cached_property
    def _encoder(self) -> Vectors:
        return Vectors.from_assets(self._encoder_assets())

    def _encoder_assets(self) -> Assets:
        splitter = self.splitter or WordSplitter(lowercase=False).for_language_of(self.words)
        return vector_assets(self.words, self.dim, splitter, self._ngram_table()[0])

    def _on_host(self) -> VectorTables:
        self._refresh()
        return VectorTables(self._vectors, self._ngram_table()[1], "float32")

    @functools.cached_property
    def _on_device(self) -> VectorTables:
        return jax.device_put(self._on_host())

    def _ngram_table(self) -> tuple[NgramHasher | None, np.ndarray | None]:
        return None, None

    def _cased(self, word: str) -> str:
        return self.splitter.cased(word) if self.splitter else word

    def _row(self, word: str) -> int | None:
        row = super()._row(word)
        if row is None and self.splitter and self.splitter.lowercase:
            return self._folded_rows.get(self.splitter.fold(word))
        return row

    @functools.cached_property
    def _folded_rows(self) -> dict[str, int]:
        return self.splitter.index(self.words) if self.splitter else {}

    def _split(self, text: str) -> list[str]:
        return self.splitter.split(text) if self.splitter else super()._split(text)


class SubwordVectors(WordEmbeddings):
    """fastText's vectors: the mean of a word's own row and the rows of its n-grams.

    A word outside the vocabulary has no row of its own, and is the mean of its n-grams. With no
    n-grams either, it is zero.
    """

    def __init__(
        self,
        words: Sequence[str],
        word_rows: np.ndarray,
        ngram_rows: np.ndarray,
        ngrams: NgramHasher,
        *,
        composed: bool = False,
        **options: Any,
    ) -> None:
        """With `composed`, `word_rows` are the words' vectors, and not their own rows."""
        self.ngrams = ngrams
        self._ngram_rows = np.ascontiguousarray(ngram_rows, np.float32)
        vectors = rows = np.asarray(word_rows, np.float32)
        self._word_rows = None if composed else rows
        if self._ngram_rows.shape != (ngrams.buckets, rows.shape[1]):
            raise UserError(
                f"{ngrams.buckets:,} buckets of {rows.shape[1]} dimensions do not fit "
                f"n-gram rows of shape {self._ngram_rows.shape}."
            )
        if not composed:
            vectors = np.empty_like(rows)
            for part, total, number in self._ngram_sums(words):
                vectors[part] = (rows[part] + total) / (number + 1)
        super().__init__(words, vectors, **options)

    @property
    def ngram_rows(self) -> np.ndarray:
        """(buckets, dim)."""
        self._refresh()
        return self._ngram_rows

    @property
    def word_rows(self) -> np.ndarray:
        """(words, dim): each word's own row."""
        vectors = self.vectors
        if self._word_rows is None:
            self._word_rows = np.empty_like(vectors)
            for part, total, number in self._ngram_sums(self.words):
                self._word_rows[part] = vectors[part] * (number + 1) - total
        return self._word_rows

    def get(self, word: str) -> np.ndarray | None:
        if word in self:
            return super().get(word)
        total, number = sum_ngrams([self._cased(word)], self.ngram_rows, self.ngrams)
        return total[0] / max(number.item(), 1)

    def _direction(self, term: str | np.ndarray) -> np.ndarray:
        if isinstance(term, str) and term not in self and not self[term].any():
            raise UnknownWord(term, self.words)  # every word would be its nearest
        return super()._direction(term)

    def _ngram_sums(self, words: Sequence[str]) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
        for start in range(0, len(words), _WORDS_AT_ONCE):
            part = slice(start, start + _WORDS_AT_ONCE)
            yield part, *sum_ngrams(words[part], self._ngram_rows, self.ngrams)

    def _ngram_table(self) -> tuple[NgramHasher | None, np.ndarray | None]:
        return (self.ngrams, self._ngram_rows) if self.ngrams.buckets else (None, None)


def sum_ngrams(
    words: Sequence[str], ngram_rows: np.ndarray, ngrams: NgramHasher
) -> tuple[np.ndarray, np.ndarray]:
    """Per word, the sum of its n-grams' rows (words, dim) and their number (words, 1)."""
    ids, offsets = ngrams.buckets_of(words)
    return sum_rows(ngram_rows, ids, offsets), np.diff(offsets).astype(np.float32)[:, None]


def sum_rows(table: np.ndarray, ids: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """For each i, the sum of the table's rows `ids[offsets[i] : offsets[i + 1]]`."""
    from scipy.sparse import csr_array

    shape = (len(offsets) - 1, len(table))
    return csr_array((np.ones(len(ids), np.float32), ids, offsets), shape) @ table
