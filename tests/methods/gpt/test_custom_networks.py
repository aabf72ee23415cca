"""Whatever `build` returns is the model: no fast path bypasses its `__call__` or `logits`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from flax import nnx

import jaxpt
from jaxpt.method import Context, Pretrained
from jaxpt.methods.gpt import GptNetwork
from tests import runs
from tests.gpts import random_gpt

CONTEXT = 16
PROMPT, ENDINGS = "so what ? the cat", [" sat on the mat", " sat on hats", " and"]


class Scaled(GptNetwork):
    def __call__(self, ids, keys=None):
        return 0.25 * super().__call__(ids, keys)


class ScaledWithCache(GptNetwork):
    def __call__(self, ids, keys=None, **cache):
        return 0.25 * super().__call__(ids, keys, **cache)


class Shifted(GptNetwork):
    """It passes the cache on, and is wrong to: it also reads the position before."""

    def __call__(self, ids, keys=None, **cache):
        x = super().__call__(ids, keys, **cache)
        return x + jnp.pad(x, [(0, 0), (1, 0), (0, 0)])[:, :-1]


class Capped(GptNetwork):
    def logits(self, states):
        return jnp.tanh(super().logits(states))


class Mixer(nnx.Module):
    """It takes only whole rows, and holds what cannot be hashed."""

    def __init__(self, spec, vocab_size, dtype, rngs):
        self.table = nnx.Embed(vocab_size, spec.dim, rngs=rngs)
        self.mixing = nnx.Param(jnp.zeros((spec.context, spec.context)))
        self.settings = {"sizes": [1, 2]}

    def __call__(self, ids, keys=None):
        return jnp.tanh(jnp.tril(self.mixing[...]) @ self.table(ids))

    def logits(self, states):
        return jnp.einsum("btd,vd->btv", states, self.table.embedding[...])


class Grouped(nnx.Module):
    """Its own attention, with rotary positions and one head of keys, that offers a cache."""

    def __init__(self, spec, vocab_size, dtype, rngs):
        self.table = nnx.Embed(vocab_size, 8, rngs=rngs)
        self.qkv = nnx.Linear(8, 16, rngs=rngs)

    def __call__(self, ids, keys=None, *, positions=None, attention_fn=None):
        x = self.table(ids)
        positions = jnp.arange(ids.shape[1])[None] if positions is None else positions
        q, k, v = jnp.split(self.qkv(x).reshape(*ids.shape, 4, 4), [2, 3], axis=2)
        cos, sin = (f(positions)[..., None, None] for f in (jnp.cos, jnp.sin))
        q, k = (y * cos + jnp.concatenate([-y[..., 2:], y[..., :2]], -1) * sin for y in (q, k))
        if attention_fn is None:
            return x + jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape)
        return x + attention_fn(q, k, v).reshape(x.shape)

    def logits(self, states):
        return self.table.attend(states)


def method_of(network):
    class Custom(jaxpt.Gpt):
        def build(self, rngs):
            return network(self.config.model, self.tokenizer.vocab_size, "float32", rngs)

    return Custom


@jax.jit
def _whole_row(module, ids):
    states = module(ids, None)
    return states[0], module.logits(states)[0]


def by_hand(model, ids):
    """The states and log-probabilities from one plain call of the module."""
    found = _whole_row(model.module, np.int32([[*ids, *[0] * (CONTEXT - len(ids))]]))
    states, logits = (np.asarray(x)[: len(ids)] for x in found)
    return states, scipy.special.log_softmax(logits, axis=-1)


def assert_scores_are_the_modules(model):
    encode, found = model.tokenizer.encode, model.loglikelihood([(PROMPT, e) for e in ENDINGS])
    for ending, (score, _) in zip(ENDINGS, found, strict=True):
        ids, count = encode(PROMPT) + encode(ending), len(encode(ending))
        scores = by_hand(model, ids[:-1])[1][np.arange(len(ids) - 1), ids[1:]]
        assert score == pytest.approx(scores[-count:].sum(), abs=1e-4)


@pytest.mark.parametrize(
    ("network", "has_cache"),
    [
        (Scaled, False),
        (Shifted, False),
        (Mixer, False),
        (Grouped, True),
        pytest.param(ScaledWithCache, True, marks=pytest.mark.full),
        pytest.param(Capped, True, marks=pytest.mark.full),
    ],
)
def test_scores_text_and_features_are_those_of_the_module(network, has_cache):
    model = random_gpt(kind=method_of(network), layers=1)
    assert model._network().has_cache == has_cache
    assert_scores_are_the_modules(model)

    prompts, tokenizer = [PROMPT, "the"], model.tokenizer
    for prompt, text in zip(prompts, model.generate(prompts, 4), strict=True):
        ids = tokenizer.encode(prompt)
        for _ in range(4):
            ids.append(int(by_hand(model, ids)[1][-1].argmax()))
        assert text == tokenizer.decode_after(prompt, ids[-4:])

    [layers] = model.embed([["the", "cat"]])
    states, _ = by_hand(model, [tokenizer.end_of_text, *tokenizer.encode("the cat")])
    np.testing.assert_allclose(layers[-1], states[1:], atol=1e-4)


@pytest.mark.full
def test_beams_need_no_cache():
    networks = ScaledWithCache, Scaled
    cached, plain = (random_gpt(kind=method_of(one), layers=1) for one in networks)
    assert cached.generate([PROMPT, "the"], 4, beams=3) == plain.generate(
        [PROMPT, "the"], 4, beams=3
    )


def test_a_changed_weight_is_seen_and_saved(tmp_path):
    model = random_gpt(layers=1)
    before = model.loglikelihood([(PROMPT, " sat")]), model.pool([PROMPT])
    model.module.transformer.blocks.mlp.down.kernel[...] *= -2
    assert model.loglikelihood([(PROMPT, " sat")]) != before[0]
    assert not np.allclose(model.pool([PROMPT]), before[1], atol=1e-3)
    assert_scores_are_the_modules(model)

    model.save(tmp_path / "saved")
    opened = jaxpt.load(tmp_path / "saved")
    assert opened.config == model.config
    assert opened.loglikelihood([(PROMPT, " sat")]) == model.loglikelihood([(PROMPT, " sat")])
    with pytest.raises(jaxpt.UserError, match="not empty"):
        model.save(tmp_path / "saved")
    with pytest.raises(jaxpt.UserError, match=r"saved model.*init="):
        runs.train("gpt2:tiny", tmp_path / "saved", f"data.train={__file__}")
    model.module.probe = nnx.Param(jnp.zeros(2))
    with pytest.raises(jaxpt.UserError, match="probe is not as the method builds it"):
        model.save(tmp_path / "other")
    opened.module.__class__ = Capped
    with pytest.raises(jaxpt.UserError, match="class is not as the method builds it"):
        opened.save(tmp_path / "other")


def test_a_window_that_shows_only_in_long_texts_is_not_bypassed():
    def local(query, key, value, window=None):
        return jax.nn.dot_product_attention(query, key, value, local_window_size=(130, 0))

    class Windowed(GptNetwork):
        def __call__(self, ids, keys=None, *, positions=None, attention_fn=None):
            attention_fn = attention_fn or local
            return super().__call__(ids, keys, positions=positions, attention_fn=attention_fn)

    for context, has_cache in (128, True), (192, False):
        model = random_gpt(kind=method_of(Windowed), layers=1, context=context)
        assert model._network().has_cache == has_cache


def test_logits_have_one_finite_column_per_token():
    """The table's spare rows would give a learned temperature or label smoothing a NaN."""
    model = random_gpt(layers=1)
    logits = model.module.logits(jnp.ones((1, 2, 8)))
    assert logits.shape == (1, 2, model.tokenizer.vocab_size)
    assert len(model.module.tokens.embedding[...]) > model.tokenizer.vocab_size
    assert np.isfinite(logits).all()


