"""Two real processes as two hosts, on the loopback interface, each with a cache of its own."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time

import numpy as np
import pytest

import jaxpt
from jaxpt.training.prefetch import _joined
from tests import runs

GPT = (
    "gpt2:tiny model.dim=32 model.layers=1 model.heads=2 model.context=16 model.dropout=0.1 "
    "tokenizer.vocab_size=300 train.batch_size=8 train.steps=120 log.every_steps=1 "
    "checkpoint.every_steps=30 log.preview=[] log.tensorboard=false"
)


@contextlib.contextmanager
def two_hosts(folder, *commands, devices=2, only_second=()):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    shared = {name: value for name, value in os.environ.items() if "_proxy" not in name.lower()}
    shared |= {"JAXPT_COORDINATOR": f"127.0.0.1:{port}", "JAXPT_PROCESSES": "2"}
    shared |= {"JAXPT_HOST_TIMEOUT": "20", "JAX_NUM_CPU_DEVICES": str(devices)}
    processes = []
    try:
        for host in range(2):
            own = {"JAXPT_PROCESS_ID": str(host), "JAXPT_CACHE_DIR": str(folder / f"cache{host}")}
            listed = [[*map(str, c), *(only_second if host else ())] for c in commands]
            with open(folder / f"out{host}", "w") as out, open(folder / f"err{host}", "w") as err:
                command = [sys.executable, "-m", "tests.one_host", json.dumps(listed)]
                processes.append(
                    subprocess.Popen(
                        command, env=shared | own, cwd=runs.ROOT, stdout=out, stderr=err
                    )
                )
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.wait()


def said(folder):
    return [(folder / f"err{host}").read_text() for host in range(2)]


def statuses(processes):
    return [process.wait(300) for process in processes]


def await_condition(condition, processes, folder):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline, said(folder)
        assert all(process.poll() is None for process in processes), said(folder)
        time.sleep(0.005)


@pytest.mark.full
def test_sigterm_then_kill_9_then_one_process_ends_as_an_unbroken_run(cli, tmp_path):
    corpus, run = runs.write_corpus(tmp_path / "corpus.txt"), tmp_path / "run"
    train = ["train", *GPT.split(), f"data.train={corpus}", "--workdir"]
    log = run / "metrics.jsonl"

    with two_hosts(tmp_path, [*train, run, "mesh.fsdp=2", "mesh.model=2"]) as hosts:
        await_condition(lambda: log.exists() and log.read_text().count("\n") > 4, hosts, tmp_path)
        hosts[1].terminate()
        assert statuses(hosts) == [75, 75], said(tmp_path)
    stopped = runs.losses_of(run)[-1][0]
    assert runs.saved_steps(run)[-1] == stopped < 60
    assert all(f"saved at step {stopped}." in text for text in said(tmp_path))
    assert ["Copying prepared data" in text for text in said(tmp_path)] == [False, True]

    with two_hosts(tmp_path, [*train, run], devices=1) as hosts:
        await_condition((run / "checkpoints" / "60" / "checksums.json").exists, hosts, tmp_path)
        hosts[1].kill()
        assert hosts[0].wait(120) != 0
    assert not (run / "results.json").exists()

    status, _, error = cli(*train, run)
    assert status == 0
    assert "Resuming at step" in error
    assert cli(*train, tmp_path / "unbroken")[0] == 0
    np.testing.assert_allclose(
        runs.losses_of(run), runs.losses_of(tmp_path / "unbroken"), atol=1e-3
    )
    assert not (run / "prepared").exists()


@pytest.mark.full
def test_word_vectors_a_task_and_a_loaded_model_give_one_hosts_results(cli, tmp_path):
    corpus, labelled = runs.write_corpus(tmp_path / "corpus.txt"), tmp_path / "labelled.jsonl"
    lines = [line for line in corpus.read_text().splitlines() if line][:100]
    labelled.write_text("\n".join(json.dumps({"text": t, "label": t[5]}) for t in lines))
    short = ["train.steps=10", "log.every_steps=2", "checkpoint.every_steps=10", "log.preview=[]"]
    short.append("log.tensorboard=false")
    gpt = tmp_path / "gpt"
    assert cli("train", *GPT.split(), f"data.train={corpus}", *short, "--workdir", gpt)[0] == 0
    valid = runs.write_corpus(tmp_path / "valid.txt", documents=5, seed=1)
    trainings = {
        "fasttext": ["fasttext:tiny", f"data.train={corpus}", "data.subsample=0"],
        "glove": ["glove:tiny", f"data.train={corpus}", f"data.valid={valid}"],
        "task": ["classify", f"init={gpt}", f"data.train={labelled}", "train.batch_size=8"],
    }
    uses = [
        ["generate", gpt, "the", "--max-new-tokens", "4"],
        ["eval", gpt, "perplexity", "--data", corpus, "--limit", "4", "--json"],
    ]

    def commands(place, *mesh):
        train = (["train", *t, *short, *mesh, "--workdir", place / n] for n, t in trainings.items())
        embed = ["embed", gpt, labelled, "--pooled", "--out", place / "features.npy"]
        return [*train, embed + ["--mesh", "model=2"] * bool(mesh), *uses]

    with two_hosts(tmp_path, *commands(tmp_path / "two", "mesh.fsdp=2"), devices=1) as hosts:
        assert statuses(hosts) == [0, 0], said(tmp_path)
    *_, text, score = (cli(*command)[1] for command in commands(tmp_path / "one"))

    for name in trainings:
        one, two = tmp_path / "one" / name, tmp_path / "two" / name
        np.testing.assert_allclose(runs.losses_of(two), runs.losses_of(one), atol=1e-3)
    vectors = [jaxpt.load(tmp_path / place / "fasttext").vectors for place in ("one", "two")]
    np.testing.assert_allclose(*vectors, atol=1e-4)
    features = [np.load(tmp_path / place / "features.npy") for place in ("one", "two")]
    np.testing.assert_allclose(*features, atol=1e-4)
    printed = (tmp_path / "out0").read_text()
    assert text in printed
    metrics = json.loads(printed.splitlines()[-1])["metrics"]
    assert metrics == pytest.approx(json.loads(score)["metrics"], rel=1e-4)


@pytest.mark.full
def test_a_mistake_on_one_host_ends_both_with_its_message(tmp_path):
    train = ["train", runs.TOY, "--workdir", tmp_path / "run"]
    with two_hosts(tmp_path, train, devices=1, only_second=["data.train=missing.txt"]) as hosts:
        assert statuses(hosts) == [2, 2], said(tmp_path)
    assert all("missing.txt does not exist" in text for text in said(tmp_path))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("DISTRIBUTED=yes", "must be 0 or 1"),
        ("PROCESSES=2", "Also set JAXPT_COORDINATOR and JAXPT_PROCESS_ID"),
        ("COORDINATOR=127.0.0.1 PROCESSES=2 PROCESS_ID=0", "HOST:PORT"),
        ("COORDINATOR=127.0.0.1:1 PROCESSES=two PROCESS_ID=0", "whole number"),
        ("COORDINATOR=127.0.0.1:1 PROCESSES=2 PROCESS_ID=2", "below 2"),
    ],
)
def test_wrong_settings_are_refused(cli, tmp_path, monkeypatch, settings, message):
    monkeypatch.setattr("jax.distributed.initialize", None)
    for setting in settings.split():
        monkeypatch.setenv(*f"JAXPT_{setting}".split("="))
    status, _, error = cli("train", runs.TOY, "--workdir", tmp_path)
    assert status == 2
    assert message in error


def test_a_host_whose_rows_lie_apart_reads_none_between():
    assert _joined({range(6, 8), range(2), range(2, 4)}) == [range(4), range(6, 8)]
