"""The published form of ELMo: `options.json` and `weights.hdf5`, as bilm-tf and AllenNLP read them.

It has no softmax. Its padding character is the last and not the first, its gates are in the order
input, candidate, forget, output, and its readers add 1 to the forget gate.
"""

import io
import json
import math
import os
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, cast

import jax
import numpy as np
from etils import epath

from jaxpt.encoder import Encoder
from jaxpt.formats import MAX_LAYERS
from jaxpt.formats.checks import require_same_outputs, require_stock_weights
from jaxpt.layers.character_cnn import ACTIVATIONS
from jaxpt.methods.configs import ElmoConfig, ElmoSpec, are_filters
from jaxpt.methods.elmo import CHARACTERS, DIRECTIONS, SPLITTER_FILE, Elmo, elmo_of
from jaxpt.sharding import AbstractModel, to_host, weights_of
from jaxpt.text.words import WordSplitter
from jaxpt.utils.errors import UserError
from jaxpt.utils.files import PathLike, is_local, read_json, write_folder

_OPTIONS, _WEIGHTS = "options.json", "weights.hdf5"
_PROBE = ["The export reads this sentence as the trained model does , naïvely .", "Zoë"]

_SIGNATURE = b"\x89HDF\r\n\x1a\n"
# Weights hardly compress, but a few stored bytes can stand for an array of any size.
_MAX_NUMBERS_PER_BYTE = 4
_MAX_ENTRIES, _MAX_DEPTH = 10_000, 32
_SHUFFLE, _GZIP, _CHECKSUM = 2, 1, 3  # HDF5's numbers for its filters


def _is_size(value: Any) -> bool:
    return type(value) is int and 0 < value < 2**31


def _layers_from(least: int) -> Callable[[Any], bool]:
    return lambda value: type(value) is int and least <= value <= MAX_LAYERS


def _is_clip(value: Any) -> bool:
    return value is None or (type(value) in (int, float) and 0 < value < 1e38)


# The spec's field, its option, the value of an option that is absent, and the test of a value.
_FIELDS: list[tuple[str, str, Any, Callable[[Any], bool]]] = [
    ("layers", "lstm.n_layers", 1, _layers_from(1)),
    ("dim", "lstm.projection_dim", None, _is_size),
    ("cells", "lstm.dim", None, _is_size),
    ("cell_clip", "lstm.cell_clip", None, _is_clip),
    ("projection_clip", "lstm.proj_clip", None, _is_clip),
    ("skip_connections", "lstm.use_skip_connections", False, lambda value: value in (True, False)),
    ("character_dim", "char_cnn.embedding.dim", None, _is_size),
    ("max_characters", "char_cnn.max_characters_per_token", None, lambda n: n in range(3, 1000)),
    ("highways", "char_cnn.n_highway", 0, _layers_from(0)),
    ("activation", "char_cnn.activation", None, lambda value: value in list(ACTIVATIONS)),
    ("filters", "char_cnn.filters", None, lambda v: isinstance(v, list) and len(v) <= MAX_LAYERS),
]


def _read_spec(path: epath.Path) -> ElmoSpec:
    options = read_json(path)

    def option(key: str, default: Any, is_valid: Callable[[Any], bool]) -> Any:
        value: Any = options
        for part in key.split("."):
            value = value.get(part) if isinstance(value, dict) else None
        value = default if value is None else value
        if not is_valid(value):
            fault = "is missing" if value is None else f"cannot be {value!r:.100}"
            raise UserError(f"{path}: {key} {fault}. Use the options that came with the weights.")
        return value

    fields = {field: option(key, default, valid) for field, key, default, valid in _FIELDS}
    fields["max_characters"] = size = int(fields["max_characters"])
    option("char_cnn.filters", None, lambda value: are_filters(value, size))
    # Options for training count the table's rows, and those for inference one more, for masking.
    option("char_cnn.n_characters", CHARACTERS, lambda count: count in (CHARACTERS, CHARACTERS + 1))
    return ElmoSpec.of(fields)


