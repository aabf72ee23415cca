"""The one device mesh, and the table that maps logical axis names onto it."""

import math
from collections.abc import Sequence

import jax
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from jaxpt.core.errors import UserError

Axes = Sequence[str | None]

MESH_AXES = ("data", "fsdp", "model")

# A logical axis that is not listed here is replicated.
LOGICAL_TO_MESH: dict[str, tuple[str, ...]] = {
    "batch": ("data", "fsdp"),
    "embed": ("fsdp",),
    "heads": ("model",),
    "mlp": ("model",),
    "vocab": ("model",),
}


def make_mesh(data: int = -1, fsdp: int = 1, model: int = 1) -> Mesh:
    """A mesh over all devices. An axis of size -1 takes the devices that the others leave."""
    devices = jax.device_count()
    asked = (data, fsdp, model)
    fixed = math.prod(size for size in asked if size > 0)
    sizes = tuple(devices // fixed if size == -1 else size for size in asked)
    if asked.count(-1) > 1 or min(sizes) < 1 or math.prod(sizes) != devices:
        raise UserError(
            f"mesh.data={data} mesh.fsdp={fsdp} mesh.model={model} does not fit {devices} "
            "device(s): the sizes must multiply to that number, and one may be -1 for the rest. "
            f"mesh.data={devices} mesh.fsdp=1 mesh.model=1 would work."
        )
    return jax.make_mesh(sizes, MESH_AXES, axis_types=(AxisType.Auto,) * len(MESH_AXES))


def shard_count(mesh: Mesh | AbstractMesh, axis: str) -> int:
    """The number of parts that a logical axis is cut into."""
    return math.prod(mesh.shape[name] for name in LOGICAL_TO_MESH.get(axis, ()))


def _partition(mesh: Mesh | AbstractMesh, shape: Sequence[int], axes: Axes) -> PartitionSpec:
    return PartitionSpec(
        *(
            LOGICAL_TO_MESH.get(axis) if axis and size % shard_count(mesh, axis) == 0 else None
            for size, axis in zip(shape, axes, strict=False)
        )
    )


def sharding(mesh: Mesh, shape: Sequence[int] = (), axes: Axes = ()) -> NamedSharding:
    """Where an array lives. An axis that is unnamed, or does not divide evenly, is replicated."""
    return NamedSharding(mesh, _partition(mesh, shape, axes))


def constrain(array: jax.Array, *axes: str | None) -> jax.Array:
    """Pins an intermediate value to the current mesh, if there is one."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty or mesh.size == 1:
        return array
    return jax.lax.with_sharding_constraint(array, _partition(mesh, array.shape, axes))
