"""The named data sets of catalogue.toml: finds, downloads and checks their files."""

import collections
import contextlib
import dataclasses
import gzip
import hashlib
import http.client
import importlib.util
import io
import json
import os
import pathlib
import posixpath
import re
import shutil
import tarfile
import tomllib
import urllib.request
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, Any

import filelock
from etils import epath

from jaxpt.data import hub
from jaxpt.data.hub_layouts import REWRITERS
from jaxpt.data.readers import COMPRESSED_SUFFIXES
from jaxpt.utils import cache_entries
from jaxpt.utils.console import notice, notice_once, progress, warn
from jaxpt.utils.errors import Unwritable, UserError, did_you_mean, is_disk_full, require_choice
from jaxpt.utils.files import (
    CACHE_REMEDY,
    PathLike,
    as_path,
    cache_dir,
    filling,
    make_folder,
    replacing,
    require_network,
    require_writable,
    write_bytes,
)
from jaxpt.utils.installation import how_to_install

_TIMEOUT_SECONDS = 30
_SHARD = re.compile(r"(.*)-\d{5}-of-(\d{5})(.*)")
_UNFINISHED = re.compile(r"\.(part|partial|crdownload|incomplete|tmp|aria2)$")
_FILE_KEYS = ("folder", "examples", "url", "sha256", "archive", "make", "hub", "rewrite")


@dataclasses.dataclass(frozen=True)
class Download:
    url: str  # in the table, {file} stands for the split's file name
    sha256: str  # checked on download only: files that the user supplies are taken as they are
    archive: str | None = None  # for a zip or tar archive: the folder in it that holds the files


@dataclasses.dataclass(frozen=True)
class File:
    """One split of a data set."""

    path: str  # under the data folder, where it may also lie compressed
    download: Download | None = None
    examples: int | None = None  # as published
    make: str = ""  # for a file that is derived from the download: a key of `_MAKERS`
    hub: str = ""  # its files on the hub; in the table, without hf://datasets/
    rewrite: str = ""  # if the hub's rows are to be lines of text again: a key of `REWRITERS`

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def member(self) -> str:
        """Its name in the archive, or "" if the download is the file itself."""
        if self.download is None or self.download.archive is None:
            return ""
        return posixpath.join(self.download.archive, self.name)


@dataclasses.dataclass(frozen=True)
class DataSet:
    summary: str
    credit: str
    licence: str = "published for research; see the source"
    splits: Mapping[str, File] = dataclasses.field(default_factory=dict)
    package: Sequence[str] = ()  # the Python package that holds the files, and jaxpt's extra for it
    preparation: str = ""  # how to make it, where it is too large or too restricted to download
    tfds: str = ""  # the TensorFlow data set that it stands for, where that is prepared
    dev_ids: Download | None = None  # lists the training examples that make the validation split
    unit: str = "lines"  # what `examples` counts: a key of `evaluation.sizes.COUNTERS`
    generated: str = ""  # the method in generated.py that writes dummy files for it

    # For a corpus:
    download_gb: float = 0  # roughly, of the first split
    text_gb: float = 0
    sentences: bool = False  # whether the hub's documents are to have a sentence on each line
    documents: int | None = None  # how many of a file's first records make the set

    # For classification:
    layouts: Sequence[Mapping[str, str]] = ()  # the columns of the text, the pair and the label
    # Each label as the files spell it, and as TFDS names it. A regression has none.
    labels: Mapping[str, str] = dataclasses.field(default_factory=dict)
    metrics: Sequence[str] = ("accuracy",)
    scored_split: str = "valid"  # GLUE keeps its test labels secret

    @property
    def is_large(self) -> bool:
        return bool(self.preparation or self.sentences or self.text_gb > 1)


def _read_catalogue() -> dict[str, DataSet]:
    entries = tomllib.loads(pathlib.Path(__file__).with_suffix(".toml").read_text("utf-8"))
    for name, entry in entries.items():
        if "like" in entry:
            entries[name] = entries[entry.pop("like")] | entry
    return {name: _data_set(**entry) for name, entry in entries.items()}


