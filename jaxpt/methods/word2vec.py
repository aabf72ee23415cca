"""word2vec: word vectors that predict their neighbours, or are predicted by them.

    skip-gram:  minimise  Σ_t Σ_{0 < |j| ≤ r}  loss(w_t | v(w_{t+j}))
    CBOW:       minimise  Σ_t  loss(w_t | mean_{0 < |j| ≤ r} v(w_{t+j}))

over subsampled text, with r uniform in 1..window. With negative sampling,

    loss(w | h) = -log σ(u_w·h) - Σ_{k noise words n} log σ(-u_n·h)

Mikolov, Chen, Corrado and Dean (2013), Efficient Estimation of Word Representations in Vector
Space.
Mikolov, Sutskever, Chen, Corrado and Dean (2013), Distributed Representations of Words and Phrases
and their Compositionality.
"""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from jax.typing import ArrayLike

from jaxpt.method import Measures, State, Term, Update
from jaxpt.methods import word2vec_kernels as objectives
from jaxpt.methods.sparse import (
    MAX_STEPS,
    EmbeddingMethod,
    RowOptimizer,
    StepLoop,
    Tables,
    gather,
)
from jaxpt.methods.word2vec_kernels import (
    Predictor,
    Scored,
    Tiles,
    TileStream,
    has_pair,
    keep_probabilities,
)
from jaxpt.models import Model, WordVectors, require
from jaxpt.sharding import Weights
from jaxpt.utils.errors import UserError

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

    def steps_per_call(self, step: int) -> int:
        place = self.train.locate(step)
        tiles, width = self.train.shape
        scores = tiles * width * self.predictor.objective.rows_scored(width, self.train.words)
        left = int(self.train.steps[place.block]) - place.step
        return min(left, MAX_STEPS, math.ceil(SCORES_PER_CALL / scores))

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

    def dummy_step(self) -> tuple[Callable[[State, Any], State], Any]:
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


OBJECTIVES = ("negative_sampling", "hierarchical_softmax", "softmax")

INITIAL_SCALE = 1.0
EPOCHS = 5
FEWEST_WORDS = 10_000  # in a run of the default length: with fewer, vectors stay all alike

MAX_SCORES = 2**28  # in a step: a gigabyte for each array of them


def widened(table: ArrayLike) -> jax.Array:
    """A table with columns of zeros up to a multiple of 8, at which a CPU moves rows twice as fast.

    They stay zero, because each table's gradient is a sum of the other's rows.
    """
    return jnp.pad(table, ((0, 0), (0, -np.shape(table)[1] % 8)))


class Word2Vec(EmbeddingMethod):
    def fill_in(self, init: WordVectors | None) -> None:
        config, store = self.config, self.store()
        for key in self.sources(config):
            if not has_pair(self.store(key), self.vocabulary):
                raise UserError(
                    f"No line of {key} has two words of the vocabulary, and windows stop at the "
                    "end of a line. Give running text, with spaces between its words, or lower "
                    "data.min_count."
                )
        counts = self.counts_in(store)
        if config.data.subsample is None:
            # 1e-4 suits natural text. With few distinct words it would leave next to nothing.
            thresholds = (1e-4, 1e-3, 1e-2, 1e-1, 1.0)
            enough = (
                t for t in thresholds if keep_probabilities(counts, t) @ counts > counts.sum() / 3
            )
            config.data.subsample = next(enough)
        kept = keep_probabilities(counts, config.data.subsample) @ counts
        if config.train.steps is None and config.train.epochs is None:
            config.train.epochs = float(max(EPOCHS, math.ceil(FEWEST_WORDS / max(kept, 100))))
        # The full softmax scores the whole vocabulary for each word of a batch.
        largest = max(MAX_SCORES // self.objective.rows_scored(1, len(counts)), 32)
        if config.train.batch_size is None:
            usual = 2 ** max(round(math.log2(kept) / 2) - 2, 5)
            config.train.batch_size = min(usual, self.largest_usual_batch, largest)
        elif config.train.batch_size > largest:
            raise UserError(
                f"With this objective and {len(counts):,} words, a step of that size would not "
                f"fit in memory. Set train.batch_size={largest} or less."
            )

    @functools.cached_property
    def objective(self) -> objectives.Objective:
        model = self.config.model
        if model.objective == "negative_sampling":
            return objectives.NegativeSampling(
                model.negatives, model.shared_negatives, model.noise_power
            )
        if model.objective == "softmax":
            return objectives.Softmax()
        return objectives.HierarchicalSoftmax(model.nodes_per_word)

    def word_tables(self, rngs: nnx.Rngs) -> dict[str, jax.Array]:
        inputs = widened(self.random_table(rngs.params(), INITIAL_SCALE))
        return {"inputs": inputs, self.objective.table: jnp.zeros_like(inputs)}

    def build(self, rngs: nnx.Rngs) -> Tables:
        return Tables(self.row_multiple, **self.word_tables(rngs))

    @property
    def row_multiple(self) -> int:
        """The full softmax would give spare rows a share of the probability."""
        return 1 if self.config.model.objective == "softmax" else super().row_multiple

    def warm_start(self, init: Model) -> Mapping[str, Any]:
        weights = {"inputs": self.grown(require(init, WordVectors, "init").vectors, INITIAL_SCALE)}
        # The nodes of an earlier Huffman tree mean nothing in the tree of the new counts.
        if self.objective.table == "outputs" and "outputs" in init.weights():
            weights["outputs"] = self.grown(init.weights()["outputs"])
        return {name: np.array(widened(table)) for name, table in weights.items()}

    def publish(self, model: Tables) -> WordVectors:
        tables = {name: self.narrowed(table) for name, table in model.on_host().items()}
        return self.published(tables["inputs"], tables)

    def narrowed(self, table: ArrayLike) -> np.ndarray:
        """Undoes `widened`."""
        return np.array(np.asarray(table)[:, : self.config.model.dim])

    def update(self, mesh: Mesh) -> Update:
        return TileUpdate(*self.update_parts())

    def update_parts(
        self,
    ) -> tuple[Predictor, RowOptimizer, dict[str, Any], TileStream, TileStream | None]:
        """The arguments of a `TileUpdate`."""
        config, store = self.config, self.store()
        counts = self.counts_in(store)
        predictor = Predictor(config.model.architecture, config.model.window, self.objective)
        width = predictor.tile_width
        stream = functools.partial(
            TileStream,
            vocabulary=self.vocabulary,
            keep=keep_probabilities(counts, config.data.subsample),
            shape=(math.ceil(config.train.batch_size / width), width),
            draw=predictor.draw,
            seed=config.seed,
        )
        return (
            predictor,
            RowOptimizer.from_config(config),
            {"objective": self.objective.constants(counts)},
            stream(store),
            stream(self.store("data.valid")) if config.data.valid else None,
        )