def _options(spec: ElmoSpec) -> dict[str, Any]:
    options: dict[str, Any] = {"char_cnn": {"n_characters": CHARACTERS + 1}}
    for field, key, _, _ in _FIELDS:
        *sections, name = key.split(".")
        section = options
        for part in sections:
            section = section.setdefault(part, {})
        section[name] = getattr(spec, field)
    return options


def _same(array: np.ndarray) -> np.ndarray:
    return array


class _Array(NamedTuple):
    """An array of the file. Several weights lie one above the other in it."""

    name: str
    shape: tuple[int, ...]
    weights: list[str]
    read: Callable[[np.ndarray], np.ndarray] = _same
    write: Callable[[np.ndarray], np.ndarray] = _same


def _swap_gates(array: np.ndarray) -> np.ndarray:
    first, second, third, last = np.split(array, 4, axis=-1)
    return np.concatenate([first, third, second, last], -1)


def _forget_gate(bias: np.ndarray) -> np.ndarray:
    return np.repeat(np.array([0, 1, 0, 0], np.float32), len(bias) // 4)


def _layout(spec: ElmoSpec) -> Iterator[_Array]:
    dim, cells, channels = spec.dim, spec.cells, sum(count for _, count in spec.filters)
    yield _Array(
        "char_embed",
        (CHARACTERS, spec.character_dim),
        ["words.characters"],
        lambda table: np.roll(table, 1, 0),
        lambda table: np.roll(table, -1, 0),
    )
    for n, (width, count) in enumerate(spec.filters):
        shape, ours = (1, width, spec.character_dim, count), f"words.filters.{n}"
        yield _Array(f"CNN/W_cnn_{n}", shape, [f"{ours}.kernel"], lambda kernel: kernel[0])
        yield _Array(f"CNN/b_cnn_{n}", (count,), [f"{ours}.bias"])
    for n in range(spec.highways):
        for theirs, part in (("transform", "transform"), ("carry", "gate")):
            ours = f"words.highways.{n}.{part}"
            yield _Array(f"CNN_high_{n}/W_{theirs}", (channels, channels), [f"{ours}.kernel"])
            yield _Array(f"CNN_high_{n}/b_{theirs}", (channels,), [f"{ours}.bias"])
    yield _Array("CNN_proj/W_proj", (channels, dim), ["words.projection.kernel"])
    yield _Array("CNN_proj/b_proj", (dim,), ["words.projection.bias"])
    for way in DIRECTIONS:
        for n in range(spec.layers):
            cell, ours = f"RNN_{way}/RNN/MultiRNNCell/Cell{n}/LSTMCell", f"stacks.{way}.layers.{n}"
            kernels = [f"{ours}.input_kernel", f"{ours}.recurrent_kernel"]
            yield _Array(f"{cell}/W_0", (2 * dim, 4 * cells), kernels, _swap_gates, _swap_gates)
            yield _Array(f"{cell}/W_P_0", (cells, dim), [f"{ours}.projection"])
            yield _Array(
                f"{cell}/B",
                (4 * cells,),
                [f"{ours}.bias"],
                lambda bias: _swap_gates(bias) + _forget_gate(bias),
                lambda bias: _swap_gates(bias - _forget_gate(bias)),
            )


def _companion(path: epath.Path, own_ending: str, ending: str) -> epath.Path:
    """The file beside `path` that is named like it, or else the only one with the ending."""
    namesake = path.with_name(path.name.removesuffix(own_ending) + ending)
    return namesake if namesake.exists() else _only(path.parent, ending)


def _only(folder: epath.Path, ending: str) -> epath.Path:
    found = sorted(path for path in folder.iterdir() if path.name.endswith(ending))
    found = [path for path in found if not path.name.startswith(".")]
    if not found:
        raise UserError(
            f"ELMo is two files, and {folder} has none whose name ends in {ending}. Put it there."
        )
    if len(found) > 1:
        raise UserError(
            f"{folder} has both {found[0].name} and {found[1].name}. Give one file of a pair "
            f"named like NAME_{_OPTIONS} and NAME_{_WEIGHTS}."
        )
    return found[0]


def is_elmo(path: epath.Path) -> bool:
    if path.is_dir():
        return any(entry.name.endswith((_OPTIONS, _WEIGHTS)) for entry in path.iterdir())
    return path.name.endswith(_OPTIONS) or _is_hdf5(path)


def read_elmo(path: epath.Path) -> Encoder:
    """Opens the folder of the two files, or either of them."""
    if path.is_dir():
        path = _only(path, _OPTIONS)
    if path.name.endswith(_OPTIONS):
        options, file = path, _companion(path, _OPTIONS, _WEIGHTS)
    else:
        options, file = _companion(path, _WEIGHTS, _OPTIONS), path
    spec = _read_spec(options)
    wanted = ((array.name, array.shape) for array in _layout(spec))
    stored, others = _read_arrays(file, wanted, described_by=str(options))
    if extra := [name for name in others if name.startswith(("CNN", "RNN_"))]:
        raise UserError(
            f"{file} has an array {extra[0]}, for which {options} has no place. Use the options "
            "that came with the weights."
        )
    return _model(ElmoConfig(method="elmo", precision="float32", model=spec), stored)


def _model(config: ElmoConfig, stored: dict[str, np.ndarray]) -> Encoder:
    """The model of a file's arrays, which it uses up."""
    weights: dict[str, np.ndarray] = {}
    for array in _layout(config.model):
        parts = np.split(array.read(stored.pop(array.name)), len(array.weights))
        weights.update(zip(array.weights, parts, strict=True))
    method = Elmo(config, {SPLITTER_FILE: WordSplitter(lowercase=False).to_bytes()})
    module = AbstractModel(method.build).merge(jax.device_put(weights))
    return cast(Encoder, method.as_model(module))


def write_elmo(model: Encoder, path: PathLike) -> None:
    """Writes a folder of the two files. A task's model gives its encoder."""
    import h5py

    method, encoder = elmo_of(model, "The elmo format")
    spec, content = method.config.model, io.BytesIO()
    arrays = _arrays(method.config, weights_of(encoder))
    with h5py.File(content, "w") as file:
        file.update(arrays)
    exported = _model(method.config, arrays)
    # A pytree's structure holds its modules' classes and settings, so a stock ELMo needs no trial.
    structures = {jax.tree.structure(module) for module in (encoder, exported.module)}
    if type(method) is not Elmo or len(structures) > 1:
        outputs = ({"hidden states": np.hstack(one.embed(_PROBE))} for one in (model, exported))
        require_same_outputs("elmo", *outputs)
    options = json.dumps(_options(spec), indent=2).encode() + b"\n"
    write_folder(path, {_OPTIONS: options, _WEIGHTS: content.getvalue()})


def _arrays(config: ElmoConfig, weights: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """An encoder's weights as the file's arrays."""
    require_stock_weights("elmo", weights, AbstractModel(Elmo(config, {}).build).abstract(), "ELMo")
    arrays = {}
    for array in _layout(config.model):
        joined = np.concatenate([to_host(weights[name]) for name in array.weights])
        arrays[array.name] = array.write(joined).reshape(array.shape)
    return arrays


# HDF5, read without following links and without unpacking more than the file could hold.


def _is_hdf5(path: epath.Path) -> bool:
    if is_local(path) and not os.path.isfile(path):  # a look into a pipe would use it up
        return False
    try:
        with path.open("rb") as file:
            return file.read(len(_SIGNATURE)) == _SIGNATURE
    except OSError:
        return False


def _read_arrays(
    path: epath.Path, wanted: Iterable[tuple[str, tuple[int, ...]]], described_by: str
) -> tuple[dict[str, np.ndarray], list[str]]:
    """The arrays of these names and shapes, in float32, and the names of the file's others."""
    import h5py

    arrays = {}
    try:
        with path.open("rb") as raw, h5py.File(raw, "r") as file:
            found = _datasets(file, path)
            size = raw.seek(0, os.SEEK_END)
            room = _MAX_NUMBERS_PER_BYTE * size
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
        return len(names) > _MAX_ENTRIES or name.count("/") >= _MAX_DEPTH or None

    if file.visit_links(is_too_much):  # which follows none but hard links, and goes on at None
        raise UserError(
            f"{path} has more than {_MAX_ENTRIES:,} entries, or groups more than {_MAX_DEPTH} "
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
