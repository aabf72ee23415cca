"""Runs that share a trunk, against the same runs trained separately."""

import contextlib
from unittest import mock

import pytest

import jaxpt
from jaxpt.cli import main
from jaxpt.method import Pretrained
from jaxpt.storage.run_folder import RunFolder
from jaxpt.studies.sweep import Sweep
from jaxpt.studies.table_study import TableStudy
from jaxpt.studies.trunks import forks_of
from jaxpt.training.resolving import check_keys, planned_course
from jaxpt.training.update import GradientUpdate
from tests import runs
from tests.runs import TOY
from tests.test_every_method import METHODS
from tests.training.test_branching import WSD, assert_identical
from tests.training.test_hosts import said, statuses, two_hosts

SHARING_TOY = """
import jaxpt
from tests import toy_method

def get_config():
    config = toy_method.get_config()
    config.method, config.log.every_steps = Sharing, None
    return config

class Sharing(toy_method.Toy):
    ignores_length = True
"""


@pytest.fixture
def toy(tmp_path):
    (file := tmp_path / "sharing.py").write_text(SHARING_TOY)
    return str(file)


@contextlib.contextmanager
def counting_steps():
    with mock.patch.object(
        GradientUpdate, "advance", autospec=True, side_effect=GradientUpdate.advance
    ) as advance:
        yield advance


def sweep(config, workdir, *keys, workers=0):
    study = Sweep(config, workdir, keys, vectorise=1, ranking=False)
    study.run(workers=workers)
    return study


def assert_like_separate_runs(study, tmp_path):
    for name, trial in study.folder.read().named().items():
        config, *keys = trial.arguments
        runs.train(config, tmp_path / "separate" / name, *keys)
        assert_identical(tmp_path / "sweep" / name, tmp_path / "separate" / name)


def test_default_intervals_that_differ_with_the_length(toy, tmp_path, capsys):
    with counting_steps() as advance:
        study = sweep(toy, tmp_path / "sweep", *WSD, "train.steps=21,103")
    # The decay of 21 steps begins at 15.75, so the two agree on 16.
    assert advance.call_count == study.paid().steps == 103 + 21 - 16
    assert "108 steps instead of 124" in capsys.readouterr().err
    runs.train(toy, tmp_path / "separate", *WSD, "train.steps=21")
    assert_identical(tmp_path / "sweep/trials/0001", tmp_path / "separate")


@pytest.mark.full
def test_resumes_and_takes_lengths_that_are_added_later(toy, tmp_path):
    keys = (*WSD, "checkpoint.every_steps=10", "checkpoint.average=2")
    with counting_steps() as advance:
        for step in (12, 35):
            with runs.signal_after(step), pytest.raises(jaxpt.Interrupted):
                sweep(toy, tmp_path / "sweep", *keys, "train.epochs=4,8")
        sweep(toy, tmp_path / "sweep", *keys, "train.epochs=4,8")
        assert advance.call_count == 40 + 20 - 16
        study = sweep(toy, tmp_path / "sweep", *keys, "train.epochs=16")
        assert advance.call_count == study.paid().steps == 44 + 80 - 31
    assert_like_separate_runs(study, tmp_path)


@pytest.mark.full
def test_decays_branch_from_each_other(toy, tmp_path):
    keys = ("schedule.name=wsd", "schedule.decay_fraction=0.2,0.5", "schedule.final_share=0,0.5")
    study = sweep(toy, tmp_path / "sweep", *keys)
    assert study.paid().steps == 20 + (20 - 17) + 2 * (20 - 11)
    assert_like_separate_runs(study, tmp_path)


@pytest.mark.full
@pytest.mark.parametrize(
    "keys",
    [
        "schedule.warmup=0.5",
        "schedule.plateau_factor=0.5",
        "custom",
    ],
)
def test_runs_that_may_differ_share_no_more_than_is_identical(toy, tmp_path, keys):
    config, keys = (TOY, "seed=0") if keys == "custom" else (toy, keys)
    paid = sweep(config, tmp_path / "sweep", keys, "train.steps=10,20").paid()
    assert paid.steps == paid.separate_steps == 30


