import subprocess
import sys

import pytest

import jaxpt
from jaxpt.tasks.configs import ClassifyConfig
from tests.berts import random_bert


@pytest.fixture(scope="module")
def filled():
    bert, _ = random_bert().as_encoder()

    def fill(*overrides):
        config = ClassifyConfig.of(jaxpt.load_config("classify", overrides))
        return config.with_recipe(bert.task_recipe("classify"), bert.max_positions)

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
    assert filled().with_enough_epochs(examples).train.epochs == epochs


def test_a_mistake_in_a_custom_encoders_recipe_is_refused():
    with pytest.raises(jaxpt.UserError, match=r"head\.kind.*'crf'"):
        ClassifyConfig().with_recipe({"head.kind": "crf"}, None)


def test_a_mistyped_set_is_refused_before_jax_is_imported(tmp_path):
    arguments = ["train", "classify", "--workdir", str(tmp_path), "data.set=mrcp"]
    program = f"import sys, jaxpt.cli; jaxpt.cli.main({arguments}); print('jax' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "Did you mean 'mrpc'" in done.stderr
    assert done.stdout == "False\n"
