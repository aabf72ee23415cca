"""Measures how much faster runs are side by side than one at a time, on the device at hand."""

import hashlib
import time
from collections.abc import Callable

import jax
import numpy as np

from jaxpt.training.turns import Turn
from jaxpt.training.vectorised import VectorisedStep

_MIN_SECONDS = 30  # of training, below which there is too little to gain
_WORK_PER_MEASUREMENT = 10  # the training must be this many times as long as the measuring
_SECONDS_PER_TIMING = 0.05  # of a run alone
_MAX_STEPS_PER_TIMING = 32
_TIMINGS = 3


def kind_of_group(first: Turn, step: VectorisedStep, width: int) -> str:
    """A name for the groups that one measurement holds for."""
    arrays = jax.tree.leaves((first.state, step.first_batch))
    shapes = repr([(array.shape, str(array.dtype)) for array in arrays])
    digest = hashlib.sha256(shapes.encode()).hexdigest()[:12]
    return f"{step.mesh.devices.flat[0].device_kind}, {width} x {digest}"


def measured_speed_up(first: Turn, step: VectorisedStep, width: int, runs: int) -> float | None:
    """For groups of `width`. None if `runs` like the first are too little work to measure for.

    All steps are taken on copies, at a learning rate of 0, and thrown away.
    """
    state = jax.device_put(first.state, may_alias=False)  # a copy, with nothing to compile
    idle = first._replace(rates=lambda most: np.zeros(most, np.float32))

    def alone(steps: int) -> None:
        nonlocal state
        for number in range(first.step, first.step + steps):
            state, _ = first.update.advance(state, number, idle.rates(1))
        jax.block_until_ready(state)

    def together(steps: int) -> None:
        jax.block_until_ready(step.advance([idle], steps, lambda: False, width)[0].state)

    compiling, one = _seconds(alone, 1), min(_seconds(alone, 1) for _ in range(2))
    left = first.total_steps - first.step
    most = min(_MAX_STEPS_PER_TIMING, left) if step.has_one_shape else 1  # so one program
    steps = min(max(round(_SECONDS_PER_TIMING / one), 1), most)
    measuring = compiling + (_TIMINGS + 1) * (width + 1) * steps * one
    if runs * left * one < max(_MIN_SECONDS, _WORK_PER_MEASUREMENT * measuring):
        return None
    together(1)  # it compiles
    # By turns, and the best of each, so that another program's load favours neither.
    timings = [(_seconds(alone, steps), _seconds(together, steps)) for _ in range(_TIMINGS)]
    apart, side_by_side = np.min(timings, axis=0)
    return float(width * apart / side_by_side)


def _seconds(take: Callable[[int], None], steps: int) -> float:
    started = time.perf_counter()
    take(steps)
    return time.perf_counter() - started
