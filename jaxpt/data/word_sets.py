"""Tables of analogy questions and of rated word pairs. Their cells may also be between spaces."""

import itertools
import math
import re
import statistics
import unicodedata
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jaxpt.data.readers import require_stored_size
from jaxpt.data.tables import read_cells, read_records, table_format, unquoted
from jaxpt.utils.console import notice
from jaxpt.utils.errors import UserError
from jaxpt.utils.files import PathLike

_EXAMPLE = "Write each line as two words and a number, such as 'tiger,cat,7.35'."
_RATING = re.compile(r"[-+]?([0-9]+([.,][0-9]*)?|[.,][0-9]+)(e[-+]?[0-9]+)?", re.IGNORECASE)
_NO_RATING = re.compile(r"\W*(n/?a|nan|inf|null|none)?|.*\b\d.*", re.IGNORECASE)  # nor a heading
_RATING_HEADING = re.compile("sim|related|score|rating|mean|human|gold|average", re.IGNORECASE)
_STATISTIC_HEADING = re.compile(
    r"(?<![a-z])(sd|std|stdev|deviation|var|variance|n|num|number|count)(?![a-z])", re.IGNORECASE
)
_ANALOGY_HEADER = re.compile(r"(word[_-]?)1 \1[2] \1[3] \1[4]|0 1 2 3", re.IGNORECASE)


class Question(NamedTuple):
    section: str
    words: list[str]


class RatedPair(NamedTuple):
    first: str
    second: str
    rating: float


class _Line(NamedTuple):
    place: str
    cells: list[str]
    text: str

    def between_spaces(self) -> list[str]:
        return [unquoted(cell, all_are_quoted=True) for cell in self.text.split()]


def _lines(path: PathLike, is_item: Callable[[list[str]], bool], named: bool) -> list[_Line]:
    """The rows that are neither empty nor comments. If `named`, records' names come as a header."""
    require_stored_size(path)
    if table_format(path) in ("json", "parquet"):
        records, separator = list(read_records(path)), ","
        names = list(records[0][1]) if records else []
        rows = [(str(path), names)] * named + [
            (place, ["" if record.get(name) is None else str(record[name]) for name in names])
            for place, record in records
        ]
    else:
        table = read_cells(path, is_row=is_item)
        rows = [(table.place(number), cells) for number, cells in table.rows]
        separator = table.separator or "\t"
    return [
        _Line(place, [cell.strip() for cell in cells], separator.join(cells).strip(separator))
        for place, cells in rows
        if "".join(cells).strip() and not cells[0].startswith("#")
    ]


def read_analogies(path: PathLike) -> list[Question]:
    """Lines of four words. A line `: NAME` opens a section."""
    questions, section = [], "questions"
    for line in _lines(path, _is_question, named=False):
        words = [*filter(None, line.cells)] if _is_question(line.cells) else line.between_spaces()
        if line.text.lstrip().startswith(":"):
            section = line.text.lstrip()[1:].strip()
        elif len(words) != 4:
            count = len(re.findall(r"[^\s,;]+", line.text))
            raise UserError(
                f"{line.place}: an analogy has four words, but {line.text[:80]!r} has {count}. "
                "Write it as 'man king woman queen', and a section as ': NAME'."
            )
        elif not _ANALOGY_HEADER.fullmatch(" ".join(words)):
            questions.append(Question(section, words))
    if not questions:
        raise UserError(f"{path} has no questions. Write one a line, as 'man king woman queen'.")
    return questions


def _is_question(cells: list[str]) -> bool:
    return [len(cell.split()) for cell in cells if cell.strip()] == [1] * 4


def read_rated_pairs(path: PathLike) -> list[RatedPair]:
    """Lines of two words and a rating, under an optional header. Other columns are ignored."""
    lines = _lines(path, _is_pair, named=True)
    if lines and lines[0].cells in (["0", "1", "2"], ["", "0", "1", "2"]):
        del lines[0]  # pandas numbers the columns that have no names
    rows = _rating_after_words([line.cells for line in lines])
    if not any(map(_is_pair, rows)):
        rows = [line.between_spaces() for line in lines]
    if not any(map(_is_pair, rows)):
        raise UserError(f"{path} has no rated word pairs. {_EXAMPLE}")
    columns = _columns(path, rows)

    def picked(row: list[str]) -> list[str]:
        return [row[i] if i < len(row) else "" for i in columns]

    start = next(i for i, row in enumerate(rows) if _has_rating(row, columns[2]))
    headers = [i for i in range(start) if _RATING_HEADING.search(" ".join(rows[i][2:]))]
    if headers:
        start = headers[-1] + 1  # whatever follows must be a pair
    elif start:
        *words, field = picked(rows[start - 1])
        if all(words) and _NO_RATING.fullmatch(field):
            start -= 1  # a pair with a bad rating, which is refused below
        else:
            notice(f"{lines[start].place} is the first pair. Skipped the {start} line(s) above.")

    pairs = []
    for line, row in zip(lines[start:], rows[start:], strict=True):
        if start and row == rows[start - 1]:
            continue  # the header again
        first, second, field = picked(row)
        rating = _rating(field)
        # A comma in a number or a space in a word would move the rating to another column.
        shifted = len(row) != len(rows[start]) and not re.search("[\t;|]", line.text)
        if rating is None or shifted or not (first and second):
            raise UserError(
                f"{line.place}: {line.text[:80]!r} is not a rated pair laid out like the others. "
                f"{_EXAMPLE}"
            )
        pairs.append(RatedPair(first, second, rating))
    return pairs


