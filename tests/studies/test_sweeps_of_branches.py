"""Sweeps and tables that have `branch=` among their settings."""

import shutil

import pytest

import jaxpt
from jaxpt.storage.run_folder import RunFolder
from jaxpt.studies.sweep import Sweep
from jaxpt.studies.table_study import TableStudy
from tests import runs
from tests.runs import TOY
from tests.sweeps import RATE

pytestmark = pytest.mark.full

WARMUP = "schedule.warmup"  # which the toy's own file does not set
PARENT = ("train.steps=12", "checkpoint.every_steps=6")


@pytest.fixture(scope="module")
def parents(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parents")
    runs.train(TOY, folder / "slow", *PARENT, f"{WARMUP}=5")
    runs.train(TOY, folder / "fast", *PARENT, f"{WARMUP}=3")
    runs.train(TOY, folder / "other", *PARENT, "data.hold_out=by_seed")
    return folder


def branch(parents, *names):
    return "branch=" + ",".join(f"{parents}/{name}/checkpoints/12" for name in names)


def test_after_a_restart_each_trial_has_its_own_parents_keys(parents, tmp_path, capsys):
    keys = (branch(parents, "slow", "fast"), "train.steps=14")
    Sweep(TOY, tmp_path, keys).start()
    Sweep(TOY, tmp_path, keys).run(workers=0)
    trials = [RunFolder(tmp_path / "trials" / name) for name in ("0001", "0002")]
    assert [trial.config()[WARMUP] for trial in trials] == [5, 3]
    assert "preset has changed" not in capsys.readouterr().err


def test_parents_whose_scores_do_not_compare_are_not_ranked(parents, tmp_path):
    with pytest.raises(jaxpt.UserError, match=r"differ in data\.hold_out"):
        Sweep(TOY, tmp_path, [branch(parents, "slow", "other"), "train.steps=14"])


def test_the_rungs_lie_after_the_parents_steps(parents, tmp_path):
    keys = (branch(parents, "slow"), "train.steps=22", f"{RATE}=0.001,0.1")
    ranking = Sweep(TOY, tmp_path, keys, rungs="1/2").run(workers=0)
    ends = [(row.status, row.outcome.step) for row in ranking.rows]
    assert ends == [("finished", 22), ("paused", 17)]
    assert ranking.steps() == (10 + 5 + 2, 2, 20)


def test_pruning_sees_the_parents_validations(parents, tmp_path, monkeypatch):
    seen = []

    def should_stop(_, log):
        seen.append([line["step"] for line in log if "valid/loss" in line])

    monkeypatch.setattr(Sweep, "should_stop", should_stop)
    Sweep(TOY, tmp_path, [branch(parents, "slow"), "train.steps=18"]).run(workers=0)
    assert seen == [[6, 12, 18]]


TABLE = """
from jaxpt import Cell, Run, Table

def get_tables(scale):
    rows = {{"branch": "branch={parent}/checkpoints/12 train.steps=14", "plain": "train.steps=2"}}
    cells = {{row: {{"loss": Cell(Run({toy!r}, own), "valid/loss")}} for row, own in rows.items()}}
    return [Table("Branches", cells)]
"""


def test_a_table_takes_a_parent_for_an_input_and_not_for_the_preset(parents, tmp_path):
    shutil.copytree(parents / "slow", parent := tmp_path / "parent")
    (file := tmp_path / "branches.py").write_text(TABLE.format(toy=TOY, parent=parent))

    def run_table():
        study = TableStudy(str(file), "small", tmp_path / "table")
        study.run(workers=0, trust_code=True)
        assert not study.pinned
        trained = (name for name in study.jobs if name.startswith("runs/"))
        return sorted(RunFolder(study.folder.job(name)).config()[WARMUP] for name in trained)

    assert run_table() == run_table() == [0, 5]
    shutil.rmtree(parent)
    shutil.copytree(parents / "fast", parent)
    assert run_table() == [0, 3]
