"""What `torch.save` wrote, read without PyTorch and without running the file's code.

Both of its containers hold a pickle, in which tensors are views of storages that lie beside it.
Beyond plain containers, the pickle may name only what `_STAND_INS` lists.
"""

import dataclasses
import io
import math
import os
import types
import zipfile
from typing import IO, Any

import jax.numpy as jnp
import numpy as np

from jaxpt.core.errors import UserError
from jaxpt.core.files import PathLike, as_path, is_local
from jaxpt.formats.pickles import Forbidden, PastLimit, Pickles, parts

_MOST_AXES = 32
_MOST_SHARING = 8  # tied weights are views of one storage, and each is copied when it is used
_OLD_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_STORAGE_TYPES = {
    "Double": np.float64,
    "Float": np.float32,
    "Half": np.float16,
    "BFloat16": jnp.bfloat16,
    "Long": np.int64,
    "Int": np.int32,
    "Short": np.int16,
    "Char": np.int8,
    "Byte": np.uint8,
    "Bool": np.bool_,
}


def is_torch_file(path: PathLike) -> bool:
    if is_local(path) and not os.path.isfile(as_path(path)):
        return False  # a look into a pipe would use it up
    try:
        with as_path(path).open("rb") as file:
            start = file.read(512)
    except OSError:
        return False
    if start.startswith(b"PK\x03\x04"):
        # The first entry's name, since a file that was cut short has lost its list of entries.
        name = start[30 : 30 + int.from_bytes(start[26:28], "little")]
        return name.partition(b"/")[2] in (b"data.pkl", b"version")
    return start.startswith(b"\x80") and _OLD_MAGIC in start[:32]


def read_torch_file(path: PathLike) -> Any:
    """The saved object. Tensors are NumPy views, and Flair's `Dictionary` is a namespace."""
    with as_path(path).open("rb") as file:
        size = file.seek(0, io.SEEK_END)
        file.seek(0)
        is_zip = file.read(2) == b"PK"
        file.seek(0)
        try:
            content = _read_zip(file, size) if is_zip else _read_old(file, size)
            tensors = (part for part in parts(content) if isinstance(part, np.ndarray))
            if sum(tensor.nbytes for tensor in tensors) > _MOST_SHARING * size:
                raise PastLimit(f"its tensors come to more than {_MOST_SHARING} times its size")
            return content
        except MemoryError:
            raise  # the file is as large as it says, and may be sound
        except PastLimit as limit:
            raise UserError(
                f"{path} was not opened: {limit}. It is damaged, or holds more than a model. "
                "Download it again, or save the model alone."
            ) from None
        except Forbidden as name:
            raise UserError(
                f"{path} was not opened: it names {name}, and unpickling that could run any code. "
                "Only tensors and plain containers are read. Save the model's state_dict() "
                "instead, or for Flair the LanguageModel with its save()."
            ) from None
        except Exception as error:  # a damaged pickle can raise nearly anything
            raise UserError(
                f"{path} is a damaged PyTorch file ({error!s:.200}). Copy or download it again."
            ) from None


def require_weights(state: Any) -> None:
    """Raises ValueError unless a `state_dict` holds only tensors of finite numbers."""
    for name, tensor in dict.items(state):
        if not (isinstance(tensor, np.ndarray) and tensor.size):
            raise ValueError(f"{name!s:.100} is not a tensor of weights")
        with np.errstate(all="ignore"):
            if not np.isfinite(np.asarray(tensor, np.float32)).all():
                raise ValueError(f"{name!s:.100} holds a value that is not a finite float32")


@dataclasses.dataclass
class _Storage:
    values: np.ndarray


