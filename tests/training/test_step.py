import jax
import numpy as np
import pytest

import jaxpt
from jaxpt.registry import method_class
from jaxpt.sharding import AbstractModel, make_mesh
from jaxpt.training.state import StateLayout
from jaxpt.training.update import GradientUpdate
from tests import runs

PLAIN = ("model.dropout=0", "model.memory=0")


def started(*overrides):
    config = jaxpt.load_config(runs.TOY, overrides)
    method, mesh = method_class(config.method)(config, {}), make_mesh()
    update = GradientUpdate(method, method, mesh)
    return (
        method,
        update,
        StateLayout(AbstractModel(method.build), update, mesh).start(config.seed, {}),
    )


def plain_gradient(weights, batch, size_weight=0.01):
    """The toy loss's gradient by hand, as (kernel, bias) in one vector."""
    features = np.concatenate([weights["gain"] * batch["x"], np.ones((8, 50, 1))], -1)
    guess = features @ np.append(weights["kernel"], weights["bias"])
    errors = (guess - batch["y"])[batch["mask"]]
    gradient = 2 * errors @ features[batch["mask"]] / len(errors)
    return gradient + size_weight * 2 * guess[:, 0] @ features[:, 0] / 8


def adam(g, s, t, corrected=True):
    s["m"], s["v"] = 0.9 * s["m"] + 0.1 * g, 0.999 * s["v"] + 0.001 * g**2
    m, v = (s["m"] / (1 - 0.9**t), s["v"] / (1 - 0.999**t)) if corrected else (s["m"], s["v"])
    return m / (np.sqrt(v) + 1e-8)


def momentum(g, s, t):
    s["m"] = 0.5 * s["m"] + g
    return s["m"]


def adagrad(g, s, t):
    s["v"] = s["v"] + g**2
    return g / np.sqrt(0.1 + s["v"])


RULES = {
    "name=sgd": lambda g, s, t: g,
    "name=sgd clip_norm=0.5": lambda g, s, t: g * min(1, 0.5 / np.linalg.norm(g)),
    "name=sgd momentum=0.5": momentum,
    "name=adagrad": adagrad,
    "name=adam": adam,
    "name=adam bias_correction=false": lambda g, s, t: adam(g, s, t, corrected=False),
    # The last weight is the bias, which is not decayed.
    "name=adamw weight_decay=0.3": lambda g, s, t: adam(g, s, t) + 0.3 * s["w"] * [1, 1, 1, 0],
}


@pytest.mark.parametrize("settings", RULES)
def test_optimizers_follow_their_formulas(settings):
    method, update, state = started(*PLAIN, *(f"optimizer.{s}" for s in settings.split()))
    weights, memory = jax.tree.map(np.array, state.weights), {"m": 0, "v": 0}
    for step in range(3):
        memory["w"] = np.append(weights["kernel"], weights["bias"])
        gradient = plain_gradient(weights, method.dataset().batch(step, range(8)))
        moved = memory["w"] - 0.05 * RULES[settings](gradient, memory, step + 1)
        weights |= {"kernel": moved[:3], "bias": moved[3]}
        state, _ = update.advance(state, step, np.float32([0.05]))
    for name in ("kernel", "bias", "gain"):
        np.testing.assert_allclose(state.weights[name], weights[name], atol=1e-4)


def three_steps(*overrides):
    _, update, state = started("optimizer.name=sgd", *overrides)
    for step in range(3):
        state, measures = update.advance(state, step, np.float32([0.05]))
    return jax.device_get((state.weights, measures.terms, update.validate(state.weights)))


def assert_close(one, other):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-6), one, other)


@pytest.mark.parametrize("size", [1, 4, 5])
def test_micro_batches_change_nothing(size):
    """With 4, one micro-batch holds 5 targets and the other 50."""
    whole = three_steps()
    assert whole[0]["seen"] == 24
    assert np.all(whole[0]["previous"] != 0)
    assert_close(three_steps(f"train.micro_batch_size={size}"), whole)


def test_a_sweep_over_scalars_is_one_program():
    def program(*overrides):
        _, update, state = started("optimizer.name=adamw", "optimizer.clip_norm=1", *overrides)
        batch, _ = update.batches.take(0)
        step = jax.jit(update.step.train, static_argnums=0)
        return step.lower(1, state, batch, np.uint32(0), np.float32(1), update.scalars).as_text()

    scalars = ["seed=3", "optimizer.weight_decay=0.2", "optimizer.b2=0.9", "model.size_weight=2"]
    assert program(*scalars, "optimizer.clip_norm=5", "optimizer.learning_rate=1") == program()
    assert program("model.memory=0.5") != program()


def test_shapes_may_change_between_phases(tmp_path):
    runs.train(runs.TOY, tmp_path, "data.longer_from=10")
    losses = dict(runs.losses_of(tmp_path))
    assert losses[20] < losses[1] / 2
