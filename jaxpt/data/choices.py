"""Multiple-choice questions: a user's JSON Lines, Story Cloze's CSV, or RACE's articles."""

import string
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from jaxpt.data import catalogue, tfds
from jaxpt.data.labelled import as_number, as_text
from jaxpt.data.tables import read_table
from jaxpt.utils.console import warn
from jaxpt.utils.errors import UserError

_SENTENCES = [f"InputSentence{number}" for number in range(1, 5)]
_ENDINGS = [f"RandomFifthSentenceQuiz{number}" for number in (1, 2)]
_LAYOUTS = (
    {"context": "context", "question": "question", "choices": "choices", "label": "label"},
    {"article": "article", "questions": "questions", "options": "options", "label": "answers"},
    {name: name for name in _SENTENCES + _ENDINGS} | {"label": "AnswerRightEnding"},
)


class Question(NamedTuple):
    place: str
    context: str
    question: str  # may be empty
    choices: tuple[str, ...]
    answer: int | None  # None where it was not asked for


def read_questions(source: str, *, answered: bool = True) -> list[Question]:
    path = source if str(source).startswith(tfds.PREFIX) else catalogue.locate(source)
    questions = []
    for row in read_table(path, _LAYOUTS, {"question"} if answered else {"question", "label"}):
        for place, context, question, choices, label in _parts(*row, answered):
            choices = choices_of(place, choices)
            answer = answer_index(place, label, choices) if answered else None
            context, question = (
                as_text(place, "context", context),
                as_text(place, "question", question),
            )
            questions.append(Question(place, context, question, choices, answer))
    if not questions:
        raise UserError(f"{source} has no questions. Give a file with one on each line.")
    return questions


def _parts(
    place: str, values: Mapping[str, Any], answered: bool
) -> Iterator[tuple[str, Any, Any, Any, Any]]:
    """A row's questions, each as its place, context, question, choices and label."""
    label = values.get("label")
    if "context" in values:
        yield place, values["context"], values.get("question"), values["choices"], label
    elif "article" in values:
        columns: list[Any] = [
            values["questions"],
            values["options"],
            label if answered else values["options"],
        ]
        if not all(_is_list(column) and len(column) == len(columns[0]) for column in columns):
            raise UserError(f"{place}: questions, options and answers must be lists of one length.")
        for number, (question, options, letter) in enumerate(zip(*columns, strict=True), 1):
            here = f"{place}, question {number}"
            if answered:  # an option may itself be a letter
                letter = as_text(here, "answer", letter)
                letter = _letter(letter) if _letter(letter) is not None else letter
            yield here, values["article"], question, options, letter
    else:
        ending = as_number(str(label))
        if answered and ending not in (1, 2):
            raise UserError(f"{place}: AnswerRightEnding is {label!r}. Write 1 or 2.")
        story = " ".join(as_text(place, name, values[name]) for name in _SENTENCES)
        yield place, story, None, [values[name] for name in _ENDINGS], int(ending == 2)


def _is_list(value: Any) -> bool:
    return hasattr(value, "__len__") and not isinstance(value, str | bytes | dict)


def choices_of(place: str, choices: Any) -> tuple[str, ...]:
    if not _is_list(choices) or len(choices) < 2:
        raise UserError(f'{place}: the choices must be a list of two or more, like ["a", "b"].')
    if any(choice is None for choice in choices):
        warn(f"{place}: one of the choices is null, and is read as an empty text.")
    return tuple(as_text(place, "choice", choice) for choice in choices)


def _letter(label: str) -> int | None:
    is_letter = len(label) == 1 and label in string.ascii_letters
    return string.ascii_lowercase.index(label.lower()) if is_letter else None


def answer_index(place: str, label: Any, choices: tuple[str, ...]) -> int:
    text = as_text(place, "label", label)
    if isinstance(label, str) and text and text in choices:
        return choices.index(text)
    index = as_number(text) if _letter(text) is None else _letter(text)
    if index is None or index not in range(len(choices)):
        raise UserError(
            f"{place}: the label {label!r} is none of the {len(choices)} choices. Give the right "
            "one's index from 0, its letter or its text. Without labels, use `jaxpt predict`."
        )
    return int(index)
