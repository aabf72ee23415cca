"""GPT-2 in the layout of transformers. Its kernels are (in, out), as ours are."""

from typing import Any

import numpy as np
from etils import epath

from jaxpt.core.errors import UserError, require_choice
from jaxpt.core.weights import Blueprint
from jaxpt.formats.huggingface import Tensors, assemble, sizes
from jaxpt.methods.gpt.language_model import GptLanguageModel
from jaxpt.methods.gpt.network import GptNetwork, gpt2_spec
from jaxpt.text.bpe import ByteBpe

_ACTIVATIONS = {
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu": "gelu",
    "relu": "relu",
}
_ONLY_SUPPORTED = {
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "add_cross_attention": False,
    "tie_word_embeddings": True,
}


def read(folder: epath.Path, config: dict[str, Any], tensors: Tensors) -> GptLanguageModel:
    for key, supported in _ONLY_SUPPORTED.items():
        if config.get(key, supported) != supported:
            raise UserError(f"{folder} has {key}={config[key]}; jaxpt reads only {supported}.")
    activation = config.get("activation_function", "gelu_new")
    require_choice(f"activation_function in {folder}", activation, _ACTIVATIONS)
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
    weights = {
        "tokens.embedding": tensors.get("wte.weight", rows, dim)[: tokenizer.vocab_size],
        "positions": tensors.get("wpe.weight", context, dim),
        "final_norm.scale": tensors.get("ln_f.weight", dim),
        "final_norm.bias": tensors.get("ln_f.bias", dim),
    }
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
            weights[f"transformer.blocks.{name}"] = np.stack(
                [tensors.get(f"h.{layer}.{theirs}.{part}", *part_shape) for layer in range(layers)]
            )

    spec = gpt2_spec(
        layers=layers,
        dim=dim,
        heads=heads,
        mlp_dim=wide,
        activation=_ACTIVATIONS[activation],
        norm_eps=config.get("layer_norm_epsilon", 1e-5),
    )
    blueprint = Blueprint(
        lambda rngs: GptNetwork(spec, tokenizer.vocab_size, context, "float32", rngs)
    )
    return GptLanguageModel(assemble(blueprint, weights), tokenizer)
