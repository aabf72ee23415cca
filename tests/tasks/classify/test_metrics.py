import numpy as np
import pytest

from jaxpt.data.labelled import Labelled
from jaxpt.tasks.classify import (
    Labels,
    are_scores,
    class_metrics,
    labels_of,
    score_metrics,
    scores_of,
)
from jaxpt.utils.errors import UserError


def records(*labels):
    return [Labelled(f"line {n}", ("text",), label) for n, label in enumerate(labels, 1)]


def test_two_classes():
    truth, predicted = np.repeat([[1, 1, 0, 0], [1, 0, 1, 0]], [6, 2, 3, 4], axis=1)
    precision, recall = 6 / 9, 6 / 8
    assert class_metrics(truth, predicted, 2, positive=1) == pytest.approx(
        {
            "accuracy": 10 / 15,
            "f1": 2 * precision * recall / (precision + recall),
            "matthews": np.corrcoef(truth, predicted)[0, 1],
        }
    )
    assert class_metrics(truth, 0 * truth, 2, positive=1)["matthews"] == 0


def test_more_classes_leave_out_one_that_never_occurs():
    truth, predicted = np.array([[0, 0, 1, 1, 2, 2], [0, 1, 1, 1, 2, 0]])
    x, y = (np.eye(4)[one] - np.eye(4)[one].mean(0) for one in (truth, predicted))
    metrics = class_metrics(truth, predicted, 4, positive=None)
    assert metrics["f1"] == pytest.approx((1 / 2 + 4 / 5 + 2 / 3) / 3)
    assert metrics["matthews"] == pytest.approx(
        (x * y).sum() / np.sqrt((x**2).sum() * (y**2).sum())
    )


def test_scores_with_ties():
    truth, predicted = np.array([[1.0, 2, 2, 5], [1, 4, 2, 3]])
    assert score_metrics(truth, predicted) == pytest.approx(
        {
            "pearson": np.corrcoef(truth, predicted)[0, 1],
            "spearman": np.corrcoef([1, 2.5, 2.5, 4], predicted)[0, 1],
            "rmse": 2**0.5,
        }
    )
    assert score_metrics(truth, np.ones(4))["pearson"] is None


def test_spellings_of_a_label_are_one_class(capsys):
    assert labels_of(records("10", "2", "2.0", "2", "Yes", "yes", "yes")) == ["2", "10", "yes"]
    assert "'10' is at line 1" in capsys.readouterr().err


def test_labels_are_found_by_name_or_synonym():
    labels = Labels(["POSITIVE", "NEGATIVE"], {"0": "negative", "1": "positive"})
    assert labels.outputs(records("0", "1.0", "negative")).tolist() == [1, 0, 1]
    assert Labels(["LABEL_0", "LABEL_1"], {}).find("1") == 1
    with pytest.raises(UserError, match="line 2: the label 'neutral' is not one of"):
        labels.outputs(records("0", "neutral"))


def test_one_bad_score_does_not_turn_scores_into_classes():
    assert not are_scores(records("1", "2.0", "3"))
    bad = records("1.5", "n/a", "3")
    assert are_scores(bad)
    with pytest.raises(UserError, match="line 2: the score 'n/a'"):
        scores_of(bad)
