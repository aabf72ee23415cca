import pytest

from jaxpt.data.labelled import Labelled
from jaxpt.tasks.classify import Classify
from jaxpt.tasks.configs import ClassifyConfig
from jaxpt.tasks.labels import LabelColumn, Labels, scores_of
from jaxpt.utils.errors import UserError


def records(*labels):
    return [Labelled(f"line {n}", ("text",), label) for n, label in enumerate(labels, 1)]


def described(labels, **keys):
    config = ClassifyConfig().replace({f"data.{name}": value for name, value in keys.items()})
    config, facts = Classify.describe(config, records(*labels))
    kind = "several" if config.data.multi_label else "score" if config.data.regression else "class"
    return kind, facts["labels"]


def test_spellings_of_a_label_are_one_class(capsys):
    column = LabelColumn(records("10", "2", "2.0", "2", "Yes", "yes", "yes"))
    assert column.names() == ["2", "10", "yes"]
    assert "'10' is at line 1" in capsys.readouterr().err


def test_labels_are_found_by_name_or_synonym():
    labels = Labels(["POSITIVE", "NEGATIVE"], {"0": "negative", "1": "positive"})
    assert labels.outputs(records("0", "1.0", "negative")).tolist() == [1, 0, 1]
    assert Labels(["LABEL_0", "LABEL_1"], {}).find("1") == 1
    with pytest.raises(UserError, match="line 2: the label 'neutral' is not one of"):
        labels.outputs(records("0", "neutral"))
    with pytest.raises(UserError, match="line 1 has 2 labels"):
        labels.outputs(records(("0", "1")))


def test_one_bad_score_does_not_turn_scores_into_classes():
    assert not LabelColumn(records("1", "2.0", "3")).are_scores()
    bad = records("1.5", "n/a", "3")
    assert LabelColumn(bad).are_scores()
    with pytest.raises(UserError, match="line 2: the score 'n/a'"):
        scores_of(bad)


@pytest.mark.parametrize(
    ("labels", "kind", "names"),
    [
        ([("a", "b"), "c, d", ()], "several", ["a", "b", "c, d"]),
        (["['a', 'b']", "['c']", "[]"], "several", ["a", "b", "c"]),
        (["[ 2 10]", "[3]"], "several", ["2", "3", "10"]),
        (["joy", "fear", "Joy, fear"], "several", ["fear", "joy"]),
        (["a, b|c", "c", "a, b"], "several", ["a, b", "c"]),
        (["1;2", "3"], "several", ["1", "2", "3"]),
        (["1,2,3", "2,4"], "several", ["1", "2", "3", "4"]),
        (["15, 17", "3"], "several", ["3", "15", "17"]),
        ([("0", "1", "1"), ("1.0", "0.0", "0.0")], "several", ["0", "1", "2"]),
        (
            ["Arts, culture", "Food, drink", "Food"],
            "class",
            ["Arts, culture", "Food", "Food, drink"],
        ),
        (["[none]", "some"], "class", ["[none]", "some"]),
        (["-1", *"01" * 20], "class", ["-1", "0", "1"]),
        (["NA", "EU"], "class", ["EU", "NA"]),
        (["#love", "#fail!"], "class", ["#fail!", "#love"]),
        (["4,5", "2,2", "3"], "score", []),
        (["4,5", "0,05"], "score", []),
        (["-0,5", "1,5"], "score", []),
    ],
)
def test_the_kind_of_label_is_recognised(labels, kind, names):
    assert described(labels) == (kind, names)


def test_two_whole_numbers_need_a_key():
    labels = ["17", "15", "15,17", "3,27"]
    with pytest.raises(UserError, match=r"line 3: .*'15,17'.*multi_label=true or data\.regression"):
        described(labels)
    assert described(labels, multi_label=True) == ("several", ["3", "15", "17", "27"])
    assert described(labels, regression=True) == ("score", [])


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        *((["a", "b", x], "line 3: .* missing") for x in ("#N/A", "#DIV/0!", "#NAME?", "#ЗНАЧ!")),
        ([("a", "#REF!"), "b"], "line 1: .* missing"),
        (["-1", *"012" * 7], "line 1: .* missing"),
        (["0", "1", "NA"], "line 3: .* missing"),
        ([("0.2", "0.8"), ("0.5", "0.5")], "one of several scores"),
    ],
)
def test_what_is_no_label_does_not_become_a_class(labels, message):
    with pytest.raises(UserError, match=message):
        described(labels)


@pytest.mark.parametrize(
    ("label", "expected"),
    [
        (("2", "0"), [1, 0, 1]),
        ("1,0", [1, 1, 0]),
        ("[2]", [0, 0, 1]),
        ("", [0, 0, 0]),
        (("0", "1", "1"), [0, 1, 1]),
    ],
)
def test_an_examples_labels_are_found_however_they_are_listed(label, expected):
    [record] = records(label)
    assert Labels(["0", "1", "2"], {}).indicators(record, False).tolist() == expected
