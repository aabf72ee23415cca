"""The files that sentence-transformers puts beside a model, to say how it embeds a sentence."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import safetensors.numpy
from etils import epath

from jaxpt.layers.pooling import ACTIVATIONS, MODES, SentencePooling
from jaxpt.text.subwords import stated_length
from jaxpt.utils.errors import UserError
from jaxpt.utils.files import read_json

_MODULES_FILE = "modules.json"
_TRANSFORMER_FILE, _MODEL_FILE = "sentence_bert_config.json", "config_sentence_transformers.json"
PATTERNS = [_MODULES_FILE, _MODEL_FILE, "[0-9]*_*/config.json", "[0-9]*_*/model.safetensors"]

_PACKAGE = "sentence_transformers"
_FOLDER_NAME = re.compile(r"\w[\w.-]{0,200}", re.ASCII)
_OLDER_MODE_KEYS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
_TEXT = {"text": {"method": "forward", "method_output_name": "last_hidden_state"}}
_TRANSFORMER_DEFAULTS = {
    "transformer_task": "feature-extraction",
    "modality_config": _TEXT,
    "module_output_name": "token_embeddings",
}
_TRANSFORMER_KEYS = ("max_seq_length", "do_lower_case", "unpad_inputs")  # read, or of no effect

ReadTensors = Callable[[epath.Path], Mapping[str, np.ndarray]]


def read_pooling(
    folder: epath.Path, dim: int, context: int, read_tensors: ReadTensors
) -> SentencePooling | None:
    """What cannot be honoured becomes a refusal of `pool` alone: the rest of the model is sound."""
    if not is_declared(folder):
        return None
    try:
        return _read(folder, dim, context, read_tensors)
    except (ValueError, UserError) as error:
        return SentencePooling(refusal=str(error).rstrip("."))
    except (TypeError, LookupError, AttributeError, RecursionError) as error:
        return SentencePooling(refusal=f"its modules' files are faulty ({error!r})")


def is_declared(folder: epath.Path) -> bool:
    """A cross-encoder has the same files, and is a classifier."""
    is_listed = (folder / _MODULES_FILE).exists()
    return is_listed and _optional(folder / _MODEL_FILE).get("model_type") != "CrossEncoder"


def _optional(path: epath.Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def _read(folder: epath.Path, dim: int, context: int, read_tensors: ReadTensors) -> SentencePooling:
    listed = json.loads((folder / _MODULES_FILE).read_bytes())
    modules = [(_type(module["type"]), module["path"]) for module in listed]
    if [kind for kind, _ in modules[:2]] != ["Transformer", "Pooling"] or modules[0][1]:
        raise ValueError(f"its modules are {', '.join(kind for kind, _ in modules)}")
    if not all(_FOLDER_NAME.fullmatch(path) for _, path in modules[1:]):
        raise ValueError(f"{_MODULES_FILE} must name folders beside it")

    transformer, model = _optional(folder / _TRANSFORMER_FILE), _optional(folder / _MODEL_FILE)
    for key, value in transformer.items():
        if value and key not in _TRANSFORMER_KEYS and value != _TRANSFORMER_DEFAULTS.get(key):
            raise ValueError(f"{_TRANSFORMER_FILE} sets {key}")
    length = transformer.get("max_seq_length") or stated_length(folder, context) or context
    truncate_dim, prompts = model.get("truncate_dim"), model.get("prompts") or {}
    if type(length) is not int or length < 3:
        raise ValueError(f"its max_seq_length is {length!r}")
    if truncate_dim is not None and (type(truncate_dim) is not int or truncate_dim < 1):
        raise ValueError(f"its truncate_dim is {truncate_dim!r}")
    if (name := model.get("default_prompt_name")) and not isinstance(prompts.get(name), str):
        raise ValueError(f"its default_prompt_name, {name!r}, is not among its prompts")

    pooling = read_json(folder / modules[1][1] / "config.json")
    older = [mode for mode, key in _OLDER_MODE_KEYS.items() if pooling.get(key)]
    modes = pooling.get("pooling_mode") or older or "mean"
    modes = [modes] if isinstance(modes, str) else list(modes)
    if not MODES.keys() >= set(modes):
        raise ValueError(f"its pooling_mode is {modes}")

    layers, size = [], dim * len(modes)
    for kind, path in modules[2:]:
        if kind != "Dropout":
            layer, size = _layer(kind, folder / path, size, read_tensors)
            layers.append(layer)
    return SentencePooling(
        max_length=min(length, context),
        modes=modes,
        include_prompt=bool(pooling.get("include_prompt", True)),
        prompts=prompts,
        default_prompt_name=name,
        similarity_fn_name=model.get("similarity_fn_name"),
        truncate_dim=truncate_dim,
        layers=layers,
    )


def _type(name: str) -> str:
    """The library has moved its classes between releases."""
    return name.rpartition(".")[2] if name.startswith(f"{_PACKAGE}.") else name


def _layer(
    kind: str, folder: epath.Path, size: int, read_tensors: ReadTensors
) -> tuple[dict[str, Any], int]:
    """A module that follows the pooling, and the size of its output."""
    declared = _optional(folder / "config.json")
    names = {declared.get(f"module_{end}_name") for end in ("input", "output")}
    if names - {None, "sentence_embedding"} or declared.get("use_residual"):
        raise ValueError(f"{folder.name} does more than map the sentence's vector to another")
    config: dict[str, Any] = {}
    shapes: dict[str, tuple[int, ...]] = {}
    if kind == "Dense":
        activation = declared.get("activation_function", "torch.nn.modules.activation.Tanh")
        if activation not in ACTIVATIONS:
            raise ValueError(f"{folder.name} has the activation {activation}")
        outputs, bias = declared["out_features"], bool(declared.get("bias", True))
        config = {"in_features": size, "out_features": outputs, "bias": bias}
        config["activation_function"] = activation
        shapes = {"linear.weight": (outputs, size)} | ({"linear.bias": (outputs,)} if bias else {})
        size = outputs
    elif kind == "LayerNorm":
        config, shapes = {"dimension": size}, dict.fromkeys(("norm.weight", "norm.bias"), (size,))
    elif kind != "Normalize":
        raise ValueError(f"it has a module of the type {kind}")
    tensors = read_tensors(folder / "model.safetensors") if shapes else {}
    if {name: tensor.shape for name, tensor in tensors.items()} != shapes:
        raise ValueError(f"the weights in {folder.name} are not {shapes}")
    weights = {name: np.array(tensors[name], np.float32) for name in shapes}
    return {"type": kind, "config": config, "weights": weights}, size


def pooling_files(pooling: SentencePooling | None, dim: int) -> dict[str, bytes]:
    """The files by name, in the older layout where it has one, which every release reads."""
    if pooling is None:
        return {}
    pooling.require_supported()
    config: dict[str, Any] = {"word_embedding_dimension": dim}
    if pooling.modes == [mode for mode in _OLDER_MODE_KEYS if mode in pooling.modes]:
        config |= {key: mode in pooling.modes for mode, key in _OLDER_MODE_KEYS.items()}
    else:
        config["pooling_mode"] = pooling.modes
    config["include_prompt"] = pooling.include_prompt
    kept = ("prompts", "default_prompt_name", "similarity_fn_name", "truncate_dim")
    modules = [{"idx": 0, "name": "0", "path": "", "type": f"{_PACKAGE}.models.Transformer"}]
    settings = {
        _MODULES_FILE: modules,
        _TRANSFORMER_FILE: {"max_seq_length": pooling.max_length, "do_lower_case": False},
        _MODEL_FILE: {key: getattr(pooling, key) for key in kept},
    }
    weights = {}
    layers = [{"type": "Pooling", "config": config, "weights": {}}, *pooling.layers]
    for index, layer in enumerate(layers, 1):
        path, kind = f"{index}_{layer['type']}", f"{_PACKAGE}.models.{layer['type']}"
        modules.append({"idx": index, "name": str(index), "path": path, "type": kind})
        if layer["config"]:
            settings[f"{path}/config.json"] = layer["config"]
        if layer["weights"]:
            weights[f"{path}/model.safetensors"] = safetensors.numpy.save(layer["weights"])
    return {name: json.dumps(one, indent=2).encode() for name, one in settings.items()} | weights
