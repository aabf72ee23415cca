"""Runs that released commits trained for two steps, with what those computed from them."""

import json

import numpy as np
import pytest

import jaxpt
from tests import runs

COMMITS = {
    **dict.fromkeys(["cbow", "glove", "gpt2", "bert", "classify"], "4fa89fd"),
    **dict.fromkeys(["fasttext", "elmo", "flair", "transformer", "cove", "tag", "span"], "e4e7f75"),
}


@pytest.fixture
def expected(unpack, name):
    return json.loads((unpack(COMMITS[name]) / "expected.json").read_text())[name]


@pytest.mark.parametrize("name", COMMITS)
def test_opens_with_the_same_features(expected, name):
    [layers] = jaxpt.load(name).embed([expected.get("words", ["the", "nab", "will"])])
    np.testing.assert_allclose(layers[-1].ravel(), expected["top_layer"], atol=1e-4)


@pytest.mark.full
@pytest.mark.parametrize("name", COMMITS)
def test_resumes_with_the_same_losses(expected, name):
    config, *keys = expected["command"].split()
    runs.train(config, name, *keys, "train.steps=4")
    losses = [loss for _, loss in runs.losses_of(name)]
    np.testing.assert_allclose(losses, expected["losses_to_step_4"], rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "key"), [("gpt2", "model.window=4"), ("classify", "encoder.both_orders=true")]
)
def test_a_key_that_is_newer_than_the_run_cannot_change_it(expected, name, key):
    config, *keys = expected["command"].split()
    with pytest.raises(jaxpt.UserError, match=key.split("=")[0]):
        runs.train(config, name, *keys, key)
