"""Writes PyTorch's containers without PyTorch."""

import contextlib
import dataclasses
import io
import pickle
import sys
import types
import zipfile
from unittest import mock

import numpy as np


def _named(module, name):
    return type(name, (), {"__module__": module})


Dictionary = _named("flair.data", "Dictionary")
_FloatStorage = _named("torch", "FloatStorage")
_rebuild = _named("torch._utils", "_rebuild_tensor_v2")

_DOUBLING = b"K\x01" + b"q\x00h\x00\x86" * 64  # a pair of pairs of pairs, with 2⁶⁴ leaves
_LONG_TEXT = b"X\x00\x00\x10\x00" + b"a" * 2**20
_PAIRS = b"](" + b"".join(b"M%bN\x86" % n.to_bytes(2, "little") for n in range(1000)) + b"e"
# Pickles that exhaust the time, memory or stack of an unpickler or its caller, and our refusals.
CRAFTED = {
    "doubling value": (b"}X\x0e\0\0\0recurrent_type" + _DOUBLING + b"s.", "steps"),
    "doubling key": (b"}" + _DOUBLING + b"Ns.", "steps"),
    "deep value": (b"N" + b"\x85" * 200 + b".", "nested more than 100 deep"),
    "deep key": (b"}N" + b"\x85" * 10**6 + b"Ns.", "deep|steps"),
    "cycle": (b"]q\x00h\x00a.", "nested more than 100 deep"),
    "many sets": (b"\x8f" * 10**7 + b".", "steps"),
    "copied text": (
        b"c_codecs\nencode\nq\x00" + _LONG_TEXT + b"N\x86q\x01" + b"h\x00h\x01R" * 10**4 + b".",
        "steps",
    ),
    "copied pairs": (
        b"ccollections\nOrderedDict\nq\x00" + _PAIRS + b"\x85q\x01" + b"h\x00h\x01R" * 10**5 + b".",
        "steps",
    ),
    "huge length": (b"\x8e" + (2**40).to_bytes(8, "little") + b".", "damaged"),
    "huge number": (b"\x8b\x00\x00\x10\x00" + b"\x01" * 2**20 + b".", "stray LONG4"),
}


@dataclasses.dataclass
class Storage:
    values: np.ndarray
    claimed: int | None = None  # the number of elements, if the file is to lie about it


@dataclasses.dataclass
class View:
    storage: Storage
    offset: int
    shape: tuple
    strides: tuple


@contextlib.contextmanager
def importable(*classes):
    """Pickle writes only names that it can import."""
    modules = {cls.__module__: types.SimpleNamespace(**{cls.__name__: cls}) for cls in classes}
    parents = {name.partition(".")[0]: types.SimpleNamespace() for name in modules}
    with mock.patch.dict(sys.modules, parents | modules):
        yield


def write_torch_file(path, content, container="zip", protocol=2):
    """Saves `content`, in which float32 arrays and `View`s stand for tensors."""
    storages = {}

    class Pickler(pickle.Pickler):
        def persistent_id(self, value):
            if not isinstance(value, Storage):
                return None
            key = next((k for k, known in storages.items() if known is value), str(len(storages)))
            storages[key] = value
            identity = ("storage", _FloatStorage, key, "cpu", value.claimed or value.values.size)
            return identity if container == "zip" else (*identity, None)

        def reducer_override(self, value):
            if isinstance(value, np.ndarray):
                flat = np.ascontiguousarray(value, np.float32)
                value = View(Storage(flat), 0, flat.shape, tuple(s // 4 for s in flat.strides))
            if isinstance(value, View):
                return _rebuild, (value.storage, value.offset, value.shape, value.strides, False)
            return NotImplemented

    body = io.BytesIO()
    with importable(Dictionary, _FloatStorage, _rebuild):
        Pickler(body, protocol).dump(content)
    if container == "zip":
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("model/data.pkl", body.getvalue())
            for key, storage in storages.items():
                archive.writestr(f"model/data/{key}", storage.values.tobytes())
        return path
    header = (0x1950A86A20F9469CFC6C, 1001, {"little_endian": True})
    parts = [*(pickle.dumps(part, protocol) for part in header), body.getvalue()]
    parts.append(pickle.dumps(list(storages), protocol))
    for storage in storages.values():
        parts += [storage.values.size.to_bytes(8, "little"), storage.values.tobytes()]
    path.write_bytes(b"".join(parts))
    return path
