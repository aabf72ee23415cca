"""What commit 853175d stored: runs of two steps, a token store, a halving, a table and a launch.

`expected.json` has each run's command and features, and the losses of four unbroken steps.
"""

import json

import numpy as np
import pytest

import jaxpt
from jaxpt.data import hub
from jaxpt.storage.run_folder import RunFolder
from jaxpt.training import tracking
from launch import record
from tests import runs, tables
from tests.hubs import stand_in_hub
from tests.sweeps import summary_of

_QUICK = ("skipgram", "modern", "lora")  # `modern` reads the store
_OTHERS = "glove fasttext elmo flair transformer cove bert mixture custom packed tag span"
NAMES = [*_QUICK, *(pytest.param(name, marks=pytest.mark.full) for name in _OTHERS.split())]
HALVING = (
    "sweep word2vec:tiny data.train=corpus.txt data.valid=valid.txt model.dim=2 data.subsample=0 "
    "train.batch_size=64 train.steps=18 log.tensorboard=false --workers 0 --workdir halving "
    "optimizer.learning_rate=0.003,0.01,0.03"
)


@pytest.fixture
def folder(unpack):
    return unpack("853175d")


@pytest.fixture
def expected(folder):
    return json.loads((folder / "expected.json").read_text())


def losses_of(run):
    return [loss for _, loss in runs.losses_of(run)]


@pytest.mark.parametrize("name", NAMES)
def test_a_run_opens_with_the_same_features_and_resumes_to_the_same_losses(expected, name):
    model, stored = jaxpt.load(name, trust_code=name == "custom"), expected[name]
    if "probabilities" in stored:
        [found] = model.predict([" ".join(stored["words"])])
        assert found["probabilities"] == pytest.approx(stored["probabilities"], abs=1e-5)
    [layers] = model.embed([stored["words"]])
    np.testing.assert_allclose(layers[-1].ravel(), stored["top_layer"], atol=1e-4)

    config, *keys = stored["command"].split()
    jaxpt.train(jaxpt.load_config(config, [*keys, "train.steps=4"]), name, trust_code=True)
    np.testing.assert_allclose(losses_of(name), stored["losses_to_step_4"], rtol=1e-4)


def test_a_branch_resumes_and_takes_a_branch_of_its_own(cli, expected):
    again = "train word2vec:tiny --workdir branch branch=skipgram/checkpoints/2 train.steps=4"
    twig = "train word2vec:tiny --workdir twig branch=branch/checkpoints/3 train.steps=4"
    for name, command in (("twig", twig), ("branch", again)):
        assert cli(*command.split())[0] == 0
        np.testing.assert_allclose(
            losses_of(name), expected["skipgram"]["losses_to_step_4"], rtol=1e-4
        )


@pytest.mark.parametrize(
    ("name", "command", "score"),
    [
        ("halving", f"{HALVING} --halving", "2.9907"),
        ("table", "table mine.py --workdir table --workers 0", "-80.0"),
    ],
    ids=["halving", "table"],
)
def test_a_study_shows_its_results_and_repeats_nothing(cli, folder, name, command, score):
    def stored():
        logs = {file: file.read_text() for file in (folder / name).glob("*/*/metrics.jsonl")}
        return tables.endings_of(folder / name), logs

    before = stored()
    status, output, _ = cli(*command.split())
    assert (status, score in output, stored()) == (0, True, before)
    assert all(before)


@pytest.mark.full
def test_a_halvings_paused_trials_can_be_finished(cli, folder):
    assert cli(*HALVING.split())[0] == 0
    assert [row["status"] for row in summary_of(folder / "halving")] == ["finished"] * 3


def test_a_tracked_run_keeps_its_id(folder):
    stored, run = json.loads((folder / "glove/tracking.json").read_text()), RunFolder("glove")
    assert tracking._identity(run.config(), run, None)["id"] == stored["id"]


def test_a_launch_is_found_again(folder, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(folder / "state"))
    launch = record.read("tiny")
    assert (launch.accelerator, launch.arguments) == ("v5litepod-8", ["train", "gpt2:tiny"])


def test_a_tables_commit_of_a_hub_data_set_stands(tmp_path, monkeypatch):
    """The file is as commit 48e1d40 wrote it."""
    monkeypatch.setenv("JAXPT_CACHE_DIR", str(tmp_path / "cache"))
    first = "0123456789abcdef0123456789abcdef01234567"
    (stored := tmp_path / "table/hub").mkdir(parents=True)
    (stored / "a--b@main.json").write_text(f'{{"format_version": 1, "commit": "{first}"}}')
    with stand_in_hub(tmp_path / "models") as server, hub.pinned(), hub.pinned_in(stored):
        server.publish("a/b", {"0.txt": b"One."}, commit=first)
        server.publish("a/b", {"1.txt": b"Two."})
        assert [file.path for file in hub.files("hf://datasets/a/b/*.txt")] == ["0.txt"]
