"""Training text from files, folders, globs, the hub, TFDS and the catalogue, as one stream."""

import dataclasses
import functools
import glob
import itertools
import os
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from etils import epath

from jaxpt.data import catalogue, digests, hub, prepared, tfds
from jaxpt.data.cache import digest_of
from jaxpt.data.readers import (
    Empty,
    NotText,
    Packaged,
    Part,
    TextFile,
    held_whole,
    no_field,
    record_text,
    suffixes_of,
)
from jaxpt.data.tables import Layout, MissingColumn, Row, is_named_table, read_table, table_format
from jaxpt.text.sentences import sentence_lines
from jaxpt.utils.console import notice_once
from jaxpt.utils.errors import UserError, did_you_mean
from jaxpt.utils.files import PathLike, as_path, cache_dir, is_local, write_bytes

Source = PathLike | Sequence[PathLike]

_CHUNK_CHARACTERS = 1 << 18
# What a published data set's folder holds beside its records.
_PAPERWORK = re.compile(
    r"(readme|licen[cs]e)(\.(md|txt|rst))?|dataset(_infos?|-metadata)\.json", re.IGNORECASE
)
_UNREAD_FORMATS = {"doc", "ppt", "lz4", "lzma", "br", "z", "avro", "orc", "tfrecord"}
_SOURCES = (
    "a file, a folder, a glob, hf://datasets/OWNER/NAME/GLOB, tfds:NAME or a name from "
    "`jaxpt data list`"
)
_NAMED_RECORDS = re.compile(r"\.(parquet$|(jsonl?|ndjson)(\.(gz|bz2|xz|zst))?$)")


class Chunk(NamedTuple):
    text: str
    ends_document: bool
    place: tuple[int, int]  # where reading resumes after it: the part, and its chunks to skip


class Corpus:
    """Documents in a fixed order: each text file is one, and so is each record."""

    def __init__(
        self, source: Source | Sequence[Part], text_field: str = "text", *, download: bool = True
    ) -> None:
        # A file on the hub is downloaded when its turn comes or, without `download`, streamed.
        self.text_field, self._download = text_field, download
        given: Any = source
        if isinstance(given, list | tuple) and given and all(isinstance(p, Part) for p in given):
            self.parts = list[Part](given)  # of a corpus that has checked them
            self.name = ", ".join(part.name for part in given)
            return
        self.parts, self.name = parts_of(given), ", ".join(_listed(given))
        folders = set[tuple[str, str]]()
        for part in self.parts:
            # A look at each of a thousand shards would take thousands of requests.
            folder = os.path.dirname(part.path), part.kind
            if folder not in folders:
                part.check(text_field)
            if _is_remote_records(part.path):
                folders.add(folder)

    def _fetched(self, first: int = 0) -> Iterator[Part]:
        """The parts from one on, each downloaded if it is on the hub."""
        parts = self.parts[first:]
        paths = (part.path for part in parts if self._download and hub.is_uri(part.path))
        files = {path: hub.one_file(path) for path in paths}
        hub.require_room(self.name, list(files.values()))
        for part in parts:
            if part.path in files:
                hub.download(files[part.path])
            yield part

    def fingerprint(self) -> str:
        """A digest of what decides the text, which leaves out the files' names and places."""
        kinds = [p.kind if p.kind == "text" else [p.kind, self.text_field] for p in self.parts]
        return digest_of([kinds, part_digests(self.parts)])

    def chunks(self, start: tuple[int, int] = (0, 0)) -> Iterator[Chunk]:
        """The text from a chunk's `place` on, cut only where that changes no token."""
        first, skipped = start
        for index, part in enumerate(self._fetched(first), first):
            found = itertools.chain.from_iterable(map(_cut, part.documents(self.text_field)))
            for number, (text, is_last) in enumerate(found, 1):
                if index > first or number > skipped:
                    yield Chunk(text, is_last, (index, number))

    def texts(self) -> Iterator[str]:
        """The text in bounded chunks, none of which spans two documents."""
        return (chunk.text for chunk in self.chunks())

    def documents(self) -> Iterator[str]:
        """Whole files and records, except empty ones."""
        for part in self._fetched():
            for blocks in part.documents(self.text_field):
                if document := "".join(held_whole(part.path, blocks)):
                    yield document


