"""Texts and pairs of texts with a label or a score each."""

import dataclasses
import math
import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence, Sized
from typing import Any, NamedTuple

from jaxpt.data import catalogue, tfds
from jaxpt.data.readers import open_binary
from jaxpt.data.tables import Layout, MissingColumn, Row, read_table, require_file, table_text
from jaxpt.utils.console import notice
from jaxpt.utils.errors import UserError, require_choice
from jaxpt.utils.files import PathLike, as_path


@dataclasses.dataclass(frozen=True)
class LabelledSet:
    layouts: tuple[Layout, ...]
    labels: Mapping[str, str]  # as the files spell each, and as TFDS names it; none for scores
    metrics: tuple[str, ...] = ("accuracy",)
    scored_split: str = "valid"  # GLUE keeps its test labels secret


def _pair(text: str, pair: str, label: str) -> tuple[Layout, ...]:
    return ({"text": text, "pair": pair, "label": label},)


def _binary(no: str, yes: str) -> dict[str, str]:
    return {"0": no, "1": yes}


def _words(*labels: str) -> dict[str, str]:
    return {label: label for label in labels}


_SENTENCE = {"text": "sentence", "label": "label"}
_SENTENCES = _pair("sentence1", "sentence2", "label")
_INFERENCE = LabelledSet(
    _pair("sentence1", "sentence2", "gold_label") + _pair("premise", "hypothesis", "label"),
    _words("entailment", "neutral", "contradiction"),
)
_ENTAILMENT = _words("entailment", "not_entailment")

LABELLED_SETS = {
    "cola": LabelledSet(
        (_SENTENCE,),
        _binary("unacceptable", "acceptable"),
        ("matthews", "accuracy"),
    ),
    "sst2": LabelledSet((_SENTENCE,), _binary("negative", "positive")),
    "mrpc": LabelledSet(
        _pair("#1 String", "#2 String", "Quality") + _SENTENCES,
        _binary("not_equivalent", "equivalent"),
        ("accuracy", "f1"),
    ),
    "stsb": LabelledSet(
        _pair("sentence1", "sentence2", "score") + _SENTENCES, {}, ("pearson", "spearman")
    ),
    "qqp": LabelledSet(
        _pair("question1", "question2", "is_duplicate") + _pair("question1", "question2", "label"),
        _binary("not_duplicate", "duplicate"),
        ("accuracy", "f1"),
    ),
    "mnli": _INFERENCE,
    "qnli": LabelledSet(_pair("question", "sentence", "label"), _ENTAILMENT),
    "rte": LabelledSet(_SENTENCES, _ENTAILMENT),
    "wnli": LabelledSet(_SENTENCES, _binary("not_entailment", "entailment")),
    "sst5": LabelledSet(
        (_SENTENCE,),
        {
            "0": "very negative",
            "1": "negative",
            "2": "neutral",
            "3": "positive",
            "4": "very positive",
        },
        scored_split="test",
    ),
    "snli": dataclasses.replace(_INFERENCE, scored_split="test"),
}

# Every named set's layout, pairs first, because a pair's table may also fit a single text's.
KNOWN_LAYOUTS = sorted(
    (layout for one in LABELLED_SETS.values() for layout in one.layouts), key=len, reverse=True
)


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
        return read_table(source, [*layouts, *own], optional)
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
    return read_table(path, layouts, optional, titled=titled)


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
    """A cell as a text file would give it."""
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
