"""A new network, optimizer and objective, each through training, evaluation and a task."""

import json
import math

import numpy as np
import pytest

import jaxpt
from tests import runs

EXAMPLES = runs.ROOT / "examples"
SMALL = "model.dim=16 model.layers=1 model.heads=2 model.context=16 tokenizer.vocab_size=300"
OWN_KEYS = {
    "gated_convolutions": "model.kernel=3 optimizer.learning_rate=0.02",
    "sign_momentum": "optimizer.beta=0.8 optimizer.learning_rate=0.01",
    "two_tokens_ahead": "objective.ahead_weight=0.5 optimizer.learning_rate=0.02",
}


def marks(name):
    return [pytest.mark.xdist_group(name), *[pytest.mark.full] * (name != "gated_convolutions")]


@pytest.fixture(
    scope="module",
    params=[pytest.param(name, marks=marks(name)) for name in OWN_KEYS],
)
def trained(request, tmp_path_factory):
    folder, file = tmp_path_factory.mktemp(request.param), EXAMPLES / f"{request.param}.py"
    corpus = runs.write_corpus(folder / "corpus.txt")
    held_out = runs.write_corpus(folder / "held-out.txt", documents=8, seed=1)
    keys = f"{SMALL} {OWN_KEYS[request.param]} data.train={corpus} data.valid={held_out}".split()
    keys += ["train.steps=60", "log.every_steps=5", "log.preview=[]"]
    return file, keys, folder, runs.train(file, folder / "run", *keys)


@pytest.mark.parametrize("name", OWN_KEYS)
def test_it_is_one_short_file(name):
    assert len((EXAMPLES / f"{name}.py").read_text().splitlines()) < 80


def test_eval_gives_the_perplexity_that_training_reported(cli, trained):
    *_, folder, model = trained
    reported = model.metrics.get("valid/next_token", model.metrics["valid/loss"])
    assert reported < 0.5 * math.log(model.tokenizer.vocab_size)
    command = ["eval", folder / "run", "perplexity", "--data", folder / "held-out.txt", "--json"]
    assert cli(*command)[0] == 2
    metrics = json.loads(cli(*command, "--trust-code")[1])["metrics"]
    assert math.log(metrics["perplexity"]) == pytest.approx(reported, rel=0.03)


def test_a_task_fine_tunes_it(trained):
    *_, folder, model = trained
    lines = [line for line in (folder / "corpus.txt").read_text().splitlines() if line]
    rows = [
        f"{line.removesuffix(' today')},{line[5] in 'ae'}" for line in lines
    ]  # the topic's vowel
    (folder / "topics.csv").write_text("\n".join(["text,label", *rows]))
    keys = [f"init={folder}/run", f"data.train={folder}/topics.csv", "data.valid_share=0.25"]
    keys += ["train.steps=80", "train.batch_size=32", "optimizer.learning_rate=0.01"]
    keys += ["data.buckets=1", "checkpoint.every_steps=80"]
    task = jaxpt.train(jaxpt.load_config("classify", keys), folder / "task", trust_code=True)
    assert task.metrics["valid/accuracy"] > 0.9
    assert {f"encoder.{name}" for name in model.weights()} <= task.weights().keys()


def test_it_resumes_exactly(trained, tmp_path):
    file, keys, folder, _ = trained
    with runs.signal_after(20), pytest.raises(jaxpt.Interrupted):
        runs.train(file, tmp_path, *keys)
    runs.train(file, tmp_path, *keys)
    runs.assert_same_run(tmp_path, folder / "run")


@pytest.mark.full
def test_it_trains_the_same_on_a_mesh(trained, tmp_path):
    file, keys, folder, _ = trained
    mesh = ["mesh.data=2", "mesh.fsdp=2", "mesh.model=2"]
    runs.on_eight_devices(runs.command("train", file, "--workdir", tmp_path, *keys, *mesh))
    # A sign turns a rounding error into a whole step, so only the start is compared closely.
    ours, theirs = runs.losses_of(tmp_path), runs.losses_of(folder / "run")
    np.testing.assert_allclose(ours[:2], theirs[:2], atol=2e-3)
    np.testing.assert_allclose(ours, theirs, atol=0.1)
    generate = ["generate", tmp_path, "the", "--trust-code"]
    sharded = runs.on_eight_devices(runs.command(*generate, "--mesh", "fsdp=4,model=2"))
    [alone] = jaxpt.load(tmp_path, trust_code=True).generate(["the"], 50)
    assert sharded.startswith(f"the{alone}"[:40])
