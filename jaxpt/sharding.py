"""The device mesh, and where a module's weights lie on it.

A module is used as an `AbstractModel`, which has no values, and a flat dictionary of arrays. The
dictionary's names, such as `blocks.mlp.up.kernel`, are the names in checkpoints. A variable names
its last logical axes as metadata, `nnx.Param(value, axes=("embed", "mlp"))`, and one table maps
those to the mesh.
"""

import math
import os
import pathlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, TypeVar

import jax
import numpy as np
from flax import nnx
from jax.experimental import mesh_utils
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec, Sharding

from jaxpt.utils.errors import UserError

Axes = Sequence[str | None]
Shape = tuple[int, int, int]
Weights = dict[str, jax.Array]
Module = TypeVar("Module", bound=nnx.Module)

MESH_AXES = ("data", "fsdp", "model")

# A logical axis that is not listed here is replicated.
LOGICAL_TO_MESH: dict[str, tuple[str, ...]] = {
    "batch": ("data", "fsdp"),
    "replica": ("data",),  # the batch of all the devices that share one copy of the weights
    "embed": ("fsdp",),
    "rows": ("fsdp",),
    "heads": ("model",),
    "mlp": ("model",),
    "vocab": ("model",),
    "outputs": ("model", "fsdp"),  # the vocabulary of logits, whose batch is then a replica's
}

USABLE_FRACTION = 0.9  # of an accelerator's memory

_SMALLEST_SHARDED = 1024  # elements of a weight that names no axes
_BYTES_FETCHED_AT_ONCE = 2**28


