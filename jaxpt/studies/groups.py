"""Vectorised trials: a group of runs that take their steps together, and do all else by turns."""

import contextlib
import contextvars
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh

from jaxpt.studies.jobs import Study
from jaxpt.training.speed_up import kind_of_group, measured_speed_up
from jaxpt.training.turns import Taken, Turn, Turns, alone
from jaxpt.training.vectorised import VectorisedStep, width_for
from jaxpt.utils.console import notice, printable
from jaxpt.utils.errors import Interrupted
from jaxpt.utils.signals import StopRequest

_DEFAULT_WIDTH = 8
# A group keeps its size when a trial leaves, and rounds differently, so a small gain is none.
_MIN_SPEED_UP = 1.5


class Others(NamedTuple):
    """The jobs that differ from a first one only in keys that may vary within a group."""

    number: int  # with those that have ended
    to_do: Iterator[Turns[None]]
    measuring: contextlib.AbstractContextManager[None]  # a worker's death in it is no job's fault


_FindOthers = Callable[[Callable[[str, Any], bool]], Others]  # given whether a key may have a value


class _Member:
    """A job, and the turn at which it waits. Jobs end in any order, so each has its own context."""

    def __init__(self, job: Turns[None]) -> None:
        self._job, self._context = job, contextvars.copy_context()
        self.mesh: Mesh | None = None
        self.turn: Turn | None = None  # None unless it waits

    def resume(self, taken: Taken | None = None) -> None:
        self.turn = None
        with jax.set_mesh(self.mesh), contextlib.suppress(StopIteration):
            self.turn = self._context.run(self._job.send, taken)
            self.mesh = jax.sharding.get_mesh()

    def dismiss(self) -> None:
        """It saves, and is left unfinished."""
        if self.turn:
            with contextlib.suppress(Interrupted):
                self.resume()

    def finish_alone(self) -> None:
        if turn := self.turn:
            self.turn = None
            with jax.set_mesh(self.mesh):
                self._context.run(alone, self._job, turn)

    def close(self) -> None:
        with jax.set_mesh(self.mesh):
            self._context.run(self._job.close)


class _Apart(Exception):
    """The runs cannot take their steps together, or gain nothing by it. It may say why."""


def do_side_by_side(
    job: Turns[None], others: _FindOthers, study: Study[Any], stop: StopRequest
) -> bool:
    """Does a job, with as many of the others as can train beside it.

    Returns False if that failed, or is no faster. Then the job has gone on alone, and the others
    are unfinished.
    """
    members, is_possible = [_Member(job)], True
    try:
        members[0].resume()
        try:
            if step := _gather(members, others, study, stop):
                notice(f"{len(members)} trials train side by side.")
                _train(members, step, stop)
        except _Apart as error:
            if error.args:
                notice(printable(f"These trials train one at a time ({error})."))
            is_possible = False
            for member in members[1:]:
                member.dismiss()
        members[0].finish_alone()
    finally:
        for member in members:
            member.close()
    return is_possible


@contextlib.contextmanager
def _or_apart(*, says_why: bool = True) -> Iterator[None]:
    """If a failure is one run's own, that run meets it again when it trains alone."""
    try:
        yield
    except Interrupted:
        raise
    except Exception as error:
        reason = str(error).partition("\n")[0] or type(error).__name__
        raise (_Apart(reason) if says_why else _Apart()) from None


def _gather(
    members: list[_Member], others: _FindOthers, study: Study[Any], stop: StopRequest
) -> VectorisedStep | None:
    """Adds members one at a time, so that workers which start together get equal shares."""
    if not (first := members[0].turn):
        return None
    with _or_apart(says_why=bool(study.vectorise)), jax.set_mesh(members[0].mesh):
        if (width := width_for(first, study.vectorise or _DEFAULT_WIDTH)) == 1:
            return None
        step = VectorisedStep(first)
        number, jobs, measuring = others(step.may_vary)
    if (second := next(jobs, None)) is None:
        return None
    if not study.vectorise:
        with measuring, jax.set_mesh(step.mesh):
            _require_gain(first, step, min(width, number + 1), number + 1, study, stop)
    for job in itertools.chain([second], jobs):
        members.append(member := _Member(job))
        with stop.immediate():  # no step has been taken yet
            member.resume()
        if not member.turn:  # it has ended, or another worker has it
            members.pop()
            continue
        with _or_apart(), jax.set_mesh(step.mesh):
            is_admitted = step.admit(member.turn)
        if not is_admitted:
            members.pop().dismiss()
        if not is_admitted or len(members) == width:
            break
    return step if len(members) > 1 else None


def _require_gain(
    first: Turn, step: VectorisedStep, width: int, runs: int, study: Study[Any], stop: StopRequest
) -> None:
    def measure() -> float | None:
        with stop.immediate(), _or_apart(says_why=False):  # no step has been taken yet
            return measured_speed_up(first, step, width, runs)

    with _or_apart(says_why=False):
        kind = kind_of_group(first, step, width)
    if (speed_up := study.speed_up(kind, measure)) is None:
        raise _Apart
    if speed_up < _MIN_SPEED_UP:
        raise _Apart(f"{width} side by side are {speed_up:.2f} times as fast")
    notice(f"As with --vectorise {width}, trials are {speed_up:.2f} times as fast side by side.")


def _train(members: list[_Member], step: VectorisedStep, stop: StopRequest) -> None:
    errors: list[Exception] = []

    def resume(member: _Member, taken: Taken | None) -> None:
        try:
            member.resume(taken)
        except Exception as error:  # it ends the worker, once the others have saved
            errors.append(error)

    while waiting := {member: member.turn for member in members if member.turn}:
        if errors or stop.received:
            resume(next(iter(waiting)), None)
            continue
        # After a kill, runs may resume from different steps. The last catch up first.
        last, *later = sorted({turn.step for turn in waiting.values()})
        due = {member: turn for member, turn in waiting.items() if turn.step == last}
        with _or_apart(), jax.set_mesh(step.mesh):
            most = later[0] - last if later else None
            results = step.advance([*due.values()], most, lambda: bool(stop.received))
        for member, taken in zip(due, results, strict=True):
            resume(member, taken)
    if errors:
        raise errors[0]