@pytest.mark.full
def test_a_trunk_that_diverges_fails_only_the_runs_that_get_so_far(toy, tmp_path):
    study = sweep(toy, tmp_path / "sweep", "data.poisoned_step=15", "train.steps=10,20,40")
    outcomes = [study.folder.outcome(name).status for name in study.jobs]
    assert outcomes == ["finished", "failed", "failed"]
    runs.train(toy, tmp_path / "separate", "train.steps=10")
    assert_identical(tmp_path / "sweep/trials/0001", tmp_path / "separate")


@pytest.mark.full
def test_a_schedule_that_refuses_some_lengths_fails_only_those(tmp_path):
    schedule = """
    def learning_rate_schedule(self, total):
        assert total > 5
        return lambda step: 0.1 - step / 200  # below 0 in a run twice as long as the longest
"""
    (file := tmp_path / "scheduled.py").write_text(SHARING_TOY + schedule)
    study = sweep(str(file), tmp_path / "sweep", "train.steps=4,8,16")
    outcomes = [study.folder.outcome(name).status for name in study.jobs]
    assert (outcomes, study.paid().steps) == (["failed", "finished", "finished"], 16)


@pytest.mark.full
def test_two_workers_and_budgets_of_word_vectors(tmp_path):
    config, keys, _ = METHODS["skipgram"]
    keys = [*keys.split(), f"data.train={runs.write_corpus(tmp_path / 'corpus.txt')}", *WSD]
    study = sweep(config, tmp_path / "sweep", *keys, "train.tokens=3e4,6e4", workers=2)
    assert study.paid().steps < 0.8 * study.paid().separate_steps
    assert_like_separate_runs(study, tmp_path)


@pytest.mark.full
def test_berts_runs_are_alike_until_the_batches_differ(tmp_path):
    config, keys, _ = METHODS["bert"]
    keys = [*keys.split(), f"data.train={runs.write_corpus(tmp_path / 'corpus.txt')}"]
    keys += ["data.final_length=24", "data.final_share=0.4", "schedule.name=constant"]
    short, long = (
        planned_course(*check_keys(jaxpt.load_config(config, [*keys, *length])), Pretrained())
        for length in (["schedule.warmup=2", f"train.steps={steps}"] for steps in (10, 20))
    )
    forks, _ = forks_of({"short": short, "long": long})
    one, other = short.method.dataset(), long.method.dataset()
    shapes = [[d.batch(step, range(2))["ids"].shape for d in (one, other)] for step in range(10)]
    assert forks == {"short": ("long", [a == b for a, b in shapes].index(False))}


TABLE = """
from jaxpt import Cell, Run, Table

def get_tables(scale):
    def row(steps):
        run = Run({toy!r}, f"schedule.name=wsd train.steps={{steps}}")
        return {{"loss": Cell(run, "valid/loss"), "early": Cell(run, "cost/tokens", step=3)}}

    return [Table("Lengths", {{str(steps): row(steps) for steps in (10, 20)}})]
"""


@pytest.mark.full
def test_a_table_shares_and_a_sweep_branches(toy, tmp_path):
    (file := tmp_path / "lengths.py").write_text(TABLE.format(toy=toy))
    study = TableStudy(str(file), "small", tmp_path / "table")
    study.run(workers=0, trust_code=True)
    assert study.paid().steps == 20 + 10 - 9
    assert all(map(study.folder.is_finished, study.jobs))

    trunk = study.folder.job([name for name in study.jobs if name.startswith("runs/")][1])
    keys = [f"branch={trunk}/checkpoints/16", "train.steps=30,40", "--workers=0"]
    keys += ["schedule.name=wsd", "eval.every_steps=16"]
    assert not main(["sweep", toy, "--workdir", str(tmp_path / "sweep"), *keys])
    runs.train(toy, tmp_path / "separate", "schedule.name=wsd", "train.steps=30")
    runs.assert_same_run(tmp_path / "sweep/trials/0001", tmp_path / "separate")
    assert RunFolder(tmp_path / "sweep/trials/0001").info()["branched"]["step"] == 25


@pytest.mark.full
def test_two_hosts_share_a_tables_trunk(toy, tmp_path):
    (file := tmp_path / "lengths.py").write_text(TABLE.format(toy=toy))
    command = ["table", file, "--workdir", tmp_path / "table", "--trust-code"]
    with two_hosts(tmp_path, command, devices=1) as hosts:
        assert statuses(hosts) == [0, 0], said(tmp_path)
    assert "21 steps instead of 30" in said(tmp_path)[0]
