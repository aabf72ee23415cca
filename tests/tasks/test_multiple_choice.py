import json

import numpy as np
import pytest

import jaxpt
from jaxpt.formats.export import export
from jaxpt.method import Pretrained
from jaxpt.tasks.multiple_choice import MultipleChoice
from tests import runs
from tests.berts import random_bert

pytestmark = pytest.mark.xdist_group("multiple_choice")


def write_questions(path, count, seed):
    """Of two or three choices, the right one is always the same word."""
    random, lines = np.random.default_rng(seed), []
    for number in range(count):
        choices = random.permutation(
            ["cafe", *random.choice(list("abcd"), 1 + number % 2)]
        ).tolist()
        context = " ".join(random.choice(list("efg"), random.integers(1, 4)))
        lines.append({"context": context, "choices": choices, "label": choices.index("cafe")})
    path.write_text("\n".join(map(json.dumps, lines)))
    return lines


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("choices")
    export(random_bert(layers=1), "hf", folder / "bert")
    write_questions(folder / "train.jsonl", 40, seed=0)
    return folder


@pytest.fixture(scope="module")
def model(folder):
    keys = [f"init={folder / 'bert'}", f"data.train={folder / 'train.jsonl'}", "train.steps=60"]
    return runs.train("multiple_choice", folder / "run", *keys, "encoder.frozen=true")


@pytest.mark.full
def test_a_frozen_encoder_learns_and_reports_its_mix(folder, model, tmp_path):
    questions = write_questions(path := tmp_path / "test.jsonl", 4, seed=1)
    assert jaxpt.evaluate(model, "multiple_choice", data=str(path))["metrics"]["accuracy"] == 1
    for question, record in zip(questions, model.predict_file(str(path)), strict=True):
        assert (record["prediction"], record["choice"]) == (question["label"], "cafe")
        assert len(record["probabilities"]) == len(question["choices"])

    last = [line for line in runs.log_of(folder / "run") if "loss" in line][-1]
    assert last["mix/0"] + last["mix/1"] == pytest.approx(1)
    assert last["mix/0"] != 0.5
    for name, weight in random_bert(layers=1).encoder_weights().items():
        np.testing.assert_array_equal(model.encoder_weights()[name], weight)


def test_a_row_without_choices_keeps_its_place(model, tmp_path):
    rows = [{"context": "e", "choices": c} for c in (["a", "cafe"], None, ["a"], ["cafe", "b"])]
    (path := tmp_path / "new.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert [one["prediction"] for one in model.predict_file(str(path))] == [1, None, None, 0]


def test_without_data_it_is_scored_on_its_held_out_rows(model):
    result = jaxpt.evaluate(model, "multiple_choice")
    assert result["metrics"]["loss"] == pytest.approx(model.metrics["valid/loss"], abs=1e-4)
    assert (result["protocol"]["trained_on"], result["protocol"]["known_words"]) == (None, None)


def test_padded_rows_and_choices_take_no_share_of_the_loss(model):
    logits = np.float32([[1, 2, 50], [3, 1, 2], [9, 0, 0]])
    real = np.array([[1, 1, 0], [1, 1, 1], [0, 0, 0]], bool)
    batch = {"real": real, "answer": np.int32([0, 2, 0])}
    term = model.task.task_loss(model.module, logits[..., None], batch)["label"]
    expected = np.log(np.exp([1, 2]).sum()) - 1 + np.log(np.exp([3, 1, 2]).sum()) - 2
    assert (term.total, term.count) == (pytest.approx(expected), 2)


def test_padding_changes_no_prediction(model):
    short, long = ("e", ["a", "b"]), ("e f g e f g e f", ["a", "b", "c"])
    alone, together = model.predict([short])[0], model.predict([long, short])[1]
    assert together["probabilities"] == pytest.approx(alone["probabilities"], abs=1e-5)


def test_the_baseline_takes_no_weights_from_init(folder):
    keys = ["init=bert", f"data.train={folder / 'train.jsonl'}"]
    pretrained = Pretrained((random_bert(layers=1),))
    for wanted in (True, False):
        config = jaxpt.load_config("multiple_choice", [*keys, f"encoder.pretrained={wanted}"])
        task = MultipleChoice(config, MultipleChoice.prepare(config, pretrained))
        assert bool(task.first_weights(pretrained)) == wanted
