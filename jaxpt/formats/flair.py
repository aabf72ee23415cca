"""The `.pt` file of one of Flair's character models, as its `LanguageModel.save` writes it."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxpt.core.errors import UserError
from jaxpt.core.files import PathLike
from jaxpt.core.weights import Blueprint
from jaxpt.formats import MOST_LAYERS
from jaxpt.formats.torch_files import require_weights
from jaxpt.formats.torch_lstms import lstm_from_torch
from jaxpt.methods.flair.featurizer import FlairFeaturizer
from jaxpt.methods.flair.model import FlairEncoder, flair_model
from jaxpt.methods.flair.network import FlairNetwork, FlairSpec
from jaxpt.text.characters import Alphabet


def is_flair(content: Any) -> bool:
    return isinstance(content, dict) and "is_forward_lm" in content


def read_flair(path: PathLike, content: Mapping[str, Any]) -> FlairEncoder:
    """The model in what `read_torch_file` found at the path."""
    if (kind := str(content.get("recurrent_type", "lstm")).upper()) != "LSTM":
        raise UserError(f"{path} is a {kind:.20}. Only Flair's LSTM models can be opened.")
    try:
        featurizer, tensors = _described(content), content["state_dict"]
        spec, characters = featurizer.spec, len(featurizer.alphabet)
        require_weights(tensors)
        decoder = "decoder.weight" in tensors
        _check_shapes(spec, characters, decoder, tensors)
    except (LookupError, TypeError, AttributeError, ValueError, OverflowError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise UserError(
            f"{path} is not a sound Flair model: {cause!s:.200}. Save it again with "
            "LanguageModel.save."
        ) from None

    weights = {"embedding": tensors["encoder.weight"]}
    for layer in range(spec.layers):
        lstm = lstm_from_torch(tensors, "rnn.", f"l{layer}")
        weights |= {f"lstms.{layer}.{name}": value for name, value in lstm.items()}
    for ours, theirs in (("output", "proj"), ("decoder", "decoder")):
        if f"{theirs}.weight" in tensors:
            weights[f"{ours}.kernel"] = tensors[f"{theirs}.weight"].T
            weights[f"{ours}.bias"] = tensors[f"{theirs}.bias"]
    named = {f"{spec.directions[0]}.{n}": np.asarray(w, np.float32) for n, w in weights.items()}
    blueprint = Blueprint(lambda r: FlairNetwork(spec, characters, "float32", r, decoder=decoder))
    return flair_model(blueprint.merge(jax.device_put(named)), featurizer)


def _described(content: Mapping[str, Any]) -> FlairFeaturizer:
    spec = FlairSpec(
        dim=int(content["hidden_size"]),
        layers=int(content["nlayers"]),
        embedding_dim=int(content["embedding_size"]),
        output_dim=int(content["nout"]) if content.get("nout") else None,
        dropout=float(content.get("dropout", 0)),
        directions=["forward" if content["is_forward_lm"] else "backward"],
    )
    if not 0 <= spec.dropout <= 1:
        raise ValueError(f"its dropout is {spec.dropout}")
    alphabet = Alphabet([bytes.decode(item) for item in content["dictionary"].idx2item])
    return FlairFeaturizer(spec, alphabet, str(content.get("document_delimiter", "\n")))


def _check_shapes(
    spec: FlairSpec, characters: int, decoder: bool, tensors: Mapping[str, np.ndarray]
) -> None:
    if not 1 <= spec.layers <= MOST_LAYERS:
        raise ValueError(f"it claims {spec.layers:,} layers, and 1 to {MOST_LAYERS} are read")
    gates = 4 * spec.dim
    shapes: dict[str, tuple[int, ...]] = {"encoder.weight": (characters, spec.embedding_dim)}
    for layer in range(spec.layers):
        shapes[f"rnn.weight_ih_l{layer}"] = gates, spec.dim if layer else spec.embedding_dim
        shapes[f"rnn.weight_hh_l{layer}"] = gates, spec.dim
        shapes[f"rnn.bias_ih_l{layer}"] = shapes[f"rnn.bias_hh_l{layer}"] = (gates,)
    if spec.output_dim:
        shapes |= {"proj.weight": (spec.output_dim, spec.dim), "proj.bias": (spec.output_dim,)}
    if decoder:
        shapes |= {"decoder.weight": (characters, spec.state_dim), "decoder.bias": (characters,)}
    for name, shape in shapes.items():
        if tensors[name].shape != shape:
            raise ValueError(f"{name} has shape {tensors[name].shape}, and its sizes say {shape}")
    if others := sorted(tensors.keys() - shapes.keys()):
        raise ValueError(f"its sizes do not account for {others[0]}")
