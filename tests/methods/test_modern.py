"""The modern network against its formula and against Llama, and what follows from the depth."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxpt
from jaxpt.inference.scoring import CausalNetwork
from jaxpt.method import Context
from jaxpt.methods.modern import Modern
from jaxpt.methods.modern_configs import ModernConfig
from jaxpt.presets import checked
from jaxpt.text.bpe import WordBpe
from tests.gpts import TEXT

EVERYTHING = {"kv_heads": 2, "window": 3, "full_every": 2, "value_embeddings": True, "soft_cap": 2}
EVERYTHING |= {"bigram_rows": 24}
LIKE_GPT = {
    "positions": "learned",
    "norm": "layer",
    "activation": "gelu_tanh",
    "tied_head": True,
    "qk_norm": False,
    "embedding_norm": False,
    "soft_cap": None,
}
LIKE_LLAMA = {
    "rotary_base": 1e4,
    "rotary_fraction": 1,
    "activation": "silu",
    "gated_mlp": True,
    "qk_norm": False,
    "embedding_norm": False,
    "soft_cap": None,
    "kv_heads": 2,
    "value_embeddings": False,
    "bigram_rows": 0,
}
IDS = np.random.default_rng(1).integers(30, size=(2, 10), dtype=np.int32)


def random_modern(objective=None, **settings):
    tokenizer = WordBpe.train([TEXT], 80)
    spec = {"layers": 2, "dim": 32, "heads": 4, "mlp_dim": 16, "context": 16} | settings
    keys = {"method": "modern", "precision": "float32", "model": spec, "objective": objective or {}}
    method = Modern(ModernConfig.of(keys).with_sizes(), {"tokenizer.json": tokenizer.to_bytes()})
    built, draw = method.abstract_model, np.random.default_rng(0).normal
    weights = {
        name: np.float32(draw(name.endswith("scale"), 0.3, array.shape))
        for name, array in built.abstract().items()
    }
    return method.as_model(built.merge(jax.device_put(weights)))


def murmur(bits):
    """MurmurHash3's finaliser. Stored tables depend on it."""
    bits %= 2**32
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        bits = (bits ^ bits >> shift) * factor % 2**32
    return bits


def formula(model, ids, causal=True):
    """One row's logits, a head at a time and in float64. The id -1 is the mask token."""
    spec, w = model.config.model, {n: np.float64(a) for n, a in model.weights().items()}
    size, places, ids = spec.dim // spec.heads, np.arange(len(ids)), np.asarray(ids)

    def rms(x):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + spec.norm_eps)

    def norm(x, name, *layer):
        x = rms(x - x.mean(-1, keepdims=True) if spec.norm == "layer" else x)
        return x * w[f"{name}.scale"][layer] if spec.norm_gains else x

    def placed(x):
        x = rms(x) if spec.qk_norm else x
        if spec.positions == "learned":
            return x
        z, turning = (
            x[:, : size // 2] + 1j * x[:, size // 2 :],
            int(spec.rotary_fraction * size / 2),
        )
        for pair in range(turning):
            z[:, pair] *= np.exp(1j * places / spec.rotary_base ** (pair / turning))
        return np.hstack([z.real, z.imag])

    act = {
        "relu_squared": lambda x: np.maximum(x, 0) ** 2,
        "silu": lambda x: x / (1 + np.exp(-x)),
        "gelu_tanh": lambda x: x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))),
    }[spec.activation]
    x = np.where(ids[:, None] < 0, w.get("markers", 0), w["tokens.embedding"][ids])
    x = x + w["position_embedding"][places] if spec.positions == "learned" else x
    x = norm(x, "embedding_norm") if spec.embedding_norm else x
    for place in places[1:] if spec.bigram_rows else ():
        row = murmur(murmur(int(ids[place - 1])) + int(ids[place])) % spec.bigram_rows
        x[place] += w["bigrams.embedding"][row]
    for layer in range(spec.layers):
        own = {n.split(".", 1)[1][:-7]: a[layer] for n, a in w.items() if n.endswith(".kernel")}
        h, heads, below_top = norm(x, "blocks.attention_norm", layer), [], spec.layers - 1 - layer
        lag = places[:, None] - places
        visible = (lag >= 0) | (not causal)
        if spec.window and below_top % spec.full_every:
            visible &= abs(lag) < spec.window
        for head in range(spec.heads):
            shared = head // (spec.heads // spec.kv_heads)
            mine, ours = (slice(n * size, (n + 1) * size) for n in (head, shared))
            key, value = (h @ own["attention.key_value"][:, n, ours] for n in (0, 1))
            if spec.value_embeddings and below_top % 2 == 0:
                table, gate = (
                    w[f"value_embeddings.{layer // 2}.{n}"] for n in ("embedding", "gate")
                )
                opening = 2 / (1 + np.exp(-h[:, :32] @ gate[:, shared])) * (ids >= 0)
                value = value + opening[:, None] * table[ids, ours]
            scores = placed(h @ own["attention.query"][:, mine]) @ placed(key).T / size**0.5
            chances = np.exp(scores) * visible
            heads.append(chances / chances.sum(1, keepdims=True) @ value)
        x = x + np.hstack(heads) @ own["attention.out"]
        h = norm(x, "blocks.mlp_norm", layer)
        up = h @ own["mlp.up"]
        x = x + (act(h @ own["mlp.gate"]) * up if spec.gated_mlp else act(up)) @ own["mlp.down"]
    table = w["tokens.embedding" if spec.tied_head else "head.embedding"]
    logits = norm(x, "final_norm") @ table[: model.tokenizer.vocab_size].T
    return spec.soft_cap * np.tanh(logits / spec.soft_cap) if spec.soft_cap else logits


