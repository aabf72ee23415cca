"""Reads labelled examples for two kinds of task.

- Classification and regression: a table of texts or pairs, each with its labels or a score, or
  fastText's lines.
- Multiple choice: a user's JSON Lines, Story Cloze's CSV, or RACE's articles.
"""

import ast
import contextlib
import itertools
import json
import math
import os
import re
import string
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any, NamedTuple

from jaxpt.data import catalogue, hub, tfds
from jaxpt.data.hub_layouts import class_names
from jaxpt.data.readers import read_lines
from jaxpt.data.tables import (
    Layout,
    MissingColumn,
    Row,
    is_named_table,
    parquet_column,
    read_table,
    table_format,
)
from jaxpt.utils.console import notice
from jaxpt.utils.errors import UserError, require_choice
from jaxpt.utils.files import PathLike
from jaxpt.utils.spool import Lazy, spooled

LABELLED_SETS = {name: one for name, one in catalogue.CATALOGUE.items() if one.layouts}
# Every named set's layout, pairs first, because a pair's table may also fit a single text's.
KNOWN_LAYOUTS = sorted(
    (layout for one in LABELLED_SETS.values() for layout in one.layouts), key=len, reverse=True
)
DEFAULT_LAYOUT = {"text": "text", "pair": "text_pair", "label": "label"}

_TREE = re.compile(r"\((\d) (.*)\)\s*")
_FASTTEXT_LABEL = re.compile(r"(?<!\S)__label__(\S+)")
_FASTTEXT_LINE = re.compile(r"^\s*__label__\S|\s__label__\S+\s*$")
_COLA_LINE = re.compile(r"[\w-]+\t[01]\t[*?]*\t")  # its files have no header
TOTALS_NAME = re.compile(
    r"((grand|sub)[ -]?)?(totals?|sum|summe|gesamt|totale|totaal|итого|合计|合計|average|mean)?\W*",
    re.IGNORECASE,
)
_FLAGS = {"0": False, "0.0": False, "false": False, "1": True, "1.0": True, "true": True}
_MIN_ROWS_OF_A_SUM = 10  # below that, a score may be the sum of the others by chance

_STORY_SENTENCES = [f"InputSentence{number}" for number in range(1, 5)]
_STORY_ENDINGS = [f"RandomFifthSentenceQuiz{number}" for number in (1, 2)]
_CHOICE_LAYOUTS = (
    {"context": "context", "question": "question", "choices": "choices", "label": "label"},
    {"article": "article", "questions": "questions", "options": "options", "label": "answers"},
    {name: name for name in _STORY_SENTENCES + _STORY_ENDINGS} | {"label": "AnswerRightEnding"},
    # RACE and Story Cloze as the hub has them.
    {"article": "article", "question": "question", "options": "options", "label": "answer"},
    {name: f"input_sentence_{number}" for number, name in enumerate(_STORY_SENTENCES, 1)}
    | {name: f"sentence_quiz{number}" for number, name in enumerate(_STORY_ENDINGS, 1)}
    | {"label": "answer_right_ending"},
)


# Classification and regression.


Label = str | tuple[str, ...]  # a tuple where the file lists several, or none


class ClassName(str):
    """The name that a file gives to a label's number. A model may know only the `number`."""

    number: str


class Labelled(NamedTuple):
    place: str
    texts: tuple[str, ...]
    label: Label  # empty where it was not asked for


def in_fixed_order(texts: Iterable[str]) -> list[str]:
    """An example's texts, for its key: a swapped pair is no new example."""
    return sorted(texts, key=str.casefold)


def set_name(source: Any) -> str | None:
    """The catalogue's name for a source, if it has one."""
    return source.partition(":")[0] if catalogue.is_named(source) else None


