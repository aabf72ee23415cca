"""`hf://datasets/OWNER/NAME[@REVISION]/GLOB`: data files on the Hugging Face hub.

A revision is resolved to a commit, whose listing gives each file's size and checksum. A file is
then read by ranges, or downloaded into the cache. The hub's client makes the requests, but its own
cache is not used, because it throws an unfinished download away.
"""

import contextlib
import dataclasses
import fnmatch
import functools
import glob
import hashlib
import io
import os
import pathlib
import posixpath
import re
import sys
from collections.abc import Iterator, Sequence
from typing import IO, Any
from urllib.parse import quote

import filelock

from jaxpt.utils import cache_entries, hosts
from jaxpt.utils.cache_entries import in_units
from jaxpt.utils.console import notice, notice_once
from jaxpt.utils.errors import JaxptError, StorageError, UserError, did_you_mean, is_disk_full
from jaxpt.utils.files import (
    CACHE_REMEDY,
    PathLike,
    as_path,
    cache_dir,
    filling,
    make_folder,
    read_json,
    read_versioned,
    require_network,
    write_json,
)

PREFIX = "hf://"

_FORM = "hf://datasets/OWNER/NAME/GLOB, or hf://datasets/OWNER/NAME@REVISION/GLOB"
_LOG_IN = "run `hf auth login` or set HF_TOKEN"
_COMMIT = re.compile(r"[0-9a-f]{40}")
# A look at a file's start costs little, and reading all of it takes few requests.
_FIRST_RANGE_BYTES, _MAX_RANGE_BYTES = 1 << 16, 1 << 25

_pins: list[dict[str, str]] = [{}]  # the process's commits by URI, then those of each `pinned`
_inherited: list[dict[str, str]] = []  # those that blocks within begin with
_folders: list[PathLike | None] = [None]  # of each `pinned_in`


@dataclasses.dataclass(frozen=True)
class File:
    repository: str
    commit: str
    path: str
    size: int
    digest: str  # the SHA-256 of a file in Git LFS, and otherwise `git:` and the id of its blob

    @property
    def uri(self) -> str:
        return f"{PREFIX}datasets/{self.repository}@{self.commit}/{self.path}"

    @property
    def url(self) -> str:
        from huggingface_hub import hf_hub_url

        return hf_hub_url(self.repository, self.path, repo_type="dataset", revision=self.commit)

    @property
    def local(self) -> pathlib.Path:
        """Where it is downloaded to. Commits that share a file share its download."""
        content = hashlib.sha256(self.digest.encode()).hexdigest()[:32]
        return _folder_of(self.repository) / content / posixpath.basename(self.path)

    def is_downloaded(self) -> bool:
        return self.local.is_file() and self.local.stat().st_size == self.size


def is_uri(source: Any) -> bool:
    return isinstance(source, str | os.PathLike) and os.fspath(source).startswith(PREFIX)


def is_download(path: PathLike) -> bool:
    return pathlib.Path(path).is_relative_to(cache_dir() / "hub")


def _folder_of(repository: str) -> pathlib.Path:
    return cache_dir() / "hub" / repository.replace("/", "--")


def parse(uri: str) -> tuple[str, str, str]:
    """The repository, the revision and the path or glob. It needs no network."""
    from huggingface_hub import parse_hf_uri

    with contextlib.suppress(ValueError):
        if (parsed := parse_hf_uri(uri)).type == "dataset":
            return parsed.id, parsed.revision or "main", parsed.path_in_repo
    raise UserError(f"{uri} names no data set on the Hugging Face hub. Write {_FORM}.")


# From a revision to a commit.


@contextlib.contextmanager
def pinned(*, is_inherited: bool = False) -> Iterator[dict[str, str]]:
    """Gives the commit of each URI that is used within the block, where each branch stands still.

    Branches are resolved anew, except for the entries that the caller adds, as a run that resumes,
    and for those of a block around it that `is_inherited`, as a sweep's.
    """
    commits = dict(_inherited[-1] if _inherited else {})
    _pins.append(commits)
    _inherited.extend([commits] * is_inherited)
    try:
        yield commits
    finally:  # the runs of a sweep's group may end in any order
        for blocks in (_pins, _inherited):
            blocks[:] = [others for others in blocks if others is not commits]


@contextlib.contextmanager
def pinned_in(folder: PathLike | None) -> Iterator[None]:
    """Within this, a branch stays at the commit that any process first recorded in the folder."""
    _folders.append(folder)
    try:
        yield
    finally:
        _folders.pop()


