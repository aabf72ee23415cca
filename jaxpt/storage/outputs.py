"""The guard on every path that a user names as an output.

An output may replace only what the same kind of command wrote at that path, and only if nobody has
changed it since. A receipt, an empty file that is named by a digest of all three, is the proof.
`--overwrite` replaces anything else, except what the command reads.
"""

import contextlib
import hashlib
import itertools
import os
from collections.abc import Iterable, Iterator
from typing import Any

from etils import epath

from jaxpt.data import catalogue
from jaxpt.data.cache import digest_of, file_digests
from jaxpt.data.corpus import files_of
from jaxpt.utils.console import notice
from jaxpt.utils.errors import UserError
from jaxpt.utils.files import (
    PathLike,
    as_path,
    cache_dir,
    files_with_prefix,
    require_kind,
    require_writable,
    write_bytes,
)


class Output:
    """A file or folder that a command is going to write. Making one refuses it, before any work.

    `inputs` are the command's data sources, and `model` is its MODEL. `overwrite` is None where the
    user has no such option.
    """

    def __init__(
        self,
        path: PathLike,
        kind: str,
        *,
        inputs: Iterable[Any] = (),
        model: str | None = None,
        overwrite: bool | None = False,
        is_folder: bool = False,
    ) -> None:
        self._path = as_path(path)
        self._receipts = as_path(cache_dir()) / "outputs-v1" / digest_of([kind, _real(path)])[:32]
        require_kind(path, is_folder=is_folder)
        if any(_visible(self._path)):
            if model and _real(path) == _real(model):
                raise UserError(f"{path} would replace the model itself. Give another name.")
            read = [*_data_files(inputs), *(_model_files(model) if model else ())]
            if any(f"{_real(path)}/".startswith(f"{_real(one)}/") for one in read):
                raise UserError(f"{path} is already read as an input. Give another name.")
            if not (overwrite or (self._receipts.exists() and self._receipt().exists())):
                state = "is not empty" if is_folder else "exists"
                if overwrite is None:
                    raise UserError(f"{path} {state}. Give another name.")
                raise UserError(
                    f"{path} {state}, and is not an unchanged output of `jaxpt {kind}`. Give "
                    "another name, or replace it with --overwrite (overwrite=True)."
                )
        require_writable(path)

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """For the block that writes it. Afterwards, the same command may replace it."""
        yield
        with contextlib.suppress(UserError, OSError):  # a read-only cache costs an --overwrite
            write_bytes(self._receipt(), b"")

    def _receipt(self) -> epath.Path:
        files = sorted(map(str, _visible(self._path)))
        return self._receipts / digest_of([files, file_digests(files)])[:32]


def _visible(path: epath.Path) -> Iterator[epath.Path]:
    """What is there to lose: a file, or a folder's files that are not hidden."""
    if not path.is_dir():
        yield from [path] * path.exists()
        return
    for entry in path.iterdir():
        if entry != path and not entry.name.startswith("."):
            yield from _visible(entry)


def require_distinct(*paths: PathLike | None) -> None:
    """Refuses two outputs of one command with the same name."""
    for one, other in itertools.combinations(filter(None, paths), 2):
        if _real(one) == _real(other):
            raise UserError(f"{other} is named for two outputs. Give each its own name.")


def write_summary(path: epath.Path, content: bytes) -> None:
    """Writes a page or a table that a workdir keeps up to date. An edited one is set aside.

    Its receipts are in the workdir, since several machines may write there.
    """

    def receipt(text: bytes) -> epath.Path:
        return path.parent / ".written" / f"{path.name}.{hashlib.sha256(text).hexdigest()[:32]}"

    if path.exists() and (old := path.read_bytes()) != content and not receipt(old).exists():
        names = (f"{path.stem}.earlier-{number}{path.suffix}" for number in itertools.count(1))
        aside = next(one for one in map(path.with_name, names) if not one.exists())
        write_bytes(aside, old)
        notice(f"{path} may have been edited, so it is kept as {aside.name}.")
    write_bytes(receipt(content), b"")
    write_bytes(path, content)


def _real(path: PathLike) -> str:
    return os.path.realpath(as_path(path))


def _data_files(sources: Iterable[Any]) -> list[str]:
    """The files that folders, globs, prefixes of parallel text and named data sets stand for."""
    names = []
    for source in filter(None, sources):
        if isinstance(source, list | tuple):
            names += _data_files(source)
            continue
        try:
            names += files_of(source)
        except UserError:  # if it is no prefix either, its reader will say so
            names += files_with_prefix(source)
    sets = [catalogue.CATALOGUE[n.partition(":")[0]] for n in names if catalogue.is_named(n)]
    found = (catalogue.find(one, file) for one in sets for file in one.splits.values())
    return [*names, *(str(path) for path in found if path)]


def _model_files(model: str) -> list[PathLike]:
    """A run's own files, and those that it needs to resume; or the halves of `FILE+VECTORS`."""
    from jaxpt.storage.run_folder import RunFolder  # it imports JAX

    path = as_path(model)
    is_checkpoint = path.name.isdecimal() and path.parent.name == "checkpoints"
    run = RunFolder(path.parent.parent if is_checkpoint else path)
    if not run.is_run():
        return [*filter(os.path.isfile, model.split("+"))]
    sources = []
    with contextlib.suppress(UserError):  # loading the run will report the damage
        config = run.config()
        sources = [config.data.train, config.data.valid, config.init]
    return [run.info_file, *run.contents(), *_data_files(sources)]
