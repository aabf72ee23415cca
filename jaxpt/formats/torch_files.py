"""What `torch.save` wrote, read without PyTorch and without running the file's code.

Both of its containers hold a pickle, in which tensors are views of storages that lie beside it.
Beyond plain containers, the pickle may name only what `_ALLOWED` lists.
"""

import dataclasses
import io
import itertools
import math
import os
import pickletools
import types
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import IO, Any

import jax.numpy as jnp
import numpy as np

from jaxpt.utils.errors import UserError
from jaxpt.utils.files import PathLike, as_path, is_local

_MAX_BYTES = 1 << 24
_MAX_STEPS = 2_000_000  # opcodes, and visits to values. A character of Flair's takes about 20.
_MAX_DEPTH = 100
_CHARACTERS_PER_STEP = 8

_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}

_MAX_AXES = 32
_MAX_SHARING = 8  # tied weights are views of one storage, and each is copied when it is used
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
            if sum(tensor.nbytes for tensor in tensors) > _MAX_SHARING * size:
                raise PastLimit(f"its tensors come to more than {_MAX_SHARING} times its size")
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
    if not isinstance(stored, _Storage) or len(shape) > _MAX_AXES:
        raise ValueError(f"a tensor has no storage, or more than {_MAX_AXES} axes")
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


