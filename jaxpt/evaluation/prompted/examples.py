"""A task's data, put through its templates."""

import dataclasses
import functools
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

from jaxpt.core.errors import UserError, did_you_mean
from jaxpt.core.files import as_path
from jaxpt.data import catalogue
from jaxpt.data.choices import answer_index, choices_of
from jaxpt.data.corpus import files_of
from jaxpt.data.labelled import as_text
from jaxpt.data.prompt_readers import read_columns
from jaxpt.data.tables import Row
from jaxpt.evaluation.prompted.task import PromptTask, pieces


class Example(NamedTuple):
    place: str
    source: str
    number: int  # in its file, which with the seed decides its demonstrations
    section: str
    prompt: str
    joiner: str
    choices: tuple[str, ...]
    label: int  # the right choice, or 0 where there are none
    answers: tuple[str, ...]  # the right texts; a demonstration shows the first
    ending: str
    identity: frozenset[Hashable]  # examples with any of this in common never share a prompt


class Reader:
    """Reads each source once, however many numbers of shots it serves."""

    def __init__(self, task: PromptTask) -> None:
        self._task = task
        self._rows = functools.cache(functools.partial(_read_rows, task))
        self._examples: dict[tuple[str, str], list[Example]] = {}

    def examples(self, source: str, shots: int = 0) -> list[Example]:
        task = dataclasses.replace(self._task, prompt=self._task.prompt_for(shots))
        if (key := (source, task.prompt)) not in self._examples:
            rows = enumerate(self._rows(source))
            self._examples[key] = [_example(task, source, number, row) for number, row in rows]
        return self._examples[key]


def _read_rows(task: PromptTask, source: str) -> list[Row]:
    path = str(catalogue.locate(source)) if catalogue.is_named(source) else source
    is_several = as_path(path).is_dir() or any(mark in path for mark in "*?[")
    rows = [row for file in (files_of(path) if is_several else [path]) for row in _rows(task, file)]
    if not rows:
        raise UserError(f"{source} has no examples for this task. Check that it is the right file.")
    columns = task.columns()
    for place, values in rows:
        if missing := next((name for name in columns if name not in values), None):
            raise UserError(
                f"{place} has no {missing!r}, which the task names.{did_you_mean(missing, values)} "
                f"It has: {', '.join(values)}."
            )
    return rows


def _rows(task: PromptTask, path: str) -> list[Row]:
    if task.read is None:
        return [
            Row(place, {k: v.strip() if isinstance(v, str) else v for k, v in values.items()})
            for place, values in read_columns(path, *task.columns())
        ]
    return [
        row if isinstance(row, Row) else Row(f"{path}, example {number}", dict(row))
        for number, row in enumerate(task.read(path), 1)
    ]


def _example(task: PromptTask, source: str, number: int, row: Row) -> Example:
    place, values = row
    prompt, ending = _filled(task.prompt, row), _filled(task.ending, row)
    if isinstance(task.choices, str):
        choices = _texts(row, task.choices)
    else:
        choices = tuple(_filled(template, row) for template in task.choice_templates())
    if task.choices:
        choices_of(place, choices)
        label = _label(task, place, values[task.answer], choices)
        answers = choices[label : label + 1]
    else:
        label, answers = 0, _texts(row, task.answer)
        if not answers or not answers[0].strip():
            raise UserError(f"{place}: the {task.answer} is empty. Fill it in, or remove the row.")
    related = _texts(row, task.related_by) if task.related_by else ()
    return Example(
        place=place,
        source=source,
        number=number,
        section=_text(place, task.section, values[task.section]) if task.section else source,
        prompt=prompt,
        joiner=task.joiner if prompt[-1:].strip() else "",
        choices=choices,
        label=label,
        answers=answers,
        ending=ending,
        identity=frozenset([(prompt, frozenset(choices), ending), *filter(None, related)]),
    )


def _label(task: PromptTask, place: str, label: Any, choices: tuple[str, ...]) -> int:
    if not isinstance(task.choices, Mapping):
        return answer_index(place, label, choices)
    known = [as_text(place, "label", key) for key in task.choices]
    if (text := as_text(place, task.answer, label)) not in known:
        raise UserError(
            f"{place}: the label {text!r} is none of {', '.join(known)}. Mend it, or add it to "
            "the task's choices."
        )
    return known.index(text)


def _filled(template: str, row: Row) -> str:
    return "".join(
        text + (_text(row.place, name, row.values[name]) if name else "")
        for text, name in pieces(template)
    )


def _text(place: str, name: str, value: Any) -> str:
    """A reader's white space is kept, because it is part of the prompt."""
    checked = as_text(place, name, value)
    return value if isinstance(value, str) else checked


def _texts(row: Row, name: str) -> tuple[str, ...]:
    value = row.values[name]
    items = value if isinstance(value, list | tuple) else [value]
    return tuple(_text(row.place, name, item) for item in items)