class _Storages:
    """The file's flat arrays, by key. Together they are never larger than the file."""

    def __init__(self, file_size: int) -> None:
        self.arrays: dict[str, np.ndarray] = {}
        self._room = file_size

    def declare(self, identity: Any) -> _Storage:
        """The storage that a persistent id names. Its bytes are read once the pickle has been."""
        match identity:
            case ("storage", np.dtype() as dtype, str(key), _device, count, *view):
                if key not in self.arrays:
                    self._room -= _count(count) * dtype.itemsize
                    if self._room < 0:
                        raise ValueError("its tensors are larger than the file")
                    self.arrays[key] = np.zeros(count, dtype)
                if view and view[0] is not None:  # before PyTorch 0.4, one could be part of another
                    _, offset, count = view[0]
                    return _Storage(self.arrays[key][_count(offset) : offset + _count(count)])
                return _Storage(self.arrays[key])
        raise ValueError("it refers to something other than a storage")

    def fill(self, key: str, file: IO[bytes], stored_bytes: int) -> None:
        target = self.arrays[key].view(np.uint8)
        if stored_bytes != len(target):
            raise ValueError("a storage has another size than declared")
        content = file.read(len(target))
        if len(content) != len(target):
            raise ValueError("it ends within a tensor")
        target[:] = np.frombuffer(content, np.uint8)


def _count(value: Any) -> int:
    if not isinstance(value, int) or value < 0:
        raise ValueError("a size or stride is not a natural number")
    return value


def _tensor(stored: Any, offset: Any, shape: Any, strides: Any, *_: Any) -> np.ndarray:
    if not isinstance(stored, _Storage) or len(shape) > _MOST_AXES:
        raise ValueError(f"a tensor has no storage, or more than {_MOST_AXES} axes")
    storage, elements = stored.values, math.prod(map(_count, shape))
    if elements == 0:
        return np.empty(shape, storage.dtype)
    reach = sum((size - 1) * _count(stride) for size, stride in zip(shape, strides, strict=True))
    # With strides of zero, a few bytes could pass for a tensor of any size.
    if _count(offset) + reach >= len(storage) or elements > len(storage):
        raise ValueError(f"a tensor of shape {tuple(shape)} does not fit its storage")
    step = storage.itemsize
    memory = storage.view(np.uint8).data
    return np.ndarray(shape, storage.dtype, memory, offset * step, [s * step for s in strides])


_STAND_INS = {
    "torch._utils._rebuild_tensor": _tensor,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    "flair.data.Dictionary": lambda: types.SimpleNamespace(),
    **{
        f"{module}.{name}Storage": np.dtype(dtype)
        for module in ("torch", "torch.cuda")
        for name, dtype in _STORAGE_TYPES.items()
    },
}


def _read_old(file: IO[bytes], size: int) -> Any:
    storages = _Storages(size)
    pickles = Pickles(file, _STAND_INS, storages.declare)
    _magic, _version, system, content, keys = (pickles.load() for _ in range(5))
    if not system["little_endian"]:
        raise ValueError("it is big-endian")
    if not isinstance(keys, list) or sorted(keys) != sorted(storages.arrays):
        raise ValueError("it lists other storages than it uses")
    file.seek(pickles.tell())
    for key in keys:
        count = int.from_bytes(file.read(8), "little")
        storages.fill(key, file, count * storages.arrays[key].itemsize)
    return content


def _read_zip(file: IO[bytes], size: int) -> Any:
    storages, archive = _Storages(size), zipfile.ZipFile(file)
    folder = archive.namelist()[0].partition("/")[0]

    def entry(name: str) -> zipfile.ZipInfo:
        found = archive.getinfo(f"{folder}/{name}")
        if found.compress_type != zipfile.ZIP_STORED:  # it could inflate to any size
            raise ValueError(f"{name} is compressed, which torch.save never does")
        if found.compress_size > size:
            raise ValueError(f"{name} is larger than the file")
        return found

    if (
        f"{folder}/byteorder" in archive.namelist()
        and archive.read(entry("byteorder")) != b"little"
    ):
        raise ValueError("it is big-endian")
    with archive.open(entry("data.pkl")) as pickled:
        content = Pickles(pickled, _STAND_INS, storages.declare).load()
    for key in storages.arrays:
        with archive.open(stored := entry(f"data/{key}")) as values:
            storages.fill(key, values, stored.file_size)
    return content