def _cut(document: Iterable[str]) -> Iterator[tuple[str, bool]]:
    """A document's chunks, each with whether it is the last."""
    from jaxpt.text.words import chunks  # it imports NumPy, which `--help` should not wait for

    texts = itertools.chain(chunks(document, _CHUNK_CHARACTERS), [""])
    return ((text, not following) for text, following in itertools.pairwise(texts))


def dummy_text() -> str:
    """The path of a made-up corpus for dry runs: a sentence a line, in several documents."""
    path = cache_dir() / "dummy-v1.txt"
    if not path.exists():
        subjects = ("The farmer", "A sailor", "Her brother", "The old judge", "Our neighbour")
        verbs = ("sold", "painted", "found", "carried", "forgot")
        objects = ("a boat", "the red door", "some apples", "his map", "two lamps")
        sentences = [" ".join(s) + ".\n" for s in itertools.product(subjects, verbs, objects)]
        write_bytes(path, "\n".join(["".join(sentences)] * 20).encode())
    return str(path)


def fingerprints(source: Source, known: Collection[str] = ()) -> dict[str, str]:
    """The digest of each file of a source, by its name within the source, in reading order."""
    from jaxpt.data import token_files  # it imports NumPy

    if token_files.are_token_files(source):
        return token_files.token_file_digests(source, known)
    parts = parts_of(source)
    named: dict[str, str] = {}
    for number, (part, digest) in enumerate(zip(parts, part_digests(parts, known), strict=True), 1):
        named[f"{part.name} (file {number})" if part.name in named else part.name] = digest
    return named


def part_digests(parts: list[Part], known: Collection[str] = ()) -> list[str]:
    """Files on the hub and in buckets are not read, unless they are to be found among `known`.

    A `known` digest of another form may be that of the same content in another place.
    """
    files = [part.files() for part in parts]
    of_files = iter(digests.digests_of([path for paths in files for path in paths]))
    found = [
        _digest(p, [next(of_files) for _ in paths]) for p, paths in zip(parts, files, strict=True)
    ]
    known = set(known)
    forms = sorted(set(map(digests.form_of, known)))
    for at, part in enumerate(parts):
        if found[at] not in known:
            others = (
                _digest(part, [digests.digest_in_form(path, form) for path in files[at]])
                for form in forms
                if form != digests.form_of(found[at])
            )
            found[at] = next(filter(known.__contains__, others), found[at])
    return found


def _digest(part: Part, of_files: list[str]) -> str:
    """A digest that is made of its files' keeps their form."""
    digest, form = part.digest(of_files), digests.form_of(of_files[0]) if of_files else ""
    return digest if digests.form_of(digest) == form else f"{form}:{digest}"


def stored_size(part: Part) -> int:
    return sum(map(digests.stored_size, part.files()))


def files_of(source: Source) -> list[str]:
    """The files of folders and globs, in reading order. Other sources stay as they are."""
    files = []
    for one in _listed(source):
        is_one = one.startswith(tfds.PREFIX) or catalogue.is_named(one) or prepared.is_prepared(one)
        if is_one or (not hub.is_uri(one) and as_path(one).exists() and not as_path(one).is_dir()):
            files.append(one)
        else:
            files += [str(part.path) for part in _resolve(one)]
    return files


# From a source to its parts.


@dataclasses.dataclass(frozen=True)
class Records(Part):
    """A file with a document in each record or row."""

    layouts: Sequence[Layout] = ()  # a named set's own columns

    def documents(self, text_field: str) -> Iterator[Iterable[str]]:
        for place, texts in self._rows(text_field):
            yield ["\n".join([record_text(place, text_field, text) for text in texts.values()])]

    def whole_records(self, text_field: str) -> Iterator[tuple[str, dict[str, Any]]]:
        return self._rows(text_field, others=True)

    def _rows(self, text_field: str, others: bool = False) -> Iterator[Row]:
        layouts = [{text_field: text_field}]
        for own in self.layouts if text_field == "text" else ():
            layouts.append({role: own[role] for role in ("text", "pair") if role in own})
        try:
            yield from read_table(self.path, layouts, others=others, limited=False)
        except Empty:
            if not _is_remote_records(self.path):  # which nobody has looked into yet
                raise
        except MissingColumn as error:
            hint = (
                " Without a header, give the column's number. A file that is named .txt is read "
                "as plain text, and a glob can leave a file out."
            )
            message = no_field(error.place, text_field, error.names)
            raise UserError(message + hint * isinstance(self, Table)) from None


