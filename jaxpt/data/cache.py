"""The cache: folders that are named after their recipe, made once and checked when opened."""

import contextlib
import hashlib
import json
import os
import pathlib
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import filelock

from jaxpt.core.errors import UserError
from jaxpt.core.files import PathLike, as_path, cache_dir, is_local, read_json, write_json
from jaxpt.core.progress import notice, progress, warn
from jaxpt.data.readers import open_raw

_MANIFEST = "manifest.json"
# Within this time of a change, a second one may leave the file's clock as it is.
_SETTLING_SECONDS = 2


def digest_of(value: Any) -> str:
    """The SHA-256 of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def file_digests(paths: Sequence[PathLike]) -> list[str]:
    """The SHA-256 of each file, remembered for as long as its size and times stay the same."""
    names = [os.fspath(path) for path in paths]
    memo = cache_dir() / "digests-v1" / f"{digest_of(names)[:32]}.json"
    known = _read_or_empty(memo)
    digests, settled = [], {}
    with progress("Fingerprinting", len(names)) as bar:
        for name in names:
            stamp, changed = _stamp(name)
            is_settled = time.time() - changed > _SETTLING_SECONDS
            digests.append(known.get(stamp) or _sha256(name))
            if is_settled:
                settled[stamp] = digests[-1]
            bar.advance()
    if settled != known:
        with contextlib.suppress(UserError, OSError):  # a read-only cache is only slower
            write_json(memo, settled)
    return digests


def _stamp(name: str) -> tuple[str, float]:
    if is_local(name):
        local = os.stat(name)
        return f"{name} {local.st_size} {local.st_mtime_ns} {local.st_ctime_ns}", local.st_ctime
    remote = as_path(name).stat()
    return f"{name} {remote.length} {remote.mtime}", remote.mtime


def _sha256(name: str) -> str:
    digest = hashlib.sha256()
    with open_raw(name) as file:
        while block := file.read(1 << 18):
            digest.update(block)
    return digest.hexdigest()


def _read_or_empty(path: pathlib.Path) -> dict[str, Any]:
    try:
        return read_json(path)
    except (UserError, OSError):
        return {}


def cached_folder(
    kind: str, recipe: dict[str, Any], build: Callable[[pathlib.Path], None]
) -> pathlib.Path:
    """The folder for a recipe, which holds all that decides its content, format version included.

    If it is missing or damaged, one process calls `build` while the others wait. `build` fills a
    draft folder, in which it finds whatever an interrupted call left.
    """
    folder = cache_dir() / f"{kind}-{digest_of(recipe)[:32]}"
    if _is_sound(folder):
        return folder
    with _locked(folder):
        if _is_sound(folder):
            return folder
        if folder.exists():
            warn(f"{folder} is damaged, and is being made again.")
            shutil.rmtree(folder)
        draft = folder.with_suffix(".partial")
        draft.mkdir(exist_ok=True)
        build(draft)
        write_json(draft / _MANIFEST, {"recipe": recipe, "sha256": _contents(draft)})
        draft.rename(folder)
    return folder


def _contents(folder: pathlib.Path) -> dict[str, str]:
    files = sorted(path for path in folder.glob("[!.]*") if path.name != _MANIFEST)
    return dict(zip((path.name for path in files), file_digests(files), strict=True))


def _is_sound(folder: pathlib.Path) -> bool:
    expected = _read_or_empty(folder / _MANIFEST).get("sha256")
    try:
        return expected is not None and expected == _contents(folder)
    except OSError:  # another process is replacing it
        return False


@contextlib.contextmanager
def _locked(folder: pathlib.Path) -> Iterator[None]:
    """The system drops the lock when its owner dies."""
    lock = filelock.FileLock(folder.parent / "locks" / folder.name)
    try:
        (folder.parent / "locks").mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=2)
    except filelock.Timeout:
        notice(f"Waiting for another process, which is making {folder}.")
        lock.acquire()
    except OSError as error:
        raise UserError(
            f"Cannot write to the cache {folder.parent}: {error.strerror or error}. "
            "Set JAXPT_CACHE_DIR to a folder on a local disk with room."
        ) from None
    try:
        yield
    finally:
        lock.release()