def read_labelled(
    source: PathLike,
    layouts: Sequence[Layout],
    *,
    may_be_empty: bool = False,
    keep_totals: bool = False,
) -> Sequence[Labelled]:
    """The examples that have a label. A named set is read by its own layouts.

    Where a label `may_be_empty`, an example has any number, and each may have a column of 0 and 1.
    """
    try:
        rows = _rows(source, layouts, labelled=True)
    except MissingColumn as error:
        hint = f"For training, data.{error.role}_field can name another."
        flags = _flag_columns(source, layouts) if error.role == "label" else []
        if flags:
            hint += (
                f" If each of {', '.join(flags[:30])} is a label that 1 marks, train with "
                "data.multi_label=true."
            )
        elif error.role == "label":
            hint += " A file without labels is for `jaxpt predict`."
        if not (flags and may_be_empty):
            raise UserError(f"{error} {hint}") from None
        notice(f"{source}: the labels are the columns {', '.join(flags)}.")
        rows = (_flagged(row, flags) for row in _whole_rows(source, layouts))
    is_tfds, labels = str(source).startswith(tfds.PREFIX), dict[Label, str]()

    def examples() -> Iterator[Labelled]:
        for place, values in rows:
            label = _label(place, values["label"])
            yield Labelled(place, _texts(place, values), label)

    found = spooled(examples())
    if found and not keep_totals and _is_totals(found[-1], found[:-1]):
        notice(f"{found[-1].place} is a row of totals, and is left out.")
        found = found[:-1]
    for place, _, label in found:
        # Scores may all differ, and a few are enough to tell what follows.
        if len(labels) < 10 or label in ("", "-1"):
            labels.setdefault(label, place)
    if labels and all(label == "" or as_number(str(label)) == -1 for label in labels):
        raise UserError(
            f"{source} has no labels: all are -1 or empty, as in a test set whose labels are "
            "secret. `jaxpt predict` writes predictions for it."
        )
    # SNLI and MultiNLI mark the pairs on which their annotators did not agree.
    has_names = any(isinstance(label, ClassName) for label in labels)
    unagreed = "" if is_tfds else "-1" if has_names else "-"
    if unagreed in labels and (
        unagreed != "-" or {"-", *LABELLED_SETS["snli"].labels} >= set(labels)
    ):
        count, found = len(found), spooled(one for one in found if one.label != unagreed)
        notice(f"{source}: left out {count - len(found):,} with no agreed label.")
    elif "" in labels and not may_be_empty:
        raise UserError(
            f"{labels['']}: the label is empty. Fill it in, or remove the row. If an example may "
            "have several labels or none, set data.multi_label=true."
        )
    if found and not any(one.texts[0] for one in found):
        raise UserError(f"Every text of {source} is empty. Check which column holds them.")
    return _checked(source, found)


def read_unlabelled(source: PathLike, layouts: Sequence[Layout]) -> Sequence[Labelled]:
    """An example for each row, empty ones too. A text file with no header has one on each line."""
    rows = _rows(source, layouts, labelled=False)
    return _checked(source, spooled(Labelled(place, _texts(place, v), "") for place, v in rows))


def read_texts(
    source: PathLike, column: str | None = None, usual: Sequence[str] = ("text", "sentence")
) -> Iterator[str]:
    """Each line of a text file, or a column of each row of a table, or else a `usual` one."""
    layouts = [{"text": name} for name in ([column] if column else usual)]
    if column is None and _is_plain(source, [*layouts, DEFAULT_LAYOUT]):
        return read_lines(source)
    rows = read_table(source, layouts, keep_blank=True, limited=False)
    return (as_text(place, "text", values["text"]) for place, values in rows)


def read_columns(source: str, names: Sequence[str]) -> Iterator[dict[str, Any]]:
    """Some cells of each row that is predicted. A line of plain text is the column `text`."""
    path = source if source.startswith(tfds.PREFIX) else catalogue.locate(source)
    may_be_plain = list(names) == ["text"] and not source.startswith(tfds.PREFIX)
    if may_be_plain and _is_plain(path, [DEFAULT_LAYOUT]):
        return ({"text": line} for line in read_lines(path))
    rows = read_table(path, [{name: name for name in names}], keep_blank=True, limited=False)
    return (
        {n: row[n] if isinstance(row[n], list | dict) else as_text(place, n, row[n]) for n in names}
        for place, row in rows
    )


def _first_line(path: PathLike) -> str:
    return next(line for line in read_lines(path) if line.strip())


def _is_plain(path: PathLike, layouts: Sequence[Layout]) -> bool:
    if os.path.exists(path) and not os.path.isfile(path):
        return True  # a pipe can be read only once
    is_table = is_named_table(path) or table_format(path) != "text"
    return not (is_table or _is_header(_first_line(path), layouts))


def _rows(source: PathLike, layouts: Sequence[Layout], labelled: bool) -> Iterator[Row]:
    optional = () if labelled else {"label"}
    if str(source).startswith(tfds.PREFIX):
        own = tfds.own_layouts(str(source)) if DEFAULT_LAYOUT in layouts else []
        return read_table(source, [*layouts, *own], optional)
    if name := set_name(source):
        require_choice("A classification set", name, LABELLED_SETS)
        layouts = LABELLED_SETS[name].layouts
    path = catalogue.locate(source)
    if table_format(path) == "text":
        first = _first_line(path)
        if re.match(r"\(\d \(\d ", first):
            return _trees(path)
        if _FASTTEXT_LINE.search(first):
            return _fasttext_rows(path, labelled)
        if _COLA_LINE.match(first):
            layouts = [*layouts, {"text": "4", "label": "2"}]
        elif not (labelled or name or is_named_table(path) or _is_header(first, layouts)):
            return (Row(place, {"text": line}) for place, line in _lines(path))
    elif labelled and table_format(path) == "parquet":
        return _parquet_rows(path, layouts)
    return read_table(path, layouts, optional, keep_blank=not labelled, limited=False)