def _data_set(**entry: Any) -> DataSet:
    defaults = {key: entry.pop(key) for key in _FILE_KEYS if key in entry}
    entry["splits"] = {
        split: _file(split, **defaults | ({"archive": None} if "url" in keys else {}) | keys)
        for split, keys in entry.get("splits", {}).items()
    }
    if isinstance(entry.get("labels"), list):
        entry["labels"] = {label: label for label in entry["labels"]}
    if "dev_ids" in entry:
        entry["dev_ids"] = Download(**entry["dev_ids"])
    return DataSet(**entry)


def _file(
    split: str,
    file: str,
    folder: str = "",
    url: str = "",
    sha256: str = "",
    archive: str | None = None,
    hub: str = "",
    hub_split: str = "",
    **others: Any,
) -> File:
    download = Download(url.format(file=file), sha256, archive) if url else None
    hub_split = hub_split or re.split(r"[.-]", split)[0].replace("valid", "validation")
    uri = hub and f"hf://datasets/{hub.format(split=hub_split)}"
    return File(posixpath.join(folder, file), download, hub=uri, **others)


CATALOGUE = _read_catalogue()


def data_dir() -> epath.Path:
    return as_path(os.environ.get("JAXPT_DATA_DIR") or cache_dir() / "data")


def is_named(source: PathLike) -> bool:
    """Whether a source means a set in the catalogue. A file of the same name comes first.

    So does a folder, if the set is a large one: a user's own copy may well have its name.
    """
    if not isinstance(source, str) or not (data_set := CATALOGUE.get(source.partition(":")[0])):
        return False
    return not (as_path(source).exists() if data_set.is_large else as_path(source).is_file())


def expanded(source: str) -> str:
    """`tfds:NAME[:SPLIT]` for a name that TFDS has prepared, or a slice, which only TFDS has."""
    name, colon, split = source.partition(":")
    if not (is_named(source) and (data_set := CATALOGUE[name]).tfds):
        return source
    if not (_is_in_tfds(data_set) or re.search(r"[\[+]|^all$", split)):
        return source
    return f"tfds:{data_set.tfds}{colon}{'validation' if split == 'valid' else split}"


