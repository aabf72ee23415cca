"""Compiles a step with the largest micro-batch that the devices have room for."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.sharding import Mesh

from jaxpt.sharding import (
    sharding,
)
from jaxpt.utils.console import notice
from jaxpt.utils.errors import UserError

_USED_OF = re.compile(r"Used ([\d.]+)([MGT]) of ([\d.]+)G hbm")
_GIBIBYTES = {"M": 2**-10, "G": 1, "T": 2**10}

_SHRINK_THE_MODEL = (
    "Shard the model over more devices (mesh.fsdp, mesh.model), recompute a Transformer's layers "
    "(model.remat=true), shorten the examples, or choose a smaller model."
)


class OutOfMemory(UserError):
    """A step that the devices have no room for."""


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
