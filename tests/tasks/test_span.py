import itertools
import json
import re

import numpy as np
import pytest

import jaxpt
from jaxpt.data.squad import SpanQuestion, read_squad
from jaxpt.encoder import windows
from jaxpt.tasks.span import Reading, best_span, whole_characters
from jaxpt.text.answers import AnswerScorer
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


@pytest.mark.full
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
    assert task.count_truncated(questions) == 2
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
    score, *expected = max(
        (scores[first + part.offset, 0] + scores[last + part.offset, 1], first, last)
        for part, scores in zip(parts, logits, strict=True)
        for first, last in itertools.product(part.owned, part.seen)
        if first <= last < first + 5
    )
    assert list(best_span(parts, logits, longest=5)) == [*expected, score]


def test_a_span_keeps_its_letters_marks():
    text = "वह दिल्ली गया"
    assert text[slice(*whole_characters(text, 4, 8))] == "दिल्ली"


def write_rows(path, rows):
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


def test_every_row_gets_a_prediction_in_its_place(run, tmp_path):
    model, valid = run
    questions = list(read_squad(valid))
    rows = [{"question": q.text, "context": q.passage} for q in questions]
    rows[1:1] = [{"question": " ", "context": "mr ada"}, {"question": "who", "context": None}]
    found = list(model.predict_file(write_rows(tmp_path / "a.jsonl", rows)))
    assert [record["id"] for record in found] == list(range(22))
    answers = [question.answers[0] for question in questions]
    assert [record["prediction"] for record in found] == [answers[0], "", "", *answers[1:]]
    assert "no_answer_score" not in found[0]


def test_long_answers_raise_the_limit_on_a_span(tmp_path):
    for answer, limit in (("山" * 45, 45), ("ada " * 29, 30)):
        row = {"question": "who", "context": answer, "answers": [answer]}
        data = f"data.train={write_rows(tmp_path / 'a.jsonl', [row])}"
        task, _ = built("span", [encoders.vectors()], data, with_network=False)
        assert task.config.data.max_answer_length == limit
        assert "no_answer_threshold" not in task.facts


def some_unanswerable(path, count, seed):
    """A passage names a person or a place, and is asked for both."""
    random, rows = np.random.default_rng(seed), []
    for number in range(count):
        cue, name = ["mr", "in"][number % 2], random.choice(encoders.NAMES)
        context = " ".join(random.permutation([f"{cue} {name} went", *["and", "then"] * 7]))
        for word, own in (("who", "mr"), ("where", "in")):
            answers = [name] if own == cue else []
            rows.append({"question": f"{word} went", "context": context, "answers": answers})
    return write_rows(path, rows)


def test_the_no_answer_score_is_the_lowest_windows_less_the_best_spans(tmp_path):
    data = f"data.train={some_unanswerable(tmp_path / 'a.jsonl', 1, 0)}"
    task, network = built("span", [encoders.vectors()], data, "encoder.max_length=14")
    model = task.publish(network)
    [reading] = task.readings([SpanQuestion(0, "who", "and " * 15 + "bo", (), 0, "")])
    assert (reading.targets(), task.facts["no_answer_threshold"]) == ([(0, 0)] * 2, 0)
    logits = [np.zeros((window.packed.length, 2)) for window in reading.windows]
    logits[0][0], logits[1][-1] = (9, 9), (2, 3)
    for null, expected in (((1, 3), ("bo", 60, -1)), ((3, 4), ("", None, 2))):
        logits[1][0] = null
        assert tuple(model._answer(reading, logits, 0.0).values()) == expected
    assert model._answer(reading, logits, None) == {"prediction": "bo", "answer_start": 60}


@pytest.mark.full
def test_frozen_vectors_learn_when_there_is_no_answer(tmp_path):
    valid = some_unanswerable(tmp_path / "valid.jsonl", 10, seed=1)
    model = runs.train(
        "span",
        tmp_path / "run",
        f"init={encoders.write_vectors(tmp_path / 'vectors.txt')}",
        f"data.train={some_unanswerable(tmp_path / 'train.jsonl', 200, seed=0)}",
        f"data.valid={valid}",
        "head.dim=32",
        "encoder.max_length=16",
        "data.buckets=1",
        "checkpoint.every_steps=1000",
    )
    result = jaxpt.evaluate(model, "span")
    assert (result["protocol"]["unanswerable"], result["protocol"]["no_answer_threshold"]) == (
        10,
        0,
    )
    assert result["metrics"]["has_answer_f1"] == result["metrics"]["no_answer_accuracy"] == 1
    abstains = [record["no_answer_score"] > 0 for record in model.predict_file(valid)]
    assert abstains == [not question.answers for question in read_squad(valid)]


@pytest.mark.full
def test_scores_equal_those_of_torchmetrics(real_data):
    from torchmetrics.functional.text import squad

    questions = list(read_squad(real_data / "squad" / "dev-v1.1.json.gz"))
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
    scorer = AnswerScorer.of([question.passage for question in questions])
    ours = scorer.squad([question.answers for question in questions], predicted)
    assert ours == pytest.approx(expected, abs=1e-5)
