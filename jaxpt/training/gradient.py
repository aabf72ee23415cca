"""The default update: the gradient of a method's loss, through an optax chain."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh
from ml_collections import ConfigDict

from jaxpt.core.errors import UserError, require_choice
from jaxpt.core.mesh import shard_count, sharding
from jaxpt.core.method import Batch, Context, Measures, Method, State, Term, Update
from jaxpt.core.progress import notice
from jaxpt.core.weights import Blueprint, Carry, Frozen, Weights, weights_of
from jaxpt.training import micro_batches
from jaxpt.training.optimizers import OPTIMIZERS, make_optimizer, optimizer_numbers

Terms = dict[str, Term]


class _Loss:
    """A method's loss over a global batch, taken one micro-batch at a time."""

    def __init__(self, method: Method) -> None:
        self._method = method
        self._blueprint = Blueprint(method.build)
        self.parameters = self._blueprint.names(nnx.Param)
        self.carried = self._blueprint.names(Carry)
        constant = {*self.parameters, *self._blueprint.names(Frozen), *self.carried}
        self._running = [name for name in self._blueprint.names() if name not in constant]

    def _forward(self, weights: Weights, batch: Batch, context: Context) -> tuple[Terms, Weights]:
        model = self._blueprint.merge(weights)
        terms = self._method.loss(model, batch, context)
        after = weights_of(model)
        as_floats = jax.tree.map(lambda value: jnp.asarray(value, jnp.float32), terms)
        return as_floats, _pick(after, self.carried + self._running)

    def __call__(
        self, weights: Weights, batch: Batch, context: Context, pieces: int
    ) -> tuple[Terms, Weights, Weights]:
        """The terms, the variables that the loss changed, and the gradient (in training)."""
        training = context.keys is not None
        # Only the counts of this pass are used, so the compiler drops the model from it.
        whole = self._forward(weights, batch, context)[0] if training and pieces > 1 else None

        def objective(parameters: Weights, others: Weights, rows: Batch, keys: Any) -> Any:
            terms, changed = self._forward(
                others | parameters, rows, Context(keys, context.scalars)
            )
            value = jnp.zeros(())
            for name, term in terms.items():
                count = jnp.asarray((whole or terms)[name].count)
                value += term.weight * term.total / jnp.where(count > 0, count, 1)
            return value, (terms, changed)

        def one_piece(others: Weights, rows: Batch, keys: Any) -> tuple[Terms, Weights, Weights]:
            arguments = (_pick(weights, self.parameters), others, rows, keys)
            if not training:
                terms, changed = objective(*arguments)[1]
                return terms, changed, {}
            gradient, (terms, changed) = jax.grad(objective, has_aux=True)(*arguments)
            return terms, changed, gradient

        if pieces == 1:
            return one_piece(weights, batch, context.keys)

        def accumulate(sums: tuple[Weights, Weights], piece: Any) -> Any:
            (running, gradient), (carried, rows, keys) = sums, piece
            terms, changed, more = one_piece(weights | running | carried, rows, keys)
            sums = _pick(changed, self._running), jax.tree.map(jnp.add, gradient, more)
            return sums, (terms, _pick(changed, self.carried))

        zero = jax.tree.map(jnp.zeros_like, _pick(weights, self.parameters if training else []))
        per_example = (_pick(weights, self.carried), batch, context.keys)
        (running, gradient), (terms, carried) = jax.lax.scan(
            accumulate,
            (_pick(weights, self._running), zero),
            jax.tree.map(lambda array: micro_batches.cut(array, pieces), per_example),
        )
        terms = {n: Term(t.total.sum(), t.count.sum(), t.weight[0]) for n, t in terms.items()}
        return terms, running | jax.tree.map(micro_batches.join, carried), gradient


def _pick(weights: Weights, names: list[str]) -> Weights:
    return {name: weights[name] for name in names}


def _examples(batch: Batch) -> int:
    return len(jax.tree.leaves(batch)[0])


def _require_divisible(examples: int, mesh: Mesh) -> None:
    shards = shard_count(mesh, "batch")
    if examples % shards:
        raise UserError(
            f"A batch of {examples} does not divide among {shards} devices (mesh.data x "
            f"mesh.fsdp). train.batch_size={examples + -examples % shards} would work."
        )


def check_settings(config: ConfigDict, mesh: Mesh) -> None:
    if config.optimizer.name is not None:
        require_choice("optimizer.name", config.optimizer.name, OPTIMIZERS)
    if config.train.batch_size is not None:
        _require_divisible(config.train.batch_size, mesh)


