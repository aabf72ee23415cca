"""GPT-2 in the layout of transformers. Its kernels are (in, out), as ours are."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from etils import epath

from jaxpt.core.encoder import Encoder
from jaxpt.core.errors import UserError, require_choice
from jaxpt.core.weights import Blueprint
from jaxpt.formats.huggingface import ACTIVATIONS, Saved, Tensors, assemble, sizes, their_activation
from jaxpt.layers.transformer import TransformerSpec
from jaxpt.methods.gpt.language_model import GptLanguageModel
from jaxpt.methods.gpt.network import GptNetwork, gpt2_spec
from jaxpt.text.bpe import ByteBpe
from jaxpt.text.folders import tokenizer_files

_ONLY_SUPPORTED = {
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "add_cross_attention": False,
    "tie_word_embeddings": True,
}


def _names(spec: TransformerSpec, context: int) -> Iterator[tuple[str, list[str], tuple[int, ...]]]:
    """Each of our weights but the token table, their tensors for it, and the shape of those."""
    dim, wide = spec.dim, spec.mlp_dim
    yield "positions", ["wpe.weight"], (context, dim)
    yield "final_norm.scale", ["ln_f.weight"], (dim,)
    yield "final_norm.bias", ["ln_f.bias"], (dim,)
    for ours, theirs, shape in (
        ("attention_norm.scale", "ln_1", (dim,)),
        ("attention.qkv.kernel", "attn.c_attn", (dim, 3 * dim)),
        ("attention.out.kernel", "attn.c_proj", (dim, dim)),
        ("mlp_norm.scale", "ln_2", (dim,)),
        ("mlp.up.kernel", "mlp.c_fc", (dim, wide)),
        ("mlp.down.kernel", "mlp.c_proj", (wide, dim)),
    ):
        bias = ours.rpartition(".")[0] + ".bias"
        for name, part, part_shape in ((ours, "weight", shape), (bias, "bias", shape[-1:])):
            per_layer = [f"h.{layer}.{theirs}.{part}" for layer in range(spec.layers)]
            yield f"transformer.blocks.{name}", per_layer, part_shape


def read(folder: epath.Path, config: dict[str, Any], tensors: Tensors) -> GptLanguageModel:
    for key, supported in _ONLY_SUPPORTED.items():
        if config.get(key, supported) != supported:
            raise UserError(f"{folder} has {key}={config[key]}; jaxpt reads only {supported}.")
    activation = config.get("activation_function", "gelu_new")
    require_choice(f"activation_function in {folder}", activation, ACTIVATIONS)
    layers, dim, heads, context, rows = sizes(
        folder, config, "n_layer", "n_embd", "n_head", "n_positions", "vocab_size"
    )
    wide = config.get("n_inner") or 4 * dim
    tokenizer = ByteBpe.from_folder(folder)
    if tokenizer.vocab_size > rows or dim % heads:
        raise UserError(
            f"{folder} does not add up: {tokenizer.vocab_size} tokens for {rows} embeddings, and "
            f"{heads} heads for {dim} dimensions. Download or save the model again."
        )

    tensors.rename(lambda name: name.removeprefix("transformer."))
    spec = gpt2_spec(
        layers=layers,
        dim=dim,
        heads=heads,
        mlp_dim=wide,
        activation=ACTIVATIONS[activation],
        norm_eps=config.get("layer_norm_epsilon", 1e-5),
    )
    weights = {"tokens.embedding": tensors.get("wte.weight", rows, dim)[: tokenizer.vocab_size]}
    for ours, theirs, shape in _names(spec, context):
        parts = [tensors.get(name, *shape) for name in theirs]
        weights[ours] = np.stack(parts) if ours.startswith("transformer.") else parts[0]
    blueprint = Blueprint(
        lambda rngs: GptNetwork(spec, tokenizer.vocab_size, context, "float32", rngs)
    )
    return GptLanguageModel(assemble(blueprint, weights), tokenizer)


def save(model: Encoder) -> Saved:
    if not isinstance(model, GptLanguageModel):
        raise UserError(
            "transformers has no place for the markers of a GPT that was trained on a task. "
            "Use `jaxpt predict`, or export the language model that it started from."
        )
    spec, tokenizer, weights = model.module.transformer.spec, model.tokenizer, model.weights()
    tensors = {"wte.weight": np.asarray(weights["tokens.embedding"])[: tokenizer.vocab_size]}
    for ours, theirs, shape in _names(spec, model.context_length):
        tensors.update(zip(theirs, np.asarray(weights[ours]).reshape(-1, *shape), strict=True))
    config = {
        "model_type": "gpt2",
        "architectures": ["GPT2LMHeadModel"],
        "vocab_size": tokenizer.vocab_size,
        "n_layer": spec.layers,
        "n_embd": spec.dim,
        "n_head": spec.heads,
        "n_inner": spec.mlp_dim,
        "n_positions": model.context_length,
        "activation_function": their_activation(spec.activation),
        "layer_norm_epsilon": spec.norm_eps,
        "embd_pdrop": spec.dropout,
        "resid_pdrop": spec.dropout,
        "attn_pdrop": spec.attention_dropout,
        "bos_token_id": tokenizer.end_of_text,
        "eos_token_id": tokenizer.end_of_text,
    }
    return Saved(
        config,
        {f"transformer.{name}": tensor for name, tensor in tensors.items()},
        tokenizer_files(tokenizer, model_max_length=model.context_length),
    )
