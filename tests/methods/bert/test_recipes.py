"""The paper's appendix A, and the optimizer of the code that was released with it."""

import jax
import numpy as np
import pytest

import jaxpt
from jaxpt.optimizers import learning_rates, make_optimizer
from jaxpt.registry import config_class
from tests.berts import bert_method


def assert_steps_as_the_original(settings, rate):
    """Adam without bias correction. The smallest gradient shows epsilon, the largest is clipped."""
    weights, gradient = {"kernel": np.float32([1, -2, 3])}, np.float32([2e-5, -1e-3, 2])
    optimizer = make_optimizer(settings, settings.learning_rate)
    step = jax.jit(lambda g: optimizer.update({"kernel": g}, optimizer.init(weights), weights)[0])
    clipped = gradient / np.linalg.norm(gradient)
    direction = 0.1 * clipped / (np.sqrt(0.001 * clipped**2) + 1e-6)
    expected = -rate * (direction + 0.01 * weights["kernel"])
    np.testing.assert_allclose(step(gradient)["kernel"], expected, rtol=1e-4)


@pytest.mark.parametrize("variant", ["base", "large"])
def test_pre_training_has_the_papers_recipe(variant):
    config = jaxpt.load_config(f"bert:{variant}")
    assert (config.train.batch_size, config.train.steps) == (256, 1_000_000)
    assert_steps_as_the_original(config.optimizer, 1e-4)
    rates = learning_rates(config, np.array([4_999, 9_999, 500_000, 900_000]), 1_000_000)
    np.testing.assert_allclose(rates, [5e-5, 1e-4, 5e-5, 1e-5], rtol=1e-5)


@pytest.mark.parametrize(
    ("task", "rate", "batch_size", "epochs"),
    [
        ("classify", 2e-5, 32, 3),
        ("tag", 5e-5, 32, 3),
        ("multiple_choice", 2e-5, 16, 3),
        ("span", 3e-5, 12, 2),  # as the released code is run for SQuAD
    ],
)
def test_fine_tuning_has_the_papers_recipe(task, rate, batch_size, epochs):
    bert = bert_method(layers=12, dim=768, heads=12, mlp_dim=3072, context=512)
    config = config_class(task)().with_recipe(bert.task_recipe(task), bert.max_positions)
    assert (config.train.batch_size, config.train.epochs) == (batch_size, epochs)
    assert_steps_as_the_original(config.optimizer, rate)
