"""A low estimate of a program's memory, read from its trace without compiling it.

It assumes perfect fusion: only the results of products, loops and kernels are stored, and whatever
is computed from those element by element merely keeps the largest of them alive.
"""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

from jax.extend.core import Jaxpr, Literal, jaxprs_in_params

_CALLS = ("jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat2")  # XLA inlines them
_LOOPS = ("scan", "while", "cond", "shard_map")
_STORED = ("dot_general", "conv_general_dilated", "cpu_product")


@dataclasses.dataclass
class _Buffer:
    size: int
    first: int  # the operation that writes it
    last: int  # and the last that reads it


def least_bytes(jaxpr: Jaxpr) -> tuple[int, int]:
    """The size of the arguments, and the peak of everything else, over all devices together."""
    return sum(map(_size, jaxpr.invars)), _peak(jaxpr)


def _size(variable: Any) -> int:
    value = variable.aval
    return math.prod(value.shape) * value.dtype.itemsize if hasattr(value, "dtype") else 0


def _peak(program: Jaxpr) -> int:
    buffers: list[_Buffer] = []
    clock = itertools.count()

    def store(size: int, now: int) -> _Buffer:
        buffers.append(_Buffer(size, now, now))
        return buffers[-1]

    def follow(jaxpr: Jaxpr, arguments: Sequence[_Buffer | None]) -> list[_Buffer | None]:
        behind = dict(zip(jaxpr.invars, arguments, strict=True))

        def read(variables: Sequence[Any]) -> list[_Buffer | None]:
            return [None if isinstance(v, Literal) else behind.get(v) for v in variables]

        for equation in jaxpr.eqns:
            primitive, inputs = equation.primitive, read(equation.invars)
            inner = list(jaxprs_in_params(equation.params))
            if primitive.name in _CALLS and [len(one.invars) for one in inner] == [len(inputs)]:
                behind.update(zip(equation.outvars, follow(inner[0], inputs), strict=True))
                continue
            now, used = next(clock), [buffer for buffer in inputs if buffer]
            for buffer in used:
                buffer.last = now
            largest = max(used, key=lambda buffer: (buffer.size, buffer.first), default=None)
            is_stored = primitive.name in _STORED or primitive.multiple_results
            if primitive.name in _LOOPS:
                store(max(map(_peak, inner)), now)
            for output in equation.outvars:
                # A reduction or a slice is stored, so that its input need not be.
                is_smaller = largest is not None and _size(output) < largest.size
                behind[output] = store(_size(output), now) if is_stored or is_smaller else largest
        return read(jaxpr.outvars)

    follow(program, [None] * len(program.invars))
    changes = [0] * (next(clock) + 1)
    for buffer in buffers:
        changes[buffer.first] += buffer.size
        changes[buffer.last + 1] -= buffer.size
    return max(itertools.accumulate(changes))
