"""The models that come as PyTorch files, told apart by their content."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxpt.formats import MAX_LAYERS
from jaxpt.formats.torch_files import read_torch_file, require_weights
from jaxpt.layers.lstm import BiLSTM
from jaxpt.methods.configs import CoveConfig, CoveSpec, FlairConfig, FlairSpec
from jaxpt.methods.cove import Cove, as_embeddings
from jaxpt.methods.flair import ALPHABET_FILE, Flair
from jaxpt.models import Model
from jaxpt.sharding import AbstractModel
from jaxpt.text.characters import Alphabet
from jaxpt.utils.errors import UserError
from jaxpt.utils.files import PathLike


def lstm_from_torch(
    tensors: Mapping[str, np.ndarray], prefix: str = "", suffix: str = "l0"
) -> dict[str, np.ndarray]:
    """An `LSTM`'s weights, from the `{prefix}weight_ih_{suffix}` and so on of a `torch.nn.LSTM`."""

    def tensor(name: str) -> np.ndarray:
        return np.asarray(tensors[f"{prefix}{name}_{suffix}"], np.float32)

    weights = {
        "input_kernel": tensor("weight_ih").T,
        "recurrent_kernel": tensor("weight_hh").T,
        "bias": np.stack([tensor("bias_ih"), tensor("bias_hh")]).sum(0),  # `+` would broadcast
    }
    if f"{prefix}weight_hr_{suffix}" in tensors:
        weights["projection"] = tensor("weight_hr").T
    return weights


def bilstm_from_torch(
    tensors: Mapping[str, np.ndarray], layers: int, prefix: str = ""
) -> dict[str, np.ndarray]:
    """A `BiLSTM`'s weights, by name, from those of a bidirectional `torch.nn.LSTM`."""
    return {
        f"{direction}.{layer}.{name}": value
        for layer in range(layers)
        for direction, ending in (("forward", ""), ("backward", "_reverse"))
        for name, value in lstm_from_torch(tensors, prefix, f"l{layer}{ending}").items()
    }


_PUBLISHED = "The published weights were trained on GloVe 840B, of 300."


def is_cove(saved: Any) -> bool:
    return isinstance(saved, Mapping) and "weight_ih_l0_reverse" in saved


def read_cove(path: PathLike, state: Mapping[str, np.ndarray], vectors: Model | None) -> Model:
    """CoVe's encoder, from the state of its BiLSTM and the word vectors that it reads."""
    layers = sum(f"weight_ih_l{layer}" in state for layer in range(len(state)))
    if layers > MAX_LAYERS:
        raise _not_cove(path, f"it has {layers:,} layers, and at most {MAX_LAYERS} are read")
    try:
        require_weights(state)
        lstm = bilstm_from_torch(state, layers)
        needed, cells = len(lstm["forward.0.input_kernel"]), len(lstm["forward.0.recurrent_kernel"])
    except (KeyError, TypeError, ValueError) as error:
        raise _not_cove(path, f"{type(error).__name__}: {error}") from None
    expected = AbstractModel(lambda rngs: BiLSTM(needed, cells, rngs, layers=layers)).abstract()
    for name, array in lstm.items():
        if name not in expected or array.shape != expected[name].shape:
            raise _not_cove(path, f"{name} has the shape {array.shape}")

    if vectors is None:
        raise UserError(
            f"{path} is CoVe's encoder, which reads word vectors of {needed} dimensions. Name "
            f"both, joined by a plus: {path}+VECTORS. {_PUBLISHED}"
        )
    words = as_embeddings(vectors)
    if words.dim != needed:
        raise UserError(
            f"{path} needs word vectors of {needed} dimensions, and these have {words.dim}. "
            f"Give the vectors that it was trained on. {_PUBLISHED}"
        )
    spec = CoveSpec(dim=cells, layers=layers, dropout=0.0)
    config = CoveConfig(method="cove", precision="float32", model=spec)
    method = Cove(config, words.as_encoder()[0].assets)
    weights = {f"encoder.lstm.{name}": array for name, array in lstm.items()}
    weights |= {f"encoder.words.{name}": array for name, array in words.encoder_weights().items()}
    return method.as_model(AbstractModel(method.build).merge(jax.device_put(weights)))


