"""Arrays from an HDF5 file, and from no other: the format can point into any file on the disk."""

import math
import os
import zlib
from collections.abc import Iterable
from typing import Any

import numpy as np
from etils import epath

from jaxpt.core.errors import UserError
from jaxpt.core.files import is_local

_SIGNATURE = b"\x89HDF\r\n\x1a\n"
# Weights hardly compress, but a few stored bytes can stand for an array of any size.
_MOST_NUMBERS_PER_BYTE = 4
_MOST_ENTRIES, _MOST_DEPTH = 10_000, 32
_SHUFFLE, _GZIP, _CHECKSUM = 2, 1, 3  # HDF5's numbers for its filters


def is_hdf5(path: epath.Path) -> bool:
    if is_local(path) and not os.path.isfile(path):  # a look into a pipe would use it up
        return False
    try:
        with path.open("rb") as file:
            return file.read(len(_SIGNATURE)) == _SIGNATURE
    except OSError:
        return False


def read_arrays(
    path: epath.Path, wanted: Iterable[tuple[str, tuple[int, ...]]], described_by: str
) -> tuple[dict[str, np.ndarray], list[str]]:
    """The arrays of these names and shapes, in float32, and the names of the file's others."""
    import h5py

    arrays = {}
    try:
        with path.open("rb") as raw, h5py.File(raw, "r") as file:
            found = _datasets(file, path)
            size = raw.seek(0, os.SEEK_END)
            room = _MOST_NUMBERS_PER_BYTE * size
            for name, shape in wanted:
                dataset = found.pop(name, None)
                if dataset is None or dataset.shape != shape:
                    has = "no such array" if dataset is None else f"the shape {dataset.shape}"
                    raise UserError(
                        f"{described_by} needs {name} with the shape {shape}, and {path} has "
                        f"{has}. Use the two files of one model."
                    )
                # A chunk is unpacked whole, however little of it lies within the array.
                chunk = dataset.chunks or shape
                room -= math.prod(n + -n % step for n, step in zip(shape, chunk, strict=True))
                stored = dataset.id.get_storage_size() if dataset.dtype.kind == "f" else 0
                if room < 0 or stored > size or (stored and _overflows_a_chunk(dataset, path)):
                    raise UserError(f"{path}: {name} is far larger than the file. Copy it again.")
                if stored:
                    arrays[name] = np.asarray(dataset, np.float32)
                if not (stored and np.isfinite(arrays[name]).all()):
                    raise UserError(f"{path}: {name} does not hold finite numbers. Copy it again.")
            return arrays, sorted(found)
    except (UserError, PermissionError):
        raise
    except (
        OSError,
        KeyError,
        TypeError,
        ValueError,
        RuntimeError,
        ArithmeticError,
        zlib.error,
    ) as error:
        raise UserError(
            f"{path} is not HDF5, or is damaged or cut short ({error}). Download or copy it again."
        ) from None


def _overflows_a_chunk(dataset: Any, path: epath.Path) -> bool:
    """The library would unpack a chunk to its end, whatever size it is meant to have."""
    settings = dataset.id.get_create_plist()
    filters = [settings.get_filter(index)[0] for index in range(settings.get_nfilters())]
    if filters != [known for known in (_SHUFFLE, _GZIP, _CHECKSUM) if known in filters]:
        raise UserError(
            f"{path}: {dataset.name} is packed with something other than gzip. Unpack it with "
            "`h5repack -f NONE`."
        )
    if _GZIP not in filters:
        return False
    size = math.prod(dataset.chunks) * dataset.dtype.itemsize
    for slices in dataset.iter_chunks():
        skipped, packed = dataset.id.read_direct_chunk([part.start for part in slices])
        is_packed = not skipped >> filters.index(_GZIP) & 1
        if is_packed and len(zlib.decompressobj().decompress(packed, size + 1)) > size:
            return True
    return False


def _datasets(file: Any, path: epath.Path) -> dict[str, Any]:
    import h5py

    def refuse(name: str, what: str) -> UserError:
        return UserError(
            f"{path}: {name!r} is {what}, which could read another file. Give a file that holds "
            "its arrays itself."
        )

    names: list[str] = []

    def is_too_much(name: str) -> bool | None:
        names.append(name)
        return len(names) > _MOST_ENTRIES or name.count("/") >= _MOST_DEPTH or None

    if file.visit_links(is_too_much):  # which follows none but hard links, and goes on at None
        raise UserError(
            f"{path} has more than {_MOST_ENTRIES:,} entries, or groups more than {_MOST_DEPTH} "
            "deep. Give a file that holds only a model's weights."
        )
    found = {}
    for name in names:
        if not isinstance(file.get(name, getlink=True), h5py.HardLink):
            raise refuse(name, "a link")
        if isinstance(item := file[name], h5py.Dataset):
            if item.is_virtual or item.external:
                raise refuse(name, "a virtual or external data set")
            found[name] = item
    return found
