"""Training text from files, folders, globs, TFDS and the catalogue, as one stream."""

import functools
import glob
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from etils import epath

from jaxpt.core.errors import UserError, did_you_mean
from jaxpt.core.files import PathLike, as_path, is_local
from jaxpt.core.progress import warn
from jaxpt.data import catalogue, tfds
from jaxpt.data.cache import digest_of
from jaxpt.data.parts import Empty, Part, file_part, part_digests
from jaxpt.data.readers import NotText
from jaxpt.text.chunks import chunks

Source = PathLike | Sequence[PathLike]

_CHUNK_CHARACTERS = 1 << 18
_SOURCES = "a file, a folder, a glob, tfds:NAME or a name from `jaxpt data list`"


class Chunk(NamedTuple):
    text: str
    ends_document: bool
    place: tuple[int, int]  # where reading goes on after it: the part, and its chunks to skip


class Corpus:
    """Documents in a fixed order: each text file is one, and so is each record."""

    def __init__(self, source: Source, text_field: str = "text") -> None:
        self.parts = _parts(source)
        self.name = ", ".join(_listed(source))
        self.text_field = text_field
        for part in self.parts:
            if part.kind != "text":
                next(part.documents(text_field), None)  # a wrong field is found now

    def fingerprint(self) -> str:
        """A digest of what decides the text, which leaves out the files' names and places."""
        kinds = [p.kind if p.kind == "text" else [p.kind, self.text_field] for p in self.parts]
        return digest_of([kinds, part_digests(self.parts)])

    def chunks(self, start: tuple[int, int] = (0, 0)) -> Iterator[Chunk]:
        """The text from a chunk's `place` on, cut only where no tokenizer can tell."""
        first, skipped = start
        for index, part in enumerate(self.parts[first:], first):
            found = itertools.chain.from_iterable(map(_cut, part.documents(self.text_field)))
            for number, (text, is_last) in enumerate(found, 1):
                if index > first or number > skipped:
                    yield Chunk(text, is_last, (index, number))

    def texts(self) -> Iterator[str]:
        """The text in bounded chunks, none of which spans two documents."""
        return (chunk.text for chunk in self.chunks())

    def documents(self) -> Iterator[str]:
        """Whole files and records, except empty ones."""
        found = (blocks for part in self.parts for blocks in part.documents(self.text_field))
        return filter(None, map("".join, found))


def _cut(document: Iterable[str]) -> Iterator[tuple[str, bool]]:
    texts = itertools.chain(chunks(document, _CHUNK_CHARACTERS), [""])
    return ((text, not following) for text, following in itertools.pairwise(texts))


def fingerprints(source: Source) -> dict[str, str]:
    """The digest of each file of a source, by its name within the source, in reading order."""
    parts = _parts(source)
    named: dict[str, str] = {}
    for number, (part, digest) in enumerate(zip(parts, part_digests(parts), strict=True), 1):
        named[f"{part.name} (file {number})" if part.name in named else part.name] = digest
    return named


def _listed(source: Source) -> list[str]:
    if source is None:
        raise UserError(f"There is no text to read. Set data.train to {_SOURCES}.")
    sources: Sequence[Any] = source if isinstance(source, list | tuple) else [source]
    if not sources or not all(isinstance(one, str | os.PathLike) and one for one in sources):
        raise UserError(f"{source!r} is not a corpus. Give {_SOURCES}, or a list of these.")
    return [os.fspath(one) for one in sources]


def _parts(source: Source) -> list[Part]:
    return [part for one in _listed(source) for part in _resolve(one)]


def _resolve(source: str) -> list[Part]:
    if source.startswith(tfds.PREFIX):
        return [tfds.tfds_part(source)]
    path = catalogue.locate(source) if catalogue.is_named(source) else as_path(source)
    if path.is_dir():
        return _gather(source, path, _files_under(path))
    if path.exists():
        return [file_part(path.name, path)]
    if glob.has_magic(source):
        root = next(parent for parent in path.parents if not glob.has_magic(str(parent)))
        return _gather(source, root, _matches(root, str(path.relative_to(root))))
    nearby = [p.name for p in path.parent.iterdir()] if path.parent.is_dir() else []
    raise UserError(
        f"{source} does not exist.{did_you_mean(path.name, [*nearby, *catalogue.CATALOGUE])} "
        f"Give {_SOURCES}."
    )


def _matches(root: epath.Path, pattern: str) -> Iterator[epath.Path]:
    found: Iterable[epath.Path]
    if is_local(root):  # epath has no `**`
        found = (root / name for name in glob.iglob(pattern, root_dir=root, recursive=True))
    else:
        found = root.glob(pattern)
    for path in found:
        yield from _files_under(path) if path.is_dir() else [path]


def _files_under(folder: epath.Path, above: tuple[str, ...] = ()) -> Iterator[epath.Path]:
    real = os.path.realpath(folder)
    if real in above:  # a link back to a folder that holds it
        return
    for path in folder.iterdir():
        if not path.name.startswith("."):
            yield from _files_under(path, (*above, real)) if path.is_dir() else [path]


def _gather(source: str, root: epath.Path, files: Iterable[epath.Path]) -> list[Part]:
    """The parts among many files. One image should not stop a folder from being read."""
    prefix = len(str(root).rstrip("/")) + 1
    parts, binary = [], []
    for name, path in sorted({str(path)[prefix:]: path for path in files}.items()):
        try:
            parts.append(file_part(name, path))
        except NotText as error:
            binary.append((name, error))
        except Empty:
            continue
    if not parts:
        reason = binary[0][1] if binary else "Give files that are neither empty nor hidden."
        raise UserError(f"There is no text in {source}. {reason}")
    if binary:
        names = ", ".join(name for name, _ in binary[:5]) + ", ..." * (len(binary) > 5)
        _warn_once(f"{source}: skipping {len(binary):,} file(s) that are not text: {names}")
    return parts


_warn_once = functools.cache(warn)  # a run opens its corpus several times
