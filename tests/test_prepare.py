"""`jaxpt data prepare`, and training on what it wrote."""

import hashlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time

import pytest

import jaxpt
from jaxpt.data import prepared
from jaxpt.data.cache import digest_of
from jaxpt.text.bpe import ByteBpe
from jaxpt.utils.files import write_folder
from tests import clusters, runs, translators
from tests.buckets import stand_in_bucket
from tests.test_every_method import METHODS, TRANSLATORS

GPT = ["gpt2:tiny", *METHODS["gpt2"][1].split()]
SHORT = ["train.steps=6", "log.every_steps=1", "log.preview=[]"]


@pytest.fixture(autouse=True)
def small_tasks(monkeypatch, tmp_path):
    monkeypatch.setattr("jaxpt.data.preparation._BLOCK_CHARACTERS", 3000)
    monkeypatch.setattr("jaxpt.data.corpus._CHUNK_CHARACTERS", 500)
    monkeypatch.setattr("jaxpt.data.store._SHARD_BYTES", 2000)
    monkeypatch.setattr("jaxpt.data.workers._TASK_BYTES", 5000)
    monkeypatch.setattr("jaxpt.data.paged.PAGE_BYTES", 512)
    monkeypatch.setenv("JAXPT_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def prepare(cli):
    def run(*arguments, out="store"):
        return cli("data", "prepare", *arguments, "--out", out, "--workers", 1)

    return run


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text").mkdir()
    return runs.write_corpus(tmp_path / "text" / "a.txt")


def forget_the_text(tmp_path):
    shutil.rmtree(tmp_path / "text")
    shutil.rmtree(tmp_path / "cache")


def assert_same_run(one, other):
    runs.assert_same_run(one, other)
    results = [json.loads((run / "results.json").read_text())["metrics"] for run in (one, other)]
    assert results[0] == results[1]
    infos = [json.loads((run / "run.json").read_text()) for run in (one, other)]
    assert infos[0]["validation"] == infos[1]["validation"]
    for file in (one / "tokenizer").iterdir():
        assert file.read_bytes() == (other / "tokenizer" / file.name).read_bytes()


EXTRA = {"skipgram": "data.phrases=[5]", "glove": "data.valid=VALID", "bert": "data.valid=VALID"}


@pytest.mark.full
@pytest.mark.parametrize(
    "name", ["gpt2", "bert", "skipgram", "fasttext", "glove", "flair", "elmo", *TRANSLATORS]
)
def test_every_method_has_the_losses_of_its_text(name, prepare, text, tmp_path):
    config, overrides, _ = METHODS[name]
    valid = runs.write_corpus(text.with_name("valid.txt"), documents=5, seed=1)
    if name in TRANSLATORS:
        translators.translate_corpus(text)
        shutil.copy(text.with_name("vectors.txt"), tmp_path)
    overrides = f"{overrides} {EXTRA.get(name, '')}".replace("FOLDER", str(tmp_path))
    keys = [*overrides.replace("VALID", str(valid)).split(), *SHORT]
    status, shown, error = prepare(config, *keys, f"data.train={text}")
    assert status == 0, error
    shutil.rmtree(tmp_path / "cache")
    runs.train(config, tmp_path / "on-text", *keys, f"data.train={text}")
    forget_the_text(tmp_path)
    command = shown.splitlines()[-1].replace("'", "").split()
    runs.train(command[2], tmp_path / "on-store", *command[3:-2])
    assert_same_run(tmp_path / "on-text", tmp_path / "on-store")
    derived = [path.name for path in (tmp_path / "cache").glob("*-" + "?" * 32)]
    assert not derived


@pytest.mark.full
def test_a_mixture_in_a_bucket(prepare, text, tmp_path):
    other = runs.write_corpus(text.with_name("b.txt"), seed=1)
    keys = [*GPT, *SHORT, "data.weights=[1,3]", "data.valid_share=0.1"]
    runs.train(keys[0], tmp_path / "on-text", *keys[1:], f"data.train=[{text},{other}]")
    with stand_in_bucket(tmp_path / "disk") as bucket:
        status, _, error = prepare(*keys, f"data.train=[{text},{other}]", out=f"{bucket}/store")
        assert status == 0, error
        forget_the_text(tmp_path)
        entries = f"data.train=[{bucket}/store/0,{bucket}/store/1]"
        runs.train(keys[0], tmp_path / "on-store", *keys[1:], entries)
    assert_same_run(tmp_path / "on-text", tmp_path / "on-store")


@pytest.mark.full
def test_stores_with_one_validation_text_mix(prepare, text, tmp_path):
    other, valid = (runs.write_corpus(text.with_name(f"{n}.txt"), 9, seed=n) for n in (1, 2))
    write_folder("bpe", ByteBpe.train([text.read_text()], 300).to_assets())
    keys = [*GPT, *SHORT, "tokenizer.source=bpe", f"data.valid={valid}"]
    for out, source in (("one", text), ("two", other)):
        assert prepare(*keys, f"data.train={source}", out=out)[0] == 0
    keys.append("data.weights=[1,3]")
    runs.train(keys[0], tmp_path / "on-text", *keys[1:], f"data.train=[{text},{other}]")
    forget_the_text(tmp_path)
    stores = "data.train=[one,two]", "data.valid=two/valid"
    runs.train(keys[0], tmp_path / "on-store", *keys[1:], *stores)
    assert_same_run(tmp_path / "on-text", tmp_path / "on-store")


@pytest.mark.full
def test_the_manifest_and_what_does_not_fit_it(prepare, cli, text, tmp_path):
    assert prepare(*GPT, f"data.train={text}")[0] == 0
    manifest = json.loads((tmp_path / "store" / "jaxpt-store.json").read_text())
    assert (manifest["format_version"], manifest["removed"]) == (1, {})
    listed = {
        f"{folder}/{name}.{number:05}{suffix}": digest
        for folder, files in manifest["folders"].items()
        for name, shards in files.items()
        for number, (_, *digests) in enumerate(shards)
        for suffix, digest in zip(("", ".pages"), digests, strict=True)
    }
    assert checksums(tmp_path / "store") == listed
    assert sum("tokens.uint16" in name for name in listed) > 6

    assert "already prepared" in prepare(*GPT, f"data.train={text}", "seed=5")[2]
    status, _, error = prepare(*GPT, f"data.train={text}", "tokenizer.vocab_size=280")
    assert (status, "tokenizer.vocab_size: 300 there, 280 now" in error) == (2, True)
    assert "is within the data" in prepare(*GPT, "data.train=text", out="text/store")[2]
    assert "holds other files" in prepare(*GPT, f"data.train={text}", out="text")[2]
    assert "Give the text" in prepare(*GPT, "data.train=store", out="again")[2]

    for key in ("tokenizer.vocab_size=280", "data.valid_share=0.2", "data.hold_out=by_seed"):
        status, _, error = cli("train", *GPT, "data.train=store", key, "--workdir", "run")
        assert (status, key.partition("=")[0] + ":" in error) == (2, True), error
    _, _, error = cli("train", *GPT, f"data.train=[store,{text}]", "--workdir", "run")
    assert "Prepare them in one command" in error
    with pytest.raises(jaxpt.UserError, match="does not hold the text"):
        list(jaxpt.Corpus("store").texts())

    (tokenizer,) = tmp_path.glob("store/tokenizer-*/*.00000")
    tokenizer.write_bytes(tokenizer.read_bytes().replace(b"the", b"thy"))
    assert "is damaged" in cli("train", *GPT, "data.train=store", "--workdir", "run")[2]
    for change, message in (({"page_bytes": 8}, "is damaged"), ({"format_version": 2}, "Upgrade")):
        (tmp_path / "store" / "jaxpt-store.json").write_text(json.dumps(manifest | change))
        with pytest.raises(jaxpt.UserError, match=message):
            jaxpt.Corpus("store")


@pytest.mark.full
def test_a_second_command_trusts_nothing_stale(prepare, text, tmp_path, monkeypatch):
    def tokenizer(size):
        write_folder("bpe", ByteBpe.train([text.read_text()], size).to_assets())

    def refusal():
        status, _, error = prepare(*keys)
        assert status == 2
        return error

    keys = [*GPT, f"data.train={text}", "tokenizer.source=bpe", "--decontaminate", "test.txt"]
    (test := tmp_path / "test.txt").write_text("some words " * 9)
    tokenizer(280)
    with monkeypatch.context() as patch:  # as if it were killed before its manifest
        patch.setattr("jaxpt.training.prepare._tidy", id)
        assert prepare(*keys)[0] == 0
    (tmp_path / "store" / prepared.MANIFEST).unlink()
    (shard,) = tmp_path.glob("store/*/tokens.uint16.00001")
    content = shard.read_bytes()
    shard.write_bytes(b"")
    assert "writes it again" in refusal()
    stale, own = (tmp_path / "store" / f"{name}-{'a' * 32}" for name in ("words", "run"))
    write_folder(stale, {"tokens.int32.00000": b"", "tokens.int32.00000.pages": b""})
    write_folder(own, {"notes.txt": b"mine"})
    assert prepare(*keys)[0] == 0
    assert (shard.read_bytes(), stale.exists(), own.exists()) == (content, False, True)

    shard.unlink()
    assert f"{shard} is missing" in refusal()
    test.write_text("other words " * 9)
    tokenizer(290)
    assert "--decontaminate: other files\n  tokenizer.source: other files" in refusal()


@pytest.mark.parametrize("name", ["../tokens.uint16", "/tokens.uint16"])
def test_a_manifest_names_nothing_outside_its_folder(name, tmp_path):
    def opened(folders, **more):
        fields = prepared.Manifest("", {}, {}, {}, folders, 8, {}, {}).to_json() | more
        signed = {k: v for k, v in fields.items() if k not in ("format_version", "sha256")}
        text = json.dumps(fields | {"sha256": digest_of(signed)})
        (tmp_path / prepared.MANIFEST).write_text(text)
        return prepared.Manifest.open(tmp_path)

    sound = f"subwords-{'a' * 32}"
    assert sound in opened({sound: {"tokens.uint16": []}}).folders
    for folders, more in (({sound: {name: []}}, {}), ({name: {}}, {}), ({}, {"other": 1})):
        with pytest.raises(jaxpt.UserError, match="is damaged"):
            opened(folders, **more)


@pytest.mark.full
def test_it_removes_only_what_it_is_asked_to(prepare, tmp_path):
    words = [" ".join(f"{stem}{n}" for n in range(200)) for stem in "abcd"]
    documents = [*words, words[0], words[1] + " more", "short"]
    (tmp_path / "in.jsonl").write_text("".join(json.dumps({"text": t}) + "\n" for t in documents))
    (tmp_path / "test.txt").write_text(" ".join(words[2].split()[50:63]).upper())
    asked = ["--dedup", "near", "--min-words", 2, "--decontaminate", "test.txt"]
    for out, flags in (("all", []), ("some", asked)):
        status, _, error = prepare(
            "glove:tiny", "data.train=in.jsonl", "data.min_count=1", *flags, out=out
        )
        assert status == 0, error
    reasons = ["too short", "exact duplicate", "near duplicate", "overlaps test.txt"]
    assert prepared.Manifest.open("some").removed == dict.fromkeys(reasons, 1)
    for out, count in (("all", 7), ("some", 3)):
        assert (
            sum(f.stat().st_size for f in tmp_path.glob(f"{out}/*/document_ends*[0-9]"))
            == 8 * count
        )


@pytest.mark.full
def test_a_method_that_reads_the_text_itself_is_refused(prepare, text, tmp_path):
    status, _, error = prepare(METHODS["outside"][0], f"data.train={text}")
    assert (status, "reads the text itself" in error) == (2, True)
    with pytest.raises(jaxpt.UserError, match="not prepared yet"):
        jaxpt.Corpus("store")


@pytest.mark.full
def test_only_preparing_needs_datatrove(prepare, text):
    keys = ["glove:tiny", "train.steps=1", "log.preview=[]"]
    assert prepare(*keys, f"data.train={text}")[0] == 0
    script = f"""
import sys
sys.modules["datatrove"] = None
from jaxpt.cli import main
for run, source in enumerate(["store", "text"]):
    assert main(["train", *{keys}, "data.train=" + source, "--workdir", str(run)]) == 0
assert main(["data", "prepare", *{keys}, "data.train=text", "--out", "other"]) == 2
assert main(["data", "clean", "text", "--out", "other"]) == 2
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("pip install '.[prepare]'")) == (0, 2), done.stderr


# Other processes, with shards of their usual size.


def checksums(folder):
    return {
        str(file.relative_to(folder)): hashlib.sha256(file.read_bytes()).hexdigest()
        for file in folder.rglob("*")
        if file.is_file() and file.name != "jaxpt-store.json"
    }


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """The command for 18 MB in two files, and the checksums of one worker's store."""
    folder = tmp_path_factory.mktemp("large")
    for number in range(2):
        lines = runs.write_corpus(folder / "text", 100, number).read_text().split("\n")
        text = "".join(f"{line} {n}\n" for n in range(300) for line in lines)
        (folder / f"{number}.txt").write_text(text)
    write_folder(folder / "bpe", ByteBpe.train(lines, 300).to_assets())
    keys = ["gpt2:tiny", f"data.train={folder}/*.txt", f"tokenizer.source={folder / 'bpe'}"]
    command = runs.command("data", "prepare", *keys, "--out", "store")
    subprocess.run([*command, "--workers", "1"], cwd=folder, env=environment(folder), check=True)
    return command, checksums(folder / "store")


def environment(folder, **more):
    return os.environ | {"JAXPT_CACHE_DIR": str(folder / "cache"), **more}


@pytest.fixture(scope="module", autouse=True)
def importable():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(runs.ROOT))
        yield


