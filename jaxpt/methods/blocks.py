"""The update of word2vec, GloVe and fastText: many steps in one call, over a block of batches.

A block follows from the seed, the epoch and its number. Threads read the next blocks and send them
to the devices while those train on this one.
"""

import abc
import itertools
import math
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxpt.config import matmul_precision
from jaxpt.method import Measures, State, Term, Update
from jaxpt.methods.configs import EmbeddingConfig
from jaxpt.methods.sparse import RowOptimizer
from jaxpt.sharding import Weights, sharding, to_devices

MAX_STEPS = 4096  # in one call
BLOCKS_AHEAD = 6  # an accelerator gets through a block several times as fast as a thread reads one


class Place(NamedTuple):
    """Where a step is in the data."""

    epoch: int
    block: int
    step: int  # within the block


def block_order(blocks: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(blocks)


def locate(step: int, block_steps: np.ndarray, seed: int) -> Place:
    """Each epoch visits the blocks in a new order. No earlier step has to be replayed."""
    epoch, step = divmod(step, int(block_steps.sum()))
    order = block_order(len(block_steps), seed, epoch)
    ends = np.cumsum(block_steps[order])
    turn = int(np.searchsorted(ends, step, side="right"))
    block = int(order[turn])
    return Place(epoch, block, int(step - ends[turn] + block_steps[block]))


def replicated(arrays: Any, mesh: Mesh) -> Any:
    """A tree of the host's arrays, on every device of a mesh, or else on the default device."""
    if mesh.empty:
        return jax.device_put(arrays)
    return jax.tree.map(lambda array: to_devices(array, sharding(mesh)), arrays)


class Prefetcher:
    """Reads blocks before their turn. What a reading raises waits for that turn."""

    def __init__(self, read: Callable[[int, int], Any], blocks: int, seed: int, ahead: int) -> None:
        self._read, self._blocks, self._seed, self._ahead = read, blocks, seed, ahead
        self._threads = ThreadPoolExecutor(ahead, "jaxpt-prefetch")  # they end with this object
        self._pending: dict[tuple[int, int], Future[Any]] = {}

    def take(self, epoch: int, block: int) -> Any:
        """A block's arrays, on every device of the current mesh."""
        mesh = jax.sharding.get_mesh()
        turns = itertools.dropwhile((epoch, block).__ne__, self._turns(epoch))
        self._pending = {
            turn: self._pending.get(turn) or self._threads.submit(self._placed, turn, mesh)
            for turn in itertools.islice(turns, 1 + self._ahead)
        }
        return self._pending.pop((epoch, block)).result()

    def _turns(self, first_epoch: int) -> Iterator[tuple[int, int]]:
        for epoch in itertools.count(first_epoch):
            for block in block_order(self._blocks, self._seed, epoch).tolist():
                yield epoch, block

    def _placed(self, turn: tuple[int, int], mesh: Mesh) -> Any:
        return replicated(self._read(*turn), mesh)


class BlockUpdate(Update):
    """Puts a block of batches on the device, and loops over them there.

    The number of steps is a run-time argument, so every call runs the same program and the result
    does not depend on how steps are cut into calls.
    """

    def __init__(self, config: EmbeddingConfig, block_steps: np.ndarray) -> None:
        self.seed, self.block_steps = config.seed, block_steps
        self.steps_per_epoch = int(block_steps.sum())
        self.optimizer = RowOptimizer(config.optimizer.name, config.optimizer.initial_accumulator)
        self._step = jax.default_matmul_precision(matmul_precision(config))(self.step)
        self.loop = jax.jit(self.take_steps, donate_argnums=0)
        ahead = 1 if jax.default_backend() == "cpu" else BLOCKS_AHEAD
        self._prefetcher = Prefetcher(self.read_block, len(block_steps), self.seed, ahead)
        self._turn: tuple[int, int] | None = None
        self._data: Any = None

    @abc.abstractmethod
    def read_block(self, epoch: int, block: int) -> Any:
        """A block's arrays, on the host, of one shape in all blocks. Several threads call it."""

    def batches(self, block: Any) -> Any:
        """The data of a block's steps, which the devices make from its arrays."""
        return block

    @abc.abstractmethod
    def step(
        self, state: State, data: Any, index: jax.Array, learning_rate: jax.Array
    ) -> tuple[State, Term]:
        """One gradient step on a block's batch `index`, and the loss before it."""

    @abc.abstractmethod
    def tokens(self, place: Place, steps: int) -> float:
        """The words of the corpus that some steps stand for."""

    def init(self, weights: Weights) -> Any:
        return self.optimizer.init(weights)

    def tokens_per_step(self) -> float:
        blocks = enumerate(self.block_steps.tolist())
        return sum(self.tokens(Place(0, i, 0), n) for i, n in blocks if n) / self.steps_per_epoch

    def steps_for(self, epochs: float) -> int:
        return math.ceil(epochs * self.steps_per_epoch)

    def steps_per_call(self, step: int) -> int:
        place = locate(step, self.block_steps, self.seed)
        return min(int(self.block_steps[place.block]) - place.step, MAX_STEPS)

    def advance(
        self, state: State, step: int, learning_rates: np.ndarray
    ) -> tuple[State, Measures]:
        place, steps = locate(step, self.block_steps, self.seed), len(learning_rates)
        padded = np.zeros(MAX_STEPS, np.float32)
        padded[:steps] = learning_rates
        arguments = np.int32(place.step), np.int32(steps), padded
        if (turn := (place.epoch, place.block)) != self._turn:
            block = self._prefetcher.take(*turn)
            if self._turn is None and jax.sharding.get_mesh().size == 1:
                self._compile_side_by_side(state, block, arguments)
            self._turn, self._data = turn, self.batches(block)
        state, *sums = self.loop(state, self._data, *arguments)
        return state, Measures({"loss": Term(*sums)}, self.tokens(place, steps))

    def _compile_side_by_side(self, state: State, block: Any, arguments: tuple[Any, ...]) -> None:
        """On an accelerator, compiling `batches` and the loop takes longer than a short run."""
        mesh = jax.sharding.get_mesh()

        def make_batches() -> None:
            with jax.set_mesh(mesh):
                self.batches(block)

        shapes = jax.eval_shape(self.batches, block)
        data = jax.tree.map(lambda array: array.update(sharding=sharding(mesh)), shapes)
        with ThreadPoolExecutor(1) as thread:
            thread.submit(make_batches)
            self.loop.lower(state, data, *arguments).compile()

    def dummy_step(self) -> tuple[Callable[[State, Any], State], Any]:
        data = self.batches(self.read_block(0, 0)), np.int32(0), np.float32(0)
        return lambda state, data: self._step(state, *data)[0], data

    def take_steps(
        self, state: State, data: Any, first: jax.Array, steps: jax.Array, learning_rates: jax.Array
    ) -> tuple[State, jax.Array, jax.Array]:
        """Some of a block's steps, with the total and the count of each one's loss."""

        def body(i: jax.Array, carry: Any) -> Any:
            state, totals, counts = carry
            state, loss = self._step(state, data, first + i, learning_rates[i])
            return state, totals.at[i].set(loss.total), counts.at[i].set(loss.count)

        zeros = jnp.zeros(MAX_STEPS)
        return jax.lax.fori_loop(0, steps, body, (state, zeros, zeros))
