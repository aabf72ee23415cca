import numpy as np
import pytest

from jaxpt.data.labelled import read_squad
from jaxpt.tasks.span import answer_scores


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
