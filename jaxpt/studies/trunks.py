"""Runs that differ only in their length or schedule, and train their common steps once.

The longest is the trunk: it keeps a checkpoint where each other one leaves it, and those wait for
that. This plan only orders the work. What a run takes from another, `training/branching.py` decides
from what is on disk, so a job that is added later, or whose trunk fails, needs nothing more.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from ml_collections import ConfigDict

from jaxpt.storage.run_folder import RunFolder
from jaxpt.studies.jobs import TRAINED, Job, Study, kind_of
from jaxpt.training.branching import FREE_ON_A_TRUNK, Course, Sharing
from jaxpt.training.resolving import check_keys, load_pretrained, planned_course
from jaxpt.utils import hosts
from jaxpt.utils.errors import Interrupted

_MIN_FRACTION = 1 / 8  # of a run's steps; fewer are not worth waiting for
_MAX_VALIDATIONS = 10  # that a trunk keeps checkpoints for, for one run


class _Fork(NamedTuple):
    trunk: str
    step: int


@dataclasses.dataclass
class Trunks:
    """The leader of several hosts makes the plan, and answers for all."""

    study: Study[Any]
    config_of: Callable[[str], ConfigDict]  # a job's, as it is trained
    has_ended: Callable[[str], bool]
    trust_code: bool
    _planned: set[str] = dataclasses.field(default_factory=set)
    _forks: dict[str, _Fork] = dataclasses.field(default_factory=dict)
    _held: dict[str, set[int]] = dataclasses.field(default_factory=dict)

    def must_wait(self, name: str) -> bool:
        """Whether a job's trunk has yet to reach the step at which the job leaves it."""

        def is_early() -> bool:
            if name not in self._forks or self._run(name).checkpoints.steps():
                return False
            trunk, step = self._forks[name]
            reached = max(self._run(trunk).checkpoints.complete_steps(), default=0)
            return reached < step and trunk in self.study.jobs and not self.has_ended(trunk)

        return len(self._family(name)) > 1 and hosts.on_leader(is_early)

    def sharing(self, name: str) -> Sharing:
        def of_leader() -> tuple[list[str], list[str], list[int]]:
            paths = {one: str(self._run(one).path) for one in relatives}
            growing = [path for one, path in paths.items() if not self.has_ended(one)]
            return list(paths.values()), growing, sorted(self._held.get(name, ()))

        if not (family := self._family(name)):
            return Sharing()
        own, earlier = _common_to(self.study.jobs[name]), self.study.earlier_jobs()
        family += [one for one, job in earlier.items() if _common_to(job) == own]
        relatives = [one for one in dict.fromkeys(family) if one != name]
        return Sharing(*hosts.on_leader(of_leader)) if relatives else Sharing()

    def _run(self, name: str) -> RunFolder:
        return RunFolder(self.study.folder.job(name))

    def _family(self, name: str) -> list[str]:
        """A job, and those that may have steps in common with it. It plans for them, once."""
        study = self.study
        if not study.shares_steps or kind_of(name) not in TRAINED:
            return []
        own = _common_to(study.jobs[name])
        family = [one for one, job in study.jobs.items() if _common_to(job) == own]
        if len(family) > 1 and name not in self._planned:
            self._plan([one for one in family if one == name or not self._has_ended(one)])
        return family

    def _has_ended(self, name: str) -> bool:
        return hosts.on_leader(lambda: self.has_ended(name))

    def _plan(self, names: list[str]) -> None:
        self._planned.update(names)
        courses, pretrained = dict[str, Course](), None
        for name in names:
            try:
                kind, config = check_keys(self.config_of(name))
                pretrained = pretrained or load_pretrained(config, self.trust_code)
                plan = functools.partial(planned_course, kind, config, pretrained)
                hosts.on_leader(functools.partial(_put, courses, name, plan))
            except Interrupted:
                raise
            except Exception:  # the job will meet it again, and report it
                continue
        forks, held = forks_of({name: one for name, one in courses.items() if one.can_share()})
        self._forks, self._held = self._forks | forks, self._held | held


def _put(courses: dict[str, Course], name: str, plan: Callable[[], Course]) -> None:
    course = plan()
    course.rates(np.arange(1))  # a method's own schedule may refuse this length
    courses[name] = course


def _common_to(job: Job) -> tuple[Any, ...]:
    return _fixed(tuple(job.arguments)), *job.models


@functools.cache
def _fixed(arguments: tuple[str, ...]) -> tuple[str, ...]:
    config, *settings = arguments or [""]
    keys = [one.removeprefix("--config.") for one in settings]
    return config, *sorted(one for one in keys if not one.startswith(FREE_ON_A_TRUNK))


def forks_of(courses: dict[str, Course]) -> tuple[dict[str, _Fork], dict[str, set[int]]]:
    """Where each run leaves a longer one, and the checkpoints that each is to keep for others."""
    order = sorted(courses, key=lambda name: (-courses[name].total, name))
    forks, held = dict[str, _Fork](), {name: set[int]() for name in order}
    for index, name in enumerate(order):
        course = courses[name]
        options = [_Fork(one, _steps_shared(course, courses[one])) for one in order[:index]]
        fork = max(options, key=lambda one: one.step, default=None)
        if fork and fork.step - course.start > _MIN_FRACTION * course.total:
            forks[name] = fork
    for name in reversed(order):  # a branch can pass on only what it has been given
        course = courses[name]
        held[name] |= _for_a_longer_run(course)
        if name in forks:
            trunk, step = forks[name]
            wanted = {step, *course.needed_saves(step), *held[name]}
            if not _validate_alike(course, courses[trunk]):
                wanted.update(course.validations(step))
            held[trunk].update(one for one in wanted if one <= step)
    return forks, held


def _steps_shared(course: Course, trunk: Course) -> int:
    steps = course.steps_in_common(trunk.rates, trunk.total, trunk.total, trunk.every.log)
    if course.validations(steps) and not _validate_alike(course, trunk):
        return min(steps, _MAX_VALIDATIONS * course.every.score)
    return steps


def _validate_alike(one: Course, other: Course) -> bool:
    def way(course: Course) -> tuple[int, str, str]:
        keys = course.config.checkpoint
        return course.every.score, keys.best_metric, keys.best_mode

    return way(one) == way(other)


def _for_a_longer_run(course: Course) -> set[int]:
    """The step before a run's decay, from which a length that is added later goes on."""
    longer = Course(course.method, 2 * course.total)
    try:
        rates = longer.rates
    except Interrupted:
        raise
    except Exception:  # a method's own schedule need not suit a length that nobody asked for
        return set()
    step = course.steps_in_common(rates, course.total, longer.total, 1)
    return {step} if _MIN_FRACTION * course.total < step < course.total else set()
