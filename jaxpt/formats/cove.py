"""CoVe's published `wmtlstm` file: the state of a bidirectional `torch.nn.LSTM`, and no vectors."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxpt.core.errors import UserError
from jaxpt.core.files import PathLike
from jaxpt.core.interfaces import Model
from jaxpt.core.weights import Blueprint
from jaxpt.formats import MOST_LAYERS
from jaxpt.formats.torch_files import require_weights
from jaxpt.formats.torch_lstms import bilstm_from_torch
from jaxpt.layers.lstm import BiLSTM
from jaxpt.methods.cove.featurizer import CoveFeaturizer, ImportedCove, as_static

_PUBLISHED = "The published weights were trained on GloVe 840B, of 300."


def is_cove(saved: Any) -> bool:
    return isinstance(saved, Mapping) and "weight_ih_l0_reverse" in saved


def read_cove(path: PathLike, state: Mapping[str, np.ndarray], vectors: Model | None) -> Model:
    layers = sum(f"weight_ih_l{layer}" in state for layer in range(len(state)))
    if layers > MOST_LAYERS:
        raise _not_cove(path, f"it has {layers:,} layers, and at most {MOST_LAYERS} are read")
    try:
        require_weights(state)
        lstm = bilstm_from_torch(state, layers)
        needed, cells = len(lstm["forward.0.input_kernel"]), len(lstm["forward.0.recurrent_kernel"])
    except (KeyError, TypeError, ValueError) as error:
        raise _not_cove(path, f"{type(error).__name__}: {error}") from None
    expected = Blueprint(lambda rngs: BiLSTM(needed, cells, rngs, layers=layers)).abstract()
    for name, array in lstm.items():
        if name not in expected or array.shape != expected[name].shape:
            raise _not_cove(path, f"{name} has the shape {array.shape}")

    if vectors is None:
        raise UserError(
            f"{path} is CoVe's encoder, which reads word vectors of {needed} dimensions. Name "
            f"both, joined by a plus: {path}+VECTORS. {_PUBLISHED}"
        )
    words = as_static(vectors)
    if words.dim != needed:
        raise UserError(
            f"{path} needs word vectors of {needed} dimensions, and these have {words.dim}. "
            f"Give the vectors that it was trained on. {_PUBLISHED}"
        )
    weights = {f"lstm.{name}": array for name, array in lstm.items()}
    weights |= {f"words.{name}": array for name, array in words.encoder_weights().items()}
    return ImportedCove(CoveFeaturizer(words.featurizer(), cells, layers), weights)


def _not_cove(path: PathLike, fault: str) -> UserError:
    return UserError(
        f"{path} is not the whole state of a plain bidirectional LSTM ({fault}). "
        "Give CoVe's wmtlstm file, or download it again."
    )