def test_init_gives_its_sizes_and_weights_but_not_the_users_keys_or_a_head(capsys):
    class Headed(jaxpt.Gpt):
        def build(self, rngs):
            model = super().build(rngs)
            model.head = nnx.Param(jnp.zeros(3))
            return model

    init = random_gpt(kind=Headed, layers=1, strength=0.1)
    config = init.config.replace({"model.dim": 16, "model.strength": 0.5})
    resolved, assets = Headed.resolve(config, Pretrained(inits=(init,), dry_run=True))
    assert (resolved.model.dim, resolved.model.strength) == (8, 0.5)
    assert "init had model.strength=0.1" in capsys.readouterr().err
    taken = jaxpt.Gpt(resolved, assets).warm_start(init)
    assert init.weights().keys() - taken.keys() == {"head"}


class Fused(GptNetwork):
    def cross_entropy(self, states, targets):
        return jnp.full(targets.shape, 7.0)


class FusedThenCapped(Fused):
    def logits(self, states):
        return jnp.zeros_like(super().logits(states))


class Flattened(GptNetwork):
    def logits(self, states):
        return jnp.zeros_like(super().logits(states))


class FlatEmbedding(GptNetwork):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.tokens.logits = lambda x: jnp.zeros((*x.shape[:-1], self.vocab_size))


