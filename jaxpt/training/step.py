"""A training step: the gradient of a method's loss, accumulated over micro-batches, and the update.

A loss is sums and counts, so micro-batches and devices change no result.
"""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh

from jaxpt.method import Batch, Context, Measures, Method, State, Term, Update
from jaxpt.optimizers import hyperparameters, make_optimizer
from jaxpt.sharding import (
    Carry,
    Frozen,
    Weights,
    bytes_per_device,
    constrain,
    device_memory,
    mesh_shape,
    shard_count,
    sharding,
    to_devices,
    weights_of,
)
from jaxpt.training.flops import count_flops
from jaxpt.utils import hosts
from jaxpt.utils.accelerators import peak_flops
from jaxpt.utils.console import notice, warn
from jaxpt.utils.errors import JaxptError, UserError
from jaxpt.utils.process import keep_freed_blocks

Terms = dict[str, Term]

_USED_OF = re.compile(r"Used ([\d.]+)([MGT]) of ([\d.]+)G hbm")
_GIBIBYTES = {"M": 2**-10, "G": 1, "T": 2**10}

_SHRINK_THE_MODEL = (
    "Shard the model over more devices (mesh.fsdp, mesh.model), recompute a Transformer's layers "
    "(model.remat=true), shorten the examples, or choose a smaller model."
)


class Loss:
    """A method's loss over a global batch, taken one micro-batch at a time."""

    def __init__(self, method: Method) -> None:
        self._method = method
        self._abstract_model = method.abstract_model
        self.parameters = self._abstract_model.names(nnx.Param)
        self.carried = self._abstract_model.names(Carry)
        constant = {*self.parameters, *self._abstract_model.names(Frozen), *self.carried}
        self._running = [name for name in self._abstract_model.names() if name not in constant]

    def forward(self, weights: Weights, batch: Batch, context: Context) -> tuple[Terms, Weights]:
        model = self._abstract_model.merge(weights)
        if context.keys is None:
            model.eval()
        terms = self._method.loss(model, batch, context)
        if not (isinstance(terms, dict) and all(isinstance(t, Term) for t in terms.values())):
            raise UserError(
                f"{type(self._method).__name__}.loss must return a dictionary of jaxpt.Term, such "
                "as {'next_token': jaxpt.Term(losses.sum(), count)}."
            )
        after = weights_of(model)
        as_floats = jax.tree.map(lambda value: jnp.asarray(value, jnp.float32), terms)
        return as_floats, pick(after, self.carried + self._running)

    def __call__(
        self, weights: Weights, batch: Batch, context: Context, micro_batches: int
    ) -> tuple[Terms, Weights, Weights]:
        """The terms, the variables that the loss changed, and the gradient (in training)."""
        training = context.keys is not None
        # Only the counts of this pass are used, so the compiler drops the model from it.
        whole = self.forward(weights, batch, context)[0] if training and micro_batches > 1 else None

        def objective(parameters: Weights, others: Weights, rows: Batch, keys: Any) -> Any:
            terms, changed = self.forward(others | parameters, rows, Context(keys, context.scalars))
            return _objective(terms, whole), (terms, changed)

        def one_micro_batch(
            others: Weights, rows: Batch, keys: Any
        ) -> tuple[Terms, Weights, Weights]:
            arguments = (pick(weights, self.parameters), others, rows, keys)
            if not training:
                terms, changed = objective(*arguments)[1]
                return terms, changed, {}
            gradient, (terms, changed) = jax.grad(objective, has_aux=True)(*arguments)
            return terms, changed, gradient

        if micro_batches == 1:
            return one_micro_batch(weights, batch, context.keys)

        def accumulate(sums: tuple[Weights, Weights], micro_batch: Any) -> Any:
            (running, gradient), (carried, rows, keys) = sums, micro_batch
            terms, changed, more = one_micro_batch(weights | running | carried, rows, keys)
            sums = pick(changed, self._running), jax.tree.map(jnp.add, gradient, more)
            return sums, (terms, pick(changed, self.carried))

        zero = jax.tree.map(jnp.zeros_like, pick(weights, self.parameters if training else []))
        per_example = (pick(weights, self.carried), batch, context.keys)
        (running, gradient), (terms, carried) = jax.lax.scan(
            accumulate,
            (pick(weights, self._running), zero),
            jax.tree.map(lambda array: cut(array, micro_batches), per_example),
        )
        terms = {n: Term(t.total.sum(), t.count.sum(), t.weight[0]) for n, t in terms.items()}
        return terms, running | jax.tree.map(join, carried), gradient


def pick(weights: Weights, names: list[str]) -> Weights:
    return {name: weights[name] for name in names}


def examples_in(batch: Batch) -> int:
    return jax.tree.leaves(batch)[0].shape[0]