def _not_cove(path: PathLike, fault: str) -> UserError:
    return UserError(
        f"{path} is not the whole state of a plain bidirectional LSTM ({fault}). "
        "Give CoVe's wmtlstm file, or download it again."
    )


def is_flair(content: Any) -> bool:
    return isinstance(content, dict) and "is_forward_lm" in content


def read_flair(path: PathLike, content: Mapping[str, Any]) -> Model:
    """The model in what `read_torch_file` found at the path."""
    if (kind := str(content.get("recurrent_type", "lstm")).upper()) != "LSTM":
        raise UserError(f"{path} is a {kind:.20}. Only Flair's LSTM models can be opened.")
    try:
        tensors = content["state_dict"]
        require_weights(tensors)
        spec = _flair_spec(content)
        alphabet = Alphabet([bytes.decode(item) for item in content["dictionary"].idx2item])
        _check_shapes(spec, len(alphabet), tensors)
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
    prefix = f"network.{spec.directions[0]}"
    named = {f"{prefix}.{name}": np.asarray(array, np.float32) for name, array in weights.items()}
    config = FlairConfig(method="flair", precision="float32", model=spec).replace(
        {"tokenizer.vocab_size": len(alphabet), "train.batch_size": 1}
    )
    method = Flair(config, {ALPHABET_FILE: alphabet.to_bytes()})
    abstract_model = AbstractModel(method.build)
    named["carry"] = np.zeros(abstract_model.abstract()["carry"].shape, np.float32)
    return method.as_model(abstract_model.merge(jax.device_put(named)))


def _flair_spec(content: Mapping[str, Any]) -> FlairSpec:
    spec = FlairSpec(
        dim=int(content["hidden_size"]),
        layers=int(content["nlayers"]),
        embedding_dim=int(content["embedding_size"]),
        output_dim=int(content["nout"]) if content.get("nout") else None,
        dropout=float(content.get("dropout", 0)),
        directions=("forward" if content["is_forward_lm"] else "backward",),
        start=str(content.get("document_delimiter", "\n")),
        decoder="decoder.weight" in content["state_dict"],
    )
    if not 0 <= spec.dropout <= 1:
        raise ValueError(f"its dropout is {spec.dropout}")
    return spec


def _check_shapes(spec: FlairSpec, characters: int, tensors: Mapping[str, np.ndarray]) -> None:
    if not 1 <= spec.layers <= MAX_LAYERS:
        raise ValueError(f"it claims {spec.layers:,} layers, and 1 to {MAX_LAYERS} are read")
    gates = 4 * spec.dim
    shapes: dict[str, tuple[int, ...]] = {"encoder.weight": (characters, spec.embedding_dim)}
    for layer in range(spec.layers):
        shapes[f"rnn.weight_ih_l{layer}"] = gates, spec.dim if layer else spec.embedding_dim
        shapes[f"rnn.weight_hh_l{layer}"] = gates, spec.dim
        shapes[f"rnn.bias_ih_l{layer}"] = shapes[f"rnn.bias_hh_l{layer}"] = (gates,)
    if spec.output_dim:
        shapes |= {"proj.weight": (spec.output_dim, spec.dim), "proj.bias": (spec.output_dim,)}
    if spec.decoder:
        dim = spec.output_dim or spec.dim
        shapes |= {"decoder.weight": (characters, dim), "decoder.bias": (characters,)}
    for name, shape in shapes.items():
        if tensors[name].shape != shape:
            raise ValueError(f"{name} has shape {tensors[name].shape}, and its sizes say {shape}")
    if others := sorted(tensors.keys() - shapes.keys()):
        raise ValueError(f"its sizes do not account for {others[0]}")


def read_torch_model(path: PathLike, vectors: Model | None = None) -> Model:
    """`vectors` are for a model whose file leaves its word vectors out."""
    content = read_torch_file(path)
    if is_cove(content):
        return read_cove(path, content, vectors)
    if vectors is not None:
        raise UserError(f"{path} is not CoVe's LSTM, so it takes no +VECTORS. Leave them out.")
    if is_flair(content):
        return read_flair(path, content)
    raise UserError(
        f"{path} is a PyTorch file, but not one of Flair's character models or CoVe's LSTM. "
        "For a Hugging Face model, give its folder."
    )