_ALLOWED = {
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
    pickles = Pickles(file, _ALLOWED, storages.declare)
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
        content = Pickles(pickled, _ALLOWED, storages.declare).load()
    for key in storages.arrays:
        with archive.open(stored := entry(f"data/{key}")) as values:
            storages.fill(key, values, stored.file_size)
    return content


# Pickles of plain data, read in bounded time and memory. `pickle.Unpickler` cannot be bounded: it
# allocates what an opcode claims, and hashing a key of a few bytes can take years or overflow the
# stack. So the opcodes that `pickletools` parses are run here.


class Forbidden(Exception):
    """A global name that a pickle may not use."""


class PastLimit(Exception):
    """A file exceeds one of the limits."""


def parts(value: Any) -> Iterator[Any]:
    """The value and all within it. One that is shared comes as often as it is referred to."""
    levels: list[Iterator[Any]] = [iter([value])]
    while levels:
        if len(levels) > _MAX_DEPTH:
            raise PastLimit(f"its values are nested more than {_MAX_DEPTH} deep")
        for part in levels[-1]:
            yield part
            inner = vars(part) if isinstance(part, types.SimpleNamespace) else part
            if isinstance(inner, dict | list | tuple):
                values = inner.values() if isinstance(inner, dict) else ()
                levels.append(itertools.chain(inner, values))
                break
        else:
            levels.pop()


class Pickles:
    """The pickles at the start of a file. Sets become sequences, and numeric keys text.

    What `load` returns, or passes to an allowed function, is within the limits even when shared
    values are written out.
    """

    def __init__(
        self, file: IO[bytes], allowed: Mapping[str, Any], persistent: Callable[[Any], Any]
    ) -> None:
        self._content = io.BytesIO(file.read(_MAX_BYTES))
        self._persistent = persistent
        self._steps = 0
        self._allowed = {
            "collections.OrderedDict": self._dictionary,
            "collections.defaultdict": lambda *_: {},
            "builtins.int": None,  # only ever a defaultdict's factory
            "__builtin__.long": None,
            "__builtin__.bytes": lambda: b"",
            "_codecs.encode": lambda text, _: str.encode(text, "latin-1"),  # bytes, in protocol 2
            **allowed,
        }

    def tell(self) -> int:
        return self._content.tell()

    def load(self) -> Any:
        """The next pickle's value."""
        stacks: list[list[Any]] = [[]]  # each mark begins another
        memo: dict[str, Any] = {}  # not by number: chosen numbers can make a dictionary crawl
        try:
            for opcode, argument, _ in pickletools.genops(self._content):
                self._spend(1)
                self._run(opcode.name, argument, stacks, memo)
        except ValueError:
            if self.tell() == _MAX_BYTES:
                raise PastLimit(f"its pickle takes more than {_MAX_BYTES >> 20} MiB") from None
            raise
        return self._counted(stacks[-1].pop())

    def _run(self, code: str, argument: Any, stacks: list[list[Any]], memo: dict[str, Any]) -> None:
        stack = stacks[-1]
        match code:
            case "PROTO" | "FRAME" | "STOP":
                pass
            case "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                memo[str(len(memo) if argument is None else argument)] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(memo[str(argument)])
            case "MARK":
                stacks.append([])
            case "BININT" | "BININT1" | "BININT2" | "BINFLOAT" | "BINBYTES" | "SHORT_BINBYTES":
                stack.append(argument)
            case "BINUNICODE" | "SHORT_BINUNICODE":
                stack.append(argument)
            case "INT" | "LONG" | "LONG1" if argument.bit_length() <= 128:
                stack.append(argument)
            case "BINSTRING" | "SHORT_BINSTRING":  # Python 2's
                stack.append(argument.encode("latin-1").decode())
            case "NONE" | "NEWTRUE" | "NEWFALSE" | "EMPTY_TUPLE":
                stack.append(_CONSTANTS[code])
            case "EMPTY_LIST" | "EMPTY_SET":
                stack.append([])
            case "EMPTY_DICT":
                stack.append({})
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(_popped(stack, int(code[-1]))))
            case "TUPLE" | "FROZENSET":
                stacks[-2].append(tuple(stacks.pop()))
            case "APPEND" | "APPENDS" | "ADDITEMS":
                items = _popped(stack, 1) if code == "APPEND" else stacks.pop()
                list.extend(stacks[-1][-1], items)
            case "SETITEM" | "SETITEMS":
                items = _popped(stack, 2) if code == "SETITEM" else stacks.pop()
                pairs = zip(items[::2], items[1::2], strict=True)
                dict.update(stacks[-1][-1], self._dictionary(pairs))
            case "GLOBAL":
                stack.append(self._look_up(argument.split(" ")))
            case "STACK_GLOBAL":
                stack.append(self._look_up(self._counted(_popped(stack, 2))))
            case "BINPERSID":
                stack.append(self._persistent(self._counted(stack.pop())))
            case "REDUCE" | "NEWOBJ" if isinstance(stack[-1], tuple):
                function, arguments = _popped(stack, 2)
                stack.append(function(*self._counted(arguments)))
            case "BUILD" if isinstance(stack[-1], dict):
                state = self._counted(stack.pop())
                if isinstance(stack[-1], types.SimpleNamespace):  # and not a state_dict's metadata
                    vars(stack[-1]).update(state)
            case _:
                raise ValueError(f"its pickle has a stray {code}")

    def _look_up(self, names: list[str]) -> Any:
        if (name := ".".join(names)) not in self._allowed:
            raise Forbidden(repr(name[:100]))
        return self._allowed[name]

    def _dictionary(self, pairs: Iterable[Any] = ()) -> dict[str | bytes, Any]:
        return {self._key(key): value for key, value in pairs}

    def _key(self, key: Any) -> str | bytes:
        if not isinstance(self._counted(key), str | bytes | int):
            raise ValueError("a key in its pickle is neither text nor a whole number")
        return str(key) if isinstance(key, int) else key

    def _counted(self, value: Any) -> Any:
        for part in parts(value):
            characters = len(part) if isinstance(part, str | bytes) else 0
            self._spend(1 + characters // _CHARACTERS_PER_STEP)
        return value

    def _spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > _MAX_STEPS:
            raise PastLimit(f"its pickle takes more than {_MAX_STEPS:,} steps to read")


def _popped(stack: list[Any], count: int) -> list[Any]:
    return [stack.pop() for _ in range(count)][::-1]
