"""Documents that resemble an earlier one, by MinHash (Broder, 1997).

Resemblance is the Jaccard index of two documents' sets of word 5-grams. The least hash of a set
equals that of another with just this probability, so 128 of them estimate it to about 0.04.
"""

import zlib
from collections.abc import Sequence

import numpy as np

HASHES = 128
_SHINGLE = 5
# Two documents are compared if a band of hashes is equal: at a resemblance of 0.6, 99 times in 100.
_BAND = 4
_AT_ONCE = 4096

_FACTORS, _OFFSETS = np.random.default_rng(0).integers(2**64, size=(2, HASHES), dtype=np.uint64) | 1


def signature(words: Sequence[str]) -> np.ndarray:
    codes = np.fromiter((zlib.crc32(word.encode()) for word in words), np.uint64, len(words))
    width = min(_SHINGLE, len(words))
    shingles = np.lib.stride_tricks.sliding_window_view(codes, width) @ _FACTORS[:width]
    least = [
        (shingles[start : start + _AT_ONCE, None] * _FACTORS + _OFFSETS).min(axis=0)
        for start in range(0, len(shingles), _AT_ONCE)
    ]
    return (np.min(least, axis=0) >> 32).astype(np.uint32)


def first_equals(keys: np.ndarray) -> np.ndarray:
    """For each key, the index at which it first occurs."""
    _, firsts, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return firsts[inverse]


def resembled(signatures: np.ndarray, least: float) -> np.ndarray:
    """For each document, an earlier one that stays and resembles it, or else itself."""
    everyone = np.arange(len(signatures))
    pairs = np.zeros((0, 2), np.int64)  # later, earlier
    for band in range(0, HASHES, _BAND):
        firsts = first_equals(signatures[:, band : band + _BAND] @ _FACTORS[:_BAND])
        found = np.stack([everyone, firsts], axis=1)[firsts != everyone]
        pairs = np.unique(np.concatenate([pairs, found]), axis=0)
    originals = everyone.copy()
    for later, earlier in pairs:
        original = originals[earlier]
        if (
            originals[later] == later
            and np.mean(signatures[later] == signatures[original]) >= least
        ):
            originals[later] = original
    return originals