def mesh_shapes(devices: int, heads: int | None = None, batch: int | None = None) -> list[Shape]:
    """Every (data, fsdp, model) that divides these, with the least sharding of weights first."""
    divisors = [size for size in range(1, devices + 1) if devices % size == 0]
    return [
        (devices // (fsdp * model), fsdp, model)
        for model in divisors
        for fsdp in divisors
        if devices % (fsdp * model) == 0
        and (heads or model) % model == 0
        and (batch or devices) % (devices // model) == 0
    ]


def as_settings(shape: Sequence[int]) -> str:
    return " ".join(f"mesh.{axis}={size}" for axis, size in zip(MESH_AXES, shape, strict=True))


def mesh_shape(
    asked: Mapping[str, int], devices: int, heads: int | None = None, batch: int | None = None
) -> Shape:
    """The sizes of the axes. One of -1 takes the devices that the others leave.

    A mesh that does not divide the devices, the heads or the batch is refused.
    """
    given = [asked[axis] for axis in MESH_AXES]
    rest = devices // math.prod(size for size in given if size > 0)
    data, fsdp, model = (rest if size == -1 else size for size in given)
    remedies = []
    if given.count(-1) > 1 or min(data, fsdp, model) < 1 or data * fsdp * model != devices:
        fault = (
            f"{as_settings(given)} does not fit {devices} device(s): the sizes must multiply to "
            "that number, and one may be -1 for the rest."
        )
    elif heads and heads % model:
        fault = f"mesh.model={model} does not divide the model's {heads} heads."
    elif batch and batch % (data * fsdp):
        fault = (
            f"A batch of {batch} does not divide among {data * fsdp} devices (mesh.data x "
            "mesh.fsdp)."
        )
        remedies.append(f"train.batch_size={batch + -batch % (data * fsdp)}")
    else:
        return data, fsdp, model

    def distance(shape: Shape) -> tuple[int, int]:
        return abs(shape[1] * shape[2] - fsdp * model), abs(shape[2] - model)

    # Only a model with heads has much to shard over the last axis.
    if shapes := mesh_shapes(devices, heads or 1, batch):
        remedies.append(as_settings(min(shapes, key=distance)))
    elif batch and not remedies:
        size = batch + -batch % devices
        remedies.append(f"train.batch_size={size} {as_settings((devices, 1, 1))}")
    raise UserError(f"{fault} {' would work, and so '.join(remedies)} would work.")


def make_mesh(
    data: int = -1, fsdp: int = 1, model: int = 1, devices: Sequence[Any] | None = None
) -> Mesh:
    """A mesh over all devices, or over the given ones."""
    devices = devices or jax.devices()
    shape = mesh_shape({"data": data, "fsdp": fsdp, "model": model}, len(devices))
    grid = mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
    return Mesh(grid, MESH_AXES, axis_types=(AxisType.Auto,) * len(MESH_AXES))


def platform() -> str:
    """What the code being traced will run on: `jaxpt plan` compiles for a TPU on a CPU."""
    device = jax.sharding.get_abstract_mesh().abstract_device
    maker = device.device_kind.partition(" ")[0] if device else ""
    return {"TPU": "tpu", "NVIDIA": "gpu"}.get(maker) or jax.default_backend()


def device_memory() -> int:
    """The bytes that a step may use on one device. It does not depend on the machine's load."""
    statistics = jax.local_devices()[0].memory_stats()
    if statistics and "bytes_limit" in statistics:
        return int(USABLE_FRACTION * statistics["bytes_limit"])
    return host_memory() // 2 // jax.local_device_count()


def host_memory() -> int:
    host = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    container = pathlib.Path("/sys/fs/cgroup/memory.max")
    if container.exists() and (limit := container.read_text().strip()).isdecimal():
        host = min(host, int(limit))
    return host


def shard_count(mesh: Mesh | AbstractMesh, axis: str) -> int:
    """The number of parts that a logical axis is cut into."""
    return math.prod(mesh.shape[name] for name in LOGICAL_TO_MESH.get(axis, ()))


def current_shard_count(axis: str) -> int:
    """`shard_count` on the current mesh. Without one, it is 1."""
    mesh = jax.sharding.get_abstract_mesh()
    return 1 if mesh.empty else shard_count(mesh, axis)


def partition(mesh: Mesh | AbstractMesh, shape: Sequence[int], axes: Axes) -> PartitionSpec:
    """An axis that is unnamed, or does not divide evenly, is replicated."""
    return PartitionSpec(
        *(
            LOGICAL_TO_MESH.get(axis) if axis and size % shard_count(mesh, axis) == 0 else None
            for size, axis in zip(shape, axes, strict=False)
        )
    )


def sharding(mesh: Mesh, shape: Sequence[int] = (), axes: Axes = ()) -> NamedSharding:
    """Where an array lives."""
    return NamedSharding(mesh, partition(mesh, shape, axes))


def constrain(array: jax.Array, *axes: str | None) -> jax.Array:
    """Pins an intermediate value to the current mesh, if there is one."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty or mesh.size == 1:
        return array
    # Outside `jax.jit`, a constraint refuses an array that is still on one device.
    pin = jax.lax.with_sharding_constraint if isinstance(array, jax.core.Tracer) else _pinned
    return pin(array, partition(mesh, array.shape, axes))


_pinned = jax.jit(jax.lax.with_sharding_constraint, static_argnums=1)


def bytes_per_device(arrays: Any) -> int:
    """Of a tree of arrays, or of descriptions that have a sharding."""
    return sum(
        math.prod(array.sharding.shard_shape(array.shape)) * array.dtype.itemsize
        for array in jax.tree.leaves(arrays)
    )


def to_devices(array: Any, place: Sharding) -> jax.Array:
    """Places a global array, or one that every host has. Each host sends only its own parts."""
    if place.is_fully_addressable or not getattr(array, "is_fully_addressable", True):
        return jax.device_put(array, place)
    whole = np.asarray(array)
    return jax.make_array_from_callback(whole.shape, place, lambda part: whole[part])


def to_host(array: Any) -> np.ndarray:
    """The whole of an array. If it spans hosts, all of them must ask."""
    if getattr(array, "is_fully_addressable", True) or array.is_fully_replicated:
        return np.asarray(array)
    mesh, whole = array.sharding.mesh, np.empty(array.shape, array.dtype)
    rows = max(_BYTES_FETCHED_AT_ONCE * len(array) // array.nbytes, 1)  # it may outgrow a device
    take = jax.jit(lambda array, ids: array[ids], out_shardings=sharding(mesh))
    with jax.set_mesh(mesh):
        for ids in np.split(np.arange(len(array)), range(rows, len(array), rows)):
            whole[ids] = take(array, ids)
    return whole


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


def _axes_of(variable: nnx.Variable, mesh: Mesh) -> Axes:
    """A matrix that names no axes is still sharded by `fsdp`, along the longest that divides."""
    shape = variable.get_value().shape
    if isinstance(variable, Carry):
        return ("batch",)
    if named := variable.get_metadata().get("axes"):
        return (*[None] * (len(shape) - len(named)), *named)  # stacked layers come first
    if len(shape) < 2 or math.prod(shape) < _SMALLEST_SHARDED:
        return ()
    sizes = [size * (size % shard_count(mesh, "embed") == 0) for size in shape]
    return (*[None] * sizes.index(max(sizes)), "embed")


class AbstractModel(Generic[Module]):
    """The structure of a model. Making one allocates nothing."""

    def __init__(self, build: Callable[[nnx.Rngs], Module]) -> None:
        self._build = build
        if not isinstance(module := nnx.eval_shape(lambda: build(nnx.Rngs(0))), nnx.Module):
            raise UserError(f"build must return an nnx.Module, not {type(module).__name__}.")
        self._graph, state = nnx.split(module)
        self._variables = {_name(path): (path, v) for path, v in nnx.to_flat_state(state)}

    def names(self, kind: type[nnx.Variable] = nnx.Variable) -> list[str]:
        return [name for name, (_, v) in self._variables.items() if isinstance(v, kind)]

    def abstract(self, mesh: Mesh | None = None) -> dict[str, jax.ShapeDtypeStruct]:
        """The shape and type of each weight and, given a mesh, its place there."""
        described = {}
        for name, (_, variable) in self._variables.items():
            value = variable.get_value()
            place = None if mesh is None else sharding(mesh, value.shape, _axes_of(variable, mesh))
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
            placed = to_devices(value, wanted.sharding)
            if placed.dtype != wanted.dtype:  # a random key, as in `nnx.Dropout`, has no `astype`
                placed = placed.astype(wanted.dtype)
            weights[name] = placed.copy()  # training donates its arrays to the next step
        return weights

    def merge(self, weights: Mapping[str, Any]) -> Module:
        flat = {path: v.replace(weights[name]) for name, (path, v) in self._variables.items()}
        return nnx.merge(self._graph, nnx.from_flat_state(flat))
