"""An optimizer of one's own: Signum (Bernstein et al., 2018), with decoupled weight decay.

    m = β m + (1 - β) gradient
    weight = weight - learning rate x (sign(m) + λ weight)

jaxpt train examples/sign_momentum.py --workdir runs/sign data.train=plays.txt optimizer.beta=0.95
"""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from ml_collections import ConfigDict

import jaxpt


def get_config() -> ConfigDict:
    config = jaxpt.load_config("gpt2:tiny")
    config.method = SignMomentum
    config.optimizer.learning_rate = 1e-3  # every weight moves by this much at every step
    with config.unlocked():
        config.optimizer.beta = 0.9
    return config


def scale_by_sign_of_momentum(beta: float) -> optax.GradientTransformation:
    def update(gradient: Any, momentum: Any, weights: Any = None) -> tuple[Any, Any]:
        momentum = jax.tree.map(lambda m, g: beta * m + (1 - beta) * g, momentum, gradient)
        return jax.tree.map(jnp.sign, momentum), momentum

    return optax.GradientTransformation(optax.tree.zeros_like, update)


def is_kernel(weights: dict[str, jax.Array]) -> dict[str, bool]:
    """The weights are a flat dictionary, with names such as transformer.blocks.mlp.up.kernel."""
    return {name: name.endswith(".kernel") for name in weights}


class SignMomentum(jaxpt.Gpt):
    def optimizer(self, learning_rate: jax.Array) -> optax.GradientTransformation:
        keys = self.config["optimizer"]
        return optax.chain(
            scale_by_sign_of_momentum(keys.beta),
            optax.add_decayed_weights(keys.weight_decay, mask=is_kernel),
            optax.scale_by_learning_rate(learning_rate),
        )
