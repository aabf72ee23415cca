"""Arrays from an HDF5 file, and from no other: the format can point into any file on the disk."""

import math
import os
from collections.abc import Iterable
from typing import Any

import numpy as np
from etils import epath

from jaxpt.core.errors import UserError
from jaxpt.core.files import is_local

_SIGNATURE = b"\x89HDF\r\n\x1a\n"
# Weights hardly compress, but a few stored bytes can stand for an array of any size.
_MOST_NUMBERS_PER_BYTE = 4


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
            room = _MOST_NUMBERS_PER_BYTE * raw.seek(0, os.SEEK_END)
            for name, shape in wanted:
                dataset = found.pop(name, None)
                if dataset is None or dataset.shape != shape:
                    has = "no such array" if dataset is None else f"the shape {dataset.shape}"
                    raise UserError(
                        f"{described_by} needs {name} with the shape {shape}, and {path} has "
                        f"{has}. Use the two files of one model."
                    )
                room -= math.prod(shape)
                if room < 0:
                    raise UserError(f"{path}: {name} is far larger than the file. Copy it again.")
                is_stored = dataset.dtype.kind == "f" and dataset.id.get_storage_size()
                if is_stored:
                    arrays[name] = np.asarray(dataset, np.float32)
                if not (is_stored and np.isfinite(arrays[name]).all()):
                    raise UserError(f"{path}: {name} does not hold finite numbers. Copy it again.")
            return arrays, sorted(found)
    except (UserError, PermissionError):
        raise
    except (OSError, KeyError, ValueError, RuntimeError, OverflowError) as error:
        raise UserError(
            f"{path} is not HDF5, or is damaged or cut short ({error}). Download or copy it again."
        ) from None


def _datasets(file: Any, path: epath.Path) -> dict[str, Any]:
    import h5py

    def refuse(name: str, what: str) -> UserError:
        return UserError(
            f"{path}: {name!r} is {what}, which could read another file. Give a file that holds "
            "its arrays itself."
        )

    names: list[str] = []
    file.visit_links(names.append)  # which follows none but hard links
    found = {}
    for name in names:
        if not isinstance(file.get(name, getlink=True), h5py.HardLink):
            raise refuse(name, "a link")
        if isinstance(item := file[name], h5py.Dataset):
            if item.is_virtual or item.external:
                raise refuse(name, "a virtual or external data set")
            found[name] = item
    return found
