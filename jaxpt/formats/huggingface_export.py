"""Writes a model and its tokenizer as a folder that transformers opens."""

import json
import pkgutil
from collections.abc import Iterable

from jaxpt.core.encoder import Encoder
from jaxpt.core.errors import UserError
from jaxpt.core.files import PathLike, write_folder
from jaxpt.formats.safetensors_files import serialised

# By the name of the model's featurizer: a function of the model that gives `Saved`.
_LAYOUTS = {
    "bert": "jaxpt.formats.huggingface_bert:save",
    "gpt": "jaxpt.formats.huggingface_gpt2:save",
}


def write_huggingface(model: Encoder, path: PathLike) -> None:
    kind = model.featurizer().name
    if kind not in _LAYOUTS:
        raise UserError(
            f"The hf format holds a model of the kind {' or '.join(_LAYOUTS)}, not {kind}. "
            "`jaxpt export --help` lists the other formats."
        )
    saved = pkgutil.resolve_name(_LAYOUTS[kind])(model)
    files: dict[str, bytes | Iterable[bytes]] = {
        "config.json": json.dumps(saved.config, indent=2).encode(),
        "model.safetensors": serialised(saved.tensors),
    }
    write_folder(path, {**files, **saved.tokenizer_files})
