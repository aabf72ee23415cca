"""Runs that commit 4fa89fd trained for two steps, with what it computed from them."""

import json
import pathlib
import subprocess

import numpy as np
import pytest

import jaxpt
from tests import runs

RUNS = ["cbow", "glove", "gpt2", "bert", "classify"]


@pytest.fixture
def expected(tmp_path, monkeypatch):
    archive = pathlib.Path(__file__).with_name("format_1.tar.gz")
    subprocess.run(["tar", "-xzf", archive, "--no-same-owner"], cwd=tmp_path, check=True)
    monkeypatch.chdir(tmp_path)
    return json.loads((tmp_path / "expected.json").read_text())


@pytest.mark.parametrize("name", RUNS)
def test_opens_with_the_same_features(expected, name):
    [layers] = jaxpt.load(name).embed([["the", "nab", "will"]])
    np.testing.assert_allclose(layers[-1].ravel(), expected[name]["top_layer"], atol=1e-4)


@pytest.mark.full
@pytest.mark.parametrize("name", RUNS)
def test_resumes_with_the_same_losses(expected, name):
    config, *keys = expected[name]["command"].split()
    runs.train(config, name, *keys, "train.steps=4")
    losses = [loss for _, loss in runs.losses_of(name)]
    np.testing.assert_allclose(losses, expected[name]["losses_to_step_4"], rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "key"), [("gpt2", "model.window=4"), ("classify", "encoder.both_orders=true")]
)
def test_a_key_that_is_newer_than_the_run_cannot_change_it(expected, name, key):
    config, *keys = expected[name]["command"].split()
    with pytest.raises(jaxpt.UserError, match=key.split("=")[0]):
        runs.train(config, name, *keys, key)
