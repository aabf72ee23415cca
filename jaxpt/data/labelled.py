"""Reads labelled examples for two kinds of task.

- Classification and regression: a table of texts or pairs, each with a label or a score.
- Multiple choice: a user's JSON Lines, Story Cloze's CSV, or RACE's articles.
"""

import math
import re
import string
import unicodedata
from collections.abc import Collection, Iterator, Mapping, Sequence, Sized
from typing import Any, NamedTuple

from jaxpt.data import catalogue, tfds
from jaxpt.data.readers import open_binary
from jaxpt.data.tables import Layout, MissingColumn, Row, read_table, require_file, table_text
from jaxpt.utils.console import notice
from jaxpt.utils.errors import UserError, require_choice
from jaxpt.utils.files import PathLike, as_path

LABELLED_SETS = {name: one for name, one in catalogue.CATALOGUE.items() if one.layouts}
# Every named set's layout, pairs first, because a pair's table may also fit a single text's.
KNOWN_LAYOUTS = sorted(
    (layout for one in LABELLED_SETS.values() for layout in one.layouts), key=len, reverse=True
)
DEFAULT_LAYOUT = {"text": "text", "pair": "text_pair", "label": "label"}

_TABLE_SUFFIXES = {".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".parquet"}
_TREE = re.compile(r"\((\d) (.*)\)\s*")

_STORY_SENTENCES = [f"InputSentence{number}" for number in range(1, 5)]
_STORY_ENDINGS = [f"RandomFifthSentenceQuiz{number}" for number in (1, 2)]
_CHOICE_LAYOUTS = (
    {"context": "context", "question": "question", "choices": "choices", "label": "label"},
    {"article": "article", "questions": "questions", "options": "options", "label": "answers"},
    {name: name for name in _STORY_SENTENCES + _STORY_ENDINGS} | {"label": "AnswerRightEnding"},
)


# Classification and regression.


class Labelled(NamedTuple):
    place: str
    texts: tuple[str, ...]
    label: str  # empty where it was not asked for


def set_name(source: Any) -> str | None:
    """The catalogue's name for a source, if it has one."""
    return source.partition(":")[0] if catalogue.is_named(source) else None


def read_labelled(source: PathLike, layouts: Sequence[Layout]) -> list[Labelled]:
    """The examples that have a label. A named set is read by its own layouts."""
    try:
        rows = _rows(source, layouts)
    except MissingColumn as error:
        hint = f"For training, data.{error.role}_field can name another."
        if error.role == "label":
            hint += " A file without labels is for `jaxpt predict`."
        raise UserError(f"{error} {hint}") from None
    labels = [row.values["label"] for row in rows]
    if labels and all(label is None or as_number(str(label)) == -1 for label in labels):
        raise UserError(
            f"{source} has no labels: all are -1 or null, as in a test set whose labels are "
            "secret. `jaxpt predict` writes predictions for it."
        )
    # SNLI and MultiNLI mark the pairs on which their annotators did not agree.
    is_tfds = str(source).startswith(tfds.PREFIX)
    if is_tfds or {"-", *LABELLED_SETS["snli"].labels} >= set(map(str, labels)):
        rows = [row for row in rows if row.values["label"] != (None if is_tfds else "-")]
        if len(rows) < len(labels):
            notice(f"{source}: left out {len(labels) - len(rows):,} with no agreed label.")
    return _examples(source, rows)


def read_unlabelled(source: PathLike, layouts: Sequence[Layout]) -> list[Labelled]:
    """Every example. A text file with no header has one on each line."""
    suffixes = {suffix.lower() for suffix in as_path(source).suffixes}
    is_table = set_name(source) or str(source).startswith(tfds.PREFIX) or suffixes & _TABLE_SUFFIXES
    if not is_table:
        layouts = [layout for layout in layouts if not layout["text"].isdecimal()]
    try:
        rows = _rows(source, layouts, {"label"}, titled=bool(is_table))
    except MissingColumn:
        if is_table:
            raise
        rows = [Row(place, {"text": line}) for place, line in _lines(source)]
    for row in rows:
        row.values.pop("label", None)
    return _examples(source, rows)


def _rows(
    source: PathLike, layouts: Sequence[Layout], optional: Collection[str] = (), titled: bool = True
) -> list[Row]:
    if str(source).startswith(tfds.PREFIX):
        own = tfds.own_layouts(str(source)) if DEFAULT_LAYOUT in layouts else []
        return list(read_table(source, [*layouts, *own], optional))
    if name := set_name(source):
        require_choice("A classification set", name, LABELLED_SETS)
        layouts = LABELLED_SETS[name].layouts
    path = catalogue.locate(source)
    require_file(path)
    with open_binary(path) as file:
        start = file.read(64)
    if re.match(rb"\(\d \(\d ", start):
        return _trees(path)
    if re.match(rb"[\w-]+\t[01]\t[*?]*\t", start):  # CoLA's files have no header
        layouts = [*layouts, {"text": "4", "label": "2"}]
    return list(read_table(path, layouts, optional, titled=titled))


def _lines(path: PathLike) -> list[tuple[str, str]]:
    lines = enumerate(table_text(path).split("\n"), 1)
    return [(f"{path}, line {number}", line) for number, line in lines if line.strip()]


def _trees(path: PathLike) -> list[Row]:
    """The Stanford Sentiment Treebank: the root's label, and the leaves as the text."""
    rows = []
    for place, line in _lines(path):
        tree = _TREE.fullmatch(line)
        if not tree or line.count("(") != line.count(")"):
            raise UserError(f"{place} is not a tree like (3 (2 Good) (2 film)). Mend or remove it.")
        text = " ".join(re.findall(r"\(\d ([^()]+)\)", line))
        text = text.replace("-LRB-", "(").replace("-RRB-", ")")
        rows.append(Row(place, {"text": text, "label": tree[1]}))
    return rows


def _examples(source: PathLike, rows: Sequence[Row]) -> list[Labelled]:
    if not rows:
        raise UserError(f"{source} has no examples. Give a file with rows under its header.")
    roles = ["text", "pair"] if any("pair" in row.values for row in rows) else ["text"]
    examples = []
    for place, values in rows:
        label = as_text(place, "label", values.get("label"))
        if "label" in values and label.lower() in ("", "nan"):
            raise UserError(f"{place}: the label is empty. Fill it in, or remove the row.")
        texts = tuple(as_text(place, role, values.get(role)) for role in roles)
        examples.append(Labelled(place, texts, label))
    if not any(example.texts[0] for example in examples):
        raise UserError(f"Every text of {source} is empty. Check which column holds them.")
    if empty := [example.place for example in examples if not all(example.texts)]:
        notice(f"{len(empty):,} example(s) have an empty text. The first is at {empty[0]}.")
    return examples


def as_text(place: str, role: str, value: Any) -> str:
    """A cell's value as stripped text, whatever the file's format."""
    if isinstance(value, Sized) and not isinstance(value, str | bytes):
        raise UserError(f"{place}: the {role} has several parts. Give a single value.")
    if isinstance(value, bool):
        return str(value).lower()
    try:
        # Encoding finds the halves of surrogate pairs that JSON's escapes can spell.
        content = (
            value if isinstance(value, bytes) else str("" if value is None else value).encode()
        )
        return content.decode().strip()
    except UnicodeError as error:
        raise UserError(f"{place}: the {role} is not valid UTF-8 ({error}). Mend it.") from None


def as_number(text: str) -> float | None:
    """A finite number, with a decimal point or comma. In 1,234 the comma is ambiguous."""
    text = unicodedata.normalize("NFKC", text).strip().replace("\N{MINUS SIGN}", "-")
    if re.fullmatch(r"[+-]?[1-9]\d{0,2},\d{3}", text):
        return None
    if not re.fullmatch(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)([eE][+-]?\d+)?", text):
        return None
    number = float(text.replace(",", "."))
    return number if math.isfinite(number) else None


# Multiple choice.


class Question(NamedTuple):
    place: str
    context: str
    question: str  # may be empty
    choices: tuple[str, ...]
    answer: int | None  # None where it was not asked for


def read_questions(source: str, *, answered: bool = True) -> list[Question]:
    """The multiple-choice questions of a file or a named set."""
    path = source if str(source).startswith(tfds.PREFIX) else catalogue.locate(source)
    questions = []
    for row in read_table(
        path, _CHOICE_LAYOUTS, {"question"} if answered else {"question", "label"}
    ):
        for place, context, question, choices, label in _row_questions(*row, answered):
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


def _row_questions(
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
        story = " ".join(as_text(place, name, values[name]) for name in _STORY_SENTENCES)
        yield place, story, None, [values[name] for name in _STORY_ENDINGS], int(ending == 2)


def _is_list(value: Any) -> bool:
    return hasattr(value, "__len__") and not isinstance(value, str | bytes | dict)


def choices_of(place: str, choices: Any) -> tuple[str, ...]:
    """Checks a question's choices, and returns them as text."""
    if not _is_list(choices) or len(choices) < 2:
        raise UserError(f'{place}: the choices must be a list of two or more, like ["a", "b"].')
    if any(choice is None for choice in choices):
        raise UserError(f"{place}: one of the choices is null. Fill it in, or take it out.")
    return tuple(as_text(place, "choice", choice) for choice in choices)


def _letter(label: str) -> int | None:
    is_letter = len(label) == 1 and label in string.ascii_letters
    return string.ascii_lowercase.index(label.lower()) if is_letter else None


def answer_index(place: str, label: Any, choices: tuple[str, ...]) -> int:
    """The index of the right choice, from a label that is its text, its letter or its index."""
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
