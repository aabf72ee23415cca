"""Two ways to train a word's n-grams: with every step, or from time to time."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxpt.core.method import Measures, State
from jaxpt.core.weights import Weights
from jaxpt.methods.fasttext.ngram_rows import VocabularyNgrams, share_movement
from jaxpt.methods.static.rows import gather
from jaxpt.methods.word2vec.objectives import Scored
from jaxpt.methods.word2vec.update import TileUpdate

SHARINGS_PER_EPOCH = 4  # at the least
MOST_USES_BETWEEN_SHARINGS = 64  # of the average word


class DeferredUpdate(TileUpdate):
    """Trains whole word vectors as word2vec does, and now and then passes their movement on."""

    def __init__(self, ngrams: VocabularyNgrams, *parts: Any) -> None:
        super().__init__(*parts)
        self._links = jax.device_put((ngrams.links(), ngrams.sizes))
        self._share = jax.jit(share_movement, donate_argnums=0)
        tiles, width = self.train.shape
        longest = MOST_USES_BETWEEN_SHARINGS * self.train.words // (tiles * width)
        self._period = max(min(self.train.steps_per_epoch // SHARINGS_PER_EPOCH, longest), 1)

    def reach(self, step: int) -> int:
        return min(super().reach(step), self._period - step % self._period)

    def advance(self, state: State, step: int, rates: np.ndarray) -> tuple[State, Measures]:
        state, measures = super().advance(state, step, rates)
        if (step + len(rates)) % self._period == 0:
            state = state._replace(weights=self._share(state.weights, *self._links))
        return state, measures


class ExactUpdate(TileUpdate):
    """Composes each word of a batch from its rows, and gives each row the word's gradient."""

    def __init__(self, ngrams: VocabularyNgrams, *parts: Any) -> None:
        super().__init__(*parts)
        # One more word, without n-grams, stands for padding.
        offsets = np.append(ngrams.offsets, ngrams.offsets[-1]).astype(np.int32)
        self.constants["ngrams"] = jax.device_put((np.append(ngrams.rows, np.int32(0)), offsets))
        self._padding = np.iinfo(np.int32).max  # past the table's spare rows too

    def _lengths(self, constants: Any, words: jax.Array) -> jax.Array:
        _, offsets = constants["ngrams"]
        return offsets[words + 1] - offsets[words]

    def _nth_rows(self, constants: Any, words: jax.Array, n: jax.Array) -> jax.Array:
        """The row of each word's n-th n-gram, or padding."""
        rows, offsets = constants["ngrams"]
        found = rows.at[offsets[words] + n].get(mode="clip")
        return jnp.where(n < self._lengths(constants, words), found, self._padding)

    def inputs(self, weights: Weights, constants: Any, words: jax.Array) -> jax.Array:
        def add(n: jax.Array, total: jax.Array) -> jax.Array:
            rows = self._nth_rows(constants, words, n)
            return total + gather(weights["ngrams"], rows) * (rows < self._padding)[..., None]

        lengths = self._lengths(constants, words)
        total = jax.lax.fori_loop(0, lengths.max(), add, gather(weights["inputs"], words))
        return total / (lengths + 1)[..., None]

    def descend(
        self, state: State, constants: Any, words: jax.Array, scored: Scored, rate: jax.Array
    ) -> State:
        def move(n: jax.Array, state: State) -> State:
            gradients = {"ngrams": (self._nth_rows(constants, words, n), scored.d_hidden)}
            return State(*self.optimizer.apply(*state, gradients, rate))

        state = super().descend(state, constants, words, scored, rate)
        return jax.lax.fori_loop(0, self._lengths(constants, words).max(), move, state)