@pytest.mark.full
def test_a_killed_job_resumes_and_leaves_no_process(large, tmp_path):
    command, expected = large
    job = subprocess.Popen([*command, "--workers", "2"], start_new_session=True)
    while not (done := list(tmp_path.glob("store/*/tokenising-*/completions/*"))):
        assert job.poll() is None
        time.sleep(0.01)
    job.send_signal(signal.SIGKILL)
    job.wait()
    for _ in range(100):
        states = subprocess.run(
            ["ps", "-o", "stat=", "-g", str(job.pid)], capture_output=True
        ).stdout
        if not (alive := [state for state in states.split() if not state.startswith(b"Z")]):
            break
        time.sleep(0.1)
    assert not alive
    with pytest.raises(jaxpt.UserError, match="not prepared yet"):
        jaxpt.Corpus("store")
    reads = {file: file.stat().st_mtime_ns for file in tmp_path.glob("store/*/*/results/[0-9]*")}
    keep = "import sys, jaxpt.cli, jaxpt.training.prepare as p; p._tidy = id; jaxpt.cli.main()"
    subprocess.run([command[0], "-c", keep, *command[3:], "--workers", "1"], check=True)
    finished = [
        file for file in reads if "writing" not in str(file) and "tokenising" not in str(file)
    ]
    finished.append(done[0].parents[1] / "results" / done[0].name)
    assert all(file.stat().st_mtime_ns == reads[file] for file in finished)
    subprocess.run(command, check=True)
    assert checksums(tmp_path / "store") == expected


