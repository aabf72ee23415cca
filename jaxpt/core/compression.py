"""Files that are compressed as their names say."""

import bz2
import contextlib
import functools
import gzip
import lzma
import os
from collections.abc import Iterator
from typing import IO, Any

from jaxpt.core.files import PathLike, replacing

_COMPRESSORS: dict[str, Any] = {
    ".gz": lambda file: gzip.GzipFile("", "wb", compresslevel=1, fileobj=file, mtime=0),
    ".bz2": functools.partial(bz2.BZ2File, mode="wb"),
    ".xz": functools.partial(lzma.LZMAFile, mode="wb", preset=1),
}


@contextlib.contextmanager
def compressing(path: PathLike) -> Iterator[IO[bytes]]:
    """`replacing`, through gzip, bzip2 or xz if the name ends in .gz, .bz2 or .xz."""
    compress = _COMPRESSORS.get(os.path.splitext(path)[1], contextlib.nullcontext)
    with replacing(path) as file, compress(file) as stream:
        yield stream