def log_softmax(logits):
    return logits - np.log(np.exp(logits).sum(-1, keepdims=True))


@pytest.mark.parametrize(
    "settings",
    [
        EVERYTHING | {"layers": 4, "scan": True, "remat": True},
        *(
            pytest.param(settings, marks=pytest.mark.full)
            for settings in (
                {"norm_gains": False},
                EVERYTHING | {"layers": 3},
                LIKE_GPT,
                LIKE_LLAMA,
            )
        ),
    ],
)
def test_logits_and_the_fused_loss_follow_the_formula(settings):
    model, mask = random_modern(**settings), np.arange(9) < np.array([[9], [4]])
    batch = {"inputs": IDS[:, :-1], "targets": IDS[:, 1:], "mask": mask}

    @jax.jit
    def outputs(network):
        terms = model.method.loss(network, batch, Context(None, {}))
        return network.logits(network(jnp.asarray(batch["inputs"]))), terms["next_token"].total

    logits, loss = outputs(model.module)
    expected = np.stack([formula(model, row) for row in batch["inputs"]])
    np.testing.assert_allclose(logits, expected, atol=2e-4)
    chosen = np.take_along_axis(log_softmax(expected), IDS[:, 1:, None], -1)[..., 0]
    assert loss == pytest.approx(-chosen[mask].sum(), rel=1e-5)


@pytest.mark.full
@pytest.mark.parametrize("settings", [EVERYTHING, LIKE_GPT])
def test_the_kv_cache_scores_and_generates_by_the_formula(settings):
    model = random_modern(**settings)
    tokenizer, prompts = model.tokenizer, ["the cat sat on the", "so"]
    assert model._network().has_cache
    for prompt, made in zip(prompts, model.generate(prompts, 6), strict=True):
        ids = tokenizer.encode(prompt)
        given = len(ids)
        for _ in range(6):
            if (best := int(formula(model, ids)[-1].argmax())) == tokenizer.end_of_text:
                break
            ids.append(best)
        assert made
        assert made == tokenizer.decode_after(prompt, ids[given:])
    ids = tokenizer.encode("the cat sat on the mat")
    expected = log_softmax(formula(model, ids))[np.arange(len(ids) - 1), ids[1:]]
    assert model.rolling_loglikelihood(["the cat sat on the mat"])[0][0] == pytest.approx(
        expected.sum(), rel=1e-4
    )
    assert model.attention("the cat")["self"].weights.shape[:2] == (2, 4)


def test_as_an_encoder_it_reads_the_bigrams_that_it_was_trained_on():
    model = random_modern(layers=1, bigram_rows=24)
    ids = np.array([[model.tokenizer.end_of_text, *model.tokenizer.encode("the cat")]])
    states = jax.jit(lambda network, ids: network(ids))
    started = states(model.as_encoder()[1], np.hstack([[[-1]], ids[:, 1:]]))
    np.testing.assert_allclose(started, states(model.module, ids), atol=1e-5)
    assert model.module.bigrams.fallback_id is None  # for a masked model, -1 is the mask


