"""The cache of derived data, such as token stores, and the digests that name its folders.

A folder is named after the digest of its recipe. It is built once, and checked when it is opened.
"""

import contextlib
import contextvars
import hashlib
import json
import os
import pathlib
import re
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import filelock
from etils import epath

from jaxpt.data.readers import open_raw
from jaxpt.utils import hosts
from jaxpt.utils.cache_entries import MANIFEST, added, hold, require_room
from jaxpt.utils.console import Progress, notice, progress, warn
from jaxpt.utils.errors import UserError
from jaxpt.utils.files import (
    CACHE_REMEDY,
    PathLike,
    as_path,
    cache_dir,
    cannot_write,
    copy_file,
    filling,
    is_local,
    make_folder,
    read_json,
    remove_if_empty,
    write_json,
)

# A file's timestamps may miss a second change within this time, so its digest is not kept yet.
_SETTLING_SECONDS = 2
_QUIET_SECONDS = 2  # a longer wait for another process brings a notice

_exchange = contextvars.ContextVar[epath.Path | None]("exchange", default=None)


def folder_name(kind: str, recipe: dict[str, Any]) -> str:
    return f"{kind}-{digest_of(recipe)[:32]}"


def cached_folder(
    kind: str, recipe: dict[str, Any], build: Callable[[pathlib.Path], None]
) -> pathlib.Path:
    """The folder for a recipe, which holds all that decides its content, format version included.

    If it is missing or damaged, one process calls `build` while the others wait. `build` fills a
    draft folder, in which it finds whatever an interrupted call left.
    """
    folder = cache_dir() / folder_name(kind, recipe)
    if (exchange := _exchange.get()) is None:
        _make(folder, recipe, build)
        return folder
    copy, built = exchange / folder.name, list[pathlib.Path]()

    def fetch_or_build(draft: pathlib.Path) -> None:
        if not _fetch(copy, draft):
            build(draft)
            built.append(draft)

    def fetch(draft: pathlib.Path) -> None:
        if not _fetch(copy, draft):
            raise UserError(f"{copy} is damaged. Run the command again, to have it replaced.")

    hosts.on_leader(lambda: _make(folder, recipe, fetch_or_build), folder.name)
    # Only the run that built it keeps a copy for new machines, so a sweep's trials upload one.
    hold(folder)
    is_wanted = (
        bool(built) and not is_local(exchange) if hosts.is_leader() else not _is_intact(folder)
    )
    if any(hosts.gathered(is_wanted, folder.name)):
        hosts.on_leader(lambda: _share(folder, copy), folder.name)
    if not hosts.is_leader():
        _make(folder, recipe, fetch)
    return folder


def _make(
    folder: pathlib.Path, recipe: dict[str, Any], build: Callable[[pathlib.Path], None]
) -> None:
    """Builds the folder under a lock, unless it is there and intact."""
    hold(folder)
    if _is_intact(folder):
        return
    with _locked(folder), filling(folder, CACHE_REMEDY):
        hold(folder)
        if _is_intact(folder):
            return
        hold(draft := folder.with_suffix(".partial"))
        _start(draft)
        if folder.exists():
            warn(f"{folder} is damaged, and is being made again.")
            shutil.rmtree(folder)
        build(draft)
        write_json(draft / MANIFEST, {"recipe": recipe, "sha256": _contents(draft)})
        draft.rename(folder)
        added(folder)


def _start(draft: pathlib.Path) -> None:
    make_folder(draft, CACHE_REMEDY)
    hold(draft)


def _contents(folder: pathlib.Path) -> dict[str, str]:
    files = sorted(path for path in folder.glob("[!.]*") if path.name != MANIFEST)
    return dict(zip((path.name for path in files), file_digests(files), strict=True))


def _is_intact(folder: pathlib.Path) -> bool:
    expected = _read_or_empty(folder / MANIFEST).get("sha256")
    try:
        return expected is not None and expected == _contents(folder)
    except OSError:  # another process is replacing it
        return False


@contextlib.contextmanager
def _locked(folder: pathlib.Path) -> Iterator[None]:
    """Locks a cached folder between processes. The system drops the lock if its owner dies."""
    lock = filelock.FileLock(folder.parent / "locks" / folder.name)
    try:
        (folder.parent / "locks").mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=_QUIET_SECONDS)
    except filelock.Timeout:
        notice(f"Waiting for another process, which is making {folder}.")
        with progress("Waiting"):
            lock.acquire()
    except OSError as error:
        raise cannot_write(folder.parent, error, CACHE_REMEDY) from error
    try:
        yield
    finally:
        lock.release()


