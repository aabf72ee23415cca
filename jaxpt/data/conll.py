"""Tagged sentences: CoNLL's columns and CoNLL-U, with a word a line and blank lines between."""

import collections
import dataclasses
import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Sequence

from jaxpt.data.tables import csv_rows, header_names, is_quoted, table_text, unquoted
from jaxpt.utils.errors import UserError
from jaxpt.utils.files import PathLike

Column = int | str | None  # a number from 1, or from -1 for the last; a name; or the default
Line = tuple[int, str]

_CONLLU = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
_CONLLU_ID = re.compile(r"\d+([-.]\d+)?")
_WORD_NAME = re.compile(r"(word|token|form|text)s?")
_MAIN_TAG_NAME = re.compile(r"(tag|label|ner([ _]tag)?)s?")
_TAG_NAME = re.compile(rf"{_MAIN_TAG_NAME.pattern}|(u?pos|chunk)([ _]tag)?s?")
_SENTENCE_NAME = re.compile(r"sent(ence)?[ _]?(id|#)?")
_SPAN_TAG = re.compile(r"O|[BIESLU]-.+")
# Punctuation leaves the edges of a word. Only a line's last full stop does: others may abbreviate.
_PLAIN_WORD = re.compile(r"""[("“\[](?=\S*\w)|\S+?(?=[)"”\],;:!?]*(?:\s|\.?[)"”\]]*$))""")


@dataclasses.dataclass(frozen=True)
class Sentence:
    words: tuple[str, ...]
    tags: tuple[str, ...]  # empty where they were not read
    file: str
    lines: tuple[int, ...]  # of each word

    def place(self, word: int = 0) -> str:
        return f"{self.file}, line {self.lines[word]}"


@dataclasses.dataclass(frozen=True)
class _Table:
    sentences: list[list[tuple[int, list[str]]]]  # each word's line and cells
    width: int
    names: Sequence[str]

    def index(self, path: PathLike, key: str, column: int | str) -> int:
        if isinstance(column, str) and column.lower() in self.names:
            return self.names.index(column.lower())
        number = int(column) if re.fullmatch(r"-?\d+", str(column)) else 0
        if 1 <= abs(number) <= self.width:
            return number - 1 if number > 0 else self.width + number
        named = f", or one of {', '.join(self.names)}" if self.names else ""
        raise UserError(
            f"{path} has no column {column!r}. Set {key} to a number from 1 to {self.width}{named}."
        )


def read_tagged(
    path: PathLike, word_column: Column = None, tag_column: Column = None
) -> list[Sentence]:
    """By default the first column and the last, those that a header names, or FORM and UPOS."""
    table = _table(path, _blocks(path))
    is_conllu = table.names is _CONLLU
    word = _word_index(path, table, word_column)
    default = "upos" if is_conllu else _default_tag_column(table.names)
    tag = table.index(path, "data.tag_column", default if tag_column is None else tag_column)
    if tag == word:
        raise UserError(
            f"{path}, line {table.sentences[0][0][0]}: there is a word and no tag. Give a word a "
            "line, with its tag after a space or a tab, and a blank line after each sentence. A "
            "CSV needs a header on its first line, such as word,tag."
        )
    if is_conllu and _CONLLU[tag] in ("upos", "xpos", "deprel"):  # elsewhere _ is a value
        for number, cells in itertools.chain.from_iterable(table.sentences):
            if cells[tag] in ("_", ""):
                raise UserError(
                    f"{path}, line {number}: {cells[word]!r} has no {_CONLLU[tag].upper()}. "
                    "Fill it in, or name another column in data.tag_column."
                )
    return [_sentence(path, rows, word, tag) for rows in table.sentences]