def _is_in_tfds(data_set: DataSet) -> bool:
    root = as_path(os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets")
    return bool(data_set.tfds) and any(map(_is_prepared, _entries(root / data_set.tfds)))


def _own_split(data_set: DataSet, split: str) -> str:
    return "valid" if split == "validation" and "valid" in data_set.splits else split


def preparation(name: str) -> str:
    """Tells the user how to make a set that is not downloaded."""
    data_set = CATALOGUE[name]
    path = next((data_dir() / file.path for file in data_set.splits.values()), None)
    return data_set.preparation.format(path=path)


def availability(source: str) -> str:
    """Whether a named set or split is `on disk`, a `download`, or `missing`. It reads no data."""
    name, _, split = source.partition(":")
    data_set = CATALOGUE[name]
    if _is_in_tfds(data_set):
        return "on disk"
    if expanded(source) != source:
        return "missing"
    files = split_files(source)
    absent = [file for file in files if not find(data_set, file)]
    if not split:  # a set is of use without a test split whose labels are secret
        needed = ("train", data_set.scored_split if "valid" in data_set.splits else "test")
        used = [f for one, f in data_set.splits.items() if one.partition(".")[0] in needed]
        absent = [file for file in absent if file in (used or files)]
    if not absent:
        return "on disk"
    return "download" if all(file.download or file.hub for file in absent) else "missing"


def split_files(source: str) -> list[File]:
    """Those of `NAME:SPLIT`, which are two for parallel text, or those of all of `NAME`."""
    name, _, split = source.partition(":")
    data_set = CATALOGUE[name]
    split = _own_split(data_set, split)
    files = [f for one, f in data_set.splits.items() if split in ("", one, one.partition(".")[0])]
    if not files:
        require_choice(f"The split of {name}", split, data_set.splits)
    return files


def find(data_set: DataSet, file: File) -> epath.Path | None:
    """The path of a set's file, or None if it is not on disk."""
    folders = [data_dir()]
    if data_set.package:
        spec = importlib.util.find_spec(data_set.package[0])  # which runs none of its code
        folders = [as_path(folder) for folder in (spec and spec.submodule_search_locations) or ()]
    paths = (f / f"{file.path}{suffix}" for f in folders for suffix in ("", *COMPRESSED_SUFFIXES))
    return next(filter(_has_content, paths), None)


def _has_content(path: epath.Path) -> bool:
    """An interrupted preparation may leave an empty file or folder, or some of the shards."""
    if not path.is_dir():
        return path.exists() and path.stat().length > 0
    entries = _entries(path)
    return _is_whole([entry.name for entry in entries]) and any(map(_has_content, entries))


def _entries(folder: epath.Path) -> list[epath.Path]:
    return [e for e in folder.iterdir() if not e.name.startswith(".")] if folder.is_dir() else []


def _is_whole(names: Sequence[str]) -> bool:
    """Whether no download is under way, and NAME-00000-of-00080 has its 79 fellows."""
    shards = collections.Counter(m.group(1, 2) for m in map(_SHARD.fullmatch, names) if m)
    is_short = any(count < int(total) for (_, total), count in shards.items())
    return not is_short and not any(map(_UNFINISHED.search, names))


def _is_prepared(version: epath.Path) -> bool:
    """TFDS builds in a folder of another name, and writes dataset_info.json last."""
    names = [entry.name for entry in _entries(version)]
    is_finished = re.fullmatch(r"\d+\.\d+\.\d+", version.name) and "dataset_info.json" in names
    is_readable = any(re.search(r"\.(array_record|parquet)-\d", name) for name in names)
    return bool(is_finished) and is_readable and _is_whole(names)


def locate(name_or_path: PathLike, split: str | None = None) -> epath.Path:
    """A user's path as it is, or the file of `NAME[:SPLIT]`, downloaded if it is missing.

    `split` is the one to take when the name gives none and the set has several.
    """
    source = os.fspath(name_or_path)
    if is_named(name_or_path):
        source = origin(source, split)
    elif not (hub.is_uri(source) or as_path(source).exists()):
        raise UserError(
            f"{source} does not exist.{did_you_mean(source, CATALOGUE)} "
            "Give a path, or a name from `jaxpt data list`."
        )
    return as_path(hub.download(hub.one_file(source)) if hub.is_uri(source) else source)


def origin(source: str, split: str | None = None) -> str:
    """The path of `NAME[:SPLIT]`, or the URI of its files on the hub, which are not fetched.

    A file on disk comes first, then the authors' download, then the hub. A run that began with the
    hub's files stays with them.
    """
    data_set, file = _split_of(source, split)
    place = data_dir() / file.path
    failure = f"{source} is not at {place}, where a copy of your own would go."
    if not hub.is_pinned(file.hub):
        if path := find(data_set, file):
            cache_entries.hold(path)
            return str(path)
        try:
            if file.download or not file.hub:
                return str(_obtain(source, data_set, file))
        except UserError as error:
            if not file.hub:
                raise
            failure = str(error)
        if data_set.is_large and place.exists():
            notice_once(f"{place} is incomplete, so {source} is read from the hub.")
    try:
        hub.files(file.hub)
    except UserError as error:
        raise UserError(f"{failure} {error}") from None
    return _rewritten(data_set, file) if file.rewrite else file.hub


def large_on_the_hub(source: str) -> str:
    """The URI of a large named corpus, unless there is a copy here. It needs no network."""
    if not is_named(source) or expanded(source) != source:
        return ""
    data_set, file = _split_of(source, None)
    return file.hub if data_set.is_large and not find(data_set, file) else ""


def _rewritten(data_set: DataSet, file: File) -> str:
    """The original's text, beside the hub's file. Parallel text gets both of its languages."""
    table = hub.download(hub.one_file(file.hub))
    folder = table.parent / "text-v1"
    for one in data_set.splits.values():
        if one.hub == file.hub and not (folder / one.name).exists():
            try:
                text = "".join(REWRITERS[one.rewrite](table, one.name))
            except (LookupError, TypeError, ValueError) as error:
                raise UserError(
                    f"{file.hub} does not have the layout that jaxpt knows ({error!r}). Put the "
                    f"file of {data_set.credit} at {data_dir() / file.path}."
                ) from None
            write_bytes(folder / one.name, text.encode())
    return str(folder / file.name)


def check_size(name_or_path: PathLike, examples: int, split: str | None = None) -> int | None:
    """A named set's published number of examples. Warns if its file holds another."""
    if not is_named(name_or_path):
        return None
    published = file_of(os.fspath(name_or_path), split).examples
    if published not in (None, examples):
        warn(
            f"{name_or_path} has {examples:,} examples here and {published:,} as published, "
            "so scores on it are not comparable with published ones."
        )
    return published


def file_of(source: str, split: str | None = None) -> File:
    return _split_of(source, split)[1]


def _split_of(source: str, split: str | None) -> tuple[DataSet, File]:
    name, _, written = source.partition(":")
    data_set = CATALOGUE[name]
    if expanded(source) != source:
        raise UserError(f"{name} is tfds:{data_set.tfds}, a corpus to train on. Give a file here.")
    if not written and (split is None or len(data_set.splits) == 1):
        split = next(iter(data_set.splits))
    chosen = _own_split(data_set, written or str(split))
    require_choice(f"The split of {name}", chosen, data_set.splits)
    return data_set, data_set.splits[chosen]


# Downloads. A file arrives whole and with the published checksum, or not at all.


class _DownloadError(Exception):
    """Its message is the cause."""


def _obtain(name: str, data_set: DataSet, file: File) -> epath.Path:
    """Downloads a missing split, or says how the user can get it."""
    if data_set.package:
        package, extra = data_set.package
        raise UserError(
            f"{name} comes with the Python package {package}, which is not installed. "
            f"It is jaxpt's `{extra}` extra. {how_to_install(extra)}"
        )
    target = data_dir() / file.path
    remedy = f"at {target} (it may be compressed), or set JAXPT_DATA_DIR to where it lies."
    if data_set.preparation:
        state = "incomplete (to use what is there, give its path)" if target.exists() else "missing"
        raise UserError(f"{name} is {state}. {preparation(name.partition(':')[0])}")
    if file.download is None:
        raise UserError(f"{name} has no download. Put the file of {data_set.credit} {remedy}")
    try:
        _download(data_set, file.download)
    except (_DownloadError, UserError) as error:
        what = f"its {file.member}" if file.member else "it"
        what = "this split of it" if file.make else what
        raise UserError(
            f"Cannot download {name}: {str(error).rstrip('.')}. "
            f"Get {file.download.url} by other means and put {what} {remedy}"
        ) from None
    return target


def _download(data_set: DataSet, download: Download) -> None:
    """Saves every missing split that the download holds."""
    files = [f for f in data_set.splits.values() if f.download == download]
    missing = {data_dir() / file.path: file for file in files if not find(data_set, file)}
    for target in missing:
        try:
            require_writable(target)
        except Unwritable as error:
            raise _DownloadError(f"{target.parent} cannot be written") from error
    with _fetched(download) as received:
        for target, file in missing.items():
            with _extracted(data_set, file, received) as content, replacing(target) as saved:
                shutil.copyfileobj(content, saved)
            cache_entries.downloaded(target)


@contextlib.contextmanager
def _fetched(download: Download) -> Iterator[IO[bytes]]:
    """What a broken connection leaves stays in the cache, and the next attempt adds to it."""
    require_network(download.url)
    notice(f"Downloading {download.url}")
    draft = cache_dir() / "unfinished-downloads" / download.sha256
    make_folder(draft.parent, CACHE_REMEDY)
    with (
        filelock.FileLock(f"{draft}.lock"),
        filling(draft, CACHE_REMEDY),
        draft.open("a+b") as file,
    ):
        is_resumed = bool(file.tell())
        if not _has_checksum(file, download):
            _receive(download.url, file)
        if is_resumed and not _has_checksum(file, download):  # the earlier part may be at fault
            file.truncate(0)
            _receive(download.url, file)
        try:
            if not _has_checksum(file, download):
                raise _DownloadError("what arrived does not have the published checksum")
            file.seek(0)
            yield file
        finally:
            draft.unlink()


def _has_checksum(file: Any, download: Download) -> bool:
    file.seek(0)
    return hashlib.file_digest(file, "sha256").hexdigest() == download.sha256


def _receive(url: str, file: IO[bytes]) -> None:
    """Adds the rest to the file. A server that knows no ranges sends all of it again."""
    start = file.seek(0, os.SEEK_END)
    headers = {"User-Agent": "jaxpt"} | ({"Range": f"bytes={start}-"} if start else {})
    request = urllib.request.Request(url, headers=headers)
    try:
        with (
            urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS) as response,
            progress("Downloading", response.length) as bar,
        ):
            if response.status != http.HTTPStatus.PARTIAL_CONTENT:
                file.seek(file.truncate(0))
            while block := response.read(1 << 16):
                file.write(block)
                bar.advance(len(block), f"{file.tell() / 1e6:,.1f} MB")
            if response.length:
                raise _DownloadError("the connection closed early; the same command carries on")
    except (OSError, http.client.HTTPException) as error:
        if is_disk_full(error):
            raise
        if getattr(error, "code", None) != http.HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            raise _DownloadError(str(error)) from None


