"""Methods in one file, as encoders: a network of one's own, and a new objective on BERT's."""

import shutil
import sys

import numpy as np
import pytest
from flax import nnx

import jaxpt
from jaxpt.formats.export import export
from jaxpt.method import Context
from jaxpt.registry import method_class
from jaxpt.storage.run_folder import RunFolder
from tests import encoders, runs

EXAMPLES = runs.ROOT / "examples"
BRIEFLY = "train.steps=2", "log.tensorboard=false"

pytestmark = pytest.mark.xdist_group("outside")


def untrained(**overridden):
    config = jaxpt.load_config(EXAMPLES / "next_byte.py", ["model.dim=2", "precision=float32"])
    method = type("Changed", (method_class(config.method),), overridden)(config, {})
    return method.publish(method.build(nnx.Rngs(0)))


def test_a_word_has_the_state_after_its_last_id_whatever_else_is_in_the_batch():
    model = untrained()
    alone, _ = model.embed([["a", "bank"], ["a", "much", "longer", "sentence"]])
    expected = model.module(np.array([list(b"   a"), list(b"bank")]))
    np.testing.assert_allclose(alone, expected[None], atol=1e-6)
    each_byte = model.module(np.array([list(b"    "), list(b"   a"), list(b"  at")]))
    np.testing.assert_allclose(model.pool(["at", "a longer one"])[0], each_byte.mean(0), atol=1e-6)


@pytest.mark.parametrize(
    ("overridden", "message"),
    [
        ({"word_ids": lambda self, word: []}, "word_ids gave no id for 'a'"),
        ({"states": lambda self, model, ids, *_: model.embed(ids)}, "must return a list"),
        ({"states": lambda self, model, ids, *_: [ids]}, "must return a list"),
    ],
)
def test_a_wrong_hook_is_named(overridden, message):
    with pytest.raises(jaxpt.UserError, match=message):
        untrained(**overridden).embed([["a"]])


@pytest.mark.parametrize("stack", ["", pytest.param(",vectors.txt", marks=pytest.mark.full)])
def test_a_tasks_run_keeps_the_code_and_runs_it_only_if_trusted(tmp_path, monkeypatch, stack):
    monkeypatch.chdir(tmp_path)
    code = (EXAMPLES / "next_byte.py").read_text() + "\nopen('ran', 'w').close()\n"
    (tmp_path / "next_byte.py").write_text(code)
    (tmp_path / "labels.csv").write_text("text,label\nada went,a\nbo saw,b\n")
    encoders.write_vectors(tmp_path / "vectors.txt")
    runs.train("next_byte.py", "bytes", "data.train=labels.csv", "model.dim=2", *BRIEFLY)
    keys = [f"init=[bytes{stack}]", "data.train=labels.csv", "head.dim=2", "train.batch_size=2"]
    config = jaxpt.load_config("classify", [*keys, *BRIEFLY])
    trained = jaxpt.train(config, "task", trust_code=True)
    shutil.rmtree("bytes")
    for name in ("next_byte.py", "ran"):
        (tmp_path / name).unlink()
    for name in [name for name in sys.modules if "jaxpt_file_" in name]:
        monkeypatch.delitem(sys.modules, name)

    for opening in (lambda: jaxpt.load("task"), lambda: jaxpt.train(config, "task")):
        with pytest.raises(jaxpt.UserError, match=r"encoder\.py.*--trust-code"):
            opening()
    assert not (tmp_path / "ran").exists()
    opened = jaxpt.load("task", trust_code=True)
    assert (tmp_path / "ran").exists()
    assert list(opened.predict_file("labels.csv")) == list(trained.predict_file("labels.csv"))


@pytest.mark.full
def test_a_subclass_of_bert_scores_its_own_objective_and_exports_its_encoder(tmp_path):
    keys = [f"data.train={runs.write_corpus(tmp_path / 'corpus.txt')}", "model.dim=8", *BRIEFLY]
    model = runs.train(EXAMPLES / "replaced_tokens.py", tmp_path / "run", *keys)
    run = RunFolder(tmp_path / "run")
    method = method_class(run.config().method)(run.config(), run.assets())
    batch = method.dataset().batch(0, range(4))
    top = model.module.encoder(batch["ids"], batch["segments"], batch["length"]).top
    logits, total = np.asarray(model.module.detector(top))[..., 0], 0.0
    for row, ids in enumerate(batch["ids"]):
        scored, original = batch["scored"][row], ids.copy()
        original[batch["positions"][row][scored]] = batch["targets"][row][scored]
        signed = np.where(original != ids, -logits[row], logits[row])[: batch["length"][row]]
        total += np.logaddexp(0, signed).sum()
    term = method.loss(model.module, batch, Context(None, {}))["replaced"]
    assert (term.total, term.count) == (pytest.approx(total, rel=1e-5), batch["length"].sum())

    export(model, "hf", tmp_path / "hf")
    [theirs], [ours] = (one.embed(["the nab"]) for one in (jaxpt.load(tmp_path / "hf"), model))
    np.testing.assert_allclose(theirs, ours, atol=1e-6)
