"""A corpus as BPE ids: newlines are kept, and the end-of-text token follows each document."""

import functools
import itertools
import pathlib
import re

import numpy as np
import pyarrow as pa

from jaxpt.data.corpus import Chunk, Corpus
from jaxpt.data.store import StoreWriter, TokenStore, cached_store, expand, tokenise
from jaxpt.text.bpe import Bpe

_BLANK_LINES = re.compile(r"\n(?:[ \t]*\n)+")
_END = b"\xff"  # stands for the end of a document, as it is no part of UTF-8
_BATCH_PIECES = 4096

# The last byte of every kind of white space is among these.
_MAY_END_SPACE = np.zeros(256, bool)
_MAY_END_SPACE[[*range(0x21), *range(0x80, 0x8B), 0x9F, 0xA0, 0xA8, 0xA9, 0xAF]] = True


def subword_store(
    corpus: Corpus, tokenizer: Bpe, *, blank_lines_end_documents: bool = False
) -> TokenStore:
    """With `blank_lines_end_documents`, the end of text takes the place of blank lines."""

    def build(folder: pathlib.Path) -> None:
        writer = StoreWriter(folder, "uint16" if tokenizer.vocab_size <= 1 << 16 else "int32")
        ids = range(tokenizer.vocab_size)
        ends_line = np.array(["\n" in tokenizer.decode([i]) for i in ids])
        ends_line[tokenizer.end_of_text] = True

        def save(tokens: np.ndarray) -> None:
            # A document that is empty, such as the one after a file's last blank line, is dropped.
            is_end = tokens == tokenizer.end_of_text
            tokens = tokens[~(is_end & np.append(writer.is_between_documents, is_end[:-1]))]
            document_ends = np.flatnonzero(tokens == tokenizer.end_of_text) + 1
            writer.append(tokens, np.flatnonzero(ends_line[tokens]) + 1, document_ends)

        tokenise(
            corpus, writer, functools.partial(_encode, tokenizer, blank_lines_end_documents), save
        )

    recipe = tokenizer.to_bytes() + bytes([blank_lines_end_documents])
    return TokenStore(cached_store("subwords", corpus, recipe, build))


def _encode(tokenizer: Bpe, blank_lines_end_documents: bool, chunks: list[Chunk]) -> np.ndarray:
    parts = []
    for chunk in chunks:
        texts = _BLANK_LINES.split(chunk.text) if blank_lines_end_documents else [chunk.text]
        parts.append((b"\n" + _END).join(text.encode() for text in texts))
        parts.append(_END * chunk.ends_document)
    pieces = _pieces(b"".join(parts)).dictionary_encode()

    distinct = pieces.dictionary.to_pylist()
    encoded: list[list[int]] = []
    for start in range(0, len(distinct), _BATCH_PIECES):
        batch = distinct[start : start + _BATCH_PIECES]
        encoded += tokenizer.encode_batch([piece.decode(errors="ignore") for piece in batch])
    if _END in distinct:
        encoded[distinct.index(_END)] = [tokenizer.end_of_text]
    tokens = np.fromiter(itertools.chain.from_iterable(encoded), np.int32)
    return expand(pieces.indices.to_numpy(), tokens, np.fromiter(map(len, encoded), np.int32))[0]


def _pieces(text: bytes) -> pa.Array:
    """The text cut around each `_END`, and before white space that follows something visible."""
    codes = np.frombuffer(text, np.uint8)
    before, after = codes[:-1], codes[1:]
    is_cut = ((after == ord(" ")) | (after == ord("\n"))) & ~_MAY_END_SPACE[before]
    is_cut |= (before == _END[0]) | (after == _END[0])
    offsets = np.concatenate([[0], np.flatnonzero(is_cut) + 1, [len(text)]]).astype(np.int32)
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(text)]
    return pa.Array.from_buffers(pa.binary(), len(offsets) - 1, buffers)