class GradientStep:
    """A training step as a pure function. It needs neither data nor devices."""

    def __init__(self, method: Method, scoring_method: Method) -> None:
        self._method, config = method, method.config
        self.loss, self.scoring_loss = Loss(method), Loss(scoring_method)
        # Everything that a sweep may vary reaches the compiled step as an argument.
        self.scalars: dict[str, Any] = {
            "seed": np.uint32(config.seed),
            "optimizer": jax.tree.map(np.float32, hyperparameters(config.optimizer)),
            "factors": jax.tree.map(np.float32, method.learning_rate_factors()),
            "method": jax.tree.map(np.float32, method.scalars()),
        }

    def _optimizer(self, learning_rate: Any, scalars: Any) -> optax.GradientTransformationExtraArgs:
        method = self._method
        if method.has_own_optimizer():
            optimizer = method.optimizer(learning_rate)
        else:
            values = scalars["optimizer"], scalars["factors"]
            optimizer = make_optimizer(method.config.optimizer, learning_rate, *values)
        if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
            raise UserError(
                f"{type(method).__name__}.optimizer must return an optax transformation, such as "
                f"optax.lion(learning_rate), not {optimizer!r}."
            )
        return optax.with_extra_args_support(optimizer)

    def init(self, weights: Weights) -> Any:
        peak = jnp.float32(self._method.config.optimizer.learning_rate)
        state = self._optimizer(peak, self.scalars).init(pick(weights, self.loss.parameters))
        if any(map(_is_lookahead, jax.tree.leaves(state, is_leaf=_is_lookahead))):
            raise UserError(
                "optax.lookahead needs two sets of weights in place of one. Write it as a "
                "transformation that keeps the slow weights in its state."
            )
        return jax.tree.map(_strongly_typed, state)

    def train(
        self,
        micro_batches: int,
        state: State,
        batch: Batch,
        step: Any,
        learning_rate: Any,
        scalars: Any,
    ) -> tuple[State, Terms]:
        context = _training_context(batch, step, scalars)
        terms, changed, gradient = self.loss(state.weights, batch, context, micro_batches)
        parameters = pick(state.weights, self.loss.parameters)
        optimizer = self._optimizer(learning_rate, scalars)

        def loss_at(parameters: Weights) -> jax.Array:  # for a line search
            return _objective(self.loss.forward(state.weights | parameters, batch, context)[0])

        updates, after = optimizer.update(
            gradient,
            _with_hyperparams(state.optimizer, lambda: optimizer.init(parameters)),
            parameters,
            value=_objective(terms),
            grad=gradient,
            value_fn=loss_at,
        )
        after = jax.tree.map(
            lambda new, old: _strongly_typed(new, old.dtype), after, state.optimizer
        )
        weights = state.weights | changed | optax.apply_updates(parameters, updates)
        terms["gradient_norm"] = Term(optax.tree.norm(gradient), 1.0, 0.0)
        return State(weights, after), terms

    def score(
        self, micro_batches: int, carried: Weights, batch: Batch, rest: Weights, scalars: Any
    ) -> tuple[Weights, Terms]:
        terms, changed, _ = self.scoring_loss(
            rest | carried, batch, Context(None, scalars), micro_batches
        )
        return pick(changed, list(carried)), terms

    def flops(self, weights: dict[str, Any], batch: Batch) -> float:
        def gradient(weights: Weights, batch: Batch, scalars: Any) -> Any:
            # In float32 no fused kernel hides its products.
            return self.scoring_loss(weights, batch, _training_context(batch, 0, scalars), 1)

        return count_flops(gradient, weights, batch, self.scalars)


def _objective(terms: Terms, counted: Terms | None = None) -> jax.Array:
    """Σ weight x total / count. A micro-batch divides by the counts of the whole batch."""
    value = jnp.zeros(())
    for name, term in terms.items():
        count = jnp.asarray((counted or terms)[name].count)
        value += term.weight * term.total / jnp.where(count > 0, count, 1)
    return value


def _with_hyperparams(state: Any, initial: Callable[[], Any]) -> Any:
    """`optax.inject_hyperparams` keeps the first learning rate in its state, and would use that."""

    def has_them(node: Any) -> bool:
        return hasattr(node, "hyperparams") and hasattr(node, "_replace")

    def renewed(old: Any, new: Any) -> Any:
        return old._replace(hyperparams=new.hyperparams) if has_them(old) else old

    if not any(map(has_them, jax.tree.leaves(state, is_leaf=has_them))):
        return state
    return jax.tree.map(renewed, state, initial(), is_leaf=has_them)


def _is_lookahead(node: Any) -> bool:
    return isinstance(node, optax.LookaheadState)


