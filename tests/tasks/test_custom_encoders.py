"""Tasks over a user's own network."""

import shutil

import jax
import numpy as np
import pytest
from flax import nnx

import jaxpt
from jaxpt.encoder import CODE_FILE
from jaxpt.method import Context, Pretrained
from jaxpt.sharding import AbstractModel, Frozen, weights_of
from jaxpt.utils.user_code import import_source
from tests import encoders, runs
from tests.tasks.building import built, write_pairs

SOURCE = """
import jax.numpy as jnp
import jaxpt
from flax import nnx
from ml_collections import ConfigDict

SCALE, TRACES = 1.0, []

class Network(nnx.Module):
    def __init__(self, size, dim, rngs):
        self.sizes, self.settings = [size, dim], ConfigDict({"scale": SCALE})  # neither hashes
        self.embed = nnx.Embed(size, dim, rngs=rngs)
        self.layers = nnx.List([nnx.Linear(dim, dim, rngs=rngs) for _ in range(2)])
        self.layers[1].kernel = self.layers[0].kernel
        self.gain = nnx.Param(jnp.ones(dim), axes=("embed",), power=2)
        self.norm, self.dropout = nnx.BatchNorm(dim, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
        self.calls = nnx.Variable(jnp.zeros(()))
        self.extra_head = nnx.Linear(dim, 3, rngs=rngs)

    def __call__(self, ids, keys):
        TRACES.append(ids.shape)
        self.calls[...] += 1
        x = self.embed(ids)
        for layer in self.layers:
            x = jnp.tanh(layer(x.cumsum(1)))
        return self.dropout(self.norm(x)) * self.gain[...] ** self.gain.power * self.settings.scale

    def logits(self, states):
        return self.embed.attend(states)

class Custom(jaxpt.Gpt):
    def build(self, rngs):
        return Network(self.tokenizer.vocab_size, self.config.model.dim, rngs)
"""
FROZEN = "encoder.frozen=true", "head.kind=linear"


