"""What `torch.save` wrote, read without PyTorch and without running the file's code.

Both of its containers hold a pickle, in which tensors are views of storages that lie beside it.
The pickle may name only what `_allowed` lists, and each name resolves to a stand-in from here.
"""

import collections
import io
import math
import os
import pickle
import pickletools
import types
import zipfile
from typing import IO, Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxpt.core.errors import UserError
from jaxpt.core.files import PathLike, as_path, is_local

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
            return _read_zip(file, size) if is_zip else _read_old(file, size)
        except _Forbidden as name:
            raise UserError(
                f"{path} was not opened: it names {name}, and unpickling that could run any code. "
                "Only tensors and plain containers are read. Save the model's state_dict() "
                "instead, or for Flair the LanguageModel with its save()."
            ) from None
        except Exception as error:  # a damaged pickle can raise nearly anything
            raise UserError(
                f"{path} is a damaged PyTorch file ({error}). Copy or download it again."
            ) from None


class _Forbidden(Exception):
    """A name outside the allow-list."""


class _StorageType(NamedTuple):
    name: str


class _Storages:
    """The file's flat arrays, by key. Together they are never larger than the file."""

    def __init__(self, file_size: int) -> None:
        self.arrays: dict[str, np.ndarray] = {}
        self._room = file_size

    def declare(self, identity: tuple[Any, ...]) -> np.ndarray:
        """The storage that a persistent id names. Its bytes are read once the pickle has been."""
        _, kind, key, _device, count, *view = identity
        if key not in self.arrays:
            dtype = np.dtype(_STORAGE_TYPES[kind.name])
            self._room -= _count(count) * dtype.itemsize
            if self._room < 0:
                raise ValueError("its tensors are larger than the file")
            self.arrays[key] = np.zeros(count, dtype)
        if view and view[0] is not None:  # before PyTorch 0.4, a storage could be part of another
            _, offset, count = view[0]
            return self.arrays[key][_count(offset) : offset + _count(count)]
        return self.arrays[key]

    def fill(self, key: str, file: Any) -> None:
        target = self.arrays[key].view(np.uint8)
        content = file.read(len(target))
        if len(content) != len(target):
            raise ValueError("it ends within a tensor")
        target[:] = np.frombuffer(content, np.uint8)


def _count(value: Any) -> int:
    if not isinstance(value, int) or value < 0:
        raise ValueError("a size or stride is not a natural number")
    return value


def _tensor(storage: np.ndarray, offset: int, shape: Any, strides: Any) -> np.ndarray:
    elements = math.prod(map(_count, shape))
    if elements == 0:
        return np.empty(shape, storage.dtype)
    reach = sum((size - 1) * _count(stride) for size, stride in zip(shape, strides, strict=True))
    # With strides of zero, a few bytes could pass for a tensor of any size.
    if _count(offset) + reach >= len(storage) or elements > len(storage):
        raise ValueError(f"a tensor of shape {tuple(shape)} does not fit its storage")
    step = storage.itemsize
    memory = storage.view(np.uint8).data
    return np.ndarray(shape, storage.dtype, memory, offset * step, [s * step for s in strides])


def _allowed() -> dict[str, Any]:
    """Stand-ins by name. They are made anew for each file, since a pickle can set attributes."""
    return {
        "collections.OrderedDict": collections.OrderedDict,
        "collections.defaultdict": lambda *_: {},
        "builtins.int": None,  # only ever a defaultdict's factory
        "__builtin__.long": None,
        "__builtin__.bytes": lambda: b"",
        "_codecs.encode": lambda text, _: text.encode("latin-1"),  # bytes, in protocol 2
        "torch._utils._rebuild_tensor": lambda *view: _tensor(*view),
        "torch._utils._rebuild_tensor_v2": lambda *view: _tensor(*view[:4]),
        "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
        "flair.data.Dictionary": type("Dictionary", (types.SimpleNamespace,), {}),
        **{
            f"{module}.{name}Storage": _StorageType(name)
            for module in ("torch", "torch.cuda")
            for name in _STORAGE_TYPES
        },
    }


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], storages: _Storages) -> None:
        super().__init__(file, encoding="utf-8")
        self._allowed, self._storages = _allowed(), storages

    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" not in self._allowed:
            raise _Forbidden(repr(f"{module}.{name}"[:100]))
        return self._allowed[f"{module}.{name}"]

    def persistent_load(self, identity: Any) -> np.ndarray:
        if identity[0] != "storage":  # the old container keeps a whole module's source this way
            raise _Forbidden("a module's source")
        return self._storages.declare(identity)


def _unpickle(file: IO[bytes], storages: _Storages) -> Any:
    """The next pickle. It is checked first, as the unpickler allocates whatever a pickle claims."""
    start = file.tell()
    for index, (opcode, argument, _) in enumerate(pickletools.genops(file)):
        if opcode.name.startswith("EXT"):
            raise _Forbidden("an extension code")
        if opcode.name.endswith("PUT") and _count(argument) > index + 1:
            raise ValueError("its pickle is not well formed")
    length = file.tell() - start
    file.seek(start)
    return _Unpickler(io.BytesIO(file.read(length)), storages).load()


def _read_old(file: IO[bytes], size: int) -> Any:
    storages = _Storages(size)
    _magic, _version, system, content, keys = (_unpickle(file, storages) for _ in range(5))
    if not system["little_endian"]:
        raise ValueError("it is big-endian")
    if sorted(keys) != sorted(storages.arrays):
        raise ValueError("it lists other storages than it uses")
    for key in keys:
        if int.from_bytes(file.read(8), "little") != len(storages.arrays[key]):
            raise ValueError("a storage has another size than declared")
        storages.fill(key, file)
    return content


def _read_zip(file: IO[bytes], size: int) -> Any:
    storages, archive = _Storages(size), zipfile.ZipFile(file)
    folder = archive.namelist()[0].partition("/")[0]
    if any(entry.file_size > size for entry in archive.infolist()):
        raise ValueError("an entry is larger than the file")
    order = f"{folder}/byteorder"
    if order in archive.namelist() and archive.read(order) != b"little":
        raise ValueError("it is big-endian")
    content = _unpickle(io.BytesIO(archive.read(f"{folder}/data.pkl")), storages)
    for key in storages.arrays:
        with archive.open(f"{folder}/data/{key}") as entry:
            storages.fill(key, entry)
    return content
