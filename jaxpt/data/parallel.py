"""Sentences and their translations: two aligned files, a TSV or CSV, or a TFDS data set."""

import itertools
import os
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from jaxpt.data import catalogue, tfds
from jaxpt.data.cache import digest_of
from jaxpt.data.corpus import Source, fingerprints
from jaxpt.data.readers import COMPRESSED_SUFFIXES, read_lines, record_text
from jaxpt.data.tables import csv_rows, header_names, is_quoted, unquoted
from jaxpt.utils.errors import UserError
from jaxpt.utils.files import as_path

Pair = tuple[str, str]

_FORMS = "the PREFIX of PREFIX.en and PREFIX.de, a two-column TSV, tfds:NAME or multi30k"
_HEAD_LINES = 30


class Languages(NamedTuple):
    """The endings of files, or the names of columns. A TSV without a header needs none."""

    source: str | None = None
    target: str | None = None


class _Header(NamedTuple):
    line: int = 0  # 0 for none
    delimiter: str = "\t"
    columns: tuple[int, int] = (0, 1)
    width: int = 2


class ParallelText:
    """Pairs in a fixed order, with the empty ones. `split` is for a named set that gives none."""

    def __init__(self, data: Source, languages: Languages, split: str = "train") -> None:
        listed = list(data) if isinstance(data, list | tuple) else [data]
        if not listed or not all(isinstance(one, str | os.PathLike) and one for one in listed):
            raise UserError(f"{data!r} is not parallel text. Give {_FORMS}, or a list of these.")
        self.languages = languages
        self.name = ", ".join(map(str, listed))
        self._parts = [self._locate(str(one), split) for one in listed]
        self.files = [file for part in self._parts for file in part]  # as a corpus names them

    def __iter__(self) -> Iterator[Pair]:
        for part in self._parts:
            if len(part) == 2:
                yield from _aligned(*part)
            elif part[0].startswith(tfds.PREFIX):
                yield from _records(part[0], self._named_languages(part[0]))
            else:
                yield from _columns(part[0], self.languages)

    def fingerprint(self) -> str:
        """A digest of what decides the pairs, which leaves out the files' names and places."""
        return digest_of([list(fingerprints(self.files).values()), self.languages])

    def _locate(self, data: str, split: str) -> list[str]:
        if (alias := catalogue.expanded(data)) != data:  # the user's own files come first
            data = f"./{data}" if _file_of(data, self.languages.source) else alias
        if tfds.lacks_split(data):
            return [f"{data}:{'validation' if split == 'valid' else split}"]
        if data.startswith(tfds.PREFIX):
            return [data]
        if catalogue.is_named(data):
            prefix = data if ":" in data else f"{data}:{split}"
            return [f"{prefix}.{language}" for language in self._named_languages(data)]
        path = as_path(data)
        if path.exists() and not path.is_dir():
            return [data]
        folder, start = (path, "") if path.is_dir() else (path.parent, f"{path.name}.")
        names = [file.name for file in folder.iterdir()] if folder.is_dir() else []
        nearby = ", ".join(sorted(name for name in names if name.startswith(start))[:8])
        if not nearby:
            raise UserError(f"There is no parallel text at {data}. Give {_FORMS}.")
        files = []
        for language in self._named_languages(f"{data} ({nearby})"):
            files.append(_file_of(data, language))
            if not files[-1]:
                raise UserError(
                    f"{data}.{language} does not exist; {folder} has {nearby}. Give {_FORMS}."
                )
        return files

    def _named_languages(self, data: str) -> list[str]:
        source, target = self.languages
        if not source or not target:
            raise UserError(
                f"Say which languages to read from {data}, as in data.source=en data.target=de "
                "(in an evaluation, --source en --target de)."
            )
        return [source, target]


def _file_of(prefix: str, language: str | None) -> str:
    forms = (f"{prefix}.{language}{suffix}" for suffix in ("", *COMPRESSED_SUFFIXES))
    return next((form for form in forms if as_path(form).exists()), "")


def _aligned(*files: str) -> Iterator[Pair]:
    paths = [catalogue.locate(file) for file in files]
    for source, target in itertools.zip_longest(*map(read_lines, paths)):
        if source is not None and target is not None:
            yield source, target
        elif (source or target or "").strip():  # blank lines at one file's end shift nothing
            counts = [sum(1 for _ in read_lines(path)) for path in paths]
            raise UserError(
                f"{paths[0]} has {counts[0]:,} lines and {paths[1]} has {counts[1]:,}. Each line "
                "must translate the same line of the other file: find where they drift apart."
            )


def _records(data: str, languages: list[str]) -> Iterator[Pair]:
    for number, record in enumerate(tfds.tfds_part(data).records, 1):
        if not set(languages) <= set(record):
            raise UserError(
                f"{data} does not have both {' and '.join(languages)}. Set data.source and "
                f"data.target to two of its fields: {', '.join(record)}."
            )
        place = f"{data}, record {number}"
        source, target = (record_text(place, name, record[name]) for name in languages)
        yield source, target


def _columns(path: str, languages: Languages) -> Iterator[Pair]:
    """The two columns of a TSV, or those that the header of a TSV or CSV names."""
    lines = read_lines(path)
    head = list(itertools.islice(lines, _HEAD_LINES))
    header = _header(head, languages)
    yield from (("", "") for _ in range(1, header.line))
    below = itertools.chain(head[header.line :], lines)
    rows: Iterable[tuple[int, list[str]]]
    if header.delimiter == "\t":
        # A sentence and its translation may both be speech, but not all of them, and no header is.
        shown = [head[header.line - 1]] if header.line else head
        rows = enumerate(_between_tabs(below, shown), header.line + 1)
    else:
        rows = csv_rows(path, below, header.delimiter, header.line)
    for number, cells in rows:
        if not "".join(cells).strip():
            yield "", ""
        elif len(cells) <= max(header.columns) or "".join(cells[header.width :]).strip():
            raise UserError(
                f"{path}, line {number}: {len(cells)} column(s), not {header.width}. Give a "
                "sentence, a tab and its translation on each line; a CSV under the header "
                "source,target, with double quotes around a cell that holds a comma; or two files "
                "by their PREFIX: train for train.en and train.de."
            )
        else:
            source, target = (cells[at].replace("\n", " ") for at in header.columns)
            yield source, target


def _between_tabs(lines: Iterable[str], shown: list[str]) -> Iterator[list[str]]:
    """Each line's cells. The lines that are `shown` tell whether every cell is quoted."""
    cells = (cell for line in shown for cell in line.split("\t") if cell.strip())
    all_are_quoted = all(map(is_quoted, cells))
    for line in lines:
        yield [unquoted(cell, all_are_quoted=all_are_quoted) for cell in line.split("\t")]


def _header(head: list[str], languages: Languages) -> _Header:
    """A title may come above it."""
    for number, line in enumerate(head, 1):
        is_tabbed = any(header_names(line, "\t")[1:])
        for delimiter in "\t" if is_tabbed else ",;":
            names = header_names(line, delimiter)
            for wanted in (languages, ("source", "target")):
                source, target = (str(name).casefold() for name in wanted)
                if all(wanted) and source in names and target in names:
                    columns = names.index(source), names.index(target)
                    return _Header(number, delimiter, columns, len(names))
        if is_tabbed:
            break
    return _Header()