def commits() -> dict[str, str]:
    """What the innermost `pinned` gave."""
    return _pins[-1]


def is_pinned(uri: str) -> bool:
    return uri in _pins[-1]


def _commit_of(uri: str) -> str:
    repository, revision, _ = parse(uri)
    if _COMMIT.fullmatch(revision):
        return revision
    pins = _pins[-1]
    if uri not in pins:
        same = (commit for one, commit in pins.items() if parse(one)[:2] == (repository, revision))
        pins[uri] = next(same, None) or _recorded(uri, repository, revision)
    return pins[uri]


def _recorded(uri: str, repository: str, revision: str) -> str:
    if (folder := _folders[-1]) is None:
        return _resolved(uri, repository, revision)
    file = as_path(folder) / f"{repository}@{revision}.json".replace("/", "--")
    if not file.exists():
        commit = _resolved(uri, repository, revision)
        if not hosts.is_leader():
            return commit
        write_json(file, {"format_version": 1, "commit": commit})
    return read_versioned(file, 1)["commit"]


def _resolved(uri: str, repository: str, revision: str) -> str:
    """The hub's commit for a branch or tag or, if it does not answer, the one that it last gave."""
    from huggingface_hub import HfApi, constants

    memo = _index_file(repository, revision)
    try:
        with _explained(uri):
            info = HfApi().dataset_info(
                repository, revision=revision, timeout=constants.HF_HUB_ETAG_TIMEOUT, expand=["sha"]
            )
    except UserError as error:
        if not (commit := _remembered(memo)):
            raise
        notice_once(f"{error} Using the commit that is in the cache, {commit}.")
        return commit
    _remember(memo, info.sha)
    return str(info.sha)


def _index_file(repository: str, *key: str) -> pathlib.Path:
    name = hashlib.sha256("\0".join(key).encode()).hexdigest()[:32]
    return _folder_of(repository) / "index-v1" / f"{name}.json"


def _remembered(memo: pathlib.Path) -> Any:
    try:
        return read_json(memo).get("value")
    except (UserError, OSError):
        return None


def _remember(memo: pathlib.Path, value: Any) -> None:
    with contextlib.suppress(OSError):  # a read-only cache only costs requests
        write_json(memo, {"value": value})


# From a glob to files.


def files(uri: str) -> list[File]:
    """The files that a path, a folder or a glob stands for, by name. None is fetched."""
    repository, _, pattern = parse(uri)
    require_network(uri)
    commit, segments = _commit_of(uri), [one for one in pattern.split("/") if one]
    with _explained(uri):
        found = sorted(set(_matches(repository, commit, "", segments)), key=lambda file: file.path)
        if not found:
            raise _no_match(uri, repository, commit, segments)
    splits = {split for file in found for split in splits_in(file.path[len(pattern) :])}
    if not glob.has_magic(pattern) and "train" in splits and len(splits) > 1:
        example = next(file for file in found if "train" in splits_in(file.path[len(pattern) :]))
        one = re.sub(r"\d{4,}(-of-\d+)?", "*", example.path)
        raise UserError(
            f"{uri} holds several splits: {', '.join(sorted(splits))}. Give the files of one, as "
            f"in {uri.rstrip('/').removesuffix(pattern).rstrip('/')}/{one}"
        )
    return found


def splits_in(path: str) -> list[str]:
    return re.findall(r"(?<![a-z])(train|valid|validation|dev|test)(?![a-z])", path)


def one_file(uri: PathLike) -> File:
    first, *others = files(os.fspath(uri))
    if others:
        raise UserError(f"{uri} is {len(others) + 1:,} files. Give one here, such as {first.uri}.")
    return first


def root_of(uri: str) -> str:
    """The folder of the repository within which a source's files have their names."""
    segments = parse(uri)[2].split("/")
    fixed = next((at for at, one in enumerate(segments) if glob.has_magic(one)), len(segments))
    return "/".join(segments[:fixed])


