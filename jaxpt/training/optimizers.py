"""The optax chain that a config asks for. Its numbers are arguments, so they may be traced."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
import optax
from ml_collections import ConfigDict

_NUMBERS = ("momentum", "b1", "b2", "eps", "weight_decay", "clip_norm")

_Rule = Callable[[ConfigDict, Mapping[str, Any]], optax.GradientTransformation]


def _sgd(settings: ConfigDict, numbers: Mapping[str, Any]) -> optax.GradientTransformation:
    return optax.trace(numbers["momentum"]) if settings.momentum else optax.identity()


def _adagrad(settings: ConfigDict, numbers: Mapping[str, Any]) -> optax.GradientTransformation:
    return optax.scale_by_rss(settings.initial_accumulator, numbers["eps"])


def _adam(settings: ConfigDict, numbers: Mapping[str, Any]) -> optax.GradientTransformation:
    b1, b2, eps = numbers["b1"], numbers["b2"], numbers["eps"]
    if settings.bias_correction:
        return optax.scale_by_adam(b1, b2, eps)

    def update(gradient: Any, state: Any, weights: Any = None) -> tuple[Any, Any]:
        mu = optax.tree.update_moment(gradient, state.mu, b1, 1)
        nu = optax.tree.update_moment(gradient, state.nu, b2, 2)
        direction = jax.tree.map(lambda first, second: first / (second**0.5 + eps), mu, nu)
        return direction, optax.ScaleByAdamState(state.count + 1, mu, nu)

    return optax.GradientTransformation(optax.scale_by_adam().init, update)


OPTIMIZERS: dict[str, _Rule] = {"sgd": _sgd, "adagrad": _adagrad, "adam": _adam, "adamw": _adam}


def optimizer_numbers(settings: ConfigDict) -> dict[str, float]:
    return {name: float(settings[name]) for name in _NUMBERS if settings[name] is not None}


def make_optimizer(
    settings: ConfigDict, numbers: Mapping[str, Any], rate: Any
) -> optax.GradientTransformation:
    """The links' names are part of the checkpoint format."""
    links = {}
    if settings.clip_norm is not None:
        links["clip"] = optax.clip_by_global_norm(numbers["clip_norm"])
    links["rule"] = OPTIMIZERS[settings.name](settings, numbers)
    if settings.name == "adamw":
        links["decay"] = optax.add_decayed_weights(
            numbers["weight_decay"],
            mask=lambda weights: {
                name: not set(name.split(".")) & set(settings.no_decay) for name in weights
            },
        )
    links["rate"] = optax.scale(-rate)
    return optax.named_chain(*links.items())


# The share of the fall that remains, given how much of the time after warm-up has passed.
_DECAYS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "constant": np.ones_like,
    "linear": lambda passed: 1 - passed,
    "cosine": lambda passed: (1 + np.cos(np.pi * passed)) / 2,
}
SCHEDULES = (*_DECAYS, "linear_from_start", "inverse_sqrt")


def learning_rates(config: ConfigDict, steps: np.ndarray, total_steps: int) -> np.ndarray:
    """The rate of each step, counted from 0."""
    schedule = config.schedule
    warmup = round(schedule.warmup * total_steps if schedule.warmup < 1 else schedule.warmup)
    if schedule.name == "inverse_sqrt":
        share = np.sqrt(max(warmup, 1) / (steps + 1))
    else:
        # A fall that is measured from step 0 makes the rate drop where the warm-up ends.
        decay, from_start, _ = schedule.name.partition("_from_start")
        start = 0 if from_start else warmup
        length = max(schedule.get("decay_end", 1) * total_steps - start, 1)
        remaining = _DECAYS[decay](np.minimum((steps - start) / length, 1))
        share = schedule.final_share + (1 - schedule.final_share) * remaining
    share = np.where(steps < warmup, (steps + 1) / max(warmup, 1), share)
    return (config.optimizer.learning_rate * share).astype(np.float32)
