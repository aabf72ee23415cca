"""The evaluations that a config declares in `eval.tasks`."""

from collections.abc import Iterable, Mapping
from typing import Any

from jaxpt import evaluation
from jaxpt.core.errors import UserError
from jaxpt.core.interfaces import Model
from jaxpt.evaluation.result import Result


class Evaluators:
    """Each entry is a task's name, or a dictionary of `task`, its options, and perhaps a `name`."""

    def __init__(self, entries: Iterable[str | Mapping[str, Any]]) -> None:
        self._tasks: dict[str, tuple[str, dict[str, Any]]] = {}
        for entry in entries:
            options = dict(entry) if isinstance(entry, Mapping) else {"task": entry}
            task = str(options.pop("task", None))
            name = options.pop("name", task)
            evaluation.check_options(task, options)
            if name in self._tasks:
                raise UserError(f"eval.tasks has {name!r} twice. Give each its own 'name'.")
            self._tasks[name] = task, options

    def __bool__(self) -> bool:
        return bool(self._tasks)

    def names(self) -> list[str]:
        return list(self._tasks)

    def rehearse(self, model: Model) -> None:
        """Meets missing data or a wrong kind of model now, and not after hours of training."""
        for task, options in self._tasks.values():
            evaluation.evaluate(model, task, **options | {"limit": 16})

    def __call__(self, model: Model) -> dict[str, Result]:
        return {
            name: evaluation.evaluate(model, task, **options)
            for name, (task, options) in self._tasks.items()
        }
