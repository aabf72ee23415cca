"""Files of analogy questions and of rated word pairs, and the rule that matches their words."""

import csv
import itertools
import math
import re
import statistics
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxpt.core.errors import UserError
from jaxpt.core.files import PathLike
from jaxpt.core.progress import warn
from jaxpt.data.readers import read_text
from jaxpt.data.tables import unquoted

CASE_RULE = "ignored; the commonest variant gives the vector"

_EXAMPLE = "Write each line as two words and a number, such as 'tiger,cat,7.35'."
_SEPARATORS = "\t;, "
_RATING = re.compile(r"[-+]?([0-9]+([.,][0-9]*)?|[.,][0-9]+)(e[-+]?[0-9]+)?", re.IGNORECASE)
_RATING_HEADING = re.compile("sim|score|rating|mean|human|gold|average", re.IGNORECASE)


class CaselessIndex:
    """Finds the row of a word's commonest case variant."""

    def __init__(self, words: Sequence[str]) -> None:
        self._rows = {_caseless(words[row]): row for row in reversed(range(len(words)))}

    def rows(self, words: Iterable[str]) -> np.ndarray:
        """The row of each word, or -1."""
        return np.array([self._rows.get(_caseless(word), -1) for word in words], np.int32)


def _caseless(word: str) -> str:
    """Upper case, as word2vec's and gensim's evaluators compare, with its accents attached."""
    return unicodedata.normalize("NFC", word.upper())


class Question(NamedTuple):
    section: str
    words: list[str]


class RatedPair(NamedTuple):
    first: str
    second: str
    rating: float


def _content(path: PathLike) -> Iterator[tuple[int, str]]:
    """The numbered lines that are neither empty nor comments."""
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if line.strip().strip(_SEPARATORS) and not line.startswith("#"):
            yield number, line


def read_analogies(path: PathLike) -> list[Question]:
    """Lines of four words. A line `: NAME` opens a section."""
    questions, section = [], "questions"
    for number, line in _content(path):
        if (bare := line.strip().strip(f'{_SEPARATORS}"')).startswith(":"):
            section = bare[1:].strip()
        elif words := _four_words(line):
            questions.append(Question(section, words))
        else:
            count = len(re.findall(r"[^\s,;]+", line))
            raise UserError(
                f"{path}, line {number}: an analogy has four words, but {line[:80]!r} has {count}. "
                "Write it as 'man king woman queen', and a section as ': NAME'."
            )
    if not questions:
        raise UserError(f"{path} has no questions. Write one a line, as 'man king woman queen'.")
    return questions


def _four_words(line: str) -> list[str] | None:
    for separator in _SEPARATORS:
        words = [field for field in _fields(line, separator) if field]
        if len(words) == 4 and all(len(word.split()) == 1 for word in words):
            return words
    return None


def _fields(line: str, separator: str) -> list[str]:
    if separator == " ":
        return [unquoted(field, all_are_quoted=True) for field in line.split()]
    if separator == "\t":  # SCWS's contexts hold stray quotes, so only whole fields lose theirs
        return [field.strip().strip('"') for field in line.split("\t")]
    try:
        row = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    except csv.Error:
        return []
    return [field.strip() for field in row]


def _rating(field: str) -> float | None:
    field = unicodedata.normalize("NFKC", field).replace("\N{MINUS SIGN}", "-")
    value = float(field.replace(",", ".")) if _RATING.fullmatch(field) else math.nan
    return value if math.isfinite(value) else None


def _is_pair(row: list[str]) -> bool:
    return any(_rating(field) is not None for field in row[2:])


def _columns(path: PathLike, rows: list[list[str]]) -> tuple[int, int, int]:
    """The columns of the two words and of the rating, judged by what most rows hold."""
    pairs = [row for row in rows if _is_pair(row)]
    width = statistics.mode(map(len, pairs))
    columns = list(zip(*(row for row in pairs if len(row) == width), strict=True))
    if width > 7 and "<b>" in columns[5][-1]:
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
    header = next((row for row in above if len(row) == width), [])
    named = [i for i in ratings if header and _RATING_HEADING.search(header[i])]
    if len(ratings) > 1 and not named:
        warn(
            f"{path} has several columns of numbers, and column {ratings[0] + 1} is taken as the "
            "rating. To choose another, name it 'score' in a header."
        )
    return first, second, (named or ratings)[0]


def _has_rating(row: list[str], column: int) -> bool:
    return column < len(row) and _rating(row[column]) is not None


def read_rated_pairs(path: PathLike) -> list[RatedPair]:
    """Lines of two words and a rating, under an optional header. Other columns are ignored."""
    lines = list(_content(path))

    def pairs_under(separator: str) -> int:
        return sum(_is_pair(_fields(line, separator)) for _, line in lines[:50])

    separator = max(_SEPARATORS, key=pairs_under)
    if not pairs_under(separator):
        raise UserError(f"{path} has no rated word pairs. {_EXAMPLE}")
    rows = [_fields(line, separator) for _, line in lines]
    columns = _columns(path, rows)
    start = next(i for i, row in enumerate(rows) if _has_rating(row, columns[2]))
    headers = [i for i in range(start) if _RATING_HEADING.search(" ".join(rows[i][2:]))]
    if headers:
        start = headers[-1] + 1  # whatever follows must be a pair
    elif start:
        number, line = lines[start - 1]
        warn(f"{path}, line {number}: {line[:80]!r} has no rating, and is taken as a header.")

    pairs = []
    for (number, line), row in zip(lines[start:], rows[start:], strict=True):
        first, second, field = (row[i] if i < len(row) else "" for i in columns)
        rating = _rating(field)
        # A comma in a number or a space in a word would move the rating to another column.
        shifted = separator in ", " and len(row) != len(rows[start])
        if rating is None or shifted or not (first and second):
            raise UserError(
                f"{path}, line {number}: {line[:80]!r} is not a rated pair laid out like the "
                f"others. {_EXAMPLE}"
            )
        pairs.append(RatedPair(first, second, rating))
    return pairs