@pytest.mark.full
def test_beam_search_and_packing_pair_each_token_with_its_own_neighbour():
    model, texts = random_modern(layers=1, bigram_rows=24), ["the cat sat on the", "so", "a mat"]
    searched, pooled = model.generate(texts, 4, beams=3), model.pool(texts)
    np.testing.assert_allclose(pooled, [model.pool([text])[0] for text in texts], atol=1e-5)
    plain = CausalNetwork(model.module, 16, model.tokenizer.vocab_size, has_cache=False)
    model._network = lambda: plain
    assert searched == model.generate(texts, 4, beams=3)


@pytest.mark.full
def test_with_llamas_keys_it_is_transformers_llama():
    import torch
    import transformers

    model = random_modern(**LIKE_LLAMA)
    w, words = (
        {n: torch.tensor(np.array(a)) for n, a in model.weights().items()},
        model.module.vocab_size,
    )
    sizes = {"hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": words}
    llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))
    state = {
        "model.embed_tokens": w["tokens.embedding"][:words],
        "model.norm": w["final_norm.scale"],
    }
    state["lm_head"] = w["head.embedding"][:words]
    stacks = {
        "input_layernorm": w["blocks.attention_norm.scale"],
        "post_attention_layernorm": w["blocks.mlp_norm.scale"],
        "self_attn.q_proj": w["blocks.attention.query.kernel"].mT,
        "self_attn.k_proj": w["blocks.attention.key_value.kernel"][:, :, 0].mT,
        "self_attn.v_proj": w["blocks.attention.key_value.kernel"][:, :, 1].mT,
        "self_attn.o_proj": w["blocks.attention.out.kernel"].mT,
        **{f"mlp.{n}_proj": w[f"blocks.mlp.{n}.kernel"].mT for n in ("gate", "up", "down")},
    }
    state |= {f"model.layers.{i}.{n}": stack[i] for n, stack in stacks.items() for i in (0, 1)}
    llama.load_state_dict({f"{name}.weight": value for name, value in state.items()})
    ours = jax.jit(lambda network: network.logits(network(jnp.asarray(IDS))))(model.module)
    np.testing.assert_allclose(ours, llama(torch.tensor(IDS).long()).logits.detach(), atol=1e-4)


def filled(preset, *overrides):
    config = checked(jaxpt.load_config(preset, ["data.train=a", *overrides])).with_sizes()
    return config.replace({"data.length": config.model.context}).with_training()


def rates(config):
    return [config.optimizer[f"{kind}learning_rate"] for kind in ("", "embedding_", "head_")]


def test_the_depth_sets_width_batch_tokens_and_learning_rates():
    base, deep = filled("modern:124m"), filled("modern:124m", "model.layers=24")
    assert (base.model.dim, base.model.heads, base.train.batch_size) == (768, 6, 512)
    assert rates(base) == [0.025, 0.7, 0.004]
    assert base.train.steps * 2**19 == pytest.approx(12 * 123.5e6, rel=1e-3)
    # Six times the parameters: twice the batch, whose √2 cancels that of Adam's width.
    assert (deep.model.dim, deep.model.heads, deep.train.batch_size) == (1536, 12, 1024)
    assert rates(deep) == [0.0354, 0.7, 0.004]
    assert filled("modern:124m", "model.layers=13").model.dim == 896

    own = filled("modern:124m", "train.batch_size=128", "train.steps=7", "model.tied_head=true")
    assert (own.train.steps, rates(own)) == (7, [0.0125, 0.002, 0.002])
    assert rates(filled("modern:tiny", "optimizer.learning_rate=1")) == [1, 0.1, 0.02]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("model.heads=4 model.kv_heads=3", "must divide model.heads"),
        ("model.heads=3", "must divide model.dim=64"),
        ("model.dim=12 model.heads=4", "must be even"),
        ("optimizer.name=lion", "Set optimizer.learning_rate"),
    ],
)
def test_keys_that_do_not_fit_are_refused(overrides, message):
    with pytest.raises(jaxpt.UserError, match=message):
        filled("modern:tiny", *overrides.split())
