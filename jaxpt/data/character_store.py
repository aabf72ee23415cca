"""A corpus as character ids. Newlines are kept, and every document ends with one."""

import pathlib
import zlib

import numpy as np

from jaxpt.data.corpus import Chunk, Corpus
from jaxpt.data.store import StoreWriter, TokenStore, cached_store, tokenise
from jaxpt.text.characters import Alphabet
from jaxpt.text.words import WordSplitter

_SPLITTER = WordSplitter("split", lowercase=False)


def character_store(
    corpus: Corpus, alphabet: Alphabet, *, spaced_share: float = 0.0, recased_share: float = 0.0
) -> TokenStore:
    """Some lines may be varied, chosen by a hash of their text.

    In `spaced_share` of them, spaces set punctuation apart. Of `recased_share`, half are put in
    lower case and half in upper case.
    """

    def vary(line: str) -> str:
        spacing, casing = (part / 2**16 for part in divmod(zlib.crc32(line.encode()), 2**16))
        if spacing < spaced_share:
            # A chunk that opens within a line opens with a space.
            line = " " * line[:1].isspace() + " ".join(_SPLITTER.split(line))
        if casing < recased_share:
            return line.lower() if casing < recased_share / 2 else line.upper()
        return line

    def encode(chunks: list[Chunk]) -> tuple[np.ndarray, np.ndarray]:
        encoded = []
        for text, ends_document, _ in chunks:
            text += "\n" * (ends_document and not text.endswith("\n"))
            encoded.append(alphabet.encode("\n".join(map(vary, text.split("\n")))))
        ends = np.cumsum([len(ids) for ids in encoded])
        return np.concatenate(encoded), ends[[chunk.ends_document for chunk in chunks]]

    def build(folder: pathlib.Path) -> None:
        writer = StoreWriter(folder, np.min_scalar_type(len(alphabet) - 1).name)
        (newline,) = alphabet.encode("\n")

        def save(shard: tuple[np.ndarray, np.ndarray]) -> None:
            ids, document_ends = shard
            writer.append(ids, np.flatnonzero(ids == newline) + 1, document_ends)

        tokenise(corpus, writer, encode, save)

    recipe = alphabet.to_bytes() + f"{float(spaced_share)} {float(recased_share)}".encode()
    return TokenStore(cached_store("characters", corpus, recipe, build))
