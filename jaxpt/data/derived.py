"""Where something that is derived from a text comes from: a prepared folder, or the cache.

While `jaxpt data prepare` runs, it is also written to the new folder, and a pass over the training
text is spread over workers.
"""

import contextlib
import contextvars
import dataclasses
import hashlib
import json
import pathlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from jaxpt.data import prepared
from jaxpt.data.cache import cached_folder, folder_name
from jaxpt.data.corpus import Chunk, Corpus
from jaxpt.data.paged import PagedArray, Shard, read_range
from jaxpt.data.prepared import shard_path
from jaxpt.data.readers import Part

Item = TypeVar("Item")

# A `preparation.Preparation`, which imports this module and datatrove.
_preparation = contextvars.ContextVar[Any]("preparation", default=None)


@contextlib.contextmanager
def preparing(job: Any) -> Iterator[None]:
    token = _preparation.set(job)
    try:
        yield
    finally:
        _preparation.reset(token)


def preparation(corpus: Corpus | None = None) -> Any:
    """The job of `jaxpt data prepare`, if one is running and its workers read this corpus."""
    job = _preparation.get()
    return job if job and (corpus is None or job.reads(corpus)) else None


@dataclasses.dataclass(frozen=True)
class ShardedFile:
    path: str  # a shard's has its number as a suffix
    shards: Sequence[Sequence[Any]]  # as in the manifest
    page_bytes: int

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    def read_bytes(self) -> bytes:
        def read(number: int, expected: str) -> bytes:
            def is_sound(content: bytes) -> bool:
                return hashlib.sha256(content).hexdigest() == expected

            return read_range(shard_path(self.path, number), None, None, is_sound)

        return b"".join(read(number, shard[1]) for number, shard in enumerate(self.shards))

    def array(self, dtype: Any = None) -> PagedArray:
        """The type is by default the suffix of the name."""
        shards = (
            Shard(shard_path(self.path, number), size, checksums)
            for number, (size, _, checksums) in enumerate(self.shards)
        )
        return PagedArray(shards, dtype or self.name.rpartition(".")[2], self.page_bytes)


@dataclasses.dataclass(frozen=True)
class ShardedFolder:
    """A folder of the cache as a prepared folder holds it. It is read as a `Path` is."""

    manifest: prepared.Manifest
    name: str

    def __truediv__(self, file: str) -> ShardedFile:
        manifest = self.manifest
        path = f"{manifest.folder}/{self.name}/{file}"
        return ShardedFile(path, manifest.folders[self.name][file], manifest.page_bytes)

    def iterdir(self) -> Iterator[ShardedFile]:
        return (self / file for file in self.manifest.folders[self.name])


Folder = pathlib.Path | ShardedFolder
Origin = Sequence[Part] | Folder  # what a folder is derived from: a text's parts, or another folder


def derived_folder(
    kind: str, recipe: dict[str, Any], build: Callable[[pathlib.Path], None], origin: Origin
) -> Folder:
    """`cached_folder`, unless `origin` is in a prepared folder that has this one too."""
    name = folder_name(kind, recipe)
    manifests = _manifests(origin)
    for manifest in manifests:
        if name in manifest.folders:
            return ShardedFolder(manifest, name)
    job = preparation()
    if manifests and not (job or isinstance(origin, ShardedFolder)):
        raise prepared.NotPrepared(manifests[0].folder)
    folder = cached_folder(kind, recipe, build)
    if job:
        job.keep(folder)
    return folder


def _manifests(origin: Origin) -> list[prepared.Manifest]:
    if isinstance(origin, pathlib.Path | ShardedFolder):
        return [origin.manifest] if isinstance(origin, ShardedFolder) else []
    folders = (part.path for part in origin if isinstance(part, prepared.PreparedPart))
    return [prepared.opened(folder) for folder in dict.fromkeys(folders)]


def whole_array(file: pathlib.Path | ShardedFile, dtype: Any = None) -> np.ndarray:
    """A raw array in memory. The type is by default the suffix of the name."""
    return np.frombuffer(file.read_bytes(), dtype or file.name.rpartition(".")[2])


def derived_value(kind: str, corpus: Corpus, compute: Callable[[], Any], **recipe: Any) -> Any:
    """Something small that follows from a text and `recipe`, and that JSON can hold."""

    def build(folder: pathlib.Path) -> None:
        (folder / "value.json").write_text(json.dumps(compute()))

    recipe |= {"format": 1, "corpus": corpus.fingerprint()}
    return json.loads(
        (derived_folder(kind, recipe, build, corpus.parts) / "value.json").read_bytes()
    )


def over_chunks(
    corpus: Corpus, name: str, work: Callable[[Iterator[Chunk]], Iterable[Item]]
) -> Iterable[Item]:
    """`work(corpus.chunks())`. It may be given the chunks a run at a time, in other processes.

    `name` must tell it from any other work on the same text.
    """
    job = preparation(corpus)
    return job.over_chunks(corpus, name, work) if job else work(corpus.chunks())
