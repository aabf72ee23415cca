"""Sweeps and tables of a GPT with a network, keys and an optimizer of its own."""

import pytest

import jaxpt
from jaxpt.studies.table import plan
from tests import runs
from tests.sweeps import summary_of
from tests.tables import cells_of

METHOD = """
import jax.numpy as jnp
import optax
from flax import nnx

import jaxpt


class Bigram(nnx.Module):
    def __init__(self, vocabulary, dim, gain, rngs):
        self.embed, self.gain = nnx.Embed(vocabulary, dim, rngs=rngs), gain

    def __call__(self, ids, keys):
        return jnp.tanh(self.gain * self.embed(ids))

    def logits(self, states):
        return self.embed.attend(states)


class Mine(jaxpt.Gpt):
    def build(self, rngs):
        model = self.config.model
        return Bigram(self.tokenizer.vocab_size, model.dim, model.gain, rngs)

    def optimizer(self, learning_rate):
        return optax.sgd(learning_rate * self.config.optimizer.boost)

    def publish(self, model):  # with no annotation
        return super().publish(model)


def get_config():
    config = jaxpt.load_config("gpt2:tiny", ["model.dim=16", "model.context=8", "log.preview=[]"])
    config.train.update(steps=4, batch_size=4)
    config.checkpoint.every_steps = 4
    config.log.tensorboard = False
    with config.unlocked():
        config.method = Mine
        config.model.gain = 1.0
        config.optimizer.boost = 1.0
    return config
"""
TABLE = """
from jaxpt import Cell, Run, Table

def get_tables(scale):
    run = Run("mine.py", "data.train=corpus.txt model.gain=3", search="optimizer.boost=0,100")
    score = Cell(run, "perplexity/bits_per_byte", options={"data": "corpus.txt", "limit": 4})
    return [Table("", {"mine": {"bits": score, "size": Cell(run, "cost/parameters")}})]
"""


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runs.write_corpus(tmp_path / "corpus.txt")
    (tmp_path / "mine.py").write_text(METHOD)
    (tmp_path / "table.py").write_text(TABLE)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.full
def test_its_own_keys_are_swept(cli, tmp_path, workers):
    settings = ("data.train=corpus.txt", "model.gain=1,3", "optimizer.boost=0,100")
    status, _, error = cli("sweep", "mine.py", "--workdir=sweep", f"--workers={workers}", *settings)
    assert status == 0, error
    rows = summary_of(tmp_path / "sweep")
    losses = {(row["model.gain"], row["optimizer.boost"]): float(row["mean"]) for row in rows}
    assert len(set(losses.values())) == 4
    assert all(losses[gain, "100.0"] < losses[gain, "0.0"] for gain in ("1.0", "3.0"))
    assert cli("report", "sweep")[0] == cli("report", "sweep/trials/0001")[0] == 0


@pytest.mark.full
def test_a_table_scores_the_network_that_was_trained(cli, tmp_path):
    status, _, error = cli("table", "table.py", "--workdir=work", "--workers=0")
    assert (status, "without --trust-code" in error) == (0, True)
    # The size is read from the log, and only the score needs the code.
    assert [bool(cell["ours"]) for cell in cells_of(tmp_path / "work")] == [False, True]
    status, _, error = cli("table", "table.py", "--workdir=work", "--workers=0", "--trust-code")
    assert status == 0, error
    settings = ("data.train=corpus.txt", "model.gain=3", "optimizer.boost=100")
    model = runs.train("mine.py", tmp_path / "alone", *settings)
    expected = jaxpt.evaluate(model, "perplexity", data="corpus.txt", limit=4)["metrics"]
    bits, size = (float(cell["ours"]) for cell in cells_of(tmp_path / "work"))
    assert (bits, size) == (
        pytest.approx(expected["bits_per_byte"]),
        model.module.embed.embedding.size,
    )


def test_history_scores_it_as_a_language_model_without_being_told():
    slots = plan("history", "small", ["methods=mine.py"]).sheets[1].slots
    assert "bits per byte" in [slot.column for slot in slots if slot.row == "mine"]