def _matches(repository: str, commit: str, folder: str, segments: Sequence[str]) -> Iterator[File]:
    """As on disk: a folder stands for all under it, and only its own name matches a hidden file."""
    first, *rest = segments or ["*"]
    if rest and not glob.has_magic(first):  # which saves a request
        yield from _matches(repository, commit, posixpath.join(folder, first), rest)
        return
    entries = _entries(repository, commit, folder, cache_dir())
    if first == "**" and rest:
        yield from _matches(repository, commit, folder, rest)
        entries, rest = {name: None for name in entries if not entries[name]}, list(segments)
    shown = (name for name in entries if not name.startswith("."))
    names = [first] if first in entries else (n for n in shown if fnmatch.fnmatchcase(n, first))
    for name in names:
        if (file := entries[name]) is None:
            yield from _matches(repository, commit, posixpath.join(folder, name), rest)
        elif not rest:
            yield file


@functools.lru_cache(maxsize=256)
def _entries(repository: str, commit: str, folder: str, _cache: PathLike) -> dict[str, File | None]:
    """A folder's files by name, and None for its folders. A commit's listing never changes."""
    memo = _index_file(repository, commit, folder)
    if (listing := _remembered(memo)) is None:
        _remember(memo, listing := _listing(repository, commit, folder))
    return {
        posixpath.basename(path): File(repository, commit, path, *facts) if facts else None
        for path, facts in listing.items()
    }


def _listing(repository: str, commit: str, folder: str) -> dict[str, Any]:
    from huggingface_hub import constants, errors
    from huggingface_hub.utils import build_hf_headers, paginate

    # `list_repo_tree` asks the same, and would wait for a silent hub for ever.
    url = f"{constants.ENDPOINT}/api/datasets/{repository}/tree/{commit}/{quote(folder, safe='')}"
    pages = paginate(url.rstrip("/"), {}, build_hf_headers(), constants.HF_HUB_ETAG_TIMEOUT)
    try:
        return {
            entry["path"]: entry["type"] == "file"
            and [entry["size"], entry["lfs"]["oid"] if entry.get("lfs") else f"git:{entry['oid']}"]
            for entry in pages
        }
    except errors.EntryNotFoundError:
        return {}


def _no_match(uri: str, repository: str, commit: str, segments: Sequence[str]) -> UserError:
    folder, names, wanted = "", list(_entries(repository, commit, "", cache_dir())), ""
    for wanted in segments:
        below = posixpath.join(folder, wanted)
        if wanted not in names or not (entries := _entries(repository, commit, below, cache_dir())):
            break
        folder, names = below, list(entries)
    hint = did_you_mean(wanted, names)
    if any(name.endswith(".py") for name in names):
        hint = f" A script is never run: the hub's copy is at {repository}@refs/convert/parquet."
    shown = ", ".join(names[:12]) + ", ..." * (len(names) > 12)
    return UserError(f"No file matches {uri}. {folder or repository} has: {shown or 'none'}.{hint}")


# Reading.


def open_file(uri: PathLike) -> IO[bytes]:
    """A file's download or, without one, the file on the hub, of which nothing is kept."""
    file = one_file(uri)
    return file.local.open("rb") if file.is_downloaded() else io.BufferedReader(_Ranges(file))


