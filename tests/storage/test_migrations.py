"""Runs that released commits trained for two steps, with what those computed from them."""

import json

import numpy as np
import pytest

import jaxpt
from jaxpt.presets import checked
from jaxpt.storage.migrations import migrate_sweep
from jaxpt.storage.run_folder import RunFolder
from jaxpt.training.resuming import with_its_split
from tests import runs

ENCODERS = ("gpt2", "bert", "elmo", "flair", "cove", "transformer", "fasttext", "bytes")
COMMITS = {
    **dict.fromkeys(["cbow", "glove", "gpt2", "bert", "classify"], "4fa89fd"),
    **dict.fromkeys(["fasttext", "elmo", "flair", "transformer", "cove", "tag", "span"], "e4e7f75"),
    "bytes": "c0d0800",
    **{f"over-{encoder}": "c0d0800" for encoder in ENCODERS},
}


@pytest.fixture
def expected(unpack, name):
    return json.loads((unpack(COMMITS[name]) / "expected.json").read_text())[name]


@pytest.mark.parametrize("name", COMMITS)
def test_opens_with_the_same_features(expected, name):
    model = jaxpt.load(name, trust_code="bytes" in name)
    if "probabilities" in expected:
        [found] = model.predict(["mr ada went in zed"])
        assert found["probabilities"] == pytest.approx(expected["probabilities"], abs=1e-5)
    [layers] = model.embed([expected.get("words", ["the", "nab", "will"])])
    np.testing.assert_allclose(layers[-1].ravel(), expected["top_layer"], atol=1e-4)


@pytest.mark.parametrize("name", COMMITS)
def test_resumes_with_the_same_losses(expected, name):
    config, *keys = expected["command"].split()
    jaxpt.train(jaxpt.load_config(config, [*keys, "train.steps=4"]), name, trust_code=True)
    losses = [loss for _, loss in runs.losses_of(name)]
    np.testing.assert_allclose(losses, expected["losses_to_step_4"], rtol=1e-4)
    assert RunFolder(name).info()["format_version"] == 2
    jaxpt.load(name, trust_code=True)


@pytest.mark.parametrize(
    ("name", "key"), [("gpt2", "model.window=4"), ("classify", "encoder.both_orders=true")]
)
def test_a_key_that_is_newer_than_the_run_cannot_change_it(expected, name, key):
    config, *keys = expected["command"].split()
    with pytest.raises(jaxpt.UserError, match=key.split("=")[0]):
        runs.train(config, name, *keys, key)


@pytest.mark.parametrize("name", ["over-gpt2", "over-bytes"])
def test_a_tasks_old_descriptions_of_its_encoder_are_not_passed_on(expected, name):
    old = {"gpt.json", "stack.json", "0.outside.json", "0.outside-encoder.py"}
    assert old & RunFolder(name).info()["assets"].keys()
    assert not old & RunFolder(name).assets().keys()


@pytest.mark.parametrize("name", ["classify"])
def test_what_began_without_packing_goes_on_without(expected, name):
    """A table takes its new runs' values from its old runs, and a sweep from its record."""
    config, *keys = expected["command"].split()
    run, requested = RunFolder(name), jaxpt.load_config(config, keys)
    assert run.config().data.pack is False
    assert with_its_split(run, checked(requested), requested).data.pack is False
    record = migrate_sweep({"shared": {"method": name}, "keys": ["seed"]})
    assert record["shared"]["data.pack"] is False
