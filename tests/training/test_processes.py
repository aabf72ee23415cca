"""Real processes, and what happens when they are killed."""

import random
import subprocess
import time

import pytest

from tests import runs


def wait_for(condition, process):
    while not condition():
        assert process.poll() is None, "the run ended before it could be killed"
        time.sleep(0.001)


def lines_in(workdir):
    log = workdir / "metrics.jsonl"
    return log.read_bytes().count(b"\n") if log.exists() else 0


def is_saving(workdir):
    return any((workdir / "checkpoints").glob("*tmp*"))


def kill_repeatedly(arguments, workdir, times):
    """Kills at random moments and, every other time, while a checkpoint is being written."""
    chance = random.Random(0)
    for attempt in range(times):
        goal = lines_in(workdir) + chance.randint(5, 25)
        with subprocess.Popen(runs.command(*arguments), cwd=runs.ROOT) as process:
            try:
                wait_for(lambda goal=goal: lines_in(workdir) >= goal, process)
                if attempt % 2:
                    time.sleep(chance.uniform(0, 0.1))
                else:
                    wait_for(lambda: is_saving(workdir), process)
            finally:
                process.kill()


@pytest.mark.parametrize(
    ("config", "settings", "kills"),
    [
        (runs.TOY, "train.steps=200", 2),
        pytest.param(
            "word2vec:tiny", "train.steps=600 data.subsample=0.01", 5, marks=pytest.mark.full
        ),
        pytest.param(
            "gpt2:tiny",
            "train.steps=400 model.dim=32 model.context=16 model.dropout=0.1",
            5,
            marks=pytest.mark.full,
        ),
    ],
    ids=["toy", "word2vec", "gpt2"],
)
def test_kill_9_then_resume_gives_identical_losses(cli, tmp_path, config, settings, kills):
    corpus = runs.write_corpus(tmp_path / "corpus.txt")
    arguments = ["train", config, *settings.split(), f"data.train={corpus}", "log.every_steps=1"]
    arguments += ["checkpoint.every_steps=20", "log.preview=[]", "--workdir"]
    assert cli(*arguments, tmp_path / "unbroken")[0] == 0
    kill_repeatedly([*arguments, tmp_path / "killed"], tmp_path / "killed", kills)
    assert cli(*arguments, tmp_path / "killed")[0] == 0
    runs.assert_same_run(tmp_path / "killed", tmp_path / "unbroken")


def test_a_live_workdir_is_refused_and_sigterm_exits_75(cli, tmp_path):
    arguments = ["train", runs.TOY, "--workdir", tmp_path, "train.steps=1e9"]
    with subprocess.Popen(
        runs.command(*arguments), cwd=runs.ROOT, stderr=subprocess.PIPE
    ) as process:
        try:
            wait_for(lambda: lines_in(tmp_path), process)
            process.stderr.close()  # as when the signal also ends a `tee`
            status, _, error = cli(*arguments)
        finally:
            process.terminate()
    assert status == 2
    assert f"in use by process {process.pid}" in error
    assert process.returncode == 75
    assert runs.saved_steps(tmp_path) == [runs.losses_of(tmp_path)[-1][0]]
