"""The optax chain that a config asks for. Its numbers are arguments, so they may be traced."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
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