def _strongly_typed(value: Any, dtype: Any = None) -> jax.Array:
    """A compiled step needs an optimizer's state to keep its types, even a Python number's."""
    array = jnp.asarray(value)
    is_key = jnp.issubdtype(array.dtype, jax.dtypes.prng_key)
    return array if is_key else jax.lax.convert_element_type(array, dtype or array.dtype)


def _training_context(batch: Batch, step: Any, scalars: Any) -> Context:
    step_key = jax.random.fold_in(jax.random.fold_in(jax.random.key(scalars["seed"]), 1), step)
    keys = jax.vmap(jax.random.fold_in, (None, 0))(step_key, jnp.arange(examples_in(batch)))
    return Context(keys, scalars["method"])


def lowering(
    function: Callable[..., Any], arguments: tuple[Any, ...], mesh: Mesh, donate: bool
) -> Callable[[int], jax.stages.Lowered]:
    """Lowers `function(micro_batches, state, batch, ...) -> (state, _)` for any first argument."""
    placement = jax.tree.map(lambda array: array.sharding, arguments[0])
    return lambda micro_batches: jax.jit(
        functools.partial(function, micro_batches),
        donate_argnums=(0,) if donate else (),
        out_shardings=(placement, sharding(mesh)),
    ).lower(*arguments)


def shapes_of(batch: Batch) -> tuple[Any, ...]:
    return tuple((array.shape, array.dtype) for array in jax.tree.leaves(batch))


class GradientUpdate(Update):
    def __init__(self, method: Method, scoring_method: Method, mesh: Mesh) -> None:
        self._config, self._mesh = method.config, mesh
        settings = self._config.optimizer
        if settings.weight_decay and settings.name != "adamw" and not method.has_own_optimizer():
            notice(f"optimizer.weight_decay has no effect on {settings.name}; adamw applies it.")
        self._step = GradientStep(method, scoring_method)
        self._dataset, self._likelihood_term = method.dataset(), method.likelihood_term
        self._scalars = jax.tree.map(lambda n: to_devices(n, sharding(mesh)), self._step.scalars)
        self._memory = min(hosts.gathered(device_memory()))  # all must choose the same program
        if jax.default_backend() == "cpu":
            keep_freed_blocks(self._memory // 4)  # one may stay for each length of batch
        self._optimizer_bytes = 0  # on each device, where they stay during validation
        self._compiled: dict[Any, jax.stages.Compiled] = {}
        self._flops: dict[Any, float] = {}

    def steps_for(self, epochs: float) -> int:
        return self._dataset.steps_for(epochs)

    def init(self, weights: Weights) -> Any:
        return self._step.init(weights)

    def advance(
        self, state: State, step: int, learning_rates: np.ndarray
    ) -> tuple[State, Measures]:
        batch, tokens = self._global_batch(step)
        if (shapes := shapes_of(batch)) not in self._flops:
            self._flops[shapes] = self._flops_for_the_log(state.weights, batch)
        arguments = (state, batch, np.uint32(step), learning_rates[0], self._scalars)
        state, terms = self._compile(self._step.train, arguments, donate=True)(*arguments)
        return state, Measures(terms, tokens, self._flops[shapes])

    def _flops_for_the_log(self, weights: Weights, batch: Batch) -> float:
        if not peak_flops(self._mesh.devices.flat[0].device_kind):
            return 0.0
        try:
            return self._step.flops(weights, batch)
        except JaxptError:
            raise
        except Exception as error:  # such as a custom loss that cannot be traced without a mesh
            warn(f"Utilisation is not logged: counting FLOPs raised {type(error).__name__}.")
            return 0.0

    def _global_batch(self, step: int) -> tuple[Batch, float]:
        """Each host reads only the rows of its own devices."""
        examples = self._dataset.batch_size(step)
        if examples % shard_count(self._mesh, "batch"):  # a ramp's size; the others were checked
            mesh_shape(self._mesh.shape, self._mesh.size, batch=examples)
        place = sharding(self._mesh, (examples,), ("batch",))
        held = place.addressable_devices_indices_map((examples,)).values()
        stretches = _joined({range(examples)[index[0]] for index in held if index})
        parts = [dict(self._dataset.batch(step, rows)) for rows in stretches]

        def spread(*arrays: np.ndarray) -> jax.Array:
            def rows_at(index: Any) -> np.ndarray:
                wanted = range(examples)[index[0]]
                which = next(n for n, rows in enumerate(stretches) if wanted.start in rows)
                return arrays[which][wanted.start - stretches[which].start :][: len(wanted)]

            return jax.make_array_from_callback((examples, *arrays[0].shape[1:]), place, rows_at)

        tokens = sum(map(self._dataset.tokens, parts)) * examples / sum(map(len, stretches))
        return jax.tree.map(spread, *parts), tokens

    def validate(self, weights: Weights) -> Terms:
        carried = jax.tree.map(jnp.zeros_like, pick(weights, self._step.loss.carried))
        sums: Terms = {}
        for rows in self._dataset.validation():
            place = sharding(self._mesh, (examples_in(rows),), ("batch",))
            batch = jax.tree.map(functools.partial(to_devices, place=place), dict(rows))
            arguments = (carried, batch, weights, self._scalars["method"])
            with jax.default_matmul_precision("highest"):
                program = self._compile(self._step.score, arguments, donate=False)
                carried, terms = program(*arguments)
            for name, term in jax.device_get(terms).items():
                total, count = (sums[name].total, sums[name].count) if name in sums else (0, 0)
                sums[name] = Term(total + float(term.total), count + float(term.count), term.weight)
        if (size := self._dataset.valid_bytes) and self._likelihood_term in sums:
            sums["bits_per_byte"] = Term(sums[self._likelihood_term].total / np.log(2), size, 0)
        return sums

    def _compile(
        self, function: Callable[..., Any], arguments: tuple[Any, ...], donate: bool
    ) -> jax.stages.Compiled:
        """One program per batch shape."""
        state, batch = arguments[:2]
        if (key := (function.__name__, shapes_of(batch))) not in self._compiled:
            if donate:
                self._optimizer_bytes = bytes_per_device(state.optimizer)
            self._compiled[key], _ = compile_to_fit(
                lowering(function, arguments, self._mesh, donate),
                examples_in(batch),
                shard_count(self._mesh, "batch"),
                largest=self._config.train.micro_batch_size,
                budget=self._memory - (0 if donate else self._optimizer_bytes),
            )
        return self._compiled[key]


def _joined(parts: set[range]) -> list[range]:
    """The fewest ranges that hold the same rows."""
    joined: list[range] = []
    for part in sorted(parts, key=lambda part: part.start):
        if joined and joined[-1].stop == part.start:
            part = range(joined.pop().start, part.stop)
        joined.append(part)
    return joined


class OutOfMemory(UserError):
    """A step that the devices have no room for."""


def cut(array: jax.Array, micro_batches: int) -> jax.Array:
    """(examples, ...) to (micro_batches, rows, ...), dealt so that no row changes device."""
    dealt = array.reshape(
        array.shape[0] // micro_batches, micro_batches, *array.shape[1:]
    ).swapaxes(0, 1)
    return constrain(dealt, None, "batch")


def join(array: jax.Array) -> jax.Array:
    return array.swapaxes(0, 1).reshape(-1, *array.shape[2:])


@contextlib.contextmanager
def out_of_memory_explained() -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:  # JAX raises either
        if isinstance(error, UserError) or "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise OutOfMemory(
            f"A device ran out of memory ({str(error).splitlines()[0]}). Set a smaller "
            f"train.micro_batch_size, which does not change the result. {_SHRINK_THE_MODEL}"
        ) from None


