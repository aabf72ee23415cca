"""word2vec's batches: tiles, which are short runs of consecutive words that survived subsampling.

The host only reads a block of the corpus. The device subsamples it, cuts and shuffles its tiles,
and draws their noise words.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxpt.data.store import map_in_threads
from jaxpt.data.word_store import WordStore
from jaxpt.layers.basic import scramble
from jaxpt.methods.blocks import Place
from jaxpt.sharding import constrain, current_shard_count
from jaxpt.text.words import Vocabulary

BLOCK_WORDS = 2**22
_PROBED_WORDS = 2**19
_SPARE = 1.02  # of an average block's words: most blocks of natural text keep no more


def random_bits(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """32 bits per element: two rounds of MurmurHash3's mixer on its index, keyed by two uint32s.

    Every word of the corpus needs a draw, and on a CPU `jax.random` would take a tenth of a run.
    """
    bits = jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape)
    for part in key:
        bits = scramble(bits ^ part)
    return bits


def uniform(bits: jax.Array) -> jax.Array:
    """Random bits as numbers in [0, 1)."""
    return (bits >> 8).astype(jnp.int32) * 2.0**-24


class Tiles(NamedTuple):
    """One batch, or with a first axis of steps, the batches of a block."""

    words: jax.Array  # (tiles, width); padding is the size of the vocabulary
    lines: jax.Array  # (tiles, width): from 1; padding has negative ones, all different
    draws: Any  # (tiles, ...): the predictor's random choices

    def spread(self, padding: int) -> "Tiles":
        """A batch cut across the current mesh, with empty tiles to make the parts equal."""
        spare = -len(self.words) % current_shard_count("batch")

        def filled(array: jax.Array, empty: Any) -> jax.Array:
            extra = jnp.full((spare, *array.shape[1:]), empty, array.dtype)
            return constrain(jnp.concatenate([array, extra]), "batch")

        return Tiles(
            filled(self.words, padding),
            filled(self.lines, _no_lines(self.lines.shape[1])),
            jax.tree.map(lambda draws: filled(draws, padding), self.draws),
        )


def _no_lines(width: int) -> jax.Array:
    return -1 - jnp.arange(width)


def keep_probabilities(counts: np.ndarray, threshold: float) -> np.ndarray:
    """sqrt(t/f) + t/f for a word of frequency f, as in word2vec's code. t = 0 keeps all."""
    if threshold == 0:
        return np.ones(len(counts))
    ratio = threshold * counts.sum() / np.maximum(counts, 1)
    return np.minimum(np.sqrt(ratio) + ratio, 1)