class JsonRecords(Records):
    kind = "json-lines"


class Parquet(Records):
    kind = "parquet"


@dataclasses.dataclass(frozen=True)
class Sentences(Parquet):
    """Records with a sentence on each line of their text."""

    limit: int | None = None  # how many of the first records

    kind = "sentences"

    def _rows(self, text_field: str, others: bool = False) -> Iterator[Row]:
        for place, values in itertools.islice(super()._rows(text_field, others), self.limit):
            text = record_text(place, text_field, values[text_field])
            yield Row(place, values | {text_field: sentence_lines(text)})

    def digest(self, of_files: list[str]) -> str:
        return digest_of([of_files, self.kind, self.limit])


class Table(Records):
    kind = "table"

    def check(self, text_field: str) -> None:
        """Reads the header alone: a TSV's first row may need a look at the whole file."""
        try:
            read_table(self.path, [{text_field: text_field}], limited=False)
        except MissingColumn:
            super().check(text_field)


def _is_remote_records(path: str) -> bool:
    return not is_local(path) and bool(_NAMED_RECORDS.search(path)) and ".txt." not in path


def _file_part(name: str, path: str) -> Part:
    """The part for a file, by the start of its content and by its name."""
    if _is_remote_records(path):
        return (Parquet if path.endswith(".parquet") else JsonRecords)(name, path)
    if is_local(path) and not os.path.isfile(path):
        raise NotText(
            f"{path} is a pipe, a device or a dead link, and a corpus is read more than once. "
            "Save the text to a file first."
        )
    found = table_format(path)
    if found == "parquet":
        return Parquet(name, path)
    if found == "json" and "txt" not in suffixes_of(path):
        return JsonRecords(name, path)
    return (Table if found == "workbook" or is_named_table(path) else TextFile)(name, path)


def _listed(source: Source) -> list[str]:
    if source is None:
        raise UserError(f"There is no text to read. Set data.train to {_SOURCES}.")
    sources: Sequence[Any] = source if isinstance(source, list | tuple) else [source]
    if not sources or not all(isinstance(one, str | os.PathLike) and one for one in sources):
        raise UserError(f"{source!r} is not a corpus. Give {_SOURCES}, or a list of these.")
    for one in filter(catalogue.is_named, sources):
        _require_one_meaning(one)
    return [catalogue.expanded(one) if isinstance(one, str) else os.fspath(one) for one in sources]


def _require_one_meaning(name: str) -> None:
    """Refuses a set's name beside a folder of that name, unless that is a run or the set itself."""
    if not os.path.isdir(name):
        return
    splits = catalogue.CATALOGUE[name.partition(":")[0]].splits
    here = os.path.realpath(name) + os.sep
    own = (os.path.realpath(catalogue.data_dir() / file.path) for file in splits.values())
    if any(path.startswith(here) for path in own):
        return
    if _outside_workdirs(as_path(os.getcwd()), _files_under(os.path.abspath(name))):
        raise UserError(
            f"{name} is both a named data set and a folder here. Write ./{name} for the folder, "
            f"or {name}:{next(iter(splits), 'train').partition('.')[0]} for the set."
        )


def parts_of(source: Source) -> list[Part]:
    return [part for one in _listed(source) for part in _resolve(one)]


def _resolve(source: str) -> list[Part]:
    if source.startswith(tfds.PREFIX):
        return [tfds.tfds_part(source)]
    if catalogue.is_named(source):
        return _named_parts(source)
    if hub.is_uri(source):
        root = hub.root_of(source)
        names = {
            file.uri: file.path[len(root) :].lstrip("/") or os.path.basename(file.path)
            for file in hub.files(source)
        }
        parts = _parts_of_files(source, names)
        return parts if glob.has_magic(source) else _without_paperwork(source, parts)
    if prepared.is_prepared(source):
        return prepared.prepared_parts(source)
    path = as_path(source)
    if path.is_dir():
        prepared.require_finished(path)
        return _without_paperwork(source, _gather(source, path, _files_under(str(path))))
    if path.exists():
        return [_file_part(path.name, str(path))]
    if glob.has_magic(source):
        root = next(parent for parent in path.parents if not glob.has_magic(str(parent)))
        return _gather(source, root, _matches(root, str(path.relative_to(root))))
    nearby = [p.name for p in path.parent.iterdir()] if path.parent.is_dir() else []
    raise UserError(
        f"{source} does not exist.{did_you_mean(path.name, [*nearby, *catalogue.CATALOGUE])} "
        f"Give {_SOURCES}."
    )


