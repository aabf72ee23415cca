"""What commands write: whole or not at all, and never over an input."""

import os
import signal

import pytest

from jaxpt.cli.common import check_output
from jaxpt.formats import features
from jaxpt.storage.run_folder import RunFolder
from tests import encoders
from tests.disks import contents, read_only, room_for

COMMANDS = [
    "export vectors.txt --format word2vec --out out/old.txt",
    "export vectors.txt --format word2vec-binary --out out/old.gz",
    "embed vectors.txt lines.txt --out out/old.npz",
]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    encoders.write_vectors(tmp_path / "vectors.txt")
    (tmp_path / "lines.txt").write_text("ada saw bo\n")
    (tmp_path / "out").mkdir()
    for name in ("old.txt", "old.gz", "old.npz"):
        (tmp_path / "out" / name).write_text("old")


@pytest.mark.parametrize("command", COMMANDS)
def test_a_full_disk_is_named_and_leaves_the_old_file(cli, tmp_path, command):
    assert cli(*command.replace("old", "new").split())[0] == 0
    before = contents(tmp_path)
    with room_for(100):
        status, _, error = cli(*command.split())
    assert status == 1
    assert f"Cannot write {command.split()[-1]}: File too large. Make room" in error
    assert contents(tmp_path) == before


@pytest.mark.parametrize("command", COMMANDS)
def test_a_read_only_folder_is_found_before_the_model_is_opened(cli, tmp_path, command):
    (tmp_path / "vectors.txt").unlink()
    with read_only(tmp_path / "out"):
        status, _, error = cli(*command.split())
    assert (status, "Read-only file system" in error) == (2, True)


@pytest.mark.parametrize("command", COMMANDS[::2])
@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 75), (signal.SIGINT, 130)])
def test_a_signal_leaves_the_old_file(cli, tmp_path, monkeypatch, command, number, status):
    def interrupted(*_):
        signal.raise_signal(number)

    monkeypatch.setattr("jaxpt.formats.word2vec.slices_with_progress", interrupted)
    monkeypatch.setattr(features, "_parts", interrupted)
    before = contents(tmp_path)
    assert cli(*command.split())[0] == status
    assert contents(tmp_path) == before


def test_a_pipe_is_not_replaced_by_a_file(cli, tmp_path):
    os.mkfifo("pipe")
    status, _, error = cli("export", "vectors.txt", "--format", "glove", "--out", "pipe")
    assert (status, "a device or a pipe" in error) == (2, True)
    assert (tmp_path / "pipe").is_fifo()


@pytest.mark.parametrize(
    "command",
    [
        "eval run multiple_choice --data out/*.txt --records out/old.txt",
        "eval run multiple_choice --data links --records lines.txt",
        "eval run multiple_choice --demonstrations out/*.txt --records out/old.txt",
        "eval run multiple_choice --data text8 --records text8/text8",
        "eval run wmt14:en-fr --data lines --records lines.txt",
        "eval run lambada --records run/metrics.jsonl",
        "eval run/checkpoints/1 lambada --records run/run.json",
        "embed run lines.txt --out run/metrics.jsonl",
        "export run --format glove --out run/tokenizer/vocab.txt",
    ],
)
def test_an_output_never_replaces_data_or_a_runs_files(cli, tmp_path, monkeypatch, command):
    monkeypatch.setenv("JAXPT_DATA_DIR", str(tmp_path))
    for name in ("run/run.json", "run/metrics.jsonl", "run/tokenizer/vocab.txt", "text8/text8"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("mine")
    (tmp_path / "links").mkdir()
    (tmp_path / "links/a.txt").symlink_to(tmp_path / "lines.txt")
    status, _, error = cli(*command.split())
    assert (status, "already read as an input" in error) == (2, True), error


def test_a_run_at_the_top_of_a_bucket_is_not_looked_for_in_another(tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr("jaxpt.utils.files._prepare_for_buckets", lambda: None)
    monkeypatch.setattr(RunFolder, "is_run", lambda run: asked.append(str(run.path)))
    check_output("--out", str(tmp_path / "new"), "gs://bucket/run")
    assert asked == ["gs://bucket/run"]
