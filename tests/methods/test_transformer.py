import functools
import math

import jax
import numpy as np
import pytest

import jaxpt
from jaxpt.method import Context, Pretrained
from jaxpt.methods.configs import TransformerConfig
from jaxpt.methods.transformer import Transformer
from jaxpt.methods.translation import shift_right
from jaxpt.optimizers import learning_rates
from jaxpt.sharding import AbstractModel
from jaxpt.text.reversible import BpeTokenizer, WordTokenizer
from tests import translators

DIM, LAYERS, WIDTH = 8, 2, 7


def test_base_has_the_papers_schedule_batch_and_size():
    preset = TransformerConfig.of(jaxpt.load_config("transformer:base"))
    config, assets = Transformer.resolve(preset, Pretrained(dry_run=True))
    method = Transformer(config, assets)
    steps = np.array([1, 100, 4000, 4001, 90_000])
    expected = 512**-0.5 * np.minimum(steps**-0.5, steps * 4000**-1.5)
    np.testing.assert_allclose(learning_rates(config, steps - 1, 100_000), expected, rtol=1e-5)
    assert method.stand_in_batch()["target"].size == pytest.approx(25_000, rel=0.05)
    parameters = sum(array.size for array in AbstractModel(method.build).abstract().values())
    assert parameters == pytest.approx(65e6, rel=0.04)


def test_init_gives_its_sizes_and_tokenizer_but_not_its_dropout():
    init = translators.transformer(key_size=3, positions="learned")
    preset = TransformerConfig.of(jaxpt.load_config("transformer:base"))
    config, assets = Transformer.resolve(preset, Pretrained((init,), dry_run=True))
    assert config.model == init.config.model.replace({"dropout": 0.1})
    assert (config.data.max_length, assets) == (translators.MAX_LENGTH, init.method.assets)


@pytest.mark.parametrize("kind", [BpeTokenizer, WordTokenizer])
def test_tasks_get_the_training_ids_with_their_offsets(kind):
    tokenizer = kind.train(['Ein Mann trägt ein T-Shirt, "sagt" sie...'] * 2, 290)
    method, text = Transformer(TransformerConfig(), tokenizer.to_assets()), "  Ein \xa0T-Shirt, sie"
    tokens, words, blank, empty = method.tokenize_texts([text, ["Ein", "", "a b"], " ", []])
    assert [*tokens.values, tokenizer.end] == tokenizer.encode([text])[0]
    assert [text[a:b] for a, b in tokens.spans] == [tokenizer.label(i) for i in tokens.values]
    assert set(words.words) == {0, 1, 2}
    assert len(blank) == len(empty) == 0


# Rows (B) and (E) of the paper's Table 3


@functools.cache
def shapes(*overrides):
    keys = ["precision=float32", "model.mlp_dim=2048", "data.max_length=100", *overrides]
    method = Transformer(
        jaxpt.load_config("transformer:base", keys), WordTokenizer(["</s>", "⁇"]).to_assets()
    )
    return {name: array.shape for name, array in AbstractModel(method.build).abstract().items()}


def test_smaller_keys_narrow_only_the_queries_and_keys():
    base, narrow = shapes(), shapes("model.key_size=16")
    expected, width = dict(base), 8 * 16
    encoder, decoder = (f"{side}.transformer.blocks" for side in ("encoder", "decoder"))
    for block in (encoder, decoder):
        del expected[f"{block}.attention.qkv.kernel"], expected[f"{block}.attention.qkv.bias"]
    for name, outputs in {
        f"{encoder}.attention.qk": (2, width),
        f"{decoder}.attention.qk": (2, width),
        f"{encoder}.attention.value": (512,),
        f"{decoder}.attention.value": (512,),
        f"{decoder}.cross.query": (width,),
        f"{decoder}.cross.key": (width,),
    }.items():
        expected |= {f"{name}.kernel": (6, 512, *outputs), f"{name}.bias": (6, *outputs)}
    assert narrow == expected
    saved = sum(map(math.prod, base.values())) - sum(map(math.prod, narrow.values()))
    assert saved == pytest.approx(65e6 - 58e6, abs=0.5e6)


def test_learned_positions_add_a_table_to_each_side():
    tables = {"encoder.positions": (100, 512), "decoder.positions": (100, 512)}
    assert not tables.keys() & shapes().keys()
    assert shapes("model.positions=learned") == shapes() | tables


# Against PyTorch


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


@pytest.mark.full
@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
@pytest.mark.parametrize("pre_norm", [False, True])
def test_outputs_and_gradients_are_pytorchs(pre_norm):
    """The loss, logits and gradients of `torch.nn.Transformer`, with the same weights."""
    torch = pytest.importorskip("torch")
    model = translators.transformer(pre_norm=pre_norm)
    method, size = model.method, model.tokenizer.vocab_size
    source, target = np.random.default_rng(0).integers(size, size=(2, 3, WIDTH))
    lengths = {"source_length": np.array([7, 2, 4]), "target_length": np.array([3, 7, 5])}
    batch = {"source": source, "target": target, **lengths}
    inputs = shift_right(target, model.tokenizer.end)

    def objective(weights):
        network = AbstractModel(method.build).merge(weights)
        terms = method.loss(network, batch, Context(None, method.scalars())).values()
        logits = network(method.source_of(batch), inputs)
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
