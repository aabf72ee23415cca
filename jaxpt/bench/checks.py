"""The checks. Each takes a method's name and settings, and returns `passed` with its evidence."""

import itertools
import math
import tempfile
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from jaxpt.bench.formulas import LOSSES
from jaxpt.bench.trainer import Trainer, config_for
from jaxpt.bench.workloads import WORKLOADS, Settings
from jaxpt.config import flatten
from jaxpt.training.train import train

Result = dict[str, Any]
Arrays = Mapping[str, np.ndarray]

# Relative errors allowed in the loss and in each weight's gradient.
_FLOAT32_TOLERANCES, _ROUNDED_LOSS_TOLERANCE = (2e-5, 1e-3), 5e-3
_LEARNING_STEPS, _SPARSE_LEARNING_STEPS, _MIN_FALL = 30, 300, 0.02
# A GPU adds in no fixed order. A lost optimizer state or a wrong batch costs far more.
_GPU_RESUMING_TOLERANCE = 0.05
_LARGE_STEP = 2.0**10  # so that rounding the weights does not blur the gradient read from them


class Skipped(Exception):
    """A check that cannot run here. The message says why."""


def gradients(method: str, settings: Settings) -> Result:
    """The training step's loss and gradients equal those of the plain formula."""
    trainer = Trainer(method, _as_plain_descent(method, settings))
    weights, names = _randomise(trainer, settings), trainer.trained_names()

    def plain(trained: Arrays, others: Arrays, batch: Any) -> jax.Array:
        return LOSSES[method]({**others, **trained}, batch, settings)

    arguments = {name: weights[name] for name in names}, weights, trainer.first_batch()
    # It runs once, so optimising a CPU's machine code would cost more than it saves.
    options = {"xla_backend_optimization_level": 0} if jax.default_backend() == "cpu" else None
    with jax.default_matmul_precision("highest"):
        program = jax.jit(jax.value_and_grad(plain), compiler_options=options)
        expected = jax.device_get(program(*arguments))
    return _compare(method, _loss_and_gradients(trainer), expected, trainer.precision)


def bfloat16(method: str, settings: Settings) -> Result:
    """The same with the rounded products that a CPU takes for wide models."""
    if jax.default_backend() != "cpu":
        raise Skipped("on an accelerator, the other checks are in bfloat16")
    return gradients(method, settings | {"precision": "bfloat16"})


def learning(method: str, settings: Settings) -> Result:
    """A few steps lower the loss of the first batch."""
    trainer = Trainer(method, _without_dropout(method, settings))  # so one program serves twice
    before = trainer.loss(0)
    for step in range(1, 1 + (_SPARSE_LEARNING_STEPS if trainer.is_sparse else _LEARNING_STEPS)):
        trainer.loss(step, WORKLOADS[method].learning_rate)
    after = trainer.loss(0)
    return {"passed": after < (1 - _MIN_FALL) * before, "loss_before": before, "loss_after": after}


def resuming(method: str, settings: Settings) -> Result:
    """A run that stops halfway and resumes ends with the weights of one that never stopped."""
    settings = settings | _where_present(
        method,
        {"schedule.name": "constant", "schedule.warmup": 0, "data.valid_share": 0}
        | {"optimizer.learning_rate": WORKLOADS[method].learning_rate, "model.dropout": 0.1}
        | {"checkpoint.every_steps": 4, "log.tensorboard": False},
    )

    def weights_after(steps: int, workdir: str) -> np.ndarray:
        weights = train(config_for(method, settings | {"train.steps": steps}), workdir).weights()
        return np.concatenate([np.ravel(weights[name]) for name in sorted(weights)])

    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
        halfway, resumed = weights_after(4, first), weights_after(8, first)
        unbroken = weights_after(8, second)
    error = float(np.linalg.norm(resumed - unbroken) / np.linalg.norm(unbroken - halfway))
    tolerance = _GPU_RESUMING_TOLERANCE if jax.default_backend() == "gpu" else 0.0
    return {"passed": error <= tolerance, "error": error, "tolerance": tolerance}


def sharding(method: str, settings: Settings) -> Result:
    """With the weights sharded over all devices, a step's loss and gradients are one device's."""
    if (devices := jax.device_count()) == 1:
        raise Skipped("there is one device")
    settings = _as_plain_descent(method, settings)
    settings |= _where_present(method, {"model.row_multiple": devices})
    mesh = {"data": 1, "fsdp": -1, "model": math.gcd(settings.get("model.heads", 1), devices)}
    sharded = Trainer(method, settings | {f"mesh.{axis}": size for axis, size in mesh.items()})
    single = Trainer(method, settings, devices=jax.devices()[:1])
    sharded.set_weights(_randomise(single, settings))
    result = _compare(
        method, _loss_and_gradients(sharded), _loss_and_gradients(single), single.precision
    )
    return result | {"mesh": dict(sharded.mesh.shape)}