def _parquet_rows(path: PathLike, layouts: Sequence[Layout]) -> Iterator[Row]:
    """The hub's tables hold a class as its number, and a score as a float32."""
    import numpy as np

    rows, column = read_table(path, layouts, limited=False), parquet_column(path, layouts, "label")
    names, named = class_names(path).get(column, []), dict[Any, Any]()
    if all(as_number(name) is None for name in names):  # or a name could pass for another's number
        for number, name in enumerate(names):
            named[number] = ClassName(name.strip())
            named[number].number = str(number)
    is_from_hub = hub.is_download(path)

    def original(label: Any) -> Any:
        if is_from_hub and isinstance(label, float) and float(np.float32(label)) == label:
            return str(np.float32(label))  # 3.8, and not 3.799999952316284
        return named.get(label, label) if isinstance(label, int) else label

    return (Row(place, values | {"label": original(values["label"])}) for place, values in rows)


def _whole_rows(source: PathLike, layouts: Sequence[Layout]) -> Iterator[Row]:
    """Each row's texts by their roles, and its other cells by their names."""
    texts = [{role: name for role, name in one.items() if role != "label"} for one in layouts]
    return read_table(catalogue.locate(source), texts, others=True, limited=False)


def _flag_columns(source: PathLike, layouts: Sequence[Layout]) -> list[str]:
    """The columns of 0 and 1, if there are several and the user has named no column of labels."""
    if str(source).startswith(tfds.PREFIX) or layouts[0]["label"] != DEFAULT_LAYOUT["label"]:
        return []
    try:
        rows = [values for _, values in itertools.islice(_whole_rows(source, layouts), 1000)]
    except MissingColumn:
        return []
    flags = [
        name
        for name in (rows[0] if rows else ())
        if name not in DEFAULT_LAYOUT
        and sum(str(row.get(name)).strip().lower() in _FLAGS for row in rows) > 0.75 * len(rows)
    ]
    return flags if len(flags) > 1 else []


def _flagged(row: Row, flags: Sequence[str]) -> Row:
    labels = []
    for name in flags:
        if (cell := as_text(row.place, name, row.values.get(name)).lower()) not in _FLAGS:
            raise UserError(f"{row.place}: {name} is {cell!r}. Write 0 or 1.")
        labels += [name] * _FLAGS[cell]
    return Row(row.place, row.values | {"label": labels})


def _is_header(line: str, layouts: Sequence[Layout]) -> bool:
    """Whether a text file starts with a header. A line of prose may begin with "Text, "."""
    names = [name.strip(' "').casefold() for name in re.split(r"[\t,;|]", line)]
    known = {name.casefold() for layout in layouts for name in layout.values()}
    texts = {layout["text"].casefold() for layout in layouts if not layout["text"].isdecimal()}
    is_prose = "\t" not in line and bool(re.search(r"[,;|]( |$)", line))
    if len(names) < 2:  # as a spreadsheet saves one column as text
        return line.strip('"') == layouts[0]["text"]
    if texts.isdisjoint(names):
        return False
    return not is_prose or len(known.intersection(names)) > 1


def _lines(path: PathLike) -> Iterator[tuple[str, str]]:
    return ((f"{path}, line {number}", line) for number, line in enumerate(read_lines(path), 1))


def _trees(path: PathLike) -> Iterator[Row]:
    """The Stanford Sentiment Treebank: the root's label, and the leaves as the text."""
    for place, line in _lines(path):
        if not line.strip():
            continue
        tree = _TREE.fullmatch(line)
        if not tree or line.count("(") != line.count(")"):
            raise UserError(f"{place} is not a tree like (3 (2 Good) (2 film)). Mend or remove it.")
        text = " ".join(re.findall(r"\(\d ([^()]+)\)", line))
        text = text.replace("-LRB-", "(").replace("-RRB-", ")")
        yield Row(place, {"text": text, "label": tree[1]})


def _fasttext_rows(path: PathLike, labelled: bool) -> Iterator[Row]:
    for place, line in _lines(path):
        labels = _FASTTEXT_LABEL.findall(line)
        if labelled and line.strip() and not labels:
            raise UserError(f"{place} has no __label__, and the first line has. Give it one.")
        if labels or not labelled:
            yield Row(place, {"text": _FASTTEXT_LABEL.sub("", line), "label": labels})


def _texts(place: str, values: Mapping[str, Any]) -> tuple[str, ...]:
    return tuple(as_text(place, role, values[role]) for role in ("text", "pair") if role in values)


def _label(place: str, value: Any) -> Label:
    if isinstance(value, ClassName):
        return value
    if _is_list(value):
        labels = tuple(as_text(place, "label", one) for one in value)
        return labels[0] if len(labels) == 1 else labels
    label = as_text(place, "label", value)
    return "" if label.lower() == "nan" else label