class FlatPadded(GptNetwork):
    def padded_logits(self, states):
        return jnp.zeros((*states.shape[:-1], self.vocab_size))


class LayerOfThatName(Flattened):
    def __init__(self, spec, vocab_size, dtype, rngs):
        super().__init__(spec, vocab_size, dtype, rngs)
        self.output_layer = nnx.Linear(spec.dim, vocab_size, rngs=rngs)


class HelperOfThatName(Flattened):
    def output_layer(self, states):
        return self.logits(states)


class OwnOutputLayer(GptNetwork):
    def output_layer(self, states):
        return jaxpt.OutputLayer(jnp.zeros((20, states.shape[-1]))), states


@pytest.mark.parametrize(
    ("network", "loss"),
    [
        (Fused, 7.0),
        (FusedThenCapped, None),
        pytest.param(Flattened, None, marks=pytest.mark.full),
        pytest.param(FlatEmbedding, None, marks=pytest.mark.full),
        pytest.param(FlatPadded, None, marks=pytest.mark.full),
        pytest.param(LayerOfThatName, None, marks=pytest.mark.full),
        pytest.param(HelperOfThatName, None, marks=pytest.mark.full),
        pytest.param(OwnOutputLayer, np.log(20), marks=pytest.mark.full),
    ],
)
def test_a_fused_loss_is_used_unless_it_would_bypass_logits(network, loss):
    model, ids = random_gpt(kind=method_of(network), layers=1), np.ones((1, 4), np.int32)
    batch = {"inputs": ids, "targets": ids, "mask": ids > 0}
    term = jax.jit(lambda m: model.method.loss(m, batch, Context(None, {})))(model.module)
    assert term["next_token"].total == pytest.approx(
        4 * (loss or np.log(model.tokenizer.vocab_size))
    )


class NoLogits(nnx.Module):
    def __init__(self, spec, vocab_size, dtype, rngs):
        self.table = nnx.Embed(vocab_size, 8, rngs=rngs)

    def __call__(self, ids, keys):
        return self.table(ids)


class NoKeys(Mixer):
    def __call__(self, ids):
        return super().__call__(ids)


class FewLogits(NoLogits):
    def logits(self, states):
        return states


class Pooled(Mixer):
    def __call__(self, ids, keys):
        return super().__call__(ids).mean(1)


class SeesAhead(Mixer):
    """Its mixing starts at zero, so its first outputs hide the fault."""

    def __call__(self, ids, keys):
        return self.table(ids) + jnp.tril(self.mixing[...], 1) @ self.table(ids)


class Fourier(Mixer):
    """A causal convolution whose rounding errors do depend on later tokens."""

    def __call__(self, ids, keys):
        x, size = self.table(ids), 2 * ids.shape[1]
        kernel = jnp.fft.rfft(self.mixing[0], size)[:, None]
        mixed = jnp.fft.irfft(jnp.fft.rfft(x, size, axis=1) * kernel, axis=1)
        return x + mixed[:, : ids.shape[1]]


def test_rounding_is_not_taken_for_seeing_ahead():
    model = random_gpt(kind=method_of(Fourier))
    assert model.method.with_keys({"data.length": CONTEXT}).check_outputs(model.module) is None


@pytest.mark.parametrize(
    ("network", "message"),
    [
        (NoLogits, r"NoLogits, which lacks logits\(states\)"),
        (NoKeys, r"lacks __call__\(ids, keys\)"),
        (FewLogits, "a logit for each of the tokenizer's 257 tokens"),
        (Pooled, r"states of shape \(batch, length, dim\)"),
        (SeesAhead, "SeesAhead is not causal"),
        (lambda *_: {}, "build must return an nnx.Module, not dict"),
    ],
)
def test_a_network_that_breaks_the_contract_is_refused_before_the_first_step(
    tmp_path, network, message
):
    config = jaxpt.load_config("gpt2:tiny", [f"data.train={__file__}", "tokenizer.vocab_size=257"])
    config.method = method_of(network)
    with pytest.raises(jaxpt.UserError, match=message):
        jaxpt.train(config, tmp_path / "run")
    assert not (tmp_path / "run").exists()
