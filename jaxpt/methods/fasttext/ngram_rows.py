"""The n-grams of a vocabulary, and the two sparse products between word rows and n-gram rows."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxpt.core.weights import Weights
from jaxpt.text.ngrams import NgramHasher

_ROWS_AT_ONCE = 1024
_LINKS_AT_ONCE = 4096


class Links(NamedTuple):
    """Every (word, n-gram row) pair, in chunks that each hold all the pairs of some rows.

    Chunks are padded with ids past the tables' ends.
    """

    rows: np.ndarray  # (chunks, rows)
    words: np.ndarray  # (chunks, links)
    places: np.ndarray  # (chunks, links): which of the chunk's rows


class VocabularyNgrams:
    """Only the buckets that some word uses get a row, which is a fraction of them."""

    def __init__(self, words: list[str], hasher: NgramHasher) -> None:
        ids, self.offsets = hasher.buckets_of(words)
        used = np.bincount(ids, minlength=1) > 0
        used[0] |= not len(ids)  # a table cannot be empty
        self.buckets = np.flatnonzero(used)  # by row
        self.rows = (np.cumsum(used, dtype=np.int32) - 1)[ids]  # word after word
        # The number of rows that each word is the mean of, with its own.
        self.sizes = (np.diff(self.offsets) + 1).astype(np.float32)[:, None]

    def sums(self, table: np.ndarray) -> np.ndarray:
        """Per word, the sum of its n-grams' rows."""
        from scipy.sparse import csr_array

        ones = np.ones(len(self.rows), np.float32)
        return csr_array((ones, self.rows, self.offsets), (len(self.sizes), len(table))) @ table

    def links(self) -> Links:
        order = np.argsort(self.rows, kind="stable")
        words = np.repeat(np.arange(len(self.sizes)), np.diff(self.offsets))[order]
        rows = self.rows[order]
        starts = np.searchsorted(rows, np.arange(len(self.buckets) + 1))
        room = max(_LINKS_AT_ONCE, np.diff(starts).max())
        most_rows = room * _ROWS_AT_ONCE // _LINKS_AT_ONCE

        def padded(ids: np.ndarray, size: int, padding: int) -> np.ndarray:
            return np.pad(ids, (0, size - len(ids)), constant_values=padding).astype(np.int32)

        chunks, first = [], 0
        while first < len(self.buckets):
            fitting = int(np.searchsorted(starts, starts[first] + room, side="right")) - 1
            stop = min(fitting, first + most_rows)
            part = slice(starts[first], starts[stop])
            chunks.append(
                Links(
                    padded(np.arange(first, stop), most_rows, len(self.buckets)),
                    padded(words[part], room, len(self.sizes)),
                    padded(rows[part] - first, room, most_rows),
                )
            )
            first = stop
        return Links(*map(np.stack, zip(*chunks, strict=True)))


def share_movement(weights: Weights, links: Links, sizes: jax.Array) -> Weights:
    """Passes the movement of whole word vectors since `anchors` on to their n-grams.

    In fastText each of a word's rows moves as far as the word does. But the words of a common
    n-gram have here all made the same correction, unaware of each other, and their sum would
    overshoot. So a row's step is divided by sqrt(1 + its accumulated mean squared movement).
    """
    moved = weights["inputs"] - weights["anchors"]

    def share(tables: tuple[jax.Array, ...], chunk: Links) -> tuple[tuple[jax.Array, ...], None]:
        ngrams, travel, received = tables
        steps = jnp.zeros((len(chunk.rows), moved.shape[1]))
        steps = steps.at[chunk.places].add(moved.at[chunk.words].get(mode="clip"), mode="drop")
        travel = travel.at[chunk.rows].add(jnp.mean(steps * steps, axis=1), mode="drop")
        steps *= jax.lax.rsqrt(1 + travel.at[chunk.rows].get(mode="clip"))[:, None]
        ngrams = ngrams.at[chunk.rows].add(steps, mode="drop")
        returned = steps.at[chunk.places].get(mode="clip")
        return (ngrams, travel, received.at[chunk.words].add(returned, mode="drop")), None

    tables: tuple[jax.Array, ...] = weights["ngrams"], weights["travel"], moved
    (ngrams, travel, received), _ = jax.lax.scan(share, tables, links)
    if spare := len(received) - len(
        sizes
    ):  # rows that make a sharded table divide stay as they are
        sizes = jnp.pad(sizes, ((0, spare), (0, 0)), constant_values=jnp.inf)
    inputs = weights["anchors"] + received / sizes
    return weights | {"inputs": inputs, "anchors": inputs, "ngrams": ngrams, "travel": travel}
