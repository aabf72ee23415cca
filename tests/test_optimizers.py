"""Muon, LAMB, Lion, groups, layer-wise decay and the moving average, against optax's own."""

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import jaxpt
from jaxpt.config import Config, Optimizer
from jaxpt.layers.character_cnn import Filters
from jaxpt.layers.lstm import LSTM
from jaxpt.optimizers import learning_rates, make_optimizer
from jaxpt.optimizers.chain import rule_names
from jaxpt.optimizers.groups import depths
from jaxpt.optimizers.layouts import Layout, layouts_of
from jaxpt.presets import checked
from jaxpt.tasks.heads import LinearOutput
from tests import runs
from tests.gpts import random_gpt
from tests.methods.test_modern import random_modern

QKV, SCALE = "blocks.qkv.kernel", "blocks.norm.scale"
LAYOUTS = {
    QKV: Layout((2, 4, 3, 6), stacked=1, inputs=1, separate=1, is_hidden=True),
    SCALE: Layout((2, 4), stacked=1),
    "tokens.embedding": Layout((5, 4)),
    "head.output.kernel": Layout((4, 3), inputs=1),
}


def drawn(seed):
    draw = np.random.default_rng(seed).normal
    return {name: np.float32(draw(size=layout.shape)) for name, layout in LAYOUTS.items()}


def apart(weights):
    """As a network without stacks would hold them."""
    matrices = {f"qkv{i}{j}": weights[QKV][i, :, j] for i in range(2) for j in range(3)}
    others = {name: value for name, value in weights.items() if name not in (QKV, SCALE)}
    return matrices | others | {f"scale{i}": weights[SCALE][i] for i in range(2)}


def trained(optimizer, form=dict, steps=3):
    @jax.jit
    def step(weights, state, gradient):
        updates, state = optimizer.update(gradient, state, weights)
        return optax.apply_updates(weights, updates), state

    weights = form(drawn(0))
    state = jax.jit(optimizer.init)(weights)
    for seed in range(1, steps + 1):
        weights, state = step(weights, state, form(drawn(seed)))
    return jax.device_get(weights)


def ours(factors=None, **keys):
    config = Optimizer(learning_rate=0.1, **keys)
    return make_optimizer(config, 0.1, factors=factors, layouts=LAYOUTS)


def decays(weights):
    return {name: "scale" not in name for name in weights}


def newton_schulz_by_svd(update):
    u, s, vt = np.linalg.svd(update / np.linalg.norm(update), full_matrices=False)
    for _ in range(5):
        s = 3.4445 * s - 4.775 * s**3 + 2.0315 * s**5
    return u * s @ vt


@pytest.mark.parametrize(("scale", "factor"), [("original", 1.5**0.5), ("adam", 0.2 * 6**0.5)])
def test_muon_takes_each_matrix_of_a_stack_by_itself_and_leaves_the_rest_to_adamw(scale, factor):
    found = apart(trained(ours(name="muon", muon_scale=scale, weight_decay=0.3)))
    expected = trained(optax.adamw(0.1, weight_decay=0.3, mask=decays), apart)
    for name in [name for name in expected if name.startswith("qkv")]:
        weight, momentum = apart(drawn(0))[name], 0
        for gradient in (apart(drawn(seed))[name] for seed in (1, 2, 3)):
            momentum = 0.95 * momentum + gradient
            direction = newton_schulz_by_svd(gradient + 0.95 * momentum)
            weight = weight - 0.1 * (factor * direction + 0.3 * weight)
        expected[name] = weight
    for name, value in expected.items():
        np.testing.assert_allclose(found[name], value, atol=2e-5, err_msg=name)


@pytest.mark.full
@pytest.mark.parametrize("name", ["lamb", "lion"])
def test_a_stack_trains_as_separate_layers_do_in_optax(name):
    keys = {"b2": 0.99, "weight_decay": 0.3} | ({"eps": 1e-6} if name == "lamb" else {})
    found = apart(trained(ours(name=name, **keys)))
    for key, value in trained(getattr(optax, name)(0.1, mask=decays, **keys), apart).items():
        np.testing.assert_allclose(found[key], value, atol=1e-5, err_msg=key)


def muon_gets(layouts, **keys):
    rules = rule_names(Optimizer(**keys), layouts)
    return {name: layouts[name].sizes for name, rule in rules.items() if rule == "muon"}


def test_muon_gets_the_hidden_matrices_and_no_embedding_gain_or_head():
    # (layers, inputs, separate matrices, outputs)
    assert muon_gets(random_gpt().method.weight_layouts) == {
        "transformer.blocks.attention.qkv.kernel": (2, 8, 3, 8),
        "transformer.blocks.attention.out.kernel": (2, 8, 1, 8),
        "transformer.blocks.mlp.up.kernel": (2, 8, 1, 32),
        "transformer.blocks.mlp.down.kernel": (2, 32, 1, 8),
    }
    assert muon_gets(random_modern(kv_heads=1, value_embeddings=True).method.weight_layouts) == {
        "blocks.attention.query.kernel": (2, 32, 1, 32),
        "blocks.attention.key_value.kernel": (2, 32, 2, 8),
        "blocks.attention.out.kernel": (2, 32, 1, 32),
        "blocks.mlp.up.kernel": (2, 32, 1, 16),
        "blocks.mlp.down.kernel": (2, 16, 1, 32),
    }


