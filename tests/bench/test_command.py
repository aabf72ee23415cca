import json
import os
import subprocess
import sys

import jax
import pytest

from jaxpt.bench import trainer, workloads
from jaxpt.methods import glove, word2vec, word2vec_kernels
from tests import runs


def only(*names):
    return [argument for name in names for argument in ("--only", name)]


def in_new_process(*arguments, **environment):
    command = runs.command("bench", "--json", *arguments)
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_a_wrong_and_a_crashing_kernel_fail_their_checks_and_stop_no_other(cli, monkeypatch):
    right = word2vec_kernels._logistic

    def one_percent_off(*arguments):
        loss, gradient = right(*arguments)
        return loss, 1.01 * gradient

    monkeypatch.setattr(word2vec_kernels, "_logistic", one_percent_off)
    monkeypatch.setattr(word2vec.TileUpdate, "has_cpu_kernel", False)
    monkeypatch.setattr(glove, "loss_and_gradients", lambda *_, **__: 1 / 0)
    names = ("gradients/skipgram", "gradients/glove", "learning/skipgram", "sharding/elmo")
    status, output, error = cli("bench", "--json", *only(*names))

    report = json.loads(output)
    wrong, other, crashed = report["checks"]
    assert status == 1
    assert "2 failed: gradients/skipgram, gradients/glove" in error
    assert (wrong["passed"], other["passed"], crashed["passed"]) == (False, True, False)
    assert wrong["loss_error"] < wrong["loss_tolerance"]
    assert wrong["gradient_error"] == pytest.approx(0.01, rel=0.01)
    assert crashed["exception"] == "ZeroDivisionError: division by zero"
    assert report["skipped"] == [{"name": "sharding/elmo", "reason": "there is one device"}]


def test_a_timing_is_printed_and_leaves_the_users_caches_alone(cli, monkeypatch, tmp_path):
    monkeypatch.setenv("JAXPT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(trainer, "_SECONDS_PER_ROUND", 0.01)
    monkeypatch.setattr(trainer, "matmul_rate", lambda: 1e11)
    monkeypatch.setitem(workloads._TEXT_SIZES, "cpu", workloads._TEXT_SIZES["checked"])
    monkeypatch.setattr(jax, "clear_caches", lambda: None)  # other tests still need them
    folder, used = jax.config.jax_compilation_cache_dir, set()
    advance = trainer.Trainer.advance

    def watched(*arguments):
        used.add(jax.config.jax_compilation_cache_dir)
        return advance(*arguments)

    monkeypatch.setattr(trainer.Trainer, "advance", watched)
    status, output, error = cli("bench", *only("speeds/glove"))
    assert status == 0, error

    name, *figures = output.splitlines()[-1].replace(",", "").replace("%", "").split()
    tokens, gigaflops, percent, _, mebibytes = map(float, figures)
    assert name == "glove"
    assert f"jax {jax.__version__}" in output
    assert min(tokens, mebibytes) > 0
    assert percent == pytest.approx(gigaflops, abs=0.11)
    assert used == {None}
    assert jax.config.jax_compilation_cache_dir == folder
    assert os.environ["JAXPT_CACHE_DIR"] == str(tmp_path)
    assert not list(tmp_path.iterdir())


def test_names_select_by_kind_or_method():
    assert workloads.select(["cbow", "speeds/bert"]) == [
        *("gradients/cbow", "learning/cbow", "speeds/cbow", "speeds/bert")
    ]
    assert workloads.select(["checks"]) + workloads.select(["speeds"]) == workloads.select([])


def test_a_mistyped_name_is_refused_before_jax_is_imported():
    code = "import sys, jaxpt.cli as c; print(c.main(sys.argv[1:]), 'jax' in sys.modules)"
    command = [sys.executable, "-c", code, "bench", "--only", "skipgarm"]
    done = subprocess.run(command, cwd=runs.ROOT, capture_output=True, text=True)
    assert done.stdout.split() == ["2", "False"]
    assert "Did you mean 'skipgram'?" in done.stderr


@pytest.mark.full
def test_the_whole_command_passes():
    report = in_new_process(XLA_FLAGS="")
    assert [check["name"] for check in report["checks"] if check["passed"]] == [
        name for name in workloads.select(["checks"]) if not name.startswith("sharding/")
    ]
    assert [f"speeds/{speed['name']}" for speed in report["speeds"]] == workloads.select(["speeds"])
    for speed in report["speeds"]:
        for key in ("tokens_per_second", "matmul_fraction", "compile_seconds", "peak_memory_bytes"):
            assert speed[key] > 0, (speed["name"], key)
    # 6 per weight of the blocks and the output matrix, and 12 per layer, position and dimension.
    [gpt2] = [speed for speed in report["speeds"] if speed["name"] == "gpt2"]
    by_hand = 6 * (2 * 12 * 128**2 + 1024 * 128) + 12 * 2 * 128 * 128
    assert gpt2["flops_per_second"] / gpt2["tokens_per_second"] == pytest.approx(by_hand, rel=0.02)


@pytest.mark.full
def test_several_devices_are_checked_and_timed():
    names = only("sharding", "skipgram", "gradients/transformer", "attention-dropout/gpt")
    report = in_new_process(*names, JAX_NUM_CPU_DEVICES="4")
    meshes = {check["name"]: check.get("mesh") for check in report["checks"]}
    assert (report["device"]["count"], report["skipped"]) == (4, [])
    assert meshes["sharding/gpt2"] == {"data": 1, "fsdp": 2, "model": 2}
    assert meshes["sharding/skipgram"] == {"data": 1, "fsdp": 4, "model": 1}
