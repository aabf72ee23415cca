"""An encoder, frozen or not, under a task's head."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from ml_collections import ConfigDict

from jaxpt.core.featurizer import Featurizer
from jaxpt.core.method import Batch, Term
from jaxpt.core.weights import Frozen
from jaxpt.layers.dropout import Keys, dropout, fold
from jaxpt.layers.mix import LayerMix


class Features(NamedTuple):
    """What a head reads. There is a row for each choice of each example."""

    states: jax.Array  # (rows, positions, dim): the top layer, or for a deep head the mix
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
    """`head(features, keys)` gives the outputs: arrays whose first axis is the features' rows."""

    def __init__(
        self, featurizer: Featurizer, head: nnx.Module, config: ConfigDict, rngs: nnx.Rngs
    ) -> None:
        encoder = featurizer.build(rngs, config.precision)
        self.frozen = config.encoder.frozen
        self.encoder = _frozen(encoder) if self.frozen else encoder
        self.mix = LayerMix(featurizer.layer_count) if config.head.kind == "deep" else None
        self.head: Any = head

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
        states = featurizer.apply(self.encoder, inputs, None if self.frozen else fold(keys, 0))
        mixed = states.top if self.mix is None else self.mix(states.layers)
        features = Features(mixed, states.pooled, inputs["length"], starts, inputs)
        outputs = self.head(features, fold(keys, 1))
        outputs = jax.tree.map(lambda x: x.reshape(examples, choices, *x.shape[1:]), outputs)
        return outputs, states.auxiliary

    def mix_terms(self) -> dict[str, Term]:
        shares = () if self.mix is None else self.mix.shares()
        return {f"mix/{n}": Term(share, 1, 0) for n, share in enumerate(shares) if len(shares) > 1}


def _frozen(module: nnx.Module) -> nnx.Module:
    def freeze(_: Any, variable: nnx.Variable) -> nnx.Variable:
        metadata = variable.get_metadata()
        if not isinstance(variable, nnx.Param) or metadata.get("always_trained"):
            return variable
        return Frozen(variable.get_value(), axes=metadata.get("axes", ()))

    graph, state = nnx.split(module)
    return nnx.merge(graph, nnx.map_state(freeze, state))