def _named_parts(source: str) -> list[Part]:
    data_set, origin = catalogue.CATALOGUE[source.partition(":")[0]], catalogue.origin(source)
    parts = _resolve(origin)
    if data_set.sentences and hub.is_uri(origin):
        return [Sentences(part.name, part.path, limit=data_set.documents) for part in parts]
    return [
        dataclasses.replace(part, layouts=data_set.layouts) if isinstance(part, Records) else part
        for part in parts
    ]


def _matches(root: epath.Path, pattern: str) -> Iterator[str]:
    if is_local(root):  # epath has no `**`
        found = glob.glob(os.path.join(glob.escape(str(root)), pattern), recursive=True)
    else:
        found = [str(path) for path in root.glob(pattern)]
    return (file for path in found for file in _files_under(path))


def _files_under(path: str, above: tuple[str, ...] = ()) -> Iterator[str]:
    """A file itself, or a folder's files that are not hidden. Strings are quicker than paths."""
    if not (os.path.isdir(path) if is_local(path) else as_path(path).is_dir()):
        yield path
    elif (real := os.path.realpath(path)) not in above:  # a link may lead back to a parent
        for child in as_path(path).iterdir():
            if not child.name.startswith((".", "~$")):  # Office locks an open file with ~$NAME
                yield from _files_under(os.path.join(path, child.name), (*above, real))


def _outside_workdirs(root: epath.Path, files: Iterable[str]) -> list[str]:
    """Leaves out run folders below the root: their files change while they train on the others."""

    @functools.cache
    def is_in_workdir(folder: str) -> bool:
        if len(folder) <= len(str(root)):
            return False
        names = {path.name for path in as_path(folder).iterdir()}
        is_run = "lease.json" in names or {"run.json", "tokenizer"} <= names
        is_study = "sweep.json" in names or {"table.json", "runs"} <= names
        is_store = not names.isdisjoint((prepared.MANIFEST, prepared.WORK))
        return is_run or is_study or is_store or is_in_workdir(os.path.dirname(folder))

    return [file for file in files if not is_in_workdir(os.path.dirname(file))]


def _gather(source: str, root: epath.Path, files: Iterable[str]) -> list[Part]:
    prefix = len(str(root).rstrip("/")) + 1
    paths = sorted(set(_outside_workdirs(root, files)))
    return _parts_of_files(source, {path: path[prefix:] for path in paths})


def _parts_of_files(source: str, names: dict[str, str]) -> list[Part]:
    """It skips binary files, so that one image does not stop a folder."""
    parts, binary = [], []
    without = f"move it out of {source}, or give a glob that leaves it out, such as 'FOLDER/*.txt'"
    for path, name in names.items():
        try:
            parts.append(_file_part(name, path))
        except Packaged as error:
            raise Packaged(f"{error} Otherwise {without}.") from None
        except NotText as error:
            if suffixes_of(path) & _UNREAD_FORMATS:
                raise Packaged(
                    f"{path} may hold text, in a format that is not read. Convert it, or {without}."
                ) from None
            binary.append((name, error))
        except Empty:
            continue
    if not parts:
        reason = binary[0][1] if binary else "Give files that are neither empty nor hidden."
        raise UserError(f"There is no text in {source}. {reason}")
    if binary:
        _report_skipped(source, [name for name, _ in binary], "are not text")
    return parts


def _without_paperwork(source: str, parts: list[Part]) -> list[Part]:
    """A README beside records describes them. Among other texts, it is one of them."""
    paperwork = [part.name for part in parts if is_paperwork(part.name)]
    others = [part for part in parts if not is_paperwork(part.name)]
    if paperwork and others and all(isinstance(part, Records) for part in others):
        _report_skipped(source, paperwork, "describe the records")
        return others
    return parts


def is_paperwork(name: str) -> bool:
    return bool(_PAPERWORK.fullmatch(os.path.basename(name)))


def _report_skipped(source: str, names: list[str], reason: str) -> None:
    shown = ", ".join(names[:5]) + ", ..." * (len(names) > 5)
    notice_once(f"{source}: skipping {len(names):,} file(s) that {reason}: {shown}")
