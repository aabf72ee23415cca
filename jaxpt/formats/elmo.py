"""The published form of ELMo: `options.json` and `weights.hdf5`, as bilm-tf and AllenNLP read them.

It has no softmax. Its padding character is the last and not the first, its gates are in the order
input, candidate, forget, output, and its readers add 1 to the forget gate.
"""

import io
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from etils import epath

from jaxpt.core.encoder import Encoder
from jaxpt.core.errors import UserError
from jaxpt.core.files import PathLike, read_json, write_folder
from jaxpt.core.mesh import to_host
from jaxpt.core.weights import Blueprint
from jaxpt.formats import MOST_LAYERS
from jaxpt.formats.hdf5 import is_hdf5, read_arrays
from jaxpt.layers.character_cnn import ACTIVATIONS
from jaxpt.methods.elmo import are_filters
from jaxpt.methods.elmo.featurizer import ElmoFeaturizer
from jaxpt.methods.elmo.model import ElmoModel
from jaxpt.methods.elmo.network import ElmoEncoder, ElmoSpec
from jaxpt.methods.elmo.words import CHARACTERS, DIRECTIONS
from jaxpt.text.words import WordSplitter

_OPTIONS, _WEIGHTS = "options.json", "weights.hdf5"


def _is_size(value: Any) -> bool:
    return type(value) is int and 0 < value < 2**31


def _layers_from(least: int) -> Callable[[Any], bool]:
    return lambda value: type(value) is int and least <= value <= MOST_LAYERS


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
    ("filters", "char_cnn.filters", None, lambda v: isinstance(v, list) and len(v) <= MOST_LAYERS),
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
    return ElmoSpec(**fields)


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
    return path.name.endswith(_OPTIONS) or is_hdf5(path)


def read_elmo(path: epath.Path) -> ElmoModel:
    """Opens the folder of the two files, or either of them."""
    if path.is_dir():
        path = _only(path, _OPTIONS)
    if path.name.endswith(_OPTIONS):
        options, file = path, _companion(path, _OPTIONS, _WEIGHTS)
    else:
        options, file = _companion(path, _WEIGHTS, _OPTIONS), path
    spec = _read_spec(options)
    wanted = ((array.name, array.shape) for array in _layout(spec))
    stored, others = read_arrays(file, wanted, described_by=str(options))
    if extra := [name for name in others if name.startswith(("CNN", "RNN_"))]:
        raise UserError(
            f"{file} has an array {extra[0]}, for which {options} has no place. Use the options "
            "that came with the weights."
        )
    weights: dict[str, np.ndarray] = {}
    for array in _layout(spec):
        parts = np.split(array.read(stored.pop(array.name)), len(array.weights))
        weights.update(zip(array.weights, parts, strict=True))
    encoder = Blueprint(lambda rngs: ElmoEncoder(spec, "float32", rngs))
    return ElmoModel(encoder.merge(jax.device_put(weights)), WordSplitter(lowercase=False))


def _hdf5(spec: ElmoSpec, weights: Mapping[str, Any]) -> bytes:
    import h5py

    content = io.BytesIO()
    with h5py.File(content, "w") as file:
        for array in _layout(spec):
            joined = np.concatenate([to_host(weights[name]) for name in array.weights])
            file[array.name] = array.write(joined).reshape(array.shape)
    return content.getvalue()


def write_elmo(model: Encoder, path: PathLike) -> None:
    """Writes a folder of the two files. A task's model gives its encoder."""
    featurizer = model.featurizer()
    if not isinstance(featurizer, ElmoFeaturizer):
        raise UserError(f"The elmo format needs an ELMo model, not {model.description}.")
    options = json.dumps(_options(featurizer.spec), indent=2).encode() + b"\n"
    weights = _hdf5(featurizer.spec, model.encoder_weights())
    write_folder(path, {_OPTIONS: options, _WEIGHTS: weights})
