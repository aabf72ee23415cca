"""The optax chain and the learning-rate schedule that a config asks for."""

from jaxpt.optimizers.chain import hyperparameters, make_optimizer
from jaxpt.optimizers.schedules import learning_rates

__all__ = ["hyperparameters", "learning_rates", "make_optimizer"]