def read_untagged(path: PathLike, word_column: Column, tags: Collection[str]) -> list[Sentence]:
    """Columns, or else plain text with a sentence a line. `tags` help to tell the two apart."""
    blocks = _blocks(path)
    if _has_columns(blocks, tags):
        table = _table(path, blocks)
        word = _word_index(path, table, word_column if table.width > 1 else None)
        return [_sentence(path, rows, word, None) for rows in table.sentences]
    lines = itertools.chain.from_iterable(blocks)
    split = ((number, _PLAIN_WORD.findall(line)) for number, line in lines)
    return [Sentence(tuple(words), (), str(path), (n,) * len(words)) for n, words in split]


def _word_index(path: PathLike, table: _Table, column: Column) -> int:
    default = min(_numbers(table.names, _WORD_NAME), default=1)
    return table.index(path, "data.word_column", default if column is None else column)


def _default_tag_column(names: Sequence[str]) -> int:
    tags = _numbers(names, _TAG_NAME)
    return (
        -1 if not tags or tags[-1] == len(names) else max(_numbers(names, _MAIN_TAG_NAME) or tags)
    )


def _numbers(names: Sequence[str], kind: re.Pattern[str]) -> list[int]:
    return [number for number, name in enumerate(names, 1) if kind.fullmatch(name)]


def _is_header(names: Sequence[str]) -> bool:
    return bool(_numbers(names, _WORD_NAME) and _numbers(names, _TAG_NAME))


def _sentence(
    path: PathLike, rows: Sequence[tuple[int, list[str]]], word: int, tag: int | None
) -> Sentence:
    lines, cells = zip(*rows, strict=True)
    tags = () if tag is None else tuple(row[tag] for row in cells)
    return Sentence(tuple(row[word] for row in cells), tags, str(path), lines)


def _lines(path: PathLike) -> Iterable[Line]:
    """A CSV's rows come with tabs. Only a header shows it to be one, since a comma is a word."""
    lines = table_text(path).split("\n")
    first = next(filter(str.strip, lines))
    for delimiter in ",;":
        names, filled = header_names(first, delimiter), list(filter(str.strip, lines))[1:]
        fitting = sum(line.count(delimiter) >= len(names) - 1 for line in filled)
        if _is_header(names) and fitting > 0.9 * len(filled):  # prose may begin "Words, labels,"
            return _tabbed(csv_rows(path, lines, delimiter), _numbers(names, _SENTENCE_NAME))
    return enumerate(lines, 1)


def _tabbed(rows: Iterable[tuple[int, list[str]]], id_columns: Sequence[int]) -> Iterator[Line]:
    """A sentence's id may stand on its first row alone."""
    above: list[str] = []
    for number, cells in rows:
        if "".join(cells).strip():
            cells = cells if above else [name.strip().replace(" ", "_") for name in cells]
            for at in (
                column - 1 for column in id_columns if column <= min(len(cells), len(above))
            ):
                cells[at] = cells[at].strip() or above[at]
            above = cells
        yield number, "\t".join(cells)


def _blocks(path: PathLike) -> list[list[Line]]:
    """The runs of lines between blank lines and CoNLL-2003's marks of a new document."""
    lines = ((number, line.strip(" \t")) for number, line in _lines(path))
    runs = itertools.groupby(lines, lambda x: not x[1].strip() or x[1].startswith("-DOCSTART-"))
    blocks = [list(run) for is_gap, run in runs if not is_gap]
    if not blocks:
        raise UserError(f"{path} holds no words. Give a file with a word a line.")
    return blocks


def _cells(line: str) -> list[str]:
    """Between tabs, a word may hold spaces. No other white space ever separates cells."""
    cells = [cell.strip(" ") for cell in line.split("\t") if cell.strip(" ")]
    return re.split(r"[ \t]+", line) if " " in cells[-1] else cells


