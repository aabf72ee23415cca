"""What commands write: whole or not at all, and never over an input or a file of the user's."""

import json
import os
import signal

import pytest

import jaxpt
from jaxpt.formats import features
from jaxpt.storage.outputs import Output, write_summary
from jaxpt.storage.run_folder import RunFolder
from jaxpt.utils.files import as_path
from tests import encoders, runs
from tests.disks import contents, read_only, room_for

COMMANDS = [
    "export vectors.txt --format word2vec --overwrite --out out/old.txt",
    "export vectors.txt --format word2vec-binary --overwrite --out out/old.gz",
    "embed vectors.txt lines.txt --overwrite --out out/old.npz",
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
    monkeypatch.setattr(features, "by_bytes", interrupted)
    before = contents(tmp_path)
    assert cli(*command.split())[0] == status
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("command", "file"),
    [
        ("export vectors.txt --format glove --out", "new.txt"),
        ("embed vectors.txt lines.txt --out", "new.jsonl"),
        ("neighbors vectors.txt ada --topn 2 --plot", "new.svg"),
        ("data clean lines.txt --out", "new.jsonl"),
        ("data clean lines.txt --out kept.jsonl --removed", "new.jsonl"),
        ("tokenizer train lines.txt --kind bpe --out", "new/tokenizer.json"),
    ],
)
def test_a_command_replaces_only_its_own_unchanged_output(cli, tmp_path, command, file):
    arguments, path = [*command.split(), file.partition("/")[0]], tmp_path / file
    assert [cli(*arguments)[0] for _ in range(2)] == [0, 0]
    path.write_text("mine")
    status, _, error = cli(*arguments)
    assert (status, "--overwrite" in error, path.read_text()) == (2, True, "mine")
    assert (cli(*arguments, "--overwrite")[0], path.read_text() == "mine") == (0, False)


@pytest.mark.parametrize(
    "command",
    [
        "attention missing text --out mine.png",
        "eval missing lambada --shots 0,1 --plot mine.png",
        "eval missing lambada --records mine.png",
        "plan gpt2:tiny --accelerator v5e-8 --hlo mine.png",
        "report missing --out mine.html",
        "export missing --format hf --out out",
        "export missing --format elmo --out out",
    ],
)
def test_a_users_file_is_refused_before_any_work(cli, tmp_path, monkeypatch, command):
    monkeypatch.setattr("jaxpt.cli.train.keep_off_the_tpu", lambda _: None)
    for name in ("mine.png", "mine.html"):
        (tmp_path / name).write_text("mine")
    before = contents(tmp_path)
    status, _, error = cli(*command.split())
    assert (status, "--overwrite" in error, contents(tmp_path)) == (2, True, before), error


def test_one_commands_output_is_not_anothers_to_replace(cli):
    assert cli("data", "clean", "lines.txt", "--out", "clean.jsonl")[0] == 0
    assert cli("embed", "vectors.txt", "lines.txt", "--out", "clean.jsonl")[0] == 2


def test_a_runs_corpus_and_init_are_never_replaced(cli, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/run.json").write_text('{"format_version": 2}')
    config = {"method": "word2vec", "init": "vectors.txt", "data": {"train": ["lines.txt", "out"]}}
    (tmp_path / "run/config.json").write_text(json.dumps(config))
    for name in ("lines.txt", "out/old.txt", "vectors.txt"):
        status, _, error = cli("export", "run", "--format=glove", "--overwrite", "--out", name)
        assert (status, "already read as an input" in error) == (2, True)


def test_an_edited_summary_is_set_aside(tmp_path):
    path = as_path(tmp_path / "work/table.tex")
    for content in (b"first", b"second"):
        write_summary(path, content)
    for edit in (b"edited", b"again"):
        path.write_bytes(edit)
        write_summary(path, b"third")
    assert {file.name: file.read_text() for file in tmp_path.glob("work/*.tex")} == {
        "table.tex": "third",
        "table.earlier-1.tex": "edited",
        "table.earlier-2.tex": "again",
    }


def test_a_workdirs_own_lease_json_is_left_alone(tmp_path):
    (tmp_path / "lease.json").write_text('{"tenant": "Ada"}')
    with pytest.raises(jaxpt.UserError, match="another --workdir"):
        runs.train(runs.TOY, tmp_path)
    assert (tmp_path / "lease.json").read_text() == '{"tenant": "Ada"}'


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
    Output("lines.txt", "export", model="gs://bucket/run", overwrite=True)
    assert asked == ["gs://bucket/run"]
