"""The checkpoints that outlive `checkpoint.keep`."""

import json

import numpy as np
import pytest

import jaxpt
from jaxpt.training.update import GradientUpdate
from tests import runs
from tests.runs import TOY, saved_steps, train


def kernel_of(path):
    return jaxpt.load(path, trust_code=True).weights()["kernel"]


def results_of(run, name="results.json"):
    return json.loads((run / name).read_text())


@pytest.fixture
def losses(monkeypatch):
    """Sets the validation losses, in their order."""

    def validate_with(*values):
        rest = iter(values)
        monkeypatch.setattr(GradientUpdate, "validate", lambda *_: {"a": jaxpt.Term(next(rest), 1)})

    return validate_with


def test_a_finished_run_that_goes_on_keeps_its_model_and_scores(tmp_path, capsys, losses):
    settings = ("checkpoint.every_steps=2", "checkpoint.keep=1", "schedule.name=linear")
    losses(1, 2, 0.5, 0.4, 0.3)
    train(TOY, tmp_path, *settings, "train.steps=4")
    kernel, results = kernel_of(tmp_path), results_of(tmp_path)
    for steps in (8, 10):
        train(TOY, tmp_path, *settings, f"train.steps={steps}")
    # 0.1 x (1 - 3/4), and then 0.1 x (1 - 4/8).
    assert "the learning rate was 0.025, and is now 0.05" in capsys.readouterr().err
    assert saved_steps(tmp_path) == [2, 4, 8, 10]
    np.testing.assert_array_equal(kernel_of(tmp_path / "checkpoints/4"), kernel)
    assert results_of(tmp_path, "results-4.json") == results


@pytest.mark.full
def test_only_periodic_checkpoints_are_averaged(tmp_path, losses):
    settings = ("checkpoint.every_steps=5", "checkpoint.keep=2", "checkpoint.average=2")
    train(TOY, tmp_path / "plain", *settings)
    settings += ("checkpoint.keep_steps=[3,18]", "eval.every_steps=1")
    losses(*range(40, 0, -1))  # so every step is saved, as the best so far
    with runs.signal_after(17), pytest.raises(jaxpt.Interrupted):
        train(TOY, tmp_path / "busy", *settings)
    train(TOY, tmp_path / "busy", *settings)
    assert saved_steps(tmp_path / "busy") == [3, 15, 18, 19, 20]
    np.testing.assert_array_equal(kernel_of(tmp_path / "busy"), kernel_of(tmp_path / "plain"))


def test_another_best_mode_chooses_among_the_checkpoints_and_keeps_the_old_best(tmp_path, losses):
    settings = ("checkpoint.every_steps=1", "checkpoint.keep=2", "train.steps=7")
    losses(1, 2, 9, 5, 4, 3, 2, 2)
    with runs.signal_after(3), pytest.raises(jaxpt.Interrupted):
        train(TOY, tmp_path, *settings)
    train(TOY, tmp_path, *settings, "checkpoint.best_mode=max")
    assert results_of(tmp_path)["best"] == {"step": 3, "metric": "valid/loss", "value": 9}
    assert saved_steps(tmp_path) == [1, 3, 6, 7]