def attention_dropout(method: str, settings: Settings) -> Result:
    """With one batch, fixed weights and no other dropout, each step has a loss of its own."""
    settings = settings | {"model.dropout": 0.0, "model.attention_dropout": 0.5, "model.layers": 1}
    trainer = Trainer(method, settings, one_batch=True)
    _randomise(trainer, settings)
    *losses, first_again = (trainer.loss(step) for step in (0, 1, 2, 0))
    change = min(abs(one - other) for one, other in itertools.combinations(losses, 2))
    noise = abs(first_again - losses[0])
    return {
        "passed": change > 10 * noise,
        "change_between_steps": change,
        "change_on_repeat": noise,
    }


CHECKS: dict[str, Callable[[str, Settings], Result]] = {
    "gradients": gradients,
    "bfloat16": bfloat16,
    "learning": learning,
    "resuming": resuming,
    "sharding": sharding,
    "attention-dropout": attention_dropout,
}


def _where_present(method: str, settings: Settings) -> Settings:
    known = flatten(config_for(method, {}))
    return {key: value for key, value in settings.items() if key in known}


def _without_dropout(method: str, settings: Settings) -> Settings:
    return settings | _where_present(method, {"model.dropout": 0, "model.attention_dropout": 0})


def _as_plain_descent(method: str, settings: Settings) -> Settings:
    """Settings under which the first step moves the weights by a fixed multiple of the gradient.

    Adam does so with a huge epsilon. Word embeddings take AdaGrad with huge accumulators, because
    their SGD shortens the step of a row that is used often.
    """
    plain: Settings = {"optimizer.eps": _LARGE_STEP**2, "optimizer.weight_decay": 0}
    plain |= {"optimizer.clip_norm": 1e30, "optimizer.initial_accumulator": _LARGE_STEP**4}
    plain |= {"train.ngram_updates": "exact"}  # fastText's default is an approximation
    # A CPU might choose bfloat16, whose tolerance would hide small faults.
    exact = {"precision": "float32"} if jax.default_backend() == "cpu" else {}
    return (
        {"optimizer.name": "adagrad", **exact}
        | _without_dropout(method, settings)
        | _where_present(method, plain)
    )


def _randomise(trainer: Trainer, settings: Settings) -> dict[str, np.ndarray]:
    """Adds noise to the weights. Zero biases and nearly uniform attention would hide mistakes."""
    random, weights = np.random.default_rng(0), trainer.weights()
    for value in weights.values():
        noise = random.normal(0, settings["model.dim"] ** -0.5, value.shape)
        value += noise * (value != 1) if trainer.is_sparse else noise  # GloVe has columns of ones
    trainer.set_weights(weights)
    return weights


def _loss_and_gradients(trainer: Trainer) -> tuple[float, Arrays]:
    """Read from a real step under `_as_plain_descent`, so that no part of the step is bypassed."""
    before = trainer.weights()
    loss, after = trainer.loss(0, _LARGE_STEP**3), trainer.weights()
    return loss, {n: (before[n] - after[n]) / _LARGE_STEP for n in trainer.trained_names()}


def _compare(
    method: str, found: tuple[Any, Arrays], expected: tuple[Any, Arrays], precision: str
) -> Result:
    loss_tolerance, tolerance = _FLOAT32_TOLERANCES
    if precision != "float32" or jax.default_backend() != "cpu":  # accelerators round float32 too
        loss_tolerance, tolerance = _ROUNDED_LOSS_TOLERANCE, WORKLOADS[method].rounded_tolerance
    norms = {name: np.linalg.norm(gradient) for name, gradient in expected[1].items()}
    floor = max(norms.values()) / 100  # some gradients, such as a key bias's, are zero in theory
    errors = {
        name: float(np.linalg.norm(found[1][name] - expected[1][name]) / max(norm, floor))
        for name, norm in norms.items()
    }
    worst = list(errors)[np.argmax(list(errors.values()))]  # unlike `max`, it finds a NaN
    loss_error = float(abs(found[0] / expected[0] - 1))
    return {
        "passed": loss_error <= loss_tolerance and errors[worst] <= tolerance,
        "loss_error": loss_error,
        "loss_tolerance": loss_tolerance,
        "gradient_error": errors[worst],
        "gradient_tolerance": tolerance,
        "worst_weight": worst,
        "precision": precision,
    }