@contextlib.contextmanager
def _extracted(data_set: DataSet, file: File, received: IO[bytes]) -> Iterator[IO[bytes]]:
    """A split's content within its download."""
    is_zip = zipfile.is_zipfile(received)
    received.seek(0)
    if file.make:
        yield io.BytesIO(_MAKERS[file.make](data_set, file, received))
    elif not file.member:
        yield received
    elif is_zip:
        with zipfile.ZipFile(received) as zipped, zipped.open(file.member) as content:
            yield content
    else:
        with tarfile.open(fileobj=received) as tarred:
            extracted = tarred.extractfile(file.member)
            assert extracted is not None, f"{file.member} is not a file"
            yield extracted


def _gunzip(data_set: DataSet, file: File, received: IO[bytes]) -> bytes:
    return gzip.decompress(received.read())


def _mrpc_split(data_set: DataSet, file: File, received: IO[bytes]) -> bytes:
    """GLUE's development set is a listed part of the corpus's training file."""
    assert data_set.dev_ids
    with _fetched(data_set.dev_ids) as listing:
        dev = {tuple(line.split()) for line in listing}
    header, *rows = received
    is_dev = file == data_set.splits["valid"]
    return header + b"".join(r for r in rows if (tuple(r.split(b"\t")[1:3]) in dev) == is_dev)


def _race_split(data_set: DataSet, file: File, received: IO[bytes]) -> bytes:
    """Each article's file under RACE/dev/high/ becomes a line of dev-high.jsonl, and so on."""
    folder = f"RACE/{file.name.removesuffix('.jsonl').replace('-', '/')}/"
    articles = {}
    with tarfile.open(fileobj=received) as tarred:
        for member in tarred:
            if member.name.startswith(folder) and (article := tarred.extractfile(member)):
                articles[member.name] = json.dumps(json.load(article)) + "\n"
    return "".join(articles[name] for name in sorted(articles)).encode()


_MAKERS = {"gunzip": _gunzip, "mrpc": _mrpc_split, "race": _race_split}