def test_muon_knows_lstms_convolutions_and_flaxs_layers():
    def build(rngs):
        keys = jax.random.split(rngs.params(), 7)
        return nnx.Dict(
            lstm=LSTM(4, 5, rngs, projection=3),
            filters=Filters(3, 4, 5, rngs),
            conv=nnx.Conv(4, 5, 3, rngs=rngs),
            stack=nnx.vmap(lambda key: nnx.Linear(4, 5, rngs=nnx.Rngs(key)))(keys),
            heads=nnx.LinearGeneral((2, 3), (4, 5), axis=(-2, -1), rngs=rngs),
            embed=nnx.Embed(9, 4, rngs=rngs),
            output=LinearOutput(4, 9, 0, rngs),
        )

    layouts = layouts_of(nnx.eval_shape(lambda: build(nnx.Rngs(0))))
    expected = {
        "lstm.input_kernel": (1, 4, 1, 20),
        "lstm.recurrent_kernel": (1, 3, 1, 20),
        "lstm.projection": (1, 5, 1, 3),
        "filters.kernel": (1, 12, 1, 5),
        "conv.kernel": (1, 12, 1, 5),
        "stack.kernel": (7, 4, 1, 5),
        "heads.kernel": (1, 6, 1, 20),
    }
    assert muon_gets(layouts) == expected
    assert (layouts["stack.bias"].stacked, layouts["heads.bias"].stacked) == (1, 0)
    groups = {"match": "output.*", "muon": True}, {"match": "*", "muon": False}
    assert list(muon_gets(layouts, groups=groups)) == ["output.kernel"]


def test_groups_and_layer_decay_set_each_weights_rate_and_decay():
    groups = {"match": "*.scale", "weight_decay": 2}, {"match": "blocks.*", "learning_rate": 0.3}
    factors = {"blocks.": 7, "tokens.": 2}
    optimizer = ours(factors, name="lion", weight_decay=0.5, groups=groups, layer_decay=0.5)
    found, start, gradient = trained(optimizer, steps=1), drawn(0), drawn(1)
    by_layer = 0.3 * np.array([0.25, 0.5])
    for name, rate, decay in (
        (QKV, by_layer[:, None, None, None], 0.5),
        (SCALE, by_layer[:, None], 2),
        ("tokens.embedding", 0.2 * 0.125, 0.5),
        ("head.output.kernel", 0.1, 0.5),
    ):
        expected = start[name] - rate * (np.sign(gradient[name]) + decay * start[name])
        np.testing.assert_allclose(found[name], expected, atol=1e-6, err_msg=name)


def test_recurrent_layers_lie_between_their_inputs_and_their_output_tables():
    expected = {
        "encoder.words.highways.0.gate.kernel": 3,
        "encoder.stacks.1.layers.0.projection": 2,
        "encoder.stacks.1.layers.1.projection": 1,
        "encoder.lstm.backward.0.input_kernel": 2,
        "encoder.lstm.backward.1.input_kernel": 1,
        "softmax.table.embedding": 0,
        "decoder.output.embedding": 0,
        "head.context.layers.0.kernel": 0,
    }
    assert depths(dict.fromkeys(expected, Layout((4, 4)))) == expected
    with pytest.raises(jaxpt.UserError, match="this network has none"):
        depths({"head.context.layers.0.kernel": Layout((4, 4))})


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ("[bias]", "This is not one: bias"),
        ("[{'match':'*','lr':1}]", "This is not one"),
        ("[{'match':'*','weight_decay':-1}]", "weight_decay must be at least 0"),
        ("[{'match':'qkv','weight_decay':1}]", "matches no trained weight"),
    ],
)
def test_a_mistaken_group_is_refused(groups, message):
    config = jaxpt.load_config("gpt2:tiny", ["data.train=a", f"optimizer.groups={groups}"])
    with pytest.raises(jaxpt.UserError, match=message):
        make_optimizer(checked(config).optimizer, 1, layouts=LAYOUTS)


def test_wsd_warms_up_stays_and_decays():
    keys = {"name": "wsd", "warmup": 2, "decay_fraction": 0.4, "final_share": 0.2}
    config = Config.of({"schedule": keys, "optimizer": {"learning_rate": 1}})
    expected = [0.5, 1, 1, 1, 1, 1, 1, 0.8, 0.6, 0.4]
    np.testing.assert_allclose(learning_rates(config, np.arange(10), 10), expected, rtol=1e-6)


@pytest.mark.full
def test_under_ema_the_model_is_the_average_and_training_is_unchanged(tmp_path):
    keys = "train.steps=3", "checkpoint.every_steps=1", "log.every_steps=1"
    runs.train(runs.TOY, tmp_path / "plain", *keys)
    steps = [
        jaxpt.load(tmp_path / "plain" / "checkpoints" / str(step), trust_code=True).weights()
        for step in (1, 2, 3)
    ]
    with runs.signal_after(1), pytest.raises(jaxpt.Interrupted):
        runs.train(runs.TOY, tmp_path / "ema", *keys, "optimizer.ema_decay=0.5")
    runs.train(runs.TOY, tmp_path / "ema", *keys, "optimizer.ema_decay=0.5")
    np.testing.assert_allclose(*(runs.losses_of(tmp_path / n) for n in ("ema", "plain")), rtol=1e-5)
    model = jaxpt.load(tmp_path / "ema", trust_code=True)
    for name in model.method.weight_layouts:
        expected = (steps[0][name] + 2 * steps[1][name] + 4 * steps[2][name]) / 7
        np.testing.assert_allclose(model.weights()[name], expected, atol=1e-6)
