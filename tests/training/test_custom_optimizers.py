"""`Method.optimizer` with any optax transformation, against a plain optax loop."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxpt
from tests import runs

STEPS, PEAK = 6, 0.1
FIRST = {"kernel": np.float32([[1, 2], [3, -1], [0.5, 2]]), "bias": np.float32([1, -1])}


def batch_at(step):
    return {"x": np.float32(np.random.default_rng(step).normal(size=(4, 3)))}


def loss_of(weights, batch):
    return jnp.square(batch["x"] @ weights["kernel"] + weights["bias"]).sum()


class Points(jaxpt.Dataset):
    examples = 4

    def batch(self, step, rows):
        return batch_at(step)


class Line(jaxpt.Method):
    def dataset(self):
        return Points(self.config)

    def build(self, rngs):
        return nnx.Dict({name: nnx.Param(jnp.asarray(value)) for name, value in FIRST.items()})

    def loss(self, model, batch, context):
        return {"error": jaxpt.Term(loss_of({n: model[n][...] for n in FIRST}, batch), 4)}

    def optimizer(self, learning_rate):
        return OPTIMIZERS[self.config.optimizer.kind](learning_rate)


def grouped(learning_rate):
    rules = {"matrix": optax.contrib.muon(learning_rate), "other": optax.lion(learning_rate)}
    return optax.partition(rules, {"kernel": "matrix", "bias": "other"})


OPTIMIZERS = {
    "grouped": grouped,
    "injected": lambda rate: optax.inject_hyperparams(optax.adam)(learning_rate=rate),
    "factored": lambda rate: optax.adafactor(rate, min_dim_size_to_factor=2),
    "noisy": lambda rate: optax.noisy_sgd(rate, key=0),
    "plateau": lambda rate: optax.chain(optax.sgd(rate), optax.contrib.reduce_on_plateau()),
    "line search": lambda rate: optax.lbfgs(),
}


def config_of(kind):
    config = jaxpt.base_config(Line)
    config.train.update(batch_size=4, steps=STEPS)
    config.optimizer.update(kind=kind, learning_rate=PEAK)
    config.schedule.name = "linear"
    config.log.update(every_steps=1, tensorboard=False)
    config.checkpoint.every_steps = STEPS
    return config


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_it_follows_the_schedule_and_resumes_exactly(tmp_path, kind):
    model = jaxpt.train(config_of(kind), tmp_path / "whole")
    optimizer = OPTIMIZERS[kind](optax.linear_schedule(PEAK, 0, STEPS))
    optimizer = optax.with_extra_args_support(optimizer)

    @jax.jit
    def step(weights, state, batch):
        def mean(weights):
            return loss_of(weights, batch) / 4

        value, grad = jax.value_and_grad(mean)(weights)
        extra = {"value": value, "grad": grad, "value_fn": mean}
        updates, state = optimizer.update(grad, state, weights, **extra)
        return optax.apply_updates(weights, updates), state

    weights, state = FIRST, optimizer.init(jax.tree.map(jnp.asarray, FIRST))
    for number in range(STEPS):
        weights, state = step(weights, state, batch_at(number))
    for name, expected in weights.items():
        np.testing.assert_allclose(model.weights()[name], expected, rtol=1e-3, atol=1e-4)

    with runs.signal_after(2), pytest.raises(jaxpt.Interrupted):
        jaxpt.train(config_of(kind), tmp_path / "broken")
    resumed = jaxpt.train(config_of(kind), tmp_path / "broken")
    jax.tree.map(np.testing.assert_array_equal, resumed.weights(), model.weights())


def test_what_is_no_transformation_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(OPTIMIZERS, "uncalled", lambda rate: optax.adam)
    with pytest.raises(jaxpt.UserError, match=r"Line\.optimizer must return an optax"):
        jaxpt.train(config_of("uncalled"), tmp_path)


def test_a_transformation_that_changes_the_weights_structure_is_refused(tmp_path, monkeypatch):
    monkeypatch.setitem(OPTIMIZERS, "pair", lambda rate: optax.lookahead(optax.sgd(rate), 2, 0.5))
    with pytest.raises(jaxpt.UserError, match="lookahead needs two sets of weights"):
        jaxpt.train(config_of("pair"), tmp_path)
