"""Padding, order and company in a batch never change a result."""

import json

import numpy as np
import pytest

import jaxpt
from tests import encoders, flairs, translators
from tests.elmos import random_elmo
from tests.tasks.building import built, stacked, write_pairs

full = pytest.mark.full


def texts(seed):
    """Four short ones, then four that are long enough to widen a batch."""
    random = np.random.default_rng(seed)
    sizes = [*random.integers(1, 4, 4), *random.integers(18, 30, 4)]
    return [" ".join(random.choice([*encoders.WORDS, "zed"], size)) for size in sizes]


def assert_batches_agree(results_of, items, same):
    whole = results_of(items)
    assert len({str(result) for result in whole}) > 2  # or any order would pass
    for chosen in (np.random.default_rng(0).permutation(len(items)), [3, 0, 2]):
        for index, found in zip(chosen, results_of([items[i] for i in chosen]), strict=True):
            same(found, whole[index])


def close(found, expected):
    np.testing.assert_allclose(found, expected, atol=1e-4, rtol=1e-4)


def model_of(name, folder):
    if name == "flair":
        flairs.write_model(folder / "flair.pt")
        return jaxpt.load(folder / "flair.pt")
    if name == "stack":
        return stacked([encoders.fasttext(), encoders.gpt()])
    others = {"elmo": random_elmo, "cove": translators.cove, "transformer": translators.transformer}
    return (others.get(name) or getattr(encoders, name))()


def usual_and_full(usual, others):
    return [*usual, *(pytest.param(name, marks=full) for name in others)]


@pytest.mark.parametrize(
    "name",
    usual_and_full(["fasttext", "bert"], ["gpt", "elmo", "flair", "cove", "transformer", "stack"]),
)
def test_embeddings(name, tmp_path):
    assert_batches_agree(model_of(name, tmp_path).embed, texts(0), close)


@pytest.mark.parametrize("name", usual_and_full(["flair"], ["gpt", "elmo"]))
def test_loglikelihoods(name, tmp_path):
    answers = [" ada", " mr bo", " saw", " in cy"] * 2
    pairs = list(zip(texts(1), answers, strict=True))
    assert_batches_agree(model_of(name, tmp_path).loglikelihood, pairs, close)


def write_choices(path):
    path.write_text('{"context": "who", "choices": ["ada", "bo"], "label": 0}\n' * 4)
    return path


def write_tagged(path):
    random = np.random.default_rng(0)
    return encoders.write_tagged(path, [encoders.story(random, 4) for _ in range(4)])


# How to write its training file, and a line to predict from a text.
TASKS = {
    "classify": (write_pairs, lambda text: json.dumps({"text": text, "text_pair": text[-5:]})),
    "multiple_choice": (
        write_choices,
        lambda text: json.dumps({"context": text, "choices": ["cy", *text.split()[:2]]}),
    ),
    "tag": (write_tagged, lambda text: "\tO\n".join([*text.split(), ""])),
    "span": (
        lambda path: encoders.write_questions(path, 2),
        lambda text: json.dumps({"id": 1, "context": text, "question": "who went"}),
    ),
}


def same_record(found, expected):
    assert found == {
        name: pytest.approx(value, abs=1e-4) if name == "probabilities" else value
        for name, value in expected.items()
    }


@pytest.mark.parametrize(
    ("name", "head"),
    [
        ("classify", "linear"),
        ("tag", "linear"),
        pytest.param("classify", "deep", marks=full),
        pytest.param("classify", "biattentive", marks=full),
        pytest.param("multiple_choice", "deep", marks=full),
        pytest.param("tag", "bilstm_crf", marks=full),
        pytest.param("tag", "deep", marks=full),
        pytest.param("span", "deep", marks=full),
    ],
)
def test_predictions(name, head, tmp_path, monkeypatch):
    write, line_of = TASKS[name]
    keys = f"data.train={write(tmp_path / 'train')}", f"head.kind={head}"
    task, network = built(name, [encoders.fasttext()], *keys)
    model = task.publish(network)

    def predictions(lines):
        (tmp_path / "new").write_text("\n".join(lines))
        found = list(model.predict_file(str(tmp_path / "new")))
        monkeypatch.setattr("jaxpt.tasks.base._RECORDS_AT_ONCE", 3)  # later files come in groups
        return found

    assert_batches_agree(predictions, list(map(line_of, texts(2))), same_record)
