"""A run resumes from its stored config, and only what its user sets is compared with that."""

import json

import pytest

import jaxpt
from jaxpt import presets
from tests import runs

PRESET = """
import jaxpt
VARIANTS = {{"small": 0.1, "large": 0.2}}
def get_config(variant):
    config = jaxpt.load_config({toy!r})
    config.model.update(memory=VARIANTS[variant], dropout={dropout})
    config.train.steps = {steps}
    return config
"""


@pytest.fixture
def release(tmp_path, monkeypatch):
    """Installs the preset `toy`, as a release of jaxpt would."""
    file = tmp_path / "toy.py"
    monkeypatch.setattr(presets, "preset_files", lambda: {"toy": file})
    return lambda dropout, steps: file.write_text(
        PRESET.format(toy=runs.TOY, dropout=dropout, steps=steps)
    )


@pytest.fixture(params=[2, 1], ids=["format 2", "format 1"])
def run(request, release, tmp_path):
    """Stopped at step 4 or so of 8, under a preset that has changed since."""
    release(dropout=0.1, steps=8)
    runs.train("toy:small", tmp_path / "whole", "seed=3")
    with runs.signal_after(3), pytest.raises(jaxpt.Interrupted):
        runs.train("toy:small", tmp_path / "run", "seed=3")
    if request.param == 1:
        info = json.loads((tmp_path / "run/run.json").read_text())
        del info["preset"], info["overrides"]
        (tmp_path / "run/run.json").write_text(json.dumps(info | {"format_version": 1}))
    release(dropout=0.3, steps=50)
    return tmp_path / "run"


def test_the_command_that_started_it_resumes_it(run, capsys):
    for _ in range(2):
        model = runs.train("toy:small", run, "seed=3")
        assert "keeps its own settings, which are not the preset's: model.dropout=0.1" in (
            capsys.readouterr().err
        )
    runs.assert_same_run(run, run.with_name("whole"))
    assert (model.config.model.dropout, model.config.train.steps) == (0.1, 8)
    assert model.metrics == jaxpt.load(run, trust_code=True).metrics
    assert model.metrics["loss"] == runs.losses_of(run)[-1][1]


def test_another_experiment_is_refused(run, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import jaxpt\ndef get_config():\n"
        "    config = jaxpt.load_config('toy:small')\n"
        "    config.model.size_weight = 0.5\n"
        "    return config\n"
    )
    assigned = jaxpt.load_config("toy:small", ["seed=3"])
    assigned.optimizer.learning_rate = 0.5
    for config, key in [
        (jaxpt.load_config("toy:small", ["seed=4"]), "seed: 3 there, 4 now"),
        (jaxpt.load_config("toy:small", ["seed=3", "model.dropout=0.3"]), "model.dropout"),
        (jaxpt.load_config("toy:large", ["seed=3"]), "model.memory"),
        (jaxpt.load_config(tmp_path / "mine.py", ["seed=3"]), "model.size_weight"),
        (assigned, "optimizer.learning_rate"),
    ]:
        with pytest.raises(jaxpt.UserError, match=key):
            jaxpt.train(config, run)


@pytest.mark.parametrize("run", [2], indirect=True)
def test_an_override_that_is_left_out_is_missed(run):
    with pytest.raises(jaxpt.UserError, match="seed: 3 there, 0 now"):
        runs.train("toy:small", run)


def test_a_table_cannot_become_plain_text_by_its_name(tmp_path):
    for name in ("a.csv", "b.csv", "a.txt"):
        (tmp_path / name).write_text("text\n" + "some words\n" * 100)
    runs.train(runs.TOY, tmp_path / "run", f"data.train={tmp_path}/a.csv", "train.steps=1")
    with pytest.raises(jaxpt.UserError, match=r"a\.csv is now named a\.txt"):
        runs.train(runs.TOY, tmp_path / "run", f"data.train={tmp_path}/a.txt", "train.steps=1")
    runs.train(runs.TOY, tmp_path / "run", f"data.train={tmp_path}/b.csv", "train.steps=1")