# Several hosts.


@contextlib.contextmanager
def shared_through(exchange: epath.Path) -> Iterator[None]:
    """Within this block, only the leader builds cached folders. Other hosts copy them.

    The copies in `exchange` also serve a job that resumes on new machines.
    """
    token = _exchange.set(exchange)
    try:
        yield
    finally:
        _exchange.reset(token)


def withdraw(exchange: epath.Path) -> None:
    """Deletes the copies that `shared_through` made, and nothing else in that folder."""
    for copy in list(exchange.iterdir()) if exchange.is_dir() else []:
        if re.fullmatch(r".+-[0-9a-f]{32}", copy.name):
            copy.rmtree()
            remove_if_empty(exchange)


def _share(folder: pathlib.Path, copy: epath.Path) -> None:
    """Copies a cached folder to where other hosts can fetch it, the manifest last."""
    manifest = read_json(folder / MANIFEST)
    if _read_or_empty(copy / MANIFEST) != manifest:
        for name in (*manifest["sha256"], MANIFEST):
            copy_file(folder / name, copy / name)


def _fetch(copy: epath.Path, draft: pathlib.Path) -> bool:
    """Fills the draft from a shared copy. Returns False if there is no intact one."""
    expected = _read_or_empty(copy / MANIFEST).get("sha256")
    if not expected:
        return False
    notice(f"Copying prepared data from {copy}.")
    shutil.rmtree(draft)
    _start(draft)
    with contextlib.suppress(FileNotFoundError):
        require_room(sum((copy / name).stat().length for name in expected), f"A copy of {copy}")
        for name in expected:
            copy_file(copy / name, draft / os.path.basename(name))
    if _contents(draft) == expected:
        return True
    shutil.rmtree(draft)
    _start(draft)
    (copy / MANIFEST).unlink(missing_ok=True)  # so that the leader shares it again
    return False


# Digests.


def digest_of(value: Any) -> str:
    """The SHA-256 of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def file_digests(paths: Sequence[PathLike]) -> list[str]:
    """The SHA-256 of each file, remembered for as long as its size and times stay the same."""
    names = [os.fspath(path) for path in paths]
    memo = cache_dir() / "digests-v2" / f"{digest_of(names)[:32]}.json"
    known = read_checksummed(memo)
    digests, settled = [], {}
    with progress("Fingerprinting", len(names)) as bar:
        for name in names:
            stamp, changed = _stamp(name)
            is_settled = time.time() - changed > _SETTLING_SECONDS
            digests.append(known.get(stamp) or _sha256(name, bar))
            if is_settled:
                settled[stamp] = digests[-1]
            bar.advance()
    if settled != known:
        with contextlib.suppress(UserError, OSError):  # a read-only cache is only slower
            write_checksummed(memo, settled)
    return digests


def _stamp(name: str) -> tuple[str, float]:
    """A key that changes whenever the file does, and the time of its last change."""
    if is_local(name):
        local = os.stat(name)
        return f"{name} {local.st_size} {local.st_mtime_ns} {local.st_ctime_ns}", local.st_ctime
    remote = as_path(name).stat()
    return f"{name} {remote.length} {remote.mtime}", remote.mtime


def _sha256(name: str, bar: Progress) -> str:
    digest, size = hashlib.sha256(), 0
    with open_raw(name) as file:
        while block := file.read(1 << 18):
            digest.update(block)
            size += len(block)
            bar.advance(0, f"{size / 1e6:,.0f} MB into a file")
    return digest.hexdigest()


def write_checksummed(path: PathLike, fields: dict[str, Any]) -> None:
    """Writes JSON with its checksum, for cached values that must not be trusted if corrupted."""
    write_json(path, {"note": fields, "sha256": digest_of(fields)})


def read_checksummed(path: PathLike) -> dict[str, Any]:
    """Reads what `write_checksummed` wrote, or {} if it is missing or corrupted."""
    stored = _read_or_empty(path)
    return stored["note"] if stored.get("sha256") == digest_of(stored.get("note")) else {}


def _read_or_empty(path: PathLike) -> dict[str, Any]:
    try:
        return read_json(path)
    except (UserError, OSError):
        return {}
