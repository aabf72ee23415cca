"""Compiles a step with the largest micro-batch that the devices have room for."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.sharding import Mesh

from jaxpt.layers import gpu_kernels
from jaxpt.sharding import sharding
from jaxpt.training.estimate import least_bytes
from jaxpt.utils import hosts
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


def tracing(
    function: Callable[..., Any], arguments: tuple[Any, ...], mesh: Mesh, donate: bool
) -> Callable[[int], jax.stages.Traced]:
    """Traces `function(micro_batches, state, batch, ...) -> (state, _)` for any first argument."""
    placement = jax.tree.map(lambda array: array.sharding, arguments[0])
    return lambda micro_batches: jax.jit(
        functools.partial(function, micro_batches),
        donate_argnums=(0,) if donate else (),
        out_shardings=(placement, sharding(mesh)),
        compiler_options=gpu_kernels.compiler_options(),
    ).trace(*arguments)


def _lacks_memory(error: Exception) -> bool:
    # A GPU's autotuner says the second when it cannot allocate the operands of any candidate.
    return "RESOURCE_EXHAUSTED" in str(error) or "No valid config found" in str(error)


@contextlib.contextmanager
def out_of_memory_explained() -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:  # JAX raises either
        if isinstance(error, UserError) or not _lacks_memory(error):
            raise
        raise OutOfMemory(
            f"A device ran out of memory ({str(error).splitlines()[0]}). Set a smaller "
            f"train.micro_batch_size, which does not change the result. {_SHRINK_THE_MODEL}"
        ) from None


def compile_to_fit(
    trace: Callable[[int], jax.stages.Traced],
    examples: int,
    shards: int,
    largest: int | None,
    budget: int,
) -> tuple[jax.stages.Compiled, int]:
    """`trace(micro_batches)`, compiled with the largest micro-batch that fits, and that one's size.

    An estimate chooses the first size to compile, and the compiler's figures lead up or down from
    there. A user's `largest` is taken on trust.
    """
    sizes = [size for size in range(shards, examples + 1, shards) if examples % size == 0]
    sizes = sizes or [examples]
    if largest is not None:
        size = _at_most(largest, sizes)
        return trace(examples // size).lower().compile(), size

    trace, smallest, found = functools.cache(trace), sizes[0], None
    devices = jax.sharding.get_abstract_mesh().size or 1
    fixed, working = least_bytes(trace(1).jaxpr.jaxpr)
    likely = examples * (budget * devices - fixed) / max(working, 1)
    while sizes:
        size = _at_most(likely, sizes)
        compiled, growth, most = _attempt(trace(examples // size), budget, size == smallest)
        growth, most = min(hosts.gathered([growth, most]))  # all must choose the same program
        if compiled and growth >= 1:
            found, sizes = (compiled, size), [s for s in sizes if size < s <= size * most]
        else:
            sizes = [s for s in sizes if s < size]
        likely = size * growth
    if found is None:
        raise OutOfMemory(
            f"A step does not fit in {budget / 2**30:.1f} GiB a device, even with one example "
            f"on each. {_SHRINK_THE_MODEL} To try all the same, set "
            f"train.micro_batch_size={smallest}."
        )
    if found[1] < examples:
        notice(f"Batches of {examples} run as micro-batches of {found[1]}, to fit in memory.")
    return found


def _at_most(limit: float, sizes: list[int]) -> int:
    """The largest size within the limit, or else the smallest."""
    return max([sizes[0], *(size for size in sizes if size <= limit)])


def _attempt(
    traced: jax.stages.Traced, budget: int, is_last: bool
) -> tuple[jax.stages.Compiled | None, float, float]:
    """The program, and how many times its micro-batch the budget holds: probably, and at most."""
    try:
        compiled = traced.lower().compile()
    except jax.errors.JaxRuntimeError as error:  # a TPU's compiler checks for itself
        # The autotuner may have another reason, so its last word is passed on.
        if not _lacks_memory(error) or (is_last and "RESOURCE_EXHAUSTED" not in str(error)):
            raise
        used = _USED_OF.search(str(error))
        growth = min(float(used[3]) / float(used[1]) / _GIBIBYTES[used[2]], 0.9) if used else 0.5
        return None, growth, growth
    fixed, working = memory_of(compiled)
    # Gradients and copies of weights, about as large as the state, do not grow with the batch.
    constant, room = min(fixed, working), budget - fixed
    return compiled, room / max(working, 1), (room - constant) / max(working - constant, 1)


def memory_of(compiled: jax.stages.Compiled) -> tuple[int, int]:
    """The bytes on each device of a program's arguments and results, and of its working memory."""
    memory = compiled.memory_analysis()
    if memory is None:
        return 0, 0
    fixed = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return fixed, memory.temp_size_in_bytes
