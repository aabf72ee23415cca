"""An encoder's features for each text of a file, as NumPy arrays or JSON Lines.

Texts are read, encoded and written a few at a time, so memory does not grow with the file.
"""

import json
import os
import zipfile
from collections.abc import Callable, Iterable, Sequence
from typing import IO, TYPE_CHECKING

import numpy as np

from jaxpt.data.labelled import read_texts
from jaxpt.data.tables import MissingColumn
from jaxpt.text.batches import by_bytes
from jaxpt.utils.console import progress
from jaxpt.utils.errors import UserError
from jaxpt.utils.files import PathLike
from jaxpt.utils.spool import spooled

if TYPE_CHECKING:  # it imports JAX, and a mistyped output name is reported before that
    from jaxpt.encoder import Encoder

Entries = Iterable[tuple[str, np.ndarray]]  # a line, and its features
Writer = Callable[[IO[bytes], Entries, int], None]

_MAX_NUMBERS, _MAX_CHARACTERS = 1 << 26, 1 << 19  # held at once
_CHARACTERS_PER_WORD = 5


def spooled_texts(path: PathLike, column: str | None) -> Sequence[str]:
    """A text for each line or row. A fault shows before any work, and a pipe is read once."""
    try:
        texts = spooled(read_texts(path, column))
    except MissingColumn as error:
        raise UserError(f"{error} Or name it with --column.") from None
    if not texts:
        raise UserError(f"{path} is empty. Give a file with a text a line.")
    return texts


def features_of(
    model: "Encoder", lines: Iterable[str], count: int, pooled: bool, all_layers: bool
) -> Entries:
    method, _ = model.as_encoder()
    max_words = _MAX_NUMBERS // (method.layer_count * method.state_dim)
    with progress("Embedding", count) as bar:
        for part in by_bytes(lines, len, min(max_words * _CHARACTERS_PER_WORD, _MAX_CHARACTERS)):
            arrays = model.pool(part) if pooled else model.embed(part)
            for line, array in zip(part, arrays, strict=True):
                yield line, array if pooled or all_layers else array[-1]
            bar.advance(len(part))


def _write_npz(file: IO[bytes], entries: Entries, count: int) -> None:
    with zipfile.ZipFile(file, "w") as archive:
        for index, (_, array) in enumerate(entries):
            with archive.open(f"{index}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def _write_npy(file: IO[bytes], entries: Entries, count: int) -> None:
    for index, (_, row) in enumerate(entries):
        if index == 0:
            header = {"descr": row.dtype.str, "fortran_order": False, "shape": (count, len(row))}
            np.lib.format.write_array_header_1_0(file, header)
        file.write(row.tobytes())


def _write_jsonl(file: IO[bytes], entries: Entries, count: int) -> None:
    for line, array in entries:
        source = {"text": line} if array.ndim == 1 else {"words": line.split()}
        file.write(json.dumps({**source, "features": array.tolist()}).encode() + b"\n")


_WRITERS = {".npz": _write_npz, ".npy": _write_npy, ".jsonl": _write_jsonl}


def writer_for(path: PathLike, pooled: bool) -> Writer:
    suffix = os.path.splitext(path)[1].lower()
    if suffix not in _WRITERS:
        raise UserError(f"The name {path} tells no format. End it in {', '.join(_WRITERS)}.")
    if suffix == ".npy" and not pooled:
        raise UserError(
            f"{path} can hold one matrix, and lines differ in length. Write a .npz, or ask for "
            "one vector a line with --pooled."
        )
    return _WRITERS[suffix]
