import numpy as np
import pytest

import jaxpt
from jaxpt.training.update import GradientUpdate
from tests import runs
from tests.runs import TOY, train

ANNEALING = (
    "schedule.plateau_factor=0.5",
    "schedule.plateau_patience=1",
    "eval.every_steps=1",
    "train.steps=9",
    "checkpoint.every_steps=9",
)


def test_the_rate_falls_on_plateaus_and_resumes(tmp_path, monkeypatch):
    losses = iter([5, 4, 4, 6, 7, 3, 3, 3, 3])
    monkeypatch.setattr(
        GradientUpdate, "validate", lambda *_: {"error": jaxpt.Term(next(losses), 1)}
    )
    train(TOY, tmp_path, *ANNEALING, "train.steps=3")  # ends within a plateau
    train(TOY, tmp_path, *ANNEALING)
    rates = [line["learning_rate"] for line in runs.log_of(tmp_path) if "loss" in line]
    np.testing.assert_allclose(rates, [0.1] * 4 + [0.05] * 4 + [0.025])


def test_the_model_is_the_mean_of_the_last_checkpoints(tmp_path):
    settings = ("checkpoint.every_steps=5", "checkpoint.keep=4", "checkpoint.average=3")
    trained = train(TOY, tmp_path, *settings)
    alone = [jaxpt.load(tmp_path / "checkpoints" / s, trust_code=True) for s in ("10", "15", "20")]
    kernels = [model.weights()["kernel"] for model in alone]
    assert np.abs(kernels[0] - kernels[2]).max() > 0.1
    for model in (trained, jaxpt.load(tmp_path, trust_code=True)):
        np.testing.assert_allclose(model.weights()["kernel"], np.mean(kernels, 0), rtol=1e-5)


def test_averaging_needs_its_checkpoints(tmp_path):
    with pytest.raises(jaxpt.UserError, match=r"checkpoint\.keep is 3"):
        train(TOY, tmp_path, "checkpoint.average=5")
