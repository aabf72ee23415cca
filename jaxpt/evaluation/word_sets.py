"""Files of analogy questions and of rated word pairs, and the rule that matches their words."""

import csv
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxpt.core.errors import UserError
from jaxpt.core.files import PathLike
from jaxpt.core.progress import warn
from jaxpt.data.readers import read_lines

CASE_RULE = "ignored; the commonest variant gives the vector"

_SEPARATORS = "\t;, "
_RATING = re.compile(r"[-+]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)(e[-+]?[0-9]+)?", re.IGNORECASE)
_RATING_HEADING = re.compile("sim|score|rating|mean|human|gold|average", re.IGNORECASE)


class CaselessIndex:
    """Finds the row of a word's commonest case variant."""

    def __init__(self, words: Sequence[str]) -> None:
        # Upper case, because that is how word2vec's and gensim's evaluators compare.
        self._rows = {words[row].upper(): row for row in reversed(range(len(words)))}

    def rows(self, words: Iterable[str]) -> np.ndarray:
        """The row of each word, or -1."""
        return np.array([self._rows.get(word.upper(), -1) for word in words], np.int32)


class Question(NamedTuple):
    section: str
    words: list[str]


class RatedPair(NamedTuple):
    first: str
    second: str
    rating: float


def _content(path: PathLike) -> Iterator[tuple[int, str]]:
    """The numbered lines that are neither empty nor comments."""
    for number, line in enumerate(read_lines(path), 1):
        if line.strip().strip(_SEPARATORS) and not line.startswith("#"):
            yield number, line


def read_analogies(path: PathLike) -> list[Question]:
    """Lines of four words. A line `: NAME` opens a section."""
    questions, section = [], "questions"
    for number, line in _content(path):
        words = line.split()
        if words[0].startswith(":"):
            section = line.strip()[1:].strip()
        elif len(words) == 4:
            questions.append(Question(section, words))
        else:
            raise UserError(
                f"{path}, line {number}: an analogy has four words, but {line[:80]!r} has "
                f"{len(words)}. Write it as 'man king woman queen', and a section as ': NAME'."
            )
    if not questions:
        raise UserError(f"{path} has no questions. Write one a line, as 'man king woman queen'.")
    return questions


def _fields(line: str, separator: str) -> list[str]:
    if separator == " ":
        return line.split()
    if separator == "\t":  # SCWS's contexts hold stray quotes, so only whole fields lose theirs
        return [field.strip().strip('"') for field in line.split("\t")]
    try:
        row = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    except csv.Error:
        return []
    return [field.strip() for field in row]


def _rating(field: str) -> float | None:
    value = float(field.replace(",", ".")) if _RATING.fullmatch(field) else math.nan
    return value if math.isfinite(value) else None


def _columns(row: list[str], header: list[str]) -> tuple[int, int, int] | None:
    """Where a row has its two words and its rating, if it looks like a rated pair."""
    numbers = [i for i, field in enumerate(row) if _rating(field) is not None]
    if len(row) > 7 and "<b>" in row[5] and 7 in numbers:
        return 1, 3, 7  # SCWS: id, word, tag, word, tag, two contexts, the mean rating
    words = [i for i, field in enumerate(row) if field and i not in numbers]
    if len(row) == 3 or len(words) < 2:
        words = [0, 1]  # a word may be a number
    ratings = [i for i in numbers if i > words[1]]
    named = [i for i in ratings if i < len(header) and _RATING_HEADING.search(header[i])]
    return (words[0], words[1], (named or ratings)[0]) if ratings else None


def read_rated_pairs(path: PathLike) -> list[RatedPair]:
    """Lines of two words and a rating, under an optional header. Other columns are ignored."""
    lines = list(_content(path))
    example = "Write each line as two words and a number, such as 'tiger,cat,7.35'."

    # The separator is the one under which most lines are pairs; a title or header is not.
    def pairs_under(separator: str) -> int:
        return sum(bool(_columns(_fields(line, separator), [])) for _, line in lines[:50])

    separator = max(_SEPARATORS, key=pairs_under)
    if not pairs_under(separator):
        raise UserError(f"{path} has no rated word pairs. {example}")
    rows = [_fields(line, separator) for _, line in lines]
    start = next(i for i, row in enumerate(rows) if _columns(row, []))
    if start > 1:
        warn(f"{path}: the {start} lines before line {lines[start][0]} are taken as a header.")
    columns = _columns(rows[start], rows[start - 1] if start else [])
    assert columns is not None

    pairs = []
    for (number, line), row in zip(lines[start:], rows[start:], strict=True):
        first, second, field = (row[i] if i < len(row) else "" for i in columns)
        rating = _rating(field)
        # A comma in a number or a space in a word would move the rating to another column.
        shifted = separator in ", " and len(row) != len(rows[start])
        if rating is None or shifted or not (first and second):
            raise UserError(
                f"{path}, line {number}: {line[:80]!r} is not a rated pair laid out like line "
                f"{lines[start][0]}. {example}"
            )
        pairs.append(RatedPair(first, second, rating))
    return pairs
