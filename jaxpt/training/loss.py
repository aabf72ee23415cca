"""A method's loss and its gradient, exact however a batch is cut."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxpt.core.method import Batch, Context, Method, Term
from jaxpt.core.weights import Blueprint, Carry, Frozen, Weights, weights_of
from jaxpt.training import micro_batches

Terms = dict[str, Term]


class Loss:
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
        return as_floats, pick(after, self.carried + self._running)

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
            arguments = (pick(weights, self.parameters), others, rows, keys)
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
            sums = pick(changed, self._running), jax.tree.map(jnp.add, gradient, more)
            return sums, (terms, pick(changed, self.carried))

        zero = jax.tree.map(jnp.zeros_like, pick(weights, self.parameters if training else []))
        per_example = (pick(weights, self.carried), batch, context.keys)
        (running, gradient), (terms, carried) = jax.lax.scan(
            accumulate,
            (pick(weights, self._running), zero),
            jax.tree.map(lambda array: micro_batches.cut(array, pieces), per_example),
        )
        terms = {n: Term(t.total.sum(), t.count.sum(), t.weight[0]) for n, t in terms.items()}
        return terms, running | jax.tree.map(micro_batches.join, carried), gradient


def pick(weights: Weights, names: list[str]) -> Weights:
    return {name: weights[name] for name in names}
