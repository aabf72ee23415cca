"""Cutting a batch into micro-batches that fit in memory."""

import os
import pathlib
from collections.abc import Callable

import jax

from jaxpt.core.errors import UserError
from jaxpt.core.mesh import constrain
from jaxpt.core.progress import notice


def cut(array: jax.Array, pieces: int) -> jax.Array:
    """(examples, ...) to (pieces, examples / pieces, ...), dealt so that no row changes device."""
    dealt = array.reshape(array.shape[0] // pieces, pieces, *array.shape[1:]).swapaxes(0, 1)
    return constrain(dealt, None, "batch")


def join(array: jax.Array) -> jax.Array:
    return array.swapaxes(0, 1).reshape(-1, *array.shape[2:])


def device_memory() -> int:
    """The bytes that a step may use on one device. It does not depend on the machine's load."""
    statistics = jax.local_devices()[0].memory_stats()
    if statistics and "bytes_limit" in statistics:
        return int(0.9 * statistics["bytes_limit"])
    host = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    container = pathlib.Path("/sys/fs/cgroup/memory.max")
    if container.exists() and (limit := container.read_text().strip()).isdecimal():
        host = min(host, int(limit))
    return host // 2 // jax.local_device_count()


def compile_to_fit(
    lower: Callable[[int], jax.stages.Lowered],
    examples: int,
    shards: int,
    largest: int | None,
    reserved: int = 0,
) -> jax.stages.Compiled:
    """Compiles `lower(pieces)` with the largest micro-batch that is allowed and that fits."""
    sizes = [size for size in range(shards, examples + 1, shards) if examples % size == 0]
    sizes = sizes or [examples]
    if largest is not None:
        return lower(examples // max([sizes[0], *(s for s in sizes if s <= largest)])).compile()

    size, budget = sizes[-1], device_memory() - reserved
    while True:
        try:
            compiled = lower(examples // size).compile()
            share = _share_that_fits(compiled, budget)
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):  # the TPU compiler checks for itself
                raise
            share = 0.5
        if share >= 1:
            if size < examples:
                notice(f"Batches of {examples} run as micro-batches of {size}, to fit in memory.")
            return compiled
        if size == sizes[0]:
            raise UserError(
                f"A step does not fit in {budget / 2**30:.1f} GiB a device, even with one example "
                "on each. Shard the model (mesh.fsdp, mesh.model), or choose a smaller one. To "
                f"try all the same, set train.micro_batch_size={size}."
            )
        size = max([sizes[0], *(s for s in sizes if s <= size * share)])


def _share_that_fits(compiled: jax.stages.Compiled, budget: int) -> float:
    """How much of the step's working memory there is room for."""
    memory = compiled.memory_analysis()
    if memory is None:
        return 1.0
    fixed = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return (budget - fixed) / max(memory.temp_size_in_bytes, 1)