def compile_to_fit(
    lower: Callable[[int], jax.stages.Lowered],
    examples: int,
    shards: int,
    largest: int | None,
    budget: int,
) -> tuple[jax.stages.Compiled, int]:
    """`lower(micro_batches)`, compiled with the largest micro-batch that fits, and that one's size.

    A user's `largest` is taken on trust.
    """
    sizes = [size for size in range(shards, examples + 1, shards) if examples % size == 0]
    sizes = sizes or [examples]
    if largest is not None:
        size = max([sizes[0], *(s for s in sizes if s <= largest)])
        return lower(examples // size).compile(), size

    size = sizes[-1]
    while True:
        try:
            compiled = lower(examples // size).compile()
            fixed, working = memory_of(compiled)
            fraction = (budget - fixed) / max(working, 1)
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):  # the TPU compiler checks for itself
                raise
            used = _USED_OF.search(str(error))
            fraction = (
                min(float(used[3]) / float(used[1]) / _GIBIBYTES[used[2]], 0.9) if used else 0.5
            )
        if fraction >= 1:
            if size < examples:
                notice(f"Batches of {examples} run as micro-batches of {size}, to fit in memory.")
            return compiled, size
        if size == sizes[0]:
            raise OutOfMemory(
                f"A step does not fit in {budget / 2**30:.1f} GiB a device, even with one example "
                f"on each. {_SHRINK_THE_MODEL} To try all the same, set "
                f"train.micro_batch_size={size}."
            )
        size = max([sizes[0], *(s for s in sizes if s <= size * fraction)])


def memory_of(compiled: jax.stages.Compiled) -> tuple[int, int]:
    """The bytes on each device of a program's arguments and results, and of its working memory."""
    memory = compiled.memory_analysis()
    if memory is None:
        return 0, 0
    fixed = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return fixed, memory.temp_size_in_bytes
