"""Runs and studies whose data is on the hub or in a bucket."""

import json
import shutil

import pytest

import jaxpt
from jaxpt.data import digests
from jaxpt.studies.table_study import TableStudy
from jaxpt.utils.errors import UserError
from tests import runs
from tests.buckets import requests_to, stand_in_bucket
from tests.hubs import parquet, stand_in_hub
from tests.tables import write_table

URI = "hf://datasets/a/b/*.parquet"
TINY = "model.layers=1 model.dim=8 model.heads=1 model.mlp_dim=8 model.context=8 train.batch_size=4"


def info_of(workdir):
    return json.loads((workdir / "run.json").read_text())


def toy(workdir, source, steps=2):
    runs.train(runs.TOY, workdir, f"data.train={source}", f"train.steps={steps}")


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXPT_CACHE_DIR", str(tmp_path / "cache"))
    with stand_in_hub(tmp_path / "models") as server:
        yield server


def publish(server, text):
    return server.publish("a/b", {"0.parquet": parquet([{"text": text}])})


def test_a_run_resumes_on_its_commit_and_a_new_one_takes_the_newest(server, tmp_path):
    first = publish(server, "One.")
    toy(tmp_path / "run", URI)
    second = publish(server, "Two.")
    shutil.rmtree(tmp_path / "cache")
    toy(tmp_path / "run", URI, 3)
    toy(tmp_path / "new", URI)
    assert [info_of(tmp_path / run)["hub"] for run in ("run", "new")] == [
        {URI: first},
        {URI: second},
    ]
    toy(tmp_path / "run", URI.replace("/*", f"@{first}/*"), 3)
    with pytest.raises(UserError, match=r"0\.parquet has changed"):
        toy(tmp_path / "run", URI.replace("/*", f"@{second}/*"), 4)


@pytest.mark.full
def test_a_sweeps_later_trials_have_the_commit_of_its_first(server, tmp_path, cli):
    first, command = publish(server, "One."), ["sweep", runs.TOY, "--workdir", tmp_path / "sweep"]
    for rates in ("0.1,0.2", "0.1,0.2,0.3"):
        settings = f"data.train={URI}", "train.steps=2", f"optimizer.learning_rate={rates}"
        status, _, error = cli(*command, "--workers=0", *settings)
        assert status == 0, error
        publish(server, "Two.")
    trials = list((tmp_path / "sweep/trials").iterdir())
    assert [info_of(trial)["hub"] for trial in trials] == [{URI: first}] * 3


@pytest.mark.full
def test_a_tables_later_runs_have_the_commit_of_its_first(server, tmp_path):
    first = publish(server, "One.")
    for seeds in (1, 2):
        run = f"Run({runs.TOY!r}, 'data.train={URI} train.steps=2', seeds={seeds})"
        file = write_table(tmp_path, f"{{'a': {{'b': Cell({run}, 'valid/loss')}}}}")
        TableStudy(str(file), "small", tmp_path / "table").run(workers=0)
        publish(server, "Two.")
    trained = (tmp_path / "table/runs").iterdir()
    assert [info_of(one)["hub"] for one in trained] == [{URI: first}] * 2


@pytest.mark.full
def test_a_gpt_has_the_losses_of_the_same_files_on_disk(server, tmp_path):
    texts = runs.write_corpus(tmp_path / "text").read_text().split("\n\n")
    (tmp_path / "copy").mkdir()
    files = {f"{n}.parquet": parquet({"text": text} for text in texts[n::2]) for n in (0, 1)}
    for name, content in files.items():
        (tmp_path / "copy" / name).write_bytes(content)
    server.publish("HuggingFaceFW/fineweb-edu", {f"sample/10BT/{n}": files[n] for n in files})
    settings = *TINY.split(), "tokenizer.vocab_size=300", "train.steps=3", "log.every_steps=1"
    for name, source in (("hub", "fineweb-edu"), ("disk", tmp_path / "copy")):
        runs.train("gpt2:tiny", tmp_path / name, f"data.train={source}", *settings)
        shutil.rmtree(tmp_path / "cache")
    assert runs.losses_of(tmp_path / "hub") == runs.losses_of(tmp_path / "disk")

    rows = [{"sentence": text[:40], "label": n % 2} for n, text in enumerate(texts)]
    classes = {"label": ["negative", "positive"]}
    splits = {"train": rows[:50], "validation": rows[50:]}
    server.publish("a/b", {f"{s}.parquet": parquet(one, classes) for s, one in splits.items()})
    data = "data.train=hf://datasets/a/b/train*", "data.valid=hf://datasets/a/b/validation*"
    model = runs.train(
        "glue:sst2", tmp_path / "task", f"init={tmp_path / 'hub'}", *data, "train.steps=1"
    )
    scored = jaxpt.evaluate(model, "classify", data="hf://datasets/a/b/validation.parquet")
    assert 0 <= scored["metrics"]["accuracy"] <= 1


@pytest.mark.full
def test_data_in_a_bucket_is_not_read_to_be_known_unless_it_has_moved(tmp_path):
    def reads():
        return [one for one in requests_to(bucket) if one.verb == "GET" and "jsonl" in one.name]

    with stand_in_bucket(tmp_path) as bucket:
        local, remote = bucket / "a.jsonl", "gs://bucket/a.jsonl"
        local.write_text('{"text": "One."}')
        for steps in (2, 3):
            toy(tmp_path / "remote", remote, steps)
        assert not reads()
        toy(tmp_path / "remote", local, 3)
        toy(tmp_path / "local", local)  # with a SHA-256, as earlier releases had for a bucket too
        toy(tmp_path / "local", remote)
        local.write_text('{"text": "Two."}')
        for run in ("remote", "local"):
            with pytest.raises(UserError, match=r"a\.jsonl has changed"):
                toy(tmp_path / run, remote, 4)


def test_a_stored_table_keeps_the_names_that_hashing_a_bucket_gave(tmp_path, monkeypatch):
    cell = "Cell(Run('word2vec', 'data.train=gs://bucket/a.txt'), 'cost/tokens')"
    file = str(write_table(tmp_path, f"{{'a': {{'b': {cell}}}}}"))
    with stand_in_bucket(tmp_path) as bucket:
        runs.write_corpus(bucket / "a.txt")
        with monkeypatch.context() as patch:
            patch.setattr(digests, "_from_metadata", lambda path: digests.digest_in_form(path, ""))
            old = TableStudy(file, "small", tmp_path / "old")
        new = TableStudy(file, "small", tmp_path / "new")
        for study in (old, new):
            study.folder.write(study.record)
        fields = json.loads(old.folder.record_file.read_text())
        del fields["hashes_buckets"]
        old.folder.record_file.write_text(json.dumps(fields))
        assert old.jobs.keys() != new.jobs.keys()
        for study in (old, new):
            assert TableStudy(file, "small", study.folder.path).jobs.keys() == study.jobs.keys()
