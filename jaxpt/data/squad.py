"""Questions about passages: SQuAD's JSON, or any table with a question in each row."""

import ast
import dataclasses
import re
from collections.abc import Iterator, Mapping
from typing import Any

from jaxpt.data import tables
from jaxpt.data.labelled import as_number
from jaxpt.data.readers import require_stored_size
from jaxpt.utils.errors import UserError
from jaxpt.utils.files import PathLike

_ANSWER_NAMES = ("answers", "answer", "answer_text")
_OPTIONAL = ("id", "answer_start", "is_impossible", *_ANSWER_NAMES)


@dataclasses.dataclass(frozen=True)
class SpanQuestion:
    id: Any
    text: str
    passage: str
    answers: tuple[str, ...]  # all that count as right; none if it is unanswerable, or to predict
    answer_start: int  # where the file says that the first begins
    place: str
    is_squad2: bool = False  # whether the file has shown by now that some may be unanswerable

    def answer_span(self) -> tuple[int, int]:
        """The first answer's characters. Offsets drift, so the nearest occurrence is taken."""
        if not self.answers:
            return 0, 0
        answer = self.answers[0]
        starts = [found.start() for found in re.finditer(f"(?={re.escape(answer)})", self.passage)]
        if not starts:
            raise UserError(
                f"{self.place}: the answer {answer!r} is not in the context. Copy it from there."
            )
        start = min(starts, key=lambda start: abs(start - self.answer_start))
        return start, start + len(answer)


def read_squad(path: PathLike, *, answered: bool = True) -> Iterator[SpanQuestion]:
    """A file's questions. Unless they must be `answered`, any field of a row may be empty."""
    index, is_squad2, has_answers = -1, False, False
    for index, (place, record) in enumerate(_records(path, keep_blank=not answered)):
        if record.get("id") not in (None, ""):
            place += f" (id {record['id']})"
        # Only a first record without the fields shows that it is the wrong kind of file.
        text, passage = (
            _text(place, name, record.get(name), answered or not (index or name in record))
            for name in ("question", "context")
        )
        is_impossible = str(record.get("is_impossible")).lower() in ("true", "1")
        texts, start = ([], 0) if is_impossible else _answers(record)
        if answered and texts is None:
            raise UserError(
                f"{place}: the question has no answers. Give one from its context or, if it has "
                "none, an empty list or is_impossible=true. `jaxpt predict` needs no answers."
            )
        answers = [_text(place, "an answer", one, True).strip() for one in texts or () if answered]
        has_answers |= bool(texts) or is_impossible
        is_squad2 |= record.get("version") == "v2.0" or (has_answers and texts == [])
        identity = record.get("id", index)
        is_own = is_squad2 or (answered and not texts)
        yield SpanQuestion(identity, text, passage, tuple(answers), start, place, is_own)
    if index < 0:
        raise UserError(f"{path} holds no questions. Give a file in SQuAD's layout.")
    if answered and not has_answers:
        raise UserError(
            f"No question of {path} has an answer, so it can be used only with `jaxpt predict`. "
            "If they are all unanswerable, give them is_impossible=true."
        )


def _records(path: PathLike, keep_blank: bool) -> Iterator[tuple[str, Mapping[str, Any]]]:
    require_stored_size(path)
    if tables.table_format(path) == "json":
        for place, record in tables.read_records(path):
            yield from _nested(place, record, {})
        return
    layouts = [
        {"question": "question", "context": name} | {one: one for one in _OPTIONAL}
        for name in ("context", "passage")
    ]
    yield from tables.read_table(path, layouts, _OPTIONAL, keep_blank=keep_blank)


def _nested(place: str, value: Any, above: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """The questions under a value, down through `data`, `paragraphs` and `qas`."""
    if isinstance(value, list):
        for index, item in enumerate(value):
            yield from _nested(f"{place}[{index}]", item, above)
        return
    if not isinstance(value, dict):
        raise UserError(f"{place}: {value!r:.40} is not an object. Use SQuAD's layout.")
    level = next((key for key in ("data", "paragraphs", "qas") if key in value), None)
    if level is None:
        yield place, above | value
    else:
        above = above | {key: value[key] for key in ("context", "version") if key in value}
        joint = "." if place.endswith("]") else ", "
        yield from _nested(f"{place}{joint}{level}", value[level], above)


def _text(place: str, name: str, value: Any, is_required: bool) -> str:
    text = str(value) if type(value) in (str, int, float) else ""
    if is_required and not text.strip():
        raise UserError(f"{place}: {name} is missing, empty or not text. Fill it in.")
    return re.sub("[\ud800-\udfff]", "\ufffd", text)  # JSON can spell half a character


def _answers(record: Mapping[str, Any]) -> tuple[list[Any] | None, int]:
    """The texts, or None if they are not given, and the first one's offset.

    SQuAD has a list of objects, Hugging Face an object of lists, and a spreadsheet a column each.
    """

    def listed(value: Any) -> list[Any]:
        return value if isinstance(value, list) else [value]

    given = next(
        (record[name] for name in _ANSWER_NAMES if record.get(name) not in (None, "")), None
    )
    if given is None:
        return None, 0
    entries = [one if isinstance(one, dict) else {"text": one} for one in listed(_parsed(given))]
    texts = [text for entry in entries for text in listed(entry.get("text"))]
    starts = listed(entries[0].get("answer_start", record.get("answer_start"))) if entries else []
    start = int(as_number(str(starts[0])) or 0) if starts else 0
    return [] if texts == [""] and start < 0 else texts, start


def _parsed(cell: Any) -> Any:
    """Answers that pandas or Hugging Face wrote into a CSV's cell, as Python prints them."""
    if not (isinstance(cell, str) and re.match(r"""\[?\{\s*['"](text|answer_start)|\[\]$""", cell)):
        return cell

    class WithoutArrays(ast.NodeTransformer):
        def visit_Call(self, node: ast.Call) -> ast.AST:
            return node.args[0] if node.args else node

    try:
        return ast.literal_eval(WithoutArrays().visit(ast.parse(cell, mode="eval")))
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        return cell