class _Ranges(io.RawIOBase):
    """Reads ahead by twice as much each time, for as long as the reading moves forward."""

    def __init__(self, file: File) -> None:
        self._file, self._position = file, 0
        self._start, self._block = 0, b""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max((0, self._position, self._file.size)[whence] + offset, 0)
        return self._position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._file.size:
            return 0
        if not 0 <= (offset := self._position - self._start) < len(self._block):
            ahead = 2 * len(self._block) if 0 < offset <= 2 * len(self._block) else 0
            size = min(max(len(buffer), ahead, _FIRST_RANGE_BYTES), _MAX_RANGE_BYTES)
            self._start, self._block, offset = self._position, self._fetch(size), 0
        content = memoryview(self._block)[offset : offset + len(buffer)]
        buffer[: len(content)] = content
        self._position += len(content)
        return len(content)

    def _fetch(self, size: int) -> bytes:
        from huggingface_hub import constants
        from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_backoff

        start, stop = self._position, min(self._position + size, self._file.size)
        wanted = {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        with _explained(self._file.uri):
            response = http_backoff(
                "GET",
                self._file.url,
                headers=build_hf_headers() | wanted,
                timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT,
            )
            hf_raise_for_status(response)
            if len(response.content) != stop - start:
                raise OSError(f"{len(response.content):,} bytes came, and not {stop - start:,}")
        return response.content


def download(file: File) -> pathlib.Path:
    """The file in the cache, whole and with the hub's checksum. A broken download carries on."""
    cache_entries.hold(_folder_of(file.repository))
    if not file.is_downloaded():
        make_folder(file.local.parent, CACHE_REMEDY)
        cache_entries.hold(_folder_of(file.repository))
        with filelock.FileLock(file.local.with_name(".lock")), filling(file.local, CACHE_REMEDY):
            if not file.is_downloaded():
                _receive(file)
    return file.local


def _draft_of(file: File) -> pathlib.Path:
    return file.local.with_name(".partial")


def missing_bytes(wanted: Sequence[File]) -> int:
    absent = [file for file in wanted if not file.is_downloaded()]
    drafts = (draft for draft in map(_draft_of, absent) if draft.exists())
    return sum(file.size for file in absent) - sum(draft.stat().st_size for draft in drafts)


def require_room(name: str, wanted: Sequence[File]) -> None:
    """Refuses a download that would fill the disk, before it begins."""
    if needed := missing_bytes(wanted):
        remedy = "make a corpus's store with `jaxpt data prepare`, which keeps no download, "
        cache_entries.require_room(needed, f"Downloading {name}", remedy)


def _receive(file: File) -> None:
    from huggingface_hub.file_download import http_get
    from huggingface_hub.utils import build_hf_headers, disable_progress_bars

    require_room(file.uri, [file])
    draft = _draft_of(file)
    with (
        draft.open("ab") as received,
        _explained(file.uri, " What has arrived is kept, and the same command carries on."),
        contextlib.nullcontext() if sys.stderr.isatty() else disable_progress_bars(),
    ):
        done = received.tell()
        size = f"from {in_units(done)} of " * bool(done) + in_units(file.size)
        notice(f"Downloading {file.repository}/{file.path} ({size}).")
        if done < file.size:
            headers = build_hf_headers() | {"Accept-Encoding": "identity"}
            http_get(file.url, received, resume_size=done, headers=headers, expected_size=file.size)
    with draft.open("rb") as content:
        if file.digest.startswith("git:"):
            digest = git_digest(content, file.size)
        else:
            digest = hashlib.file_digest(content, "sha256").hexdigest()
    if digest != file.digest:
        draft.unlink()
        raise UserError(
            f"What arrived of {file.uri} does not have the hub's checksum, and was deleted. "
            "Run the same command again."
        )
    draft.replace(file.local)


def git_digest(content: Any, size: int) -> str:
    return (
        "git:" + hashlib.file_digest(content, lambda: hashlib.sha1(b"blob %d\0" % size)).hexdigest()
    )


# Why the hub did not supply something.


@contextlib.contextmanager
def _explained(uri: str, more: str = "") -> Iterator[None]:
    try:
        yield
    except (JaxptError, MemoryError):
        raise
    except Exception as error:  # the hub raises its own errors, and its HTTP client's
        if is_disk_full(error):
            raise StorageError(f"The disk is full. Make room, or {CACHE_REMEDY}.{more}") from error
        raise UserError(f"Cannot get {uri}: {cause_of(error, 'data set')}{more}") from error


def cause_of(error: BaseException, kind: str) -> str:
    """The end of a sentence about a `kind` of repository, and the remedy."""
    from huggingface_hub import errors

    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    hub = "the Hugging Face hub"
    status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else 0
    if isinstance(error, errors.OfflineModeIsEnabled):
        return f"{hub} is switched off. Unset HF_HUB_OFFLINE and TRANSFORMERS_OFFLINE."
    if isinstance(error, errors.GatedRepoError):
        return f"{hub} gates it. Accept its terms on its page there, and {_LOG_IN}."
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{hub} has no such revision of it. After the @, give a branch, a tag or a commit."
    if status == 404 or isinstance(
        error, errors.RepositoryNotFoundError | errors.HFValidationError
    ):
        return f"{hub} has no such {kind}. Check the name; if it is private, {_LOG_IN}."
    if status == 429:
        return f"{hub} is limiting your requests. Wait a few minutes, or {_LOG_IN}."
    if status >= 500:
        return f"{hub} has a fault (status {status}). Run the same command again later."
    if isinstance(error, errors.HfHubHTTPError):
        said = f"status {status}: {error.server_message or error.response.reason_phrase}"
        return f"{hub} refused it ({said}). If your token is at fault, {_LOG_IN}."
    said = ": ".join([type(error).__name__, *str(error).splitlines()[:1]])
    return f"{hub} did not supply it ({said}). Check the name and the connection, or give a path."