@pytest.fixture(autouse=True)
def stores(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXPT_CACHE_DIR", str(tmp_path / "cache"))
    return lambda: len(list((tmp_path / "cache").glob("features-*")))


@pytest.fixture
def pairs(tmp_path):
    return f"data.train={write_pairs(tmp_path / 'pairs.jsonl')}"


@pytest.fixture(scope="module")
def gpt():
    return encoders.gpt().method


@pytest.fixture(scope="module")
def code():
    """Under this name it is also the module that a task imports from its assets."""
    return import_source(SOURCE.encode(), CODE_FILE)


def model_of(kind, gpt, **keys):
    method = kind(gpt.config.replace(keys), gpt.assets)
    return method.as_model(method.build(nnx.Rngs(1)))


def task_over(encoder, *keys):
    """The task, and its network with the encoder's weights."""
    task, _ = built("classify", [encoder], *keys, with_network=False)
    network = task.build(nnx.Rngs(0))
    weights = weights_of(network) | task.first_weights(Pretrained((encoder,)))
    return task, AbstractModel(task.build).merge(weights)


def values(module):
    arrays = weights_of(module)
    return {name: np.array(array) for name, array in arrays.items() if not name.endswith(".key")}


@pytest.mark.parametrize("frozen", [True, False])
def test_only_a_fine_tuned_encoder_is_in_training_mode_and_changes(code, gpt, pairs, frozen):
    keys = f"encoder.frozen={frozen}", "head.kind=linear", "head.dropout=0"
    task, network = task_over(model_of(code.Custom, gpt), pairs, *keys)
    batch, before = task.dataset().batch(0, range(4)), values(network.encoder)

    @nnx.jit
    def two_losses(network):
        context = Context(jax.random.split(jax.random.key(0), 4), {})
        return [task.loss(network, batch, context)["label"].total for _ in range(2)]

    network.train()
    first, second = two_losses(network)
    changed = {n for n, x in values(network.encoder).items() if not np.array_equal(x, before[n])}
    assert (first == second) == frozen
    assert changed == (
        set() if frozen else {"calls", "dropout.rngs.count", "norm.mean", "norm.var"}
    )
    assert network.encoder.layers[0].kernel is network.encoder.layers[1].kernel
    assert isinstance(gain := network.encoder.gain, Frozen) == frozen
    assert (gain.axes, gain.power) == (("embed",), 2)


def test_a_store_serves_the_same_network_and_no_other(code, gpt, pairs, stores, monkeypatch):
    def states(kind, **keys):
        task, network = task_over(model_of(kind, gpt, **keys), pairs, *FROZEN)
        task.precompute(weights_of(network))
        return task.dataset().batch(0, range(4))["inputs"]["fixed.pooled"].copy()

    first = states(code.Custom)
    moved = import_source(SOURCE.encode(), "elsewhere/custom.py")
    states(moved.Custom, **{"data.train": "moved.txt", "log.every_steps": 7})
    assert stores() == 1
    monkeypatch.setattr(code, "SCALE", 2.0)  # as if a module that it imports had changed
    np.testing.assert_allclose(states(code.Custom), 2 * first, rtol=1e-5)


def test_a_class_in_a_notebook_has_a_store_for_each_definition(gpt, pairs, stores):
    for _ in range(2):
        exec(SOURCE, notebook := {"__name__": "__main__"})
        for _ in range(2):
            task, network = task_over(model_of(notebook["Custom"], gpt), pairs, *FROZEN)
            task.precompute(weights_of(network))
    assert stores() == 2


def test_validation_sees_a_changed_weight_of_a_cached_encoder(code, gpt, pairs, stores):
    task, network = task_over(model_of(code.Custom, gpt), pairs, *FROZEN)
    before = task.score(network)
    network.encoder.norm.mean[...] += 5
    after = task.score(network)
    assert stores() == 2
    assert after["loss"] != pytest.approx(before["loss"])
    assert after == pytest.approx(task.publish(network).measure(task.validation_records))


@pytest.mark.parametrize("head", ["linear", "deep"])
@pytest.mark.parametrize("is_stack", [False, True])
def test_an_encoder_is_traced_once_for_its_sizes(code, gpt, pairs, head, is_stack):
    members = (model_of(code.Custom, gpt), *[encoders.vectors()] * is_stack)
    code.TRACES.clear()
    task, _ = built("classify", members, pairs, f"head.kind={head}", with_network=False)
    for method in (task.with_keys({"precision": "bfloat16"}), task):
        AbstractModel(method.build)
    task.first_weights(Pretrained(members))
    assert len(code.TRACES) == 1


@pytest.mark.full
@pytest.mark.parametrize("keys", [FROZEN, ("encoder.frozen=false",), ("encoder.pretrained=false",)])
def test_a_whole_run_resumes_reopens_and_starts_another(gpt, pairs, tmp_path, keys):
    code = import_source(SOURCE.encode(), file := str(tmp_path / "custom.py"))
    start = model_of(code.Custom, gpt, method=f"{file}:Custom")
    start.save(tmp_path / "start")
    usual = [pairs, "train.steps=4", "train.batch_size=4", "log.tensorboard=false", "head.dim=8"]

    def train(name, init, *keys):
        config = jaxpt.load_config("classify", [f"init={tmp_path / init}", *usual, *keys])
        return jaxpt.train(config, tmp_path / name, trust_code=True)

    model = train("run", "start", *keys)
    before, after = values(start.module), values(model.module.encoder)
    is_same = all(np.array_equal(before[name], after[name]) for name in before)
    assert is_same == (keys == FROZEN)
    is_near = np.allclose(before["embed.embedding"], after["embed.embedding"], atol=0.01)
    assert is_near == ("encoder.pretrained=false" not in keys)
    with runs.signal_after(2), pytest.raises(jaxpt.Interrupted):
        train("resumed", "start", *keys)
    np.testing.assert_equal(values(train("resumed", "start", *keys).module), values(model.module))

    shutil.rmtree(tmp_path / "start")
    texts = [("ada bo", "who"), ("cy", "who")]
    assert jaxpt.load(tmp_path / "run", trust_code=True).predict(texts) == model.predict(texts)
    second = train("second", "run", "encoder.frozen=true")
    np.testing.assert_equal(values(second.module.encoder), after)