def _is_totals(last: Labelled, others: Sequence[Labelled]) -> bool:
    """Whether a table ends with the row that a spreadsheet adds under its columns."""
    total, is_named = as_number(str(last.label)), TOTALS_NAME.fullmatch(last.texts[0])
    if total is None or not others:
        return bool(is_named and last.texts[0] and last.label == "")
    numbers = (as_number(str(one.label)) for one in others)
    if not is_named and any((number or 0) >= total for number in itertools.islice(numbers, 1000)):
        return False  # which spares most tables a pass
    numbers = (as_number(str(one.label)) for one in others)
    values = [number for number in numbers if number is not None]
    if not values:  # a count of the classes
        return bool(is_named)
    if total in values:
        return False
    if not is_named:
        return len(values) >= _MIN_ROWS_OF_A_SUM and math.isclose(total, sum(values))
    summaries = sum(values), sum(values) / len(values), len(values)
    return total > max(values) or any(math.isclose(total, x, abs_tol=0.051) for x in summaries)


def _checked(source: PathLike, examples: Sequence[Labelled]) -> Sequence[Labelled]:
    """The examples, all as pairs if one is: a record of JSON may leave its second text out."""
    if not examples:
        raise UserError(f"{source} has no examples. Give a file with rows under its header.")
    sizes, empty, first = set(), 0, None
    for place, texts, _ in examples:
        sizes.add(len(texts))
        if not all(texts):
            empty, first = empty + 1, first or place
    if empty:
        notice(f"{empty:,} example(s) have an empty text. The first is at {first}.")
    if len(sizes) == 1:
        return examples
    notice(f"Some examples of {source} have no second text, so it is taken to be empty.")

    def as_pair(index: int) -> Labelled:
        return examples[index]._replace(texts=(*examples[index].texts, "")[:2])

    return Lazy(as_pair, range(len(examples)))


def as_list(cell: str) -> list[str] | None:
    """The items of a list that was saved in a cell, as JSON, pandas or NumPy writes it."""
    if not (cell.startswith("[") and cell.endswith("]")):
        return None
    quoted = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
    item = rf"{quoted}|[-+]?\d+(?:\.\d*)?(?![\d.])"
    if not re.fullmatch(rf"\[\s*(?:(?:{item})[\s,]*)*\]", cell):
        return None
    with contextlib.suppress(ValueError):  # its escapes are not Python's
        return [str(one).strip() for one in json.loads(cell)]
    with contextlib.suppress(SyntaxError, ValueError):
        return [str(ast.literal_eval(one)).strip() for one in re.findall(item, cell)]
    return None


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


def read_questions(source: str, *, answered: bool = True) -> Sequence[Question]:
    """The multiple-choice questions of a file or a named set.

    Unless they are to be `answered`, a row whose choices are at fault gives a question with none.
    """
    path = source if str(source).startswith(tfds.PREFIX) else catalogue.locate(source)
    optional, faults = {"question"} if answered else {"question", "label"}, list[str]()

    def checked(place: str, choices: Any) -> tuple[str, ...]:
        try:
            return choices_of(place, choices)
        except UserError as error:
            if answered:
                raise
            faults.append(str(error))
            return ()

    def questions() -> Iterator[Question]:
        rows = read_table(path, _CHOICE_LAYOUTS, optional, keep_blank=not answered, limited=False)
        for row in rows:
            for place, context, question, choices, label in _row_questions(*row, answered):
                is_cell, choices = isinstance(choices, str), checked(place, choices)
                answer = answer_index(place, label, choices) if answered else None
                number = as_number(str(label))  # a cell does not say whether it is a number or text
                if answered and is_cell and number != answer and number in range(len(choices)):
                    raise UserError(
                        f"{place}: the label {label} is both a choice and another one's index. "
                        "Give the right one's letter."
                    )
                texts = as_text(place, "context", context), as_text(place, "question", question)
                yield Question(place, *texts, choices, answer)

    found = spooled(questions())
    if not found:
        raise UserError(f"{source} has no questions. Give a file with one on each line.")
    if len(faults) == len(found):
        raise UserError(faults[0])
    if faults:
        notice(f"{len(faults):,} row(s) get an empty prediction. {faults[0]}")
    return found


def _row_questions(
    place: str, values: Mapping[str, Any], answered: bool
) -> Iterator[tuple[str, Any, Any, Any, Any]]:
    """A row's questions, each as its place, context, question, choices and label."""
    label = values.get("label")
    if "context" in values:
        yield place, values["context"], values.get("question"), values["choices"], label
    elif "article" in values:
        if "question" in values:
            one = {"questions": [values["question"]], "options": [values["options"]]}
            values, label = {**values, **one}, [label]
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
    choices = as_list(choices.strip()) if isinstance(choices, str) else choices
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
