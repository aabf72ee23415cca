"""A corpus as word ids, over all of its distinct words, so that one store serves any vocabulary."""

import collections
import dataclasses
import functools
import itertools
import pathlib
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxpt.core.errors import UserError
from jaxpt.data.corpus import Chunk, Corpus
from jaxpt.data.store import StoreWriter, TokenStore, cached_store, expand, map_array, tokenise
from jaxpt.text.vocabulary import Vocabulary
from jaxpt.text.words import WordSplitter

WORDS = "words.txt"
_COUNTS = "counts.int64"


class WordStore(TokenStore):
    """A line is a sentence. A blank line, a record or a file ends a document."""

    @functools.cached_property
    def words(self) -> list[str]:
        """By store id."""
        return _read_words(self.folder)

    @property
    def counts(self) -> np.ndarray:
        return np.asarray(map_array(self.folder / _COUNTS))

    def vocabulary(self, min_count: int, max_words: int | None = None) -> Vocabulary:
        counts = self.counts
        kept = np.flatnonzero(counts >= max(min_count, 1))
        if not len(kept):
            raise UserError(
                f"The vocabulary is empty: no word occurs {min_count:,} times. The corpus has "
                f"{len(self):,} words, and the commonest occurs {counts.max():,} time(s). "
                "Give more text, or lower data.min_count."
            )
        return Vocabulary.by_count([self.words[i] for i in kept], counts[kept], max_words)

    def ids_in(self, vocabulary: Vocabulary) -> np.ndarray:
        """Each store id's id in the vocabulary, or -1."""
        ids = map(vocabulary.index.get, self.words, itertools.repeat(-1))
        return np.fromiter(ids, np.int32, len(self.words))


def word_store(corpus: Corpus, splitter: WordSplitter) -> WordStore:
    """The words that `splitter.split` gives for the corpus."""
    if splitter.phrases:
        from jaxpt.data.phrase_store import join_pairs  # which builds on this module

        earlier = dataclasses.replace(splitter, phrases=splitter.phrases[:-1])
        return join_pairs(word_store(corpus, earlier), splitter.phrases[-1])

    def build(folder: pathlib.Path) -> None:
        writer = WordWriter(folder)

        def save(shard: _Shard) -> None:
            tokens = writer.ids_of(shard.words)[shard.tokens]
            writer.append(tokens, shard.line_ends, shard.document_ends)

        tokenise(corpus, writer, functools.partial(_split, splitter), save)
        writer.finish()

    return WordStore(cached_store("words", corpus, splitter.to_bytes(), build))


class WordWriter(StoreWriter):
    """Also numbers the words, in the order in which it meets them."""

    def __init__(self, folder: pathlib.Path) -> None:
        super().__init__(folder, "int32", [WORDS])
        known = _read_words(folder)
        self._ids: dict[str, int] = collections.defaultdict(itertools.count(len(known)).__next__)
        self._ids.update(zip(known, itertools.count()))

    def ids_of(self, words: list[str]) -> np.ndarray:
        known = len(self._ids)
        ids = np.fromiter(map(self._ids.__getitem__, words), np.int32, len(words))
        new = dict.fromkeys(words[i] for i in np.flatnonzero(ids >= known))
        self.write(WORDS, "".join(f"{word}\n" for word in new).encode())
        return ids

    def finish(self) -> None:
        counts = np.zeros(len(self._ids), np.int64)
        for block in TokenStore(self.folder).blocks():
            counts += np.bincount(block, minlength=len(counts))
        (self.folder / _COUNTS).write_bytes(counts.data)  # `tofile` may overlook a full disk


def _read_words(folder: pathlib.Path) -> list[str]:
    return (folder / WORDS).read_bytes().decode().split("\n")[:-1]


class _Shard(NamedTuple):
    words: list[str]
    tokens: np.ndarray  # indices into `words`
    line_ends: np.ndarray
    document_ends: np.ndarray


def _split(splitter: WordSplitter, chunks: list[Chunk]) -> _Shard:
    """Arrow cuts the text at ASCII spaces, and the splitter sees each distinct piece once."""
    text = "".join(c.text + "\n\n" if c.ends_document else c.text for c in chunks)
    lines = pc.ascii_split_whitespace(pc.split_pattern(pa.array([text]), "\n").values)
    pieces = lines.values.dictionary_encode()
    words, indices, lengths = _words_of(splitter, pieces.dictionary)
    tokens, offsets = expand(pieces.indices.to_numpy(), indices, lengths)
    # The first line may have begun in the last shard, and the last goes on in the next.
    line_ends = offsets[lines.offsets.to_numpy()[1:-1]]
    return _Shard(words, tokens, line_ends, line_ends[1:][np.diff(line_ends) == 0])


def _words_of(splitter: WordSplitter, pieces: pa.Array) -> tuple[list[str], np.ndarray, np.ndarray]:
    """Words, the pieces' words end to end as indices into them, and how many each piece has."""
    is_plain = pc.ascii_is_alnum(pieces)  # one word under any rule, and most pieces are so
    plain = pieces.filter(is_plain)
    words = (pc.ascii_lower(plain) if splitter.lowercase else plain).to_pylist()
    others = list(map(splitter.split, pieces.filter(pc.invert(is_plain)).to_pylist()))
    words.extend(itertools.chain.from_iterable(others))

    is_other = ~is_plain.to_numpy(zero_copy_only=False)
    lengths = np.ones(len(pieces), np.int32)
    lengths[is_other] = np.fromiter(map(len, others), np.int32, len(others))
    indices = np.empty(len(words), np.int32)
    indices[np.argsort(np.repeat(is_other, lengths), kind="stable")] = np.arange(len(words))
    return words, indices, lengths
