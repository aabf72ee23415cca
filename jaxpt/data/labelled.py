"""Texts and pairs of texts with a label or a score each."""

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from jaxpt.core.errors import UserError
from jaxpt.core.files import PathLike, as_path
from jaxpt.core.progress import notice
from jaxpt.data import catalogue, tfds
from jaxpt.data.labelled_sets import LABELLED_SETS
from jaxpt.data.readers import open_binary
from jaxpt.data.tables import Layout, MissingColumn, Row, read_table, table_text

DEFAULT_LAYOUT = {"text": "text", "pair": "text_pair", "label": "label"}

_TABLE_SUFFIXES = {".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".parquet"}
_TREE = re.compile(r"\((\d) (.*)\)\s*")


class Labelled(NamedTuple):
    place: str
    texts: tuple[str, ...]
    label: str  # empty where it was not asked for


def set_name(source: Any) -> str | None:
    """The catalogue's name for a source, if it has one."""
    return source.partition(":")[0] if catalogue.is_named(source) else None


def read_labelled(source: PathLike, layouts: Sequence[Layout]) -> list[Labelled]:
    """The examples that have a label. A named set is read by its own layouts."""
    rows = _rows(source, layouts, set())
    if rows and all(_is_hidden(row.values["label"]) for row in rows):
        raise UserError(
            f"{source} has no labels: every one is {rows[0].values['label']!r}, as in a test set "
            "whose labels are secret. `jaxpt predict` writes predictions for it."
        )
    # These sources mark the examples on which the annotators did not agree.
    mark = None if str(source).startswith(tfds.PREFIX) else "-"
    if mark is None or any(layout["label"] == "gold_label" for layout in _own(source) or layouts):
        kept = [row for row in rows if row.values["label"] != mark]
        if len(kept) < len(rows):
            notice(f"{source}: left out {len(rows) - len(kept):,} examples with no agreed label.")
        rows = kept
    return _examples(source, rows)


def read_unlabelled(source: PathLike, layouts: Sequence[Layout]) -> list[Labelled]:
    """Every example. A plain text file has one on each line."""
    try:
        rows = _rows(source, layouts, {"label"})
    except MissingColumn:
        is_table = _TABLE_SUFFIXES & {suffix.lower() for suffix in as_path(source).suffixes}
        is_path = not (_own(source) or str(source).startswith(tfds.PREFIX))
        if is_table or not is_path or all("pair" in layout for layout in layouts):
            raise
        rows = [Row(place, {"text": line}) for place, line in _lines(source)]
    for row in rows:
        row.values.pop("label", None)
    return _examples(source, rows)


def _own(source: PathLike) -> Sequence[Layout]:
    name = set_name(source)
    if name and name not in LABELLED_SETS:
        raise UserError(f"{name} is not a classification set: {', '.join(LABELLED_SETS)} are.")
    return LABELLED_SETS[name].layouts if name else ()


def _rows(source: PathLike, layouts: Sequence[Layout], optional: set[str]) -> list[Row]:
    if str(source).startswith(tfds.PREFIX):
        return read_table(source, layouts, optional)
    layouts = _own(source) or layouts
    path = catalogue.locate(source)
    with open_binary(path) as file:
        is_treebank = re.match(rb"\(\d \(\d ", file.read(6))
    try:
        rows = _trees(path) if is_treebank else read_table(path, layouts, optional)
    except MissingColumn as error:
        if "label" in optional:
            raise
        read_table(path, layouts, optional | {"label"})
        raise MissingColumn(f"{error} Without labels, only `jaxpt predict` can read it.") from None
    catalogue.check_size(source, len(rows))
    return rows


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


def _is_hidden(label: Any) -> bool:
    return label is None or as_number(str(label)) == -1


def _examples(source: PathLike, rows: Sequence[Row]) -> list[Labelled]:
    if not rows:
        raise UserError(f"{source} has no examples. Give a file with rows under its header.")
    roles = ["text", "pair"] if any("pair" in row.values for row in rows) else ["text"]
    examples = []
    for place, values in rows:
        label = as_text(place, "label", values.get("label"))
        if "label" in values and not label:
            raise UserError(f"{place}: the label is empty. Fill it in, or remove the row.")
        texts = tuple(as_text(place, role, values.get(role)) for role in roles)
        examples.append(Labelled(place, texts, label))
    if empty := [example.place for example in examples if not all(example.texts)]:
        notice(f"{len(empty):,} example(s) have an empty text. The first is at {empty[0]}.")
    return examples


def as_text(place: str, role: str, value: Any) -> str:
    """A cell as a text file would give it."""
    if isinstance(value, list | dict):
        raise UserError(f"{place}: the {role} is a {type(value).__name__}. Give a single value.")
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
    text = text.strip().replace("\N{MINUS SIGN}", "-")
    if re.fullmatch(r"[+-]?[1-9]\d{0,2},\d{3}", text):
        return None
    if not re.fullmatch(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?", text):
        return None
    number = float(text.replace(",", "."))
    return number if math.isfinite(number) else None
