"""An encoder, frozen or not, under a task's head."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from ml_collections import ConfigDict

from jaxpt.core.featurizer import Featurizer, States
from jaxpt.core.method import Batch, Term
from jaxpt.core.weights import Frozen
from jaxpt.layers.dropout import Keys, dropout, fold
from jaxpt.layers.mix import LayerMix
from jaxpt.tasks.config import mix_spec

FIXED = "fixed."  # among the inputs, what marks the arrays of `TaskNetwork.fixed_states`


class Features(NamedTuple):
    """What a head reads. There is a row for each choice of each example."""

    states: jax.Array  # (rows, positions, dim): the mix, or for a linear head the top layer
    pooled: jax.Array  # (rows, any size)
    length: jax.Array  # (rows,): 0 for padding
    starts: jax.Array  # (rows, texts): the position of each text's first unit
    inputs: Batch  # the padded `Packed.arrays`, to which a task may add its own


class LinearOutput(nnx.Module):
    """Dropout, then one matrix. The result is float32."""

    def __init__(self, dim: int, outputs: int, dropout_rate: float, rngs: nnx.Rngs) -> None:
        self.kernel = nnx.Param(0.02 * jax.random.normal(rngs.params(), (dim, outputs)))
        self.bias = nnx.Param(jnp.zeros(outputs))
        self.dropout_rate = dropout_rate

    def __call__(self, x: jax.Array, keys: Keys) -> jax.Array:
        x = dropout(x.astype(jnp.float32), self.dropout_rate, keys)
        return x @ self.kernel[...] + self.bias[...]


class TaskNetwork(nnx.Module):
    """`head(features, keys)` gives the outputs: arrays whose first axis is the features' rows.

    A head reads the states, or the pooled vector if its `reads_pooled` is true.
    """

    def __init__(
        self, featurizer: Featurizer, head: nnx.Module, config: ConfigDict, rngs: nnx.Rngs
    ) -> None:
        encoder = featurizer.build(rngs, config.precision)
        self.frozen = config.encoder.frozen
        self.encoder = _frozen(encoder) if self.frozen else encoder
        is_mixed = config.head.kind != "linear"
        self.mix = LayerMix(featurizer.layer_count, mix_spec(config)) if is_mixed else None
        self.head: Any = head
        self.reads_pooled = getattr(head, "reads_pooled", False)

    def __call__(
        self, featurizer: Featurizer, batch: Batch, keys: Keys
    ) -> tuple[Any, Mapping[str, Term]]:
        """The outputs as (examples, choices, ...), and the encoder's own loss."""
        examples, choices = batch["real"].shape
        inputs, starts = jax.tree.map(
            lambda array: array.reshape(examples * choices, *array.shape[2:]),
            (batch["inputs"], batch["starts"]),
        )
        if keys is not None:
            keys = jax.vmap(jax.random.fold_in)(
                keys.repeat(choices), jnp.tile(jnp.arange(choices), examples)
            )
        states = self._states(featurizer, inputs, None if self.frozen else fold(keys, 0))
        mixed = states.top if self.mix is None else self.mix(states.layers)
        features = Features(mixed, states.pooled, inputs["length"], starts, inputs)
        outputs = self.head(features, fold(keys, 1))
        outputs = jax.tree.map(lambda x: x.reshape(examples, choices, *x.shape[1:]), outputs)
        return outputs, states.auxiliary

    def fixed_states(self, featurizer: Featurizer, inputs: Batch) -> dict[str, jax.Array]:
        """All that the head needs of a frozen encoder, as (rows, positions or 1, ...)."""
        if self.reads_pooled:
            return {"pooled": featurizer.apply(self.encoder, inputs, None).pooled[:, None]}
        depth = 1 if self.mix is None else self.mix.depth
        return featurizer.fixed_states(self.encoder, inputs, depth)

    def _states(self, featurizer: Featurizer, inputs: Batch, keys: Keys) -> States:
        fixed = {n.removeprefix(FIXED): x for n, x in inputs.items() if n.startswith(FIXED)}
        if not fixed:
            return featurizer.apply(self.encoder, inputs, keys)
        unread = jnp.zeros(())
        if self.reads_pooled:
            return States(unread, unread, fixed["pooled"][:, 0])
        layers = featurizer.layers_from(self.encoder, fixed)
        return States(layers[-1], layers, unread)

    def layer_weights(self) -> dict[str, jax.Array]:
        """What each mix has learned. That of a stack's member is under the member's number."""
        weights: dict[str, jax.Array] = {}
        for path, mix in nnx.iter_graph(self):
            if isinstance(mix, LayerMix) and not self.reads_pooled:
                members = "".join(f"encoder{part}/" for part in path if isinstance(part, int))
                weights |= {f"mix/{members}{name}": x for name, x in mix.learned().items()}
        return weights


def _frozen(module: nnx.Module) -> nnx.Module:
    def freeze(_: Any, variable: nnx.Variable) -> nnx.Variable:
        metadata = variable.get_metadata()
        if not isinstance(variable, nnx.Param) or metadata.get("always_trained"):
            return variable
        return Frozen(variable.get_value(), axes=metadata.get("axes", ()))

    graph, state = nnx.split(module)
    return nnx.merge(graph, nnx.map_state(freeze, state))
