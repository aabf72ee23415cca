"""Character n-grams of words, hashed into buckets exactly as fastText does."""

import dataclasses
from collections.abc import Sequence

import numpy as np

_FNV_START = 2166136261
_FNV_PRIME = np.uint32(16777619)
_END_OF_LINE = "</s>"  # fastText's own token, which has no n-grams
_WORDS_AT_ONCE = 1 << 15


@dataclasses.dataclass(frozen=True)
class NgramHasher:
    """Hashes the runs of `min_length` to `max_length` characters in `<word>`."""

    min_length: int
    max_length: int
    buckets: int

    def buckets_of(self, words: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """(ids, offsets): the buckets of word i are `ids[offsets[i] : offsets[i + 1]]`.

        They come by start and then by length, and a bucket that is hit twice is listed twice.
        """
        ids = [np.zeros(0, np.int32)]
        counts = np.zeros(len(words) + 1, np.int64)
        if self.buckets and max(self.min_length, 1) <= self.max_length:
            for start in range(0, len(words), _WORDS_AT_ONCE):
                stop = start + _WORDS_AT_ONCE
                hashes, counts[start + 1 : stop + 1] = self._hashes(words[start:stop])
                ids.append((hashes % np.uint32(self.buckets)).astype(np.int32))
        return np.concatenate(ids), np.cumsum(counts)

    def _hashes(self, words: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """All the n-grams' 32-bit FNV-1a hashes, and how many each word has."""
        marked = [f"<{word}>".encode(errors="surrogateescape") for word in words]
        text = np.frombuffer(b"".join(marked), np.int8)
        signed = text.astype(np.uint32)  # the original extends each byte's sign
        first_bytes = np.flatnonzero(text.view(np.uint8) & 0xC0 != 0x80)
        widths = np.diff(first_bytes, append=len(text))

        word_ends = np.searchsorted(first_bytes, np.cumsum([len(word) for word in marked]))
        word_lengths = np.diff(word_ends, prepend=0)
        word_starts = word_ends - word_lengths
        room = np.repeat(word_ends, word_lengths) - np.arange(len(first_bytes))

        # Every character starts an n-gram, and all of them grow by one character at a time.
        lengths = np.arange(1, min(self.max_length, word_lengths.max()) + 1)
        hashes = np.empty((len(first_bytes), len(lengths)), np.uint32)
        running = np.full(len(first_bytes), _FNV_START, np.uint32)
        for length in lengths:
            growing, byte = np.flatnonzero(room >= length), 0
            while len(growing):
                added = growing + length - 1
                running[growing] = (
                    running[growing] ^ signed[first_bytes[added] + byte]
                ) * _FNV_PRIME
                byte += 1
                growing = growing[widths[added] > byte]
            hashes[:, length - 1] = running

        kept = (lengths >= self.min_length) & (lengths <= room[:, None])
        kept[word_starts, 0] = kept[word_ends - 1, 0] = False  # a lone < or >
        kept[np.repeat([word == _END_OF_LINE for word in words], word_lengths)] = False
        return hashes[kept], np.add.reduceat(kept.sum(axis=1), word_starts)