def _is_conllu(blocks: Sequence[Sequence[Line]]) -> bool:
    lines = (line for block in blocks for _, line in block if not line.startswith("#"))
    sample = [re.split(r"[ \t]+", line) for line in itertools.islice(lines, 20)]
    fitting = sum(len(row) >= len(_CONLLU) and bool(_CONLLU_ID.fullmatch(row[0])) for row in sample)
    return fitting > len(sample) / 2 and sample[0][0] in ("1", "1-2", "1-3", "1-4", "0.1")


def _usual_width(blocks: Sequence[Sequence[Line]]) -> int:
    widths = collections.Counter(len(_cells(line)) for block in blocks for _, line in block)
    return max(widths, key=lambda width: (widths[width], width))


def _has_columns(blocks: Sequence[Sequence[Line]], tags: Collection[str]) -> bool:
    rows = [_cells(line) for block in blocks for _, line in block]
    widths = collections.Counter(map(len, rows))
    ends = [row[-1] for row in rows]
    tagged = sum(
        _SPAN_TAG.fullmatch(end) is not None or (end in tags and end != ".") for end in ends
    )
    tabbed = sum("\t" in line for block in blocks for _, line in block)
    is_prose = sum(end[-1] in ".!?" for end in ends) > len(rows) / 2
    is_regular = len(widths) == 1 and len(rows) > len(blocks) > 1 and not is_prose
    return _is_conllu(blocks) or is_regular or max(widths[1], tagged, tabbed) > len(rows) / 2


def _table(path: PathLike, blocks: list[list[Line]]) -> _Table:
    if _is_conllu(blocks):
        names: Sequence[str] = _CONLLU
        width, sentences = len(_CONLLU), [list(_conllu_rows(path, block)) for block in blocks]
    else:
        width, names = _usual_width(blocks), ()
        sentences = [list(_column_rows(path, block, width)) for block in blocks]
        first = [cell.lower() for _, cells in sentences[0][:1] for cell in cells]
        if _is_header(first):
            names, sentences[0] = first, sentences[0][1:]
        if ids := _numbers(names, _SENTENCE_NAME):  # they may stand in for blank lines
            runs = (itertools.groupby(rows, lambda row: row[1][ids[0] - 1]) for rows in sentences)
            sentences = [list(rows) for run in runs for _, rows in run]
    if not any(sentences):
        raise UserError(f"{path} holds no words. Give a file with a word a line.")
    return _Table([rows for rows in sentences if rows], width, names)


def _conllu_rows(path: PathLike, block: Sequence[Line]) -> Iterator[tuple[int, list[str]]]:
    for number, line in block:
        if line.startswith("#"):
            continue
        cells = [cell.strip(" ") for cell in line.split("\t")] if "\t" in line else _cells(line)
        if len(cells) != len(_CONLLU) or not _CONLLU_ID.fullmatch(cells[0]):
            raise UserError(
                f"{path}, line {number}: CoNLL-U needs a word's number and nine more columns, and "
                f"this line has {len(cells)} in all. Separate them by tabs, with _ in empty ones."
            )
        if cells[0].isdecimal():  # neither a range nor an empty node
            yield number, cells


def _column_rows(
    path: PathLike, block: Sequence[Line], width: int
) -> Iterator[tuple[int, list[str]]]:
    def is_comment(numbered: Line) -> bool:  # and not the word #
        line = numbered[1]
        is_setting = re.search(r" = |^# [A-Za-z][a-z_]+: ", line)
        return line.startswith("# ") and bool(is_setting or len(_cells(line)) != width)

    for number, line in itertools.dropwhile(is_comment, block):
        cells = _cells(line)
        if len(cells) != width:
            raise UserError(
                f"{path}, line {number}: {line[:60]!r} has {len(cells)} column(s), and most lines "
                f"have {width}. Give each word the same columns; if a word holds a space, "
                "separate them by tabs."
            )
        if '"' in line:
            all_are_quoted = width > 1 and all(map(is_quoted, cells))
            cells = [unquoted(cell, all_are_quoted=all_are_quoted) for cell in cells]
        yield number, cells
