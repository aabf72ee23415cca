import numpy as np
import pytest

from jaxpt.data import tag_schemes as scoring
from jaxpt.data.conll import read_tagged
from jaxpt.tasks.tag import accuracy

SCHEMES = {
    "IOB1": "I-PER I-PER B-PER O I-LOC I-LOC I-LOC I-ORG",
    "IOB2": "B-PER I-PER B-PER O B-LOC I-LOC I-LOC B-ORG",
    "BIOES": "B-PER E-PER S-PER O B-LOC I-LOC E-LOC S-ORG",
    "BILOU": "B-PER L-PER U-PER O B-LOC I-LOC L-LOC U-ORG",
    "IOE1": "I-PER E-PER I-PER O I-LOC I-LOC I-LOC I-ORG",
    "IOE2": "I-PER E-PER E-PER O I-LOC I-LOC E-LOC E-ORG",
    "BMES": "B-PER E-PER S-PER O B-LOC M-LOC E-LOC S-ORG",
    "BMEWO": "B-PER E-PER W-PER O B-LOC M-LOC E-LOC W-ORG",
}


@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_scheme_writes_the_same_spans(scheme):
    tags = SCHEMES[scheme].split()
    assert scoring.spans_of(tags) == [("PER", 0, 2), ("PER", 2, 3), ("LOC", 4, 7), ("ORG", 7, 8)]
    assert scoring.scheme_of([tags]) == scheme
    for other in SCHEMES.values():
        assert scoring.in_scheme(other.split(), scheme) == tags


def test_a_change_of_type_starts_a_span():
    assert scoring.spans_of(["B-PER", "I-LOC", "I-LOC"]) == [("PER", 0, 1), ("LOC", 1, 3)]


@pytest.mark.parametrize(
    ("tags", "scheme", "spans"),
    [
        ("B M E S", "BMES", [("", 0, 3), ("", 3, 4)]),
        ("B_PER I_PER B_PER", "IOB2", [("PER", 0, 2), ("PER", 2, 3)]),
        ("O PERSON PERSON CITY O", "IO", [("PERSON", 1, 3), ("CITY", 3, 4)]),
    ],
)
def test_other_spellings(tags, scheme, spans):
    tags = tags.split()
    assert (scoring.scheme_of([tags]), scoring.spans_of(tags)) == (scheme, spans)
    assert scoring.in_scheme(scoring.in_scheme(tags, "BIOES"), scheme) == tags


@pytest.mark.parametrize("tags", ["-LRB- IN IN O", "S M L", "O O PER-B PER-I", "O O b-per", "0 1"])
def test_other_tags_are_not_spans(tags):
    assert scoring.scheme_of([tags.split()]) is None


def test_a_span_is_right_only_as_a_whole_and_ends_with_its_sentence():
    truth = [["B-PER", "I-PER"], ["I-PER", "O", "B-LOC"]]
    predicted = [["B-PER", "O"], ["B-PER", "O", "O"]]
    scores, rows = scoring.span_scores(truth, predicted)
    assert scores == pytest.approx({"precision": 1 / 2, "recall": 1 / 3, "f1": 2 / 5})
    assert [(row["type"], row["f1"], row["spans"]) for row in rows] == [
        ("LOC", 0, 1),
        ("PER", 0.5, 2),
    ]
    assert accuracy(truth, predicted) == 2 / 5


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "scheme"),
    [
        ("conll2003/eng.testa.gz", "IOB1"),
        ("conll2000/test.txt.gz", "IOB2"),
        ("conll2003/eng.testb.gz", "BIOES"),
    ],
)
def test_scores_equal_conlleval(real_data, name, scheme):
    import conlleval

    truth = [scoring.in_scheme(one.tags, scheme) for one in read_tagged(real_data / name)]
    random, known = np.random.default_rng(0), sorted({tag for tags in truth for tag in tags})
    predicted = [
        [known[random.integers(len(known))] if random.random() < 0.2 else tag for tag in tags]
        for tags in truth
    ]
    lines = []
    for pair in zip(truth, predicted, strict=True):
        lines += [*(f"word {a} {b}" for a, b in zip(*pair, strict=True)), ""]
    theirs = conlleval.evaluate(lines)

    scores, rows = scoring.span_scores(truth, predicted)
    evals = theirs["overall"]["chunks"]["evals"]
    expected = {"f1": evals["f1"], "precision": evals["prec"], "recall": evals["rec"]}
    assert scores == pytest.approx(expected, abs=1e-12)
    by_type = {kind: row["evals"]["f1"] for kind, row in theirs["slots"]["chunks"].items()}
    assert {row["type"]: row["f1"] for row in rows} == pytest.approx(by_type, abs=1e-12)
    assert accuracy(truth, predicted) == theirs["overall"]["tags"]["evals"]["rec"]