class GradientUpdate(Update):
    def __init__(self, method: Method, scoring_method: Method, mesh: Mesh) -> None:
        self._config, self._mesh = method.config, mesh
        settings = self._config.optimizer
        if settings.weight_decay and settings.name != "adamw":
            notice(f"optimizer.weight_decay has no effect on {settings.name}; adamw applies it.")
        if self._config.train.batch_size is None:
            raise UserError("Set train.batch_size.")
        check_settings(self._config, mesh)
        self._optimizer_bytes = 0  # on each device, where they stay during validation

        self._dataset = method.dataset()
        self._loss, self._scoring_loss = _Loss(method), _Loss(scoring_method)
        # Everything that a sweep may vary reaches the compiled step as an argument.
        self._numbers = jax.device_put(
            {
                "seed": np.uint32(self._config.seed),
                "optimizer": jax.tree.map(np.float32, optimizer_numbers(settings)),
                "method": jax.tree.map(np.float32, method.scalars()),
            },
            sharding(mesh),
        )
        self._compiled: dict[Any, jax.stages.Compiled] = {}

    def steps_for(self, epochs: float) -> int:
        return self._dataset.steps_for(epochs)

    def init(self, weights: Weights) -> Any:
        settings = self._config.optimizer
        optimizer = make_optimizer(settings, optimizer_numbers(settings), rate=0.0)
        return optimizer.init(_pick(weights, self._loss.parameters))

    def advance(self, state: State, step: int, rates: np.ndarray) -> tuple[State, Measures]:
        batch, tokens = self._global_batch(step)
        arguments = (state, batch, np.uint32(step), rates[0], self._numbers)
        state, terms = self._compile(self._step, arguments, donate=True)(*arguments)
        return state, Measures(terms, tokens)

    def _global_batch(self, step: int) -> tuple[Batch, float]:
        examples = self._dataset.batch_size(step)
        _require_divisible(examples, self._mesh)
        place = sharding(self._mesh, (examples,), ("batch",))
        held = place.addressable_devices_indices_map((examples,)).values()
        parts = [range(examples)[index[0]] for index in held if index]
        rows = range(min(part.start for part in parts), max(part.stop for part in parts))
        local = dict(self._dataset.batch(step, rows))
        batch = jax.tree.map(
            lambda array: jax.make_array_from_process_local_data(
                place, array, (examples, *array.shape[1:])
            ),
            local,
        )
        return batch, self._dataset.tokens(local) * examples / len(rows)

    def _step(
        self, pieces: int, state: State, batch: Batch, step: Any, rate: Any, numbers: Any
    ) -> tuple[State, Terms]:
        step_key = jax.random.fold_in(jax.random.fold_in(jax.random.key(numbers["seed"]), 1), step)
        keys = jax.vmap(jax.random.fold_in, (None, 0))(step_key, jnp.arange(_examples(batch)))
        context = Context(keys, numbers["method"])
        terms, changed, gradient = self._loss(state.weights, batch, context, pieces)

        parameters = _pick(state.weights, self._loss.parameters)
        optimizer = make_optimizer(self._config.optimizer, numbers["optimizer"], rate)
        updates, optimizer_state = optimizer.update(gradient, state.optimizer, parameters)
        weights = state.weights | changed | optax.apply_updates(parameters, updates)
        terms["gradient_norm"] = Term(optax.tree.norm(gradient), 1.0, 0.0)
        return State(weights, optimizer_state), terms

    def validate(self, weights: Weights) -> Terms:
        def score(pieces: int, carried: Weights, batch: Batch, rest: Weights, scalars: Any) -> Any:
            context = Context(None, scalars)
            terms, changed, _ = self._scoring_loss(rest | carried, batch, context, pieces)
            return _pick(changed, list(carried)), terms

        carried = jax.tree.map(jnp.zeros_like, _pick(weights, self._loss.carried))
        sums: Terms = {}
        for rows in self._dataset.validation():
            batch = jax.device_put(dict(rows), sharding(self._mesh, (_examples(rows),), ("batch",)))
            arguments = (carried, batch, weights, self._numbers["method"])
            with jax.default_matmul_precision("highest"):
                carried, terms = self._compile(score, arguments, donate=False)(*arguments)
            for name, term in jax.device_get(terms).items():
                total, count = (sums[name].total, sums[name].count) if name in sums else (0, 0)
                sums[name] = Term(total + float(term.total), count + float(term.count), term.weight)
        return sums

    def _compile(
        self, function: Callable[..., Any], arguments: tuple[Any, ...], donate: bool
    ) -> jax.stages.Compiled:
        """One program per batch shape, for `function(pieces, state, batch, ...) -> (state, _)`."""
        state, batch = arguments[:2]
        shapes = (function.__name__, *((x.shape, x.dtype) for x in jax.tree.leaves(batch)))
        if shapes not in self._compiled:

            def lower(pieces: int) -> jax.stages.Lowered:
                placement = jax.tree.map(lambda array: array.sharding, state)
                return jax.jit(
                    functools.partial(function, pieces),
                    donate_argnums=(0,) if donate else (),
                    out_shardings=(placement, sharding(self._mesh)),
                ).lower(*arguments)

            if donate:
                arrays = jax.tree.leaves(state.optimizer)
                self._optimizer_bytes = sum(a.addressable_shards[0].data.nbytes for a in arrays)
            self._compiled[shapes] = micro_batches.compile_to_fit(
                lower,
                _examples(batch),
                shard_count(self._mesh, "batch"),
                largest=self._config.train.micro_batch_size,
                reserved=0 if donate else self._optimizer_bytes,
            )
        return self._compiled[shapes]
