"""A corpus as WordPiece ids. A line is a sentence; a blank line, record or file ends a document."""

import functools
import itertools
import pathlib

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxpt.data.corpus import Chunk, Corpus
from jaxpt.data.store import StoreWriter, TokenStore, cached_store, expand, tokenise
from jaxpt.text.wordpiece import WordPiece

_BATCH_RUNS = 4096


def wordpiece_store(corpus: Corpus, tokenizer: WordPiece) -> TokenStore:
    def build(folder: pathlib.Path) -> None:
        writer = StoreWriter(folder, "uint16" if tokenizer.vocab_size <= 1 << 16 else "int32")
        tokenise(corpus, writer, functools.partial(_encode, tokenizer), lambda s: writer.append(*s))

    return TokenStore(cached_store("wordpieces", corpus, tokenizer.to_bytes(), build))


def _encode(tokenizer: WordPiece, chunks: list[Chunk]) -> tuple[np.ndarray, ...]:
    """Tokens, line ends and document ends. Each distinct run between spaces is encoded once."""
    text = "".join(c.text + "\n\n" if c.ends_document else c.text for c in chunks)
    lines = pc.split_pattern(pc.split_pattern(pa.array([text]), "\n").values, " ")
    runs = lines.values.dictionary_encode()
    distinct = runs.dictionary.to_pylist()
    encoded: list[list[int]] = []
    for start in range(0, len(distinct), _BATCH_RUNS):
        encoded += tokenizer.encode_batch(distinct[start : start + _BATCH_RUNS])
    tokens, offsets = expand(
        runs.indices.to_numpy(),
        np.fromiter(itertools.chain.from_iterable(encoded), np.int32),
        np.fromiter(map(len, encoded), np.int32),
    )
    # The first line may have begun in the last shard, and the last goes on in the next.
    line_ends = offsets[lines.offsets.to_numpy()[1:-1]]
    return tokens, line_ends, line_ends[1:][np.diff(line_ends) == 0]
