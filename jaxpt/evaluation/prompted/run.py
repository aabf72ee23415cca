"""A task with the user's options: one number of shots or several, records and a plot."""

import contextlib
import dataclasses
import json
import os
from collections.abc import Sequence
from typing import Any

from jaxpt.core.errors import UserError
from jaxpt.core.files import as_path, replacing
from jaxpt.core.interfaces import LanguageModel
from jaxpt.core.user_code import split_reference
from jaxpt.data import catalogue
from jaxpt.evaluation.prompted.built_in import PROMPT_TASKS
from jaxpt.evaluation.prompted.examples import Reader
from jaxpt.evaluation.prompted.plot import plot_against_shots
from jaxpt.evaluation.prompted.rules import Generated
from jaxpt.evaluation.prompted.task import PromptTask, task_in_file
from jaxpt.evaluation.prompted.trial import RULES, Trial
from jaxpt.evaluation.result import Result
from jaxpt.formats.word_map import picture_format

_BY_SHOTS = ("shots", "mean_shots", "dropped_demonstrations", "truncated_prompts")


def run_task(
    model: LanguageModel,
    task: str | PromptTask,
    *,
    data: str | None = None,
    limit: int | None = None,
    shots: tuple | int | None = None,
    seed: int = 0,
    demonstrations: str | None = None,
    describe: bool | None = None,
    prompt: str | None = None,
    rule: str | None = None,
    max_new_tokens: int | None = None,
    records: str | None = None,
    plot: str | None = None,
) -> Result:
    """With several numbers of `shots`, each is a section, and the metrics are the largest's."""
    name, task = (task, _named(task)) if isinstance(task, str) else ("custom", task)
    counts = _counts(task.shots if shots is None else shots)
    demonstrations = task.demonstrations if demonstrations is None else demonstrations
    given: dict[str, Any] = {
        "data": _sources(name, task, data),
        "demonstrations": demonstrations and os.fspath(demonstrations),
        "describe": (task.describe or counts != [task.shots]) if describe is None else describe,
        "prompt": prompt,
        "few_shot_prompt": prompt,
        "rule": rule,
        "max_new_tokens": max_new_tokens,
    }
    task = dataclasses.replace(task, **{k: v for k, v in given.items() if v is not None})
    code, _ = split_reference(name) or (None, None)
    _keep_inputs([*task.sources(), task.demonstrations, code], records, plot)
    kind = plot and picture_format(plot)
    reader = Reader(task)
    trials = [Trial(model, dataclasses.replace(task, shots=k), reader, limit, seed) for k in counts]

    with contextlib.ExitStack() as files:  # opened first, so that a wrong path costs no scoring
        record_file, plot_file = (
            files.enter_context(replacing(path)) if path else None for path in (records, plot)
        )
        rows = []
        for trial in trials:
            result, found = trial.run(name)
            metric, value = next(iter(result["metrics"].items()))
            row = {key: result["protocol"][key] for key in _BY_SHOTS}
            rows.append(row | {metric: value, "standard_error": result["standard_errors"][metric]})
            if record_file:
                record_file.write("".join(f"{json.dumps(one)}\n" for one in found).encode())
        if plot_file and kind:
            title = f"{name}, {result['examples']:,} examples"
            plot_against_shots(plot_file, kind, title, metric, rows)
    if len(rows) > 1:
        result["sections"] = rows
    return result


def needs_generation(name: str) -> bool:
    """Whether a built-in task's own rule has the model write."""
    return name in PROMPT_TASKS and issubclass(RULES[PROMPT_TASKS[name].rule], Generated)


def _named(name: str) -> PromptTask:
    file = split_reference(name)
    return task_in_file(*file) if file else PROMPT_TASKS[name]


def _counts(shots: Sequence[Any] | int) -> list[int]:
    counts: list[Any] = list(shots) if isinstance(shots, list | tuple) else [shots]
    if not counts or not all(type(count) is int and count >= 0 for count in counts):
        raise UserError(f"shots must be whole numbers from 0, such as 5 or 0,1,8, not {counts}.")
    return sorted(set(counts))


def _sources(name: str, task: PromptTask, data: str | None) -> list[str]:
    """A set's name without a split stands for the task's own splits of it."""
    own = task.sources()
    if data is None:
        if not own:
            raise UserError(f"Say what to score on: jaxpt eval MODEL {name} --data FILE.")
        return own
    data = os.fspath(data)
    splits = [source for source in own if source.startswith(f"{data}:")]
    return splits if splits and catalogue.is_named(data) else [data]


def _keep_inputs(inputs: Sequence[str | None], *outputs: str | None) -> None:
    taken = {os.path.realpath(as_path(path)) for path in inputs if path and as_path(path).exists()}
    for output in filter(None, outputs):
        path = os.path.realpath(as_path(output))
        is_in_data = os.path.exists(path) and any(path.startswith(f"{one}/") for one in taken)
        if path in taken or is_in_data:
            raise UserError(f"{output} is already read or written here. Give another name.")
        taken.add(path)
