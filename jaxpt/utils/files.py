"""Paths on disk and in buckets, atomic writes, and versioned JSON."""

import bz2
import contextlib
import contextvars
import functools
import gzip
import importlib.util
import json
import lzma
import os
import pathlib
import shutil
import tempfile
import uuid
from collections.abc import Iterable, Iterator, Mapping
from typing import IO, Any

from etils import epath
from etils.epath import gpath

from jaxpt.utils.console import progress
from jaxpt.utils.errors import StorageError, Unwritable, UserError, is_disk_full
from jaxpt.utils.installation import how_to_install

PathLike = str | os.PathLike[str]

_ELSEWHERE = "choose another place"
CACHE_REMEDY = "set JAXPT_CACHE_DIR to another folder on a local disk"

# Wherever TensorFlow is installed, etils would reach buckets through it, and not through fsspec.
os.environ["EPATH_USE_TF"] = "0"
gpath._is_tf_installed.cache_clear()

_COMPRESSORS: dict[str, Any] = {
    ".gz": lambda file: gzip.GzipFile("", "wb", compresslevel=1, fileobj=file, mtime=0),
    ".bz2": functools.partial(bz2.BZ2File, mode="wb"),
    ".xz": functools.partial(lzma.LZMAFile, mode="wb", preset=1),
}


def is_local(path: PathLike) -> bool:
    return "://" not in os.fspath(path)


def as_path(path: PathLike) -> epath.Path:
    """An absolute path, on local disk or in a bucket."""
    name = os.fspath(path)
    if is_local(name):
        return epath.Path(os.path.abspath(os.path.expanduser(name)))
    if name.startswith("gs://"):
        require_network(name)
        _prepare_for_buckets()
    return epath.Path(name)


@functools.cache
def _prepare_for_buckets() -> None:
    import fsspec

    if "gcs" not in fsspec.registry and not importlib.util.find_spec("gcsfs"):
        raise UserError(f"A gs:// path needs gcsfs. {how_to_install('gcs')}")
    # gcsfs would remember listings for ever, while Orbax and other hosts write behind its back.
    fsspec.config.conf.setdefault("gcs", {})["use_listings_cache"] = False


class NetworkNeeded(Exception):
    """Its message is the bucket's path, the model or the download that was asked for `offline`."""


_is_offline = contextvars.ContextVar("is_offline", default=False)


@contextlib.contextmanager
def offline() -> Iterator[None]:
    """For a dry run of code that may be the user's."""
    token = _is_offline.set(True)
    try:
        yield
    finally:
        _is_offline.reset(token)


def require_network(name: str) -> None:
    if _is_offline.get():
        raise NetworkNeeded(name)


def file_system(path: PathLike) -> Any:
    """The fsspec client of a bucket, for what a path would take several requests to do."""
    import fsspec

    return fsspec.core.url_to_fs(os.fspath(as_path(path)))[0]


def files_under(folder: epath.Path, prefix: str = "") -> Iterator[tuple[str, epath.Path]]:
    """Every file at any depth, with its name from the folder."""
    for path in folder.iterdir():
        if path == folder:  # the empty object with which some tools mark a bucket's folder
            continue
        if path.is_dir():
            yield from files_under(path, f"{prefix}{path.name}/")
        else:
            yield prefix + path.name, path


def files_with_prefix(source: str) -> list[str]:
    """The files named `source`.*, such as the two languages of parallel text."""
    path = as_path(source)
    if source.startswith("hf://") or not path.parent.is_dir():
        return []
    return sorted(
        str(file) for file in path.parent.iterdir() if file.name.startswith(f"{path.name}.")
    )


def copy_file(source: PathLike, target: PathLike) -> None:
    if is_local(source) and not is_local(target):
        os.stat(as_path(source))  # a missing file is not the bucket's fault
        with _uploading(target) as bucket:
            bucket.put_file(os.fspath(as_path(source)), os.fspath(target))
        return
    with as_path(source).open("rb") as original, replacing(target) as copy:
        shutil.copyfileobj(original, copy, 1 << 24)


@contextlib.contextmanager
def _uploading(path: PathLike) -> Iterator[Any]:
    """An object appears whole or not at all, so a bucket needs no draft, and has no folders."""
    try:
        yield file_system(path)
    except OSError as error:
        raise cannot_write(path, error) from error


class LocalCopy:
    """A local folder that is uploaded to a bucket, for a library that appends to files."""

    def __init__(self, folder: epath.Path) -> None:
        self._folder = folder
        self._draft = None if is_local(folder) else tempfile.TemporaryDirectory()
        self.path = self._draft.name if self._draft else str(folder)

    def upload(self) -> None:
        for name, path in files_under(as_path(self.path)) if self._draft else ():
            copy_file(path, self._folder / name)

    def close(self) -> None:
        self.upload()
        if self._draft:
            self._draft.cleanup()


def remove_if_empty(folder: epath.Path) -> None:
    if is_local(folder):  # a bucket has no empty folders
        with contextlib.suppress(OSError):
            os.rmdir(folder)  # epath's own raises a ValueError if it is not empty


def cache_dir() -> pathlib.Path:
    """The folder on local disk for what can be made again, such as token stores."""
    default = pathlib.Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "jaxpt"
    return pathlib.Path(os.environ.get("JAXPT_CACHE_DIR") or default).expanduser().absolute()


def cannot_write(place: PathLike, error: OSError, remedy: str = _ELSEWHERE) -> StorageError:
    cause = f"Cannot write {place}: {error.strerror or error}."
    if is_disk_full(error):
        return StorageError(f"{cause} Make room and run the same command again, or {remedy}.")
    return Unwritable(f"{cause} Make it writable, or {remedy}.")


