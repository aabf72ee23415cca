"""Safetensors files, a tensor at a time. The library's functions hold a whole file in memory."""

import dataclasses
import json
import math
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from etils import epath

from jaxpt.core.errors import UserError
from jaxpt.core.files import is_local
from jaxpt.core.mesh import to_host

_TYPES = {"F32": np.float32, "F16": np.float16, "BF16": jnp.bfloat16, "F64": np.float64}


@dataclasses.dataclass(frozen=True)
class Layer:
    """One layer of a stacked weight. It stays on the devices until it is written."""

    stacked: Any
    index: int
    shape: tuple[int, ...]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(to_host(self.stacked[self.index]).reshape(self.shape), dtype)


def map_tensors(path: epath.Path) -> dict[str, np.ndarray]:
    """A file's floating-point tensors, as read-only views of a memory map."""
    if is_local(path):
        return _mapped(str(path), path)
    with tempfile.NamedTemporaryFile() as copy, path.open("rb") as original:
        shutil.copyfileobj(original, copy, 1 << 24)
        copy.flush()
        return _mapped(copy.name, path)


def _mapped(file: str, origin: epath.Path) -> dict[str, np.ndarray]:
    import safetensors

    try:
        with safetensors.safe_open(file, "numpy") as opened:  # it checks every size and offset
            names = set(opened.keys())
        content = np.asarray(np.memmap(file, np.uint8, "r"))
        start = 8 + int.from_bytes(content[:8].tobytes(), "little")
        header, data = json.loads(content[8:start].tobytes()), content[start:]
        return {
            name: data[slice(*entry["data_offsets"])].view(dtype).reshape(entry["shape"])
            for name, entry in header.items()
            if name in names and (dtype := _TYPES.get(entry["dtype"]))
        }
    # The library accepts some headers that are not the format's, and shapes that NumPy does not.
    except (safetensors.SafetensorError, ValueError, TypeError, RecursionError) as error:
        raise UserError(f"{origin} is damaged ({error}). Download or save it again.") from None


def serialised(tensors: Mapping[str, np.ndarray | Layer]) -> Iterator[bytes]:
    """The pieces of a file that holds the tensors in float32."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, tensor in tensors.items():
        start, end = end, end + 4 * math.prod(tensor.shape)
        header[name] = {"dtype": "F32", "shape": tensor.shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    yield len(text).to_bytes(8, "little") + text
    for tensor in tensors.values():
        yield np.asarray(tensor, "<f4").tobytes()
