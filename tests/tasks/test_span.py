import itertools
import re

import numpy as np
import pytest

import jaxpt
from jaxpt.data.squad import SpanQuestion, read_squad
from jaxpt.encoder import windows
from jaxpt.tasks.span import Reading, answer_scores, best_span
from tests import encoders, runs
from tests.tasks.building import built, stacked

pytestmark = pytest.mark.xdist_group("span")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Passages of 20 words, in windows of 14."""
    folder = tmp_path_factory.mktemp("span")
    valid = encoders.write_questions(folder / "valid.json", 10, seed=1, filler=14)
    model = runs.train(
        "span",
        folder / "run",
        f"init={encoders.write_vectors(folder / 'vectors.txt')}",
        f"data.train={encoders.write_questions(folder / 'train.json', 100, filler=14)}",
        f"data.valid={valid}",
        "head.dim=32",
        "encoder.max_length=16",
        "data.buckets=1",
        "checkpoint.every_steps=1000",
        "log.tensorboard=false",
    )
    return model, valid


def test_frozen_vectors_learn_answers_that_depend_on_the_question(run):
    result = jaxpt.evaluate(run[0], "span")
    assert result["examples"] == 20
    assert result["metrics"]["exact_match"] == result["metrics"]["f1"] == 1


def test_predictions_point_into_the_passage(run):
    model, valid = run
    found = [(r["id"], r["prediction"], r["answer_start"]) for r in model.predict_file(valid)]
    assert found == [(q.id, q.answers[0], q.answer_start) for q in read_squad(valid)]


@pytest.mark.parametrize("members", [["vectors"], ["gpt"], ["bert"], ["gpt", "bert"]])
def test_targets_cover_the_answer_in_the_windows_that_hold_it(members):
    method = stacked([getattr(encoders, name)() for name in members]).as_encoder()[0]
    text = "zed saw " * 4 + "(bo zed) " + "and then " * 8
    question = SpanQuestion(0, "who", text, ("bo zed",), 33, "")
    passage, asked = method.tokenize_texts([text, "who"])
    parts = windows(method, passage, 16, stride=3, after=asked)
    spelt = {
        text[passage.spans[start - w.offset, 0] : passage.spans[end - w.offset, 1]] if end else None
        for w, (start, end) in zip(parts, Reading(question, passage, parts).targets(), strict=True)
    }
    assert spelt == {"bo zed", None}


def test_truncated_questions_and_lost_answers_are_counted(tmp_path, capsys):
    data = f"data.train={encoders.write_questions(tmp_path / 'train.json', 2)}"
    keys = "encoder.max_length=8", "data.stride=2", "data.max_question_length=5"
    task, _ = built("span", [encoders.vectors()], data, *keys, "head.kind=linear")
    short, long = "mr ada", "the mr ada saw bo and then cy went in di ."
    cases = {
        "whole": (5, short, "ada"),
        "over its own limit": (6, short, "ada"),
        "over half of a window": (5, long, "cy"),
        "in a later window": (2, long, "in di"),
        "longer than a window": (2, long, "ada saw bo and then cy went"),
    }
    questions = [
        SpanQuestion(place, "who " * words, passage, (answer,), 0, place)
        for place, (words, passage, answer) in cases.items()
    ]
    capsys.readouterr()
    list(task.encode(questions[::3]))
    assert "of 2" not in capsys.readouterr().err
    list(task.encode(questions))
    error = capsys.readouterr().err
    assert re.search(r"Truncated 2 of 5 questions.*The first is at over its own limit", error)
    assert re.search(r"1 of 5 answers fit in no window.*first is at longer than a window", error)


@pytest.mark.parametrize("seed", range(10))
def test_the_best_span_is_that_of_an_exhaustive_search(seed):
    method, random = encoders.vectors().as_encoder()[0], np.random.default_rng(seed)
    passage, asked = method.tokenize_texts(["ada " * 30, "who went"])
    parts = windows(method, passage, 12, stride=4, after=asked)
    logits = [random.normal(size=(part.packed.length, 2)) for part in parts]
    _, *expected = max(
        (scores[first + part.offset, 0] + scores[last + part.offset, 1], first, last)
        for part, scores in zip(parts, logits, strict=True)
        for first, last in itertools.product(part.owned, part.seen)
        if first <= last < first + 5
    )
    assert list(best_span(parts, logits, longest=5)) == expected


@pytest.mark.parametrize(
    ("answers", "prediction", "exact", "f1"),
    [
        (["The U.S. Army"], "us  army!", 1, 1),
        (["red", "a red red fox"], "red fox cub", 0, 2 / 3),
        (["theatre"], "atre", 0, 0),
        (["."], "the", 1, 0),  # as in SQuAD 1.1; the scorer of 2.0 gives an F1 of 1
    ],
)
def test_scores(answers, prediction, exact, f1):
    assert answer_scores([answers], [prediction]) == pytest.approx({"exact_match": exact, "f1": f1})


@pytest.mark.full
def test_scores_equal_those_of_torchmetrics(real_data):
    from torchmetrics.functional.text import squad

    questions = read_squad(real_data / "squad" / "dev-v1.1.json.gz")
    assert len(questions) == 10_570
    # It follows SQuAD 2.0 where an answer is mere punctuation, and sums in float32.
    questions = [q for q in questions[::10] if all(any(map(str.isalnum, a)) for a in q.answers)]
    random, predicted = np.random.default_rng(0), []
    for question in questions:
        start, stop = question.answer_span() + random.choice([0, 0, 0, -9, 4, 15], 2)
        predicted.append(question.passage[max(start, 0) : stop])
    theirs = squad(
        [{"id": q.id, "prediction_text": p} for q, p in zip(questions, predicted, strict=True)],
        [{"id": q.id, "answers": {"text": list(q.answers)}} for q in questions],
    )
    expected = {name: value.item() / 100 for name, value in theirs.items()}
    assert 0.2 < expected["exact_match"] < expected["f1"] < 0.9
    ours = answer_scores([question.answers for question in questions], predicted)
    assert ours == pytest.approx(expected, abs=1e-5)
