"""The optax chain and the learning-rate schedule that a config asks for."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
import optax

from jaxpt.config import Config, Optimizer

Hyperparameters = Mapping[str, Any]  # floats, or their traced values

_TRACED = ("momentum", "b1", "b2", "eps", "weight_decay", "clip_norm")


def hyperparameters(config: Optimizer) -> dict[str, float]:
    """The keys that reach a compiled step as arguments, so that a sweep over them compiles once."""
    return {name: float(config[name]) for name in _TRACED if config[name] is not None}


def make_optimizer(
    config: Optimizer,
    learning_rate: Any,
    values: Hyperparameters | None = None,
    factors: Hyperparameters | None = None,
) -> optax.GradientTransformation:
    """Clipping, the update rule, weight decay and the learning rate, in that order.

    `factors` multiply the learning rate of the weights whose names start with their keys. The
    names of the chain's links are part of the checkpoint format.
    """
    values, links = values or hyperparameters(config), {}
    if config.clip_norm is not None:
        links["clip"] = optax.clip_by_global_norm(values["clip_norm"])
    links["rule"] = _RULES[config.name](config, values)
    if config.name == "adamw":
        links["decay"] = optax.add_decayed_weights(
            values["weight_decay"],
            mask=lambda weights: {
                name: not set(name.split(".")) & set(config.no_decay) for name in weights
            },
        )
    if factors:
        links["factors"] = _scaled_by_name(factors)
    links["rate"] = optax.scale(-learning_rate)
    return optax.named_chain(*links.items())


def _scaled_by_name(factors: Hyperparameters) -> optax.GradientTransformation:
    def factor(name: str) -> Any:
        return next((value for start, value in factors.items() if name.startswith(start)), 1)

    return optax.stateless(lambda updates, _: {n: factor(n) * x for n, x in updates.items()})


def _sgd(config: Optimizer, values: Hyperparameters) -> optax.GradientTransformation:
    return optax.trace(values["momentum"]) if config.momentum else optax.identity()


def _adagrad(config: Optimizer, values: Hyperparameters) -> optax.GradientTransformation:
    return optax.scale_by_rss(config.initial_accumulator, values["eps"])


def _adam(config: Optimizer, values: Hyperparameters) -> optax.GradientTransformation:
    b1, b2, eps = values["b1"], values["b2"], values["eps"]
    if config.bias_correction:
        return optax.scale_by_adam(b1, b2, eps)

    def update(gradient: Any, state: Any, weights: Any = None) -> tuple[Any, Any]:
        mu = optax.tree.update_moment(gradient, state.mu, b1, 1)
        nu = optax.tree.update_moment(gradient, state.nu, b2, 2)
        direction = jax.tree.map(lambda first, second: first / (second**0.5 + eps), mu, nu)
        return direction, optax.ScaleByAdamState(state.count + 1, mu, nu)

    return optax.GradientTransformation(optax.scale_by_adam().init, update)


_RULES = {"sgd": _sgd, "adagrad": _adagrad, "adam": _adam, "adamw": _adam}

# The fraction of the decay that remains, given how much of the time after warm-up has passed.
_DECAYS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "constant": np.ones_like,
    "linear": lambda passed: 1 - passed,
    "cosine": lambda passed: (1 + np.cos(np.pi * passed)) / 2,
}


def learning_rates(config: Config, steps: np.ndarray, total_steps: int) -> np.ndarray:
    """The learning rate of each step, counted from 0. The host computes it, so none is compiled."""
    schedule = config.schedule
    warmup = round(schedule.warmup * total_steps if schedule.warmup < 1 else schedule.warmup)
    if schedule.name == "inverse_sqrt":
        fraction = np.sqrt(max(warmup, 1) / (steps + 1))
    else:
        # A decay that is measured from step 0 makes the learning rate drop after the warm-up.
        decay, from_start, _ = schedule.name.partition("_from_start")
        start = 0 if from_start else warmup
        length = max(schedule.decay_end * total_steps - start, 1)
        remaining = _DECAYS[decay](np.minimum((steps - start) / length, 1))
        fraction = schedule.final_share + (1 - schedule.final_share) * remaining
    fraction = np.where(steps < warmup, (steps + 1) / max(warmup, 1), fraction)
    return (config.optimizer.learning_rate * fraction).astype(np.float32)