def _rating_after_words(rows: list[list[str]]) -> list[list[str]]:
    """The rows, with the rating moved to the end if a header puts it before a word."""
    for header, below in itertools.pairwise(rows):
        if _is_pair(header):
            break
        for i, name in enumerate(header[:2] if len(header) == len(below) > 2 else ()):
            if _RATING_HEADING.search(name) and _has_rating(below, i) and not _is_pair(below):
                return [[*row[:i], *row[i + 1 :], *row[i : i + 1]] for row in rows]
    return rows


def _rating(field: str) -> float | None:
    field = unicodedata.normalize("NFKC", field.strip()).replace("\N{MINUS SIGN}", "-")
    value = float(field.replace(",", ".")) if _RATING.fullmatch(field) else math.nan
    return value if math.isfinite(value) else None


def _has_rating(row: list[str], column: int) -> bool:
    return column < len(row) and _rating(row[column]) is not None


def _is_pair(row: list[str]) -> bool:
    return any(_rating(field) is not None for field in row[2:]) and not row[0].startswith("#")


def _columns(path: PathLike, rows: list[list[str]]) -> tuple[int, int, int]:
    """The columns of the two words and of the rating, judged by what most rows hold."""
    pairs = [row for row in rows if _is_pair(row)]
    width = statistics.mode(map(len, pairs))
    columns = list(zip(*(row for row in pairs if len(row) == width), strict=True))
    if width > 7 and "<b>" in columns[5][-1] and any(_has_rating(row, 7) for row in pairs):
        return 1, 3, 7  # SCWS: id, word, tag, word, tag, two contexts, the mean rating
    numeric = [
        i
        for i, column in enumerate(columns)
        if 2 * sum(_rating(field) is not None for field in column) >= len(column)
    ]
    textual = [i for i, column in enumerate(columns) if i not in numeric and any(column)]
    if len(textual) < 2:
        textual = [0, 1]  # words may be numbers
    ratings = [i for i in numeric if i > textual[1]]
    if not ratings:
        raise UserError(f"{path} has no column of ratings after its words. {_EXAMPLE}")
    # Of three columns before the rating, the least varied is a tag, such as a part of speech.
    before = [i for i in textual if i < ratings[0]]
    first, second = sorted(sorted(before, key=lambda i: -len(set(columns[i])))[:2])

    above = itertools.takewhile(lambda row: not _has_rating(row, ratings[0]), rows)
    header = [[""] * width, *(row for row in above if len(row) == width)][-1]
    named = [i for i in ratings if _RATING_HEADING.search(header[i])]
    named = [i for i in named if not _STATISTIC_HEADING.search(header[i])]
    graded = [i for i in named if {_rating(field) for field in columns[i]} - {0, 1}]  # no flags
    means = [i for i in named if re.search("mean|average", header[i], re.IGNORECASE)]
    for found in ([i for i in named if header[i].lower() == "score"], named, graded, means):
        if len(found) == 1:
            return first, second, found[0]
    if len(ratings) > 1 and (named or not _is_mean_first([columns[i] for i in ratings])):
        raise UserError(
            f"{path} has numbers in columns {', '.join(str(i + 1) for i in ratings)}, and any "
            "of them may be the rating. Name that one 'score' in a header."
        )
    return first, second, ratings[0]


def _is_mean_first(columns: Sequence[Sequence[str]]) -> bool:
    """Whether a mean is followed by each rater's whole number, as in Stanford's Rare Words."""
    rows = [[_rating(field) or 0 for field in row] for row in zip(*columns, strict=True)]
    within = sum(min(marks) <= mean <= max(marks) for mean, *marks in rows)
    fractional = {at for row in rows for at, number in enumerate(row) if number % 1}
    return fractional == {0} and 2 * within > len(rows)
