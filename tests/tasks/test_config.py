import pytest

import jaxpt
from jaxpt.tasks.config import FROZEN, fill_in_recipe, lengthen_if_short
from tests.berts import random_bert


@pytest.fixture(scope="module")
def filled():
    featurizer = random_bert().featurizer()

    def fill(*overrides):
        config = jaxpt.load_config("classify", overrides)
        fill_in_recipe(config, featurizer, "classify", FROZEN)
        return config

    return fill


def test_the_recipe_fills_only_what_is_unset(filled):
    config = filled("optimizer.learning_rate=0.5", "train.steps=7")
    assert (config.optimizer.learning_rate, config.train.steps) == (0.5, 7)
    assert (config.encoder.frozen, config.head.kind) == (False, "linear")
    assert (config.schedule.name, config.train.epochs) == ("linear_from_start", None)


def test_freezing_replaces_the_recipe_for_fine_tuning(filled):
    config = filled("encoder.frozen=true")
    assert (config.head.kind, config.schedule.name) == ("deep", "linear")
    assert config.encoder.max_length == 16


def test_the_length_cannot_exceed_the_encoders(filled):
    with pytest.raises(jaxpt.UserError, match=r"encoder\.max_length must be at most 16"):
        filled("encoder.max_length=17")


@pytest.mark.parametrize(("examples", "epochs"), [(3668, 3), (320, 20), (10, 50)])
def test_small_sets_get_more_epochs(filled, examples, epochs):
    config = filled()
    lengthen_if_short(config, examples)
    assert config.train.epochs == epochs