@pytest.mark.full
def test_on_slurm(large, tmp_path):
    command, expected = large
    slurm = [
        "--executor",
        "slurm",
        "--workers",
        "2",
        "--slurm",
        "time=10",
        "--slurm",
        "account=lab",
    ]
    names = environment(tmp_path, **clusters.stand_in_slurm(tmp_path / "bin"))
    failed = subprocess.run(
        [*command, *slurm, "--slurm", "partition=x"], env=names, capture_output=True
    )
    assert failed.returncode == 1
    assert b"invalid partition" in failed.stderr
    assert b"Traceback" not in failed.stderr
    subprocess.run([*command, *slurm, "--slurm", "partition=cpu"], env=names, check=True)
    assert checksums(tmp_path / "store") == expected
    assert all("'account': 'lab'" in job for job in (tmp_path / "bin/submitted").open())


@pytest.mark.full
def test_on_ray(large, tmp_path):
    pytest.importorskip("ray")
    command, expected = large
    with clusters.ray_cluster() as names:
        ray = ["--executor", "ray", "--workers", "2"]
        subprocess.run([*command, *ray], env=environment(tmp_path, **names), check=True)
    assert checksums(tmp_path / "store") == expected


def test_a_script_needs_no_main_guard(text, tmp_path):
    script = """
import sys
from jaxpt.cli import main
print("started", flush=True)
sys.exit(main(["data", "prepare", "glove:tiny", "data.train=text", "--out=store", "--workers=2"]))
"""
    (tmp_path / "script.py").write_text(script)
    variables = os.environ | {"PYTHONPATH": str(runs.ROOT)}
    done = subprocess.run(
        [sys.executable, "script.py"], capture_output=True, text=True, env=variables, timeout=120
    )
    assert (done.returncode, done.stdout.count("started")) == (0, 1), done.stderr
