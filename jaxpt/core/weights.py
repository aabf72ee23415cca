"""An NNX module taken apart: a blueprint without values, and a flat dictionary of arrays.

The dictionary's names, such as `blocks.mlp.up.kernel`, are the names in checkpoints. A variable
names its last logical axes as metadata: `nnx.Param(value, axes=("embed", "mlp"))`.
"""

from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

import jax
from flax import nnx
from jax.sharding import Mesh

from jaxpt.core.errors import UserError
from jaxpt.core.mesh import (
    bytes_per_device,
    device_memory,
    make_mesh,
    mesh_shapes,
    sharding,
    to_devices,
)

Weights = dict[str, jax.Array]
Module = TypeVar("Module", bound=nnx.Module)


class Carry(nnx.Variable):
    """State with one row per example of the global batch, such as an LSTM's.

    A loss sees only the rows of its micro-batch, and may overwrite them for the next step.
    """


class Frozen(nnx.Variable):
    """Weights that training never changes. A run stores them once, outside its checkpoints."""


def _name(path: tuple[Any, ...]) -> str:
    return ".".join(map(str, path))


def weights_of(module: nnx.Module) -> Weights:
    flat = nnx.to_flat_state(nnx.state(module))
    return {_name(path): variable.get_value() for path, variable in flat}


class Blueprint(Generic[Module]):
    """The structure of a model. Making one allocates nothing."""

    def __init__(self, build: Callable[[nnx.Rngs], Module]) -> None:
        self._build = build
        self._graph, state = nnx.split(nnx.eval_shape(lambda: build(nnx.Rngs(0))))
        self._variables = {_name(path): (path, v) for path, v in nnx.to_flat_state(state)}

    def names(self, kind: type[nnx.Variable] = nnx.Variable) -> list[str]:
        return [name for name, (_, v) in self._variables.items() if isinstance(v, kind)]

    def abstract(self, mesh: Mesh | None = None) -> dict[str, jax.ShapeDtypeStruct]:
        """The shape and type of each weight and, given a mesh, its place there."""
        described = {}
        for name, (_, variable) in self._variables.items():
            value = variable.get_value()
            named = variable.get_metadata().get("axes", ())
            stacked = (None,) * (value.ndim - len(named))
            axes = ("batch",) if isinstance(variable, Carry) else (*stacked, *named)
            place = None if mesh is None else sharding(mesh, value.shape, axes)
            described[name] = jax.ShapeDtypeStruct(value.shape, value.dtype, sharding=place)
        return described

    def placed_for_use(self) -> dict[str, jax.ShapeDtypeStruct]:
        """Where a loaded model goes: on the current mesh, else on one device, if that has room."""
        if not (current := jax.sharding.get_mesh()).empty:
            return self.abstract(current)
        here = jax.sharding.SingleDeviceSharding(jax.local_devices()[0])
        whole = {name: value.update(sharding=here) for name, value in self.abstract().items()}
        if bytes_per_device(whole) <= device_memory() // 2:
            return whole
        meshes = (make_mesh(*shape) for shape in mesh_shapes(jax.device_count(), heads=1))
        return min(whole, *map(self.abstract, meshes), key=bytes_per_device)

    def initialise(self, key: jax.Array, mesh: Mesh, given: Mapping[str, Any]) -> Weights:
        """Random weights, made in place on the mesh, except for those that are given."""
        abstract = self.abstract(mesh)
        missing = {name: value.sharding for name, value in abstract.items() if name not in given}

        def draw(key: jax.Array) -> Weights:
            weights = weights_of(self._build(nnx.Rngs(key)))
            return {name: weights[name] for name in missing}

        weights = jax.jit(draw, out_shardings=missing)(key)
        for name, value in given.items():
            wanted = abstract.get(name)
            if wanted is None or value.shape != wanted.shape:
                here = "no such weight" if wanted is None else f"the shape {wanted.shape}"
                raise UserError(
                    f"init has {name} of shape {value.shape}, and this model has {here}. "
                    "Start from a run of the same method and sizes."
                )
            # A copy, because training gives its arrays up to the next step.
            weights[name] = to_devices(value, wanted.sharding).astype(wanted.dtype).copy()
        return weights

    def merge(self, weights: Mapping[str, Any]) -> Module:
        flat = {path: v.replace(weights[name]) for name, (path, v) in self._variables.items()}
        return nnx.merge(self._graph, nnx.from_flat_state(flat))
