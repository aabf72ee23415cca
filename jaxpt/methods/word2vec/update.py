"""Training steps: gather a batch's rows, score its tiles, and add the gradients back."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxpt.core.method import Measures, State, Term, Update
from jaxpt.core.weights import Weights
from jaxpt.methods.static.rows import RowOptimizer, gather
from jaxpt.methods.static.steps import MOST_STEPS, StepLoop
from jaxpt.methods.word2vec.objectives import Scored
from jaxpt.methods.word2vec.tiles import Tiles, TileStream
from jaxpt.methods.word2vec.windows import Predictor

SCORES_PER_CALL = 2**26  # a second or two on a CPU


class TileUpdate(Update):
    def __init__(
        self,
        predictor: Predictor,
        optimizer: RowOptimizer,
        constants: Any,
        train: TileStream,
        valid: TileStream | None,
    ) -> None:
        """`constants` maps names to the fixed arrays that steps need; "objective" is one."""
        self.predictor, self.optimizer = predictor, optimizer
        self.train, self.valid = train, valid
        self.constants = jax.device_put(constants)
        self.loop = StepLoop(self.step)
        self._losses = jax.jit(self._block_losses)
        self._batches: Callable[[int, int], Tiles] = functools.lru_cache(maxsize=1)(
            functools.partial(train.batches, constants=self.constants["objective"])
        )

    def steps_for(self, epochs: float) -> int:
        return math.ceil(epochs * self.train.steps_per_epoch)

    def init(self, weights: Weights) -> Any:
        return self.optimizer.init(weights)

    def reach(self, step: int) -> int:
        place = self.train.locate(step)
        tiles, width = self.train.shape
        scores = tiles * width * self.predictor.objective.rows_scored(width, self.train.words)
        left = int(self.train.steps[place.block]) - place.step
        return min(left, MOST_STEPS, math.ceil(SCORES_PER_CALL / scores))

    def advance(self, state: State, step: int, rates: np.ndarray) -> tuple[State, Measures]:
        place = self.train.locate(step)
        data = self.constants, self._batches(place.epoch, place.block)
        state, loss = self.loop(state, data, place.step, rates)
        return state, Measures({"loss": loss}, self.train.corpus_words(place, len(rates)))

    def validate(self, weights: Weights) -> dict[str, Term]:
        if self.valid is None:
            return {}
        sums = np.zeros(2)
        for block, steps in enumerate(self.valid.steps):
            batches = self.valid.batches(0, block, self.constants["objective"])
            sums += np.asarray(self._losses(weights, (self.constants, batches), np.int32(steps)))
        return {"loss": Term(*sums)}

    def stand_in_step(self) -> tuple[Callable[[State, Any], State], Any]:
        data = self.constants, self._batches(0, 0)
        return lambda state, data: self.step(state, *data)[0], (data, np.int32(0), np.float32(0))

    def inputs(self, weights: Weights, constants: Any, words: jax.Array) -> jax.Array:
        """The input vectors of some words."""
        return gather(weights["inputs"], words)

    def score(
        self, weights: Weights, data: Any, index: jax.Array
    ) -> tuple[jax.Array, Scored, jax.Array]:
        """A batch's words, their loss with its gradients, and the number of predictions."""
        constants, batches = data
        tiles = jax.tree.map(lambda array: array[index], batches).spread(self.train.words)
        table = weights[self.predictor.objective.table]
        inputs = self.inputs(weights, constants, tiles.words)
        return tiles.words, *self.predictor.score(inputs, table, constants["objective"], tiles)

    def descend(
        self, state: State, constants: Any, words: jax.Array, scored: Scored, rate: jax.Array
    ) -> State:
        gradients = {
            "inputs": (words, scored.d_hidden),
            self.predictor.objective.table: (scored.ids, scored.d_rows),
        }
        return State(*self.optimizer.apply(*state, gradients, rate))

    def step(
        self, state: State, data: Any, index: jax.Array, rate: jax.Array
    ) -> tuple[State, jax.Array, jax.Array]:
        words, scored, count = self.score(state.weights, data, index)
        return self.descend(state, data[0], words, scored, rate), scored.loss, count

    def _block_losses(self, weights: Weights, data: Any, steps: jax.Array) -> tuple[Any, Any]:
        def add(index: jax.Array, sums: Any) -> Any:
            _, scored, count = self.score(weights, data, index)
            return sums[0] + scored.loss, sums[1] + count

        return jax.lax.fori_loop(0, steps, add, (0.0, 0.0))
