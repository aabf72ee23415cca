import pytest

from jaxpt.text.answers import AnswerScorer


@pytest.mark.parametrize(
    ("answers", "prediction", "exact", "f1"),
    [
        (["The U.S. Army"], "us  army!", 1, 1),
        (["red", "a red red fox"], "red fox cub", 0, 2 / 3),
        (["theatre"], "atre", 0, 0),
        (["."], "the", 1, 0),  # as in SQuAD 1.1; the scorer of 2.0 gives an F1 of 1
        (["1914–18"], "191418", 0, 0),  # the official script keeps a dash
        (["the café of the town"], "Café of town", 1, 1),
        (["北京大学"], "北京", 0, 2 / 3),
        (["《红楼梦》"], "红楼梦。", 1, 1),
        (["维生素A"], "维生素", 0, 6 / 7),
        (["서울에서"], "서울", 0, 2 / 3),
        (["«Война и мир»"], "ВОЙНА И МИР", 1, 1),
        (["Iğdır ırmağı"], "IĞDIR IRMAĞI", 1, 1),
        (["İzmir"], "izmir", 1, 1),
        (["sống an toàn"], "sống toàn", 0, 4 / 5),
    ],
)
def test_scores(answers, prediction, exact, f1):
    scores = AnswerScorer.of(answers).squad([answers], [prediction])
    assert scores == pytest.approx({"exact_match": exact, "f1": f1})


def test_squad_2_scores_questions_with_and_without_answers():
    cases = [
        (["red fox"], "fox"),
        (["red fox"], ""),
        (["the", "owl"], ""),  # an answer without words is dropped
        (["owl"], "an owl"),
        ([], ""),
        ([], "the"),
        ([], "fox"),
    ]
    assert AnswerScorer().squad2(*zip(*cases, strict=True)) == pytest.approx(
        {
            "exact_match": 3 / 7,
            "f1": (3 + 2 / 3) / 7,
            "has_answer_exact_match": 1 / 4,
            "has_answer_f1": (1 + 2 / 3) / 4,
            "no_answer_accuracy": 2 / 3,
        }
    )