@contextlib.contextmanager
def filling(place: PathLike, remedy: str = _ELSEWHERE) -> Iterator[None]:
    """Turns a full disk into an error that names the place. The system's own names no file."""
    try:
        yield
    except OSError as error:
        if isinstance(error, StorageError) or not is_disk_full(error):
            raise
        raise cannot_write(place, error, remedy) from error


def filling_temporary_folder() -> contextlib.AbstractContextManager[None]:
    return filling(f"in {tempfile.gettempdir()}", "set TMPDIR to another folder")


def make_folder(folder: epath.Path | pathlib.Path, remedy: str = _ELSEWHERE) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise cannot_write(folder, error, remedy) from error


def require_writable(path: PathLike) -> None:
    """Refuses a read-only folder before the work whose result goes there. It leaves nothing."""
    if is_local(path):
        folder = next(filter(os.path.isdir, (as_path(path), *as_path(path).parents)))
        try:
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            raise cannot_write(path, error) from error


def require_kind(path: PathLike, *, is_folder: bool) -> None:
    """Refuses a path at which something else stands than the file or folder that is to go there."""
    target = as_path(path)
    if is_folder:
        if target.exists() and not target.is_dir():
            raise UserError(f"{path} is a file. Give the name of a folder.")
    elif target.is_dir():
        raise UserError(f"{path} is a folder. Give the name of a file.")
    elif str(target.parent) == "/dev" or (os.path.exists(target) and not os.path.isfile(target)):
        raise UserError(f"{path} is a device or a pipe. Give the name of a file.")


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[IO[bytes]]:
    """Writes a file atomically: it replaces `path` only if the block ends without an error."""
    if not is_local(path):
        with filling_temporary_folder(), tempfile.NamedTemporaryFile() as content:
            with open(content.name, "wb") as spool:  # which the caller may close
                yield spool
            copy_file(content.name, path)
        return
    require_kind(path, is_folder=False)
    target = as_path(path)
    draft = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        file: Any = draft.open("wb")
    except OSError as error:
        raise cannot_write(path, error) from error
    try:
        with filling(path):
            with file:
                yield file
            draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def write_bytes(path: PathLike, content: bytes) -> None:
    if is_local(path):
        with replacing(path) as file:
            file.write(content)
    else:
        with _uploading(path) as bucket:
            bucket.pipe_file(os.fspath(path), content)


def write_folder(path: PathLike, files: Mapping[str, bytes | Iterable[bytes]]) -> None:
    """Writes all files before it puts any in place, the first one last. Content may be streamed."""
    require_kind(path, is_folder=True)
    folder = as_path(path)
    is_new = not folder.exists()
    # Whoever reads the folder would take other files for a part of it.
    for name, _ in () if is_new else files_under(folder):
        if name not in files and "/." not in f"/{name}":
            raise UserError(f"{path} holds other files, such as {name}. Give a new folder.")
    try:
        with progress("Writing") as bar, contextlib.ExitStack() as drafts:
            for name, content in files.items():
                file = drafts.enter_context(replacing(folder / name))
                for piece in [content] if isinstance(content, bytes) else content:
                    file.write(piece)
                    bar.advance(len(piece) / 1e6, "MB")
                file.flush()
    except BaseException:
        if is_new:
            for made in sorted({(folder / name).parent for name in files} | {folder}, reverse=True):
                remove_if_empty(made)
        raise


def write_json(path: PathLike, value: Any) -> None:
    write_bytes(path, json.dumps(value, indent=2).encode() + b"\n")


def read_json(path: PathLike) -> dict[str, Any]:
    """The object in a JSON file."""
    try:
        value = json.loads(as_path(path).read_bytes())
    except FileNotFoundError:
        raise UserError(f"{path} is missing. Restore it from a copy.") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON ({error}). Restore it from a copy.") from None
    if not isinstance(value, dict):
        raise UserError(f"{path} does not hold a JSON object. Restore it from a copy.")
    return value


@contextlib.contextmanager
def compressing(path: PathLike) -> Iterator[IO[bytes]]:
    """`replacing`, through gzip, bzip2 or xz if the name ends in .gz, .bz2 or .xz."""
    compress = _COMPRESSORS.get(os.path.splitext(path)[1], contextlib.nullcontext)
    with replacing(path) as file, compress(file) as stream:
        yield stream


# Versioned JSON. The version is `format_version` in a folder's own files, and `format` in assets.


def read_versioned(path: PathLike, newest: int) -> dict[str, Any]:
    """Reads a JSON file that jaxpt wrote, and refuses a format version above `newest`."""
    fields = read_json(path)
    if not isinstance(fields.get("format_version"), int):
        raise UserError(f"{path} was not written by jaxpt: it has no format_version.")
    _check_version(str(path), fields["format_version"], newest)
    return fields


def store_fields(version: int, **fields: Any) -> bytes:
    """The stored form of an asset, such as a vocabulary."""
    return json.dumps({"format": version, **fields}).encode()


@contextlib.contextmanager
def stored_fields(content: bytes, what: str, newest: int) -> Iterator[dict[str, Any]]:
    """Reads what `store_fields` wrote. An error in using the fields is reported as damage."""
    try:
        fields = json.loads(content)
        _check_version(f"The stored {what}", fields.pop("format"), newest)
        yield fields
    except UserError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise damaged(what, error) from None


def damaged(what: str, error: Exception) -> UserError:
    return UserError(f"The stored {what} is damaged ({error}). Restore the run folder from a copy.")


def _check_version(subject: str, version: int, newest: int) -> None:
    if version > newest:
        raise UserError(
            f"{subject} has format version {version}, and this jaxpt reads up to {newest}. "
            "It comes from a newer jaxpt. Upgrade jaxpt."
        )
