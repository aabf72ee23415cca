"""Questions about passages: SQuAD's JSON, or JSON Lines with a question on each line."""

import dataclasses
import json
import re
from collections.abc import Iterator
from typing import Any

from jaxpt.data.labelled import as_number
from jaxpt.data.readers import decode_json_from
from jaxpt.data.tables import table_text
from jaxpt.utils.errors import UserError
from jaxpt.utils.files import PathLike


@dataclasses.dataclass(frozen=True)
class SpanQuestion:
    id: Any
    text: str
    passage: str
    answers: tuple[str, ...]  # all that count as right; none in a file without answers
    answer_start: int  # where the file says that the first begins
    place: str

    def answer_span(self) -> tuple[int, int]:
        """The first answer's characters. Offsets drift, so the nearest occurrence is taken."""
        answer = self.answers[0]
        starts = [found.start() for found in re.finditer(f"(?={re.escape(answer)})", self.passage)]
        if not starts:
            raise UserError(
                f"{self.place}: the answer {answer!r} is not in the context. Copy it from there."
            )
        start = min(starts, key=lambda start: abs(start - self.answer_start))
        return start, start + len(answer)


def read_squad(path: PathLike, *, answered: bool = True) -> list[SpanQuestion]:
    """The questions about passages in a file."""
    questions: list[SpanQuestion] = []
    for place, value in _json_values(path):
        for where, record, passage in _squad_records(place, value):
            questions.append(_span_question(where, record, passage, len(questions), answered))
    if not questions:
        raise UserError(f"{path} holds no questions. Give a file in SQuAD's layout.")
    return questions


def _json_values(path: PathLike) -> Iterator[tuple[str, Any]]:
    """Each JSON value in the file, and its place."""
    text = table_text(path)
    line, counted, end = 1, 0, 0
    while found := re.compile(r"\S").search(text, end):
        line, counted = line + text.count("\n", counted, found.start()), found.start()
        place = f"{path}, line {line}"
        try:
            value, end = decode_json_from(place, text, found.start())
        except json.JSONDecodeError as error:
            raise UserError(
                f"{path}, line {error.lineno}, column {error.colno}: not valid JSON "
                f"({error.msg}). Give SQuAD's JSON, or JSON Lines."
            ) from None
        yield place, value


def _squad_records(place: str, value: Any, passage: Any = None) -> Iterator[tuple[str, Any, Any]]:
    """The questions under a value, down through `data`, `paragraphs` and `qas`."""
    if isinstance(value, list):
        for index, item in enumerate(value):
            yield from _squad_records(f"{place}[{index}]", item, passage)
        return
    if not isinstance(value, dict):
        raise UserError(f"{place}: {value!r:.40} is not an object. Use SQuAD's layout.")
    passage = value.get("context", passage)
    level = next((key for key in ("data", "paragraphs", "qas") if key in value), None)
    if level is None:
        yield place, value, passage
    else:
        joint = "." if place.endswith("]") else ", "
        yield from _squad_records(f"{place}{joint}{level}", value[level], passage)


def _required_text(place: str, name: str, value: Any) -> str:
    if not isinstance(value, str) or not value.strip():
        raise UserError(f"{place}: {name} is missing, empty or not text. Fill it in.")
    return re.sub("[\ud800-\udfff]", "\ufffd", value)  # JSON can spell half a character


def _span_question(
    place: str, record: dict[str, Any], passage: Any, index: int, answered: bool
) -> SpanQuestion:
    if "id" in record:
        place += f" (id {record['id']})"
    text, passage = (
        _required_text(place, "question", record.get("question")),
        _required_text(place, "context", passage),
    )
    answers, start = _span_answers(place, record.get("answers")) if answered else ((), 0)
    return SpanQuestion(record.get("id", index), text, passage, answers, start, place)


def _span_answers(place: str, answers: Any) -> tuple[tuple[str, ...], int]:
    """SQuAD has a list of objects, and Hugging Face and TFDS an object of lists."""

    def listed(value: Any) -> list[Any]:
        return value if isinstance(value, list) else [] if value is None else [value]

    entries = [entry if isinstance(entry, dict) else {"text": entry} for entry in listed(answers)]
    texts = [text for entry in entries for text in listed(entry.get("text"))]
    if not texts:
        raise UserError(
            f"{place}: the question has no answers. Give each an answer from its context, as in "
            "SQuAD 1.1, or leave it out. `jaxpt predict` needs no answers."
        )
    start = as_number(str(next(iter(listed(entries[0].get("answer_start"))), 0)))
    stripped = tuple(_required_text(place, "an answer's text", text).strip() for text in texts)
    return stripped, int(start or 0)