def has_pair(store: WordStore, vocabulary: Vocabulary) -> bool:
    """Whether some line has two words of the vocabulary, and so gives anything to predict."""
    known = store.ids_in(vocabulary) >= 0
    for start in range(0, len(store), _PROBED_WORDS // 2):
        stop = start + _PROBED_WORDS
        if (np.diff(store.lines_in(start, stop)[known[store.read(start, stop)]]) == 0).any():
            return True
    return False


class Block(NamedTuple):
    """A stretch of the corpus, and an epoch's random choices for it."""

    stored: np.ndarray  # (words,): ids in the store
    lines: np.ndarray  # (words,): from 0, and -1 for padding
    order: np.ndarray  # (steps, tiles): which tiles each batch takes
    shift: np.int32  # of the tiles' edges
    key: np.ndarray  # (2, 2): for subsampling, and for the draws
    thinning: np.float32  # below 1 if the block would keep more words than its steps hold


class TileStream:
    """A corpus in equal blocks, each of which is subsampled, tiled and shuffled on the device.

    A block's number of steps follows from the number of words that it is expected to keep.
    """

    def __init__(
        self,
        store: WordStore,
        vocabulary: Vocabulary,
        keep: np.ndarray,
        shape: tuple[int, int],
        draw: Callable[[Any, jax.Array, tuple[int, int]], Any],
        seed: int,
        counts: np.ndarray | None = None,
    ) -> None:
        """`keep` is the chance that each word of the vocabulary survives subsampling.

        A batch has `shape` (tiles, width). `draw(constants, key, (steps, tiles))` makes its draws.
        With the words' `counts`, all blocks get the steps of an average one, so none is read yet.
        """
        self._store, self._seed, self.shape = store, seed, shape
        self.blocks = math.ceil(len(store) / BLOCK_WORDS)
        self._block_words = math.ceil(len(store) / self.blocks)
        self.words = len(vocabulary)
        word_ids = store.ids_in(vocabulary)
        keep_stored = np.where(word_ids >= 0, keep[word_ids], 0).astype(np.float32)
        self._keep = None if counts is None else keep_stored
        if counts is None:
            steps_for = functools.partial(self._steps_for, keep_stored)
            self.steps = np.array(list(map_in_threads(steps_for, range(self.blocks))))
        else:
            self._mean = _SPARE * float(keep @ counts) / self.blocks
            self.steps = np.full(self.blocks, self._steps_holding(self._mean, self._mean))
        self._lookup = jnp.asarray(word_ids), jnp.asarray(keep_stored)
        self._cut = jax.jit(functools.partial(_cut, shape[1], self.words, draw))

    def _bounds(self, block: int) -> tuple[int, int]:
        words = len(self._store)
        return words * block // self.blocks, words * (block + 1) // self.blocks

    def _read(self, block: int) -> np.ndarray:
        return self._store.read(*self._bounds(block))

    def _steps_for(self, keep_stored: np.ndarray, block: int) -> int:
        keep = keep_stored[self._read(block)]
        mean, variance = keep.sum(dtype=np.float64), (keep * (1 - keep)).sum(dtype=np.float64)
        return self._steps_holding(mean, variance)

    def _steps_holding(self, mean: Any, variance: Any) -> int:
        """Enough steps for an unusually large sample, and for the shift of the tiles' edges."""
        tiles, width = self.shape
        return math.ceil((mean + 4 * math.sqrt(variance) + width - 1) / (tiles * width))

    def corpus_words(self, place: Place, steps: int) -> int:
        """The words, before subsampling, that some steps of a block stand for."""
        start, stop = self._bounds(place.block)
        words, parts = stop - start, int(self.steps[place.block])
        return words * (place.step + steps) // parts - words * place.step // parts

    def read(self, epoch: int, block: int) -> Block:
        """All blocks give arrays of one shape, padded with unused words and steps."""
        start, stop = self._bounds(block)
        stored = np.zeros(self._block_words, np.int32)
        stored[: stop - start] = self._read(block)
        # `lines_in` would hold the interpreter's lock, which the training thread needs.
        lines = np.zeros(self._block_words + 1, np.int32)
        lines[self._store.ends_in(start, stop)[0]] = 1
        lines = np.cumsum(lines[:-1], dtype=np.int32)
        lines[stop - start :] = -1

        random = np.random.default_rng([self._seed, epoch, block + 1])
        steps, tiles = self.steps[block], self.shape[0]
        order = np.zeros((self.steps.max(), tiles), np.int32)
        order[:steps] = random.permutation(steps * tiles).reshape(steps, tiles)
        shift = np.int32(random.integers(self.shape[1]))
        key = random.integers(2**32, size=(2, 2), dtype=np.uint32)
        thinning = 1.0
        if self._keep is not None:
            kept = self._keep[stored[: stop - start]].sum(dtype=np.float64)
            thinning = self._mean / max(kept, self._mean)
        return Block(stored, lines, order, shift, key, np.float32(thinning))

    def batches(self, block: Block, constants: Any) -> Tiles:
        return self._cut(*self._lookup, constants, *block)


def _cut(
    width: int,
    padding: int,
    draw: Callable[[Any, jax.Array, tuple[int, int]], Any],
    word_ids: jax.Array,
    keep: jax.Array,
    constants: Any,
    stored: jax.Array,
    lines: jax.Array,
    order: jax.Array,
    shift: jax.Array,
    key: jax.Array,
    thinning: jax.Array,
) -> Tiles:
    """Subsamples a block, packs what is left into tiles, and puts those in `order`."""
    kept = (uniform(random_bits(key[0], stored.shape)) < keep[stored] * thinning) & (lines >= 0)
    ends = shift + jnp.cumsum(kept, dtype=jnp.int32)
    room = order.size * width
    places = jnp.where(kept, ends - 1, room)
    packed = jnp.full(room, len(stored)).at[places].set(jnp.arange(len(stored)), mode="drop")
    # A block has a few more tiles than it fills. No step is left with empty ones alone.
    order = order.at[:, 0].set(order[:, 0] % jnp.maximum(-(-ends[-1] // width), 1))
    sources = packed.reshape(-1, width)
    filled = sources < len(stored)
    # The barrier has the block read from start to end, before its tiles are shuffled.
    words, lines = jax.lax.optimization_barrier(
        (
            jnp.where(filled, word_ids[stored[sources]], padding),
            jnp.where(filled, lines[sources] + 1, _no_lines(width)),
        )
    )
    draws = draw(constants, key[1], (order.shape[0], order.shape[1]))
    return Tiles(words[order], lines[order], draws)
