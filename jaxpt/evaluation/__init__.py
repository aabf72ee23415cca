"""Evaluations by name. Each is a function from a model and keyword options to a `Result`."""

import inspect
import pkgutil
import typing
from collections.abc import Callable, Iterable
from typing import Any

from jaxpt.core.errors import UserError, did_you_mean, require_choice
from jaxpt.core.interfaces import Model
from jaxpt.evaluation.result import Result

# The annotation of a function's `model` argument is the interface that the task needs.
TASKS = {
    "analogy": "jaxpt.evaluation.analogy:analogy",
    "similarity": "jaxpt.evaluation.similarity:similarity",
    "perplexity": "jaxpt.evaluation.perplexity:perplexity",
    "classify": "jaxpt.evaluation.classification:classify",
    **{
        f"glue:{name}": f"jaxpt.evaluation.classification:{name}"
        for name in ("cola", "sst2", "mrpc", "stsb", "qqp", "mnli", "qnli", "rte", "wnli")
    },
    "sst5": "jaxpt.evaluation.classification:sst5",
    "snli": "jaxpt.evaluation.classification:snli",
    "multiple_choice": "jaxpt.evaluation.choosing:multiple_choice",
    "storycloze": "jaxpt.evaluation.choosing:storycloze",
    "race": "jaxpt.evaluation.choosing:race",
    "tag": "jaxpt.evaluation.tagging:tag",
    "conll2003": "jaxpt.evaluation.tagging:conll2003",
    "conll2000": "jaxpt.evaluation.tagging:conll2000",
    "span": "jaxpt.evaluation.answering:span",
    "squad": "jaxpt.evaluation.answering:squad",
}


def task_function(task: str) -> Callable[..., Result]:
    require_choice("The task", task, TASKS)
    return pkgutil.resolve_name(TASKS[task])


def task_interface(task: str) -> type[Model]:
    return typing.get_type_hints(task_function(task))["model"]


def task_options(task: str) -> dict[str, Any]:
    """The type of each option that a task takes."""
    function = task_function(task)
    types = typing.get_type_hints(function)
    return {name: types[name] for name in inspect.signature(function).parameters if name != "model"}


def check_options(task: str, names: Iterable[str]) -> None:
    known = task_options(task)
    for name in names:
        if name not in known:
            raise UserError(
                f"{task} has no option {name!r}.{did_you_mean(name, known)} "
                f"Its options are: {', '.join(known)}."
            )


def check_model(task: str, model: Model) -> None:
    if not isinstance(model, task_interface(task)):
        possible = [name for name in TASKS if isinstance(model, task_interface(name))]
        raise UserError(
            f"{task} needs {task_interface(task).description}, not {model.description}. "
            f"This model can do: {', '.join(possible) or 'none of the tasks'}."
        )


def evaluate(model: Model, task: str, **options: Any) -> Result:
    """Scores a model on a task. `data` is a path or the name of a data set in the catalogue."""
    options = {name: value for name, value in options.items() if value is not None}
    if not isinstance(model, Model):
        raise UserError(f"evaluate needs a model, not {model!r}. Open one with jaxpt.load.")
    if "seed" not in task_options(task):
        options.pop("seed", None)  # a task that draws nothing is the same for every seed
    check_options(task, options)
    check_model(task, model)
    if options.get("limit", 1) < 1:
        raise UserError(f"limit must be at least 1, not {options['limit']}.")
    return task_function(task)(model, **options)
