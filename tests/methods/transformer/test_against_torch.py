"""The loss, logits and gradients, beside those of `torch.nn.Transformer` with the same weights."""

import math

import jax
import numpy as np
import pytest

import jaxpt
from jaxpt.method import Context
from jaxpt.methods.transformer import Transformer
from jaxpt.methods.translation import shifted
from jaxpt.sharding import AbstractModel
from tests import translators

pytestmark = pytest.mark.full

DIM, LAYERS, WIDTH = 8, 2, 7


def in_torchs_layout(weights, pre_norm):
    """Works on PyTorch's own tensors, so that its gradients come back under our names."""
    import torch

    state = {}

    def linear(name, kernel, bias):
        state[f"{name}weight"], state[f"{name}bias"] = (
            kernel.reshape(len(kernel), -1).T,
            bias.ravel(),
        )

    for side in ("encoder", "decoder"):
        for layer in range(LAYERS):
            prefix, theirs = f"{side}.transformer.blocks.", f"{side}.layers.{layer}"
            ours = {n.removeprefix(prefix): w[layer] for n, w in weights.items() if prefix in n}
            names = {"self_attn.in_proj_": "attention.qkv", "self_attn.out_proj.": "attention.out"}
            names |= {"linear1.": "mlp.up", "linear2.": "mlp.down"}
            norms = ["attention_norm", "mlp_norm"]
            if side == "decoder":
                norms.insert(1, "cross_norm")
                names |= {"multihead_attn.in_proj_": "qkv", "multihead_attn.out_proj.": "cross.out"}
                for kind in ("kernel", "bias"):
                    parts = [ours[f"cross.{part}.{kind}"] for part in ("query", "key", "value")]
                    ours[f"qkv.{kind}"] = torch.cat(parts, -1)
            for name, own in names.items():
                linear(f"{theirs}.{name}", ours[f"{own}.kernel"], ours[f"{own}.bias"])
            for number, norm in enumerate(norms, 1):
                state[f"{theirs}.norm{number}.weight"] = ours[f"{norm}.scale"]
                state[f"{theirs}.norm{number}.bias"] = ours[f"{norm}.bias"]
        if pre_norm:
            state[f"{side}.norm.weight"] = weights[f"{side}.final_norm.scale"]
            state[f"{side}.norm.bias"] = weights[f"{side}.final_norm.bias"]
    return state


def position(place, column):
    angle = place / 10_000 ** ((column - column % 2) / DIM)
    return math.cos(angle) if column % 2 else math.sin(angle)


@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
@pytest.mark.parametrize("pre_norm", [False, True])
def test_outputs_and_gradients_are_pytorchs(pre_norm):
    torch = pytest.importorskip("torch")
    model = translators.transformer(pre_norm=pre_norm)
    keys = f"model.dim={DIM} model.layers={LAYERS} model.heads=2 model.mlp_dim=12 precision=float32"
    config = jaxpt.load_config("transformer:base", [*keys.split(), f"model.pre_norm={pre_norm}"])
    method, size = Transformer(config, model.pieces.to_assets()), model.pieces.vocab_size
    source, target = np.random.default_rng(0).integers(size, size=(2, 3, WIDTH))
    lengths = {"source_length": np.array([7, 2, 4]), "target_length": np.array([3, 7, 5])}
    batch, inputs = (
        {"source": source, "target": target, **lengths},
        shifted(target, model.pieces.end),
    )

    def objective(weights):
        network = AbstractModel(method.build).merge(weights)
        terms = method.loss(network, batch, Context(None, method.scalars())).values()
        logits = method.logits(network, batch, inputs, None)
        return sum(term.weight * term.total / term.count for term in terms), logits

    (loss, logits), gradient = jax.jit(jax.value_and_grad(objective, has_aux=True))(model.weights())

    peer = torch.nn.Transformer(
        DIM, 2, LAYERS, LAYERS, 12, 0, batch_first=True, norm_first=pre_norm
    )
    if not pre_norm:
        peer.encoder.norm = peer.decoder.norm = None  # PyTorch's addition to the paper
    weights = {n: torch.tensor(np.array(w), requires_grad=True) for n, w in model.weights().items()}
    table = weights["encoder.tokens.embedding"][:size]
    positions = torch.tensor([[position(p, c) for c in range(DIM)] for p in range(WIDTH)])
    embedded = tuple(table[np.array(ids)] * DIM**0.5 + positions for ids in (source, inputs))
    padding, unscored = (torch.tensor(np.arange(WIDTH) >= n[:, None]) for n in lengths.values())
    masks = {"src_key_padding_mask": padding, "memory_key_padding_mask": padding}
    masks["tgt_mask"] = peer.generate_square_subsequent_mask(WIDTH)
    state = in_torchs_layout(weights, pre_norm)
    states = torch.func.functional_call(peer, state, embedded, masks, strict=True)
    their_logits = states.flatten(0, 1) @ table.T
    labels = torch.tensor(target).masked_fill(unscored, -100).ravel()
    their_loss = torch.nn.functional.cross_entropy(their_logits, labels, label_smoothing=0.1)
    their_loss.backward()

    np.testing.assert_allclose(logits[:, :size], their_logits.detach(), atol=2e-5)
    np.testing.assert_allclose(loss, their_loss.item(), rtol=1e-5)
    for name, tensor in weights.items():
        np.testing.assert_allclose(gradient[name], tensor.grad, atol=1e-5, err_msg=name)
