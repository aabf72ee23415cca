import numpy as np
import pytest

from jaxpt import UserError, WordVectors, evaluate

ROYALS = {"man": [1, 0, 0], "woman": [0, 1, 0], "king": [1, 0, 1], "queen": [0, 1, 1]}


@pytest.fixture
def score(tmp_path):
    def score(vectors, questions, **options):
        (tmp_path / "questions").write_text(questions)
        model = WordVectors(list(vectors), list(vectors.values()))
        return evaluate(model, "analogy", data=tmp_path / "questions", **options)

    return score


def test_sections_and_totals_carry_their_coverage(score):
    result = score(
        ROYALS | {"pear": [0, -1, 0]},
        ": family\nman woman king queen\nman woman boy girl\n: empty\na b c d\n"
        ": gram1\nman king woman pear\nman king woman queen\n",
    )
    assert result["examples"] == 3
    assert result["metrics"] == {
        "accuracy": 2 / 3,
        "coverage": 3 / 5,
        "semantic_accuracy": 1,
        "semantic_coverage": 1 / 3,
        "syntactic_accuracy": 1 / 2,
        "syntactic_coverage": 1,
    }
    assert [tuple(section.values()) for section in result["sections"]] == [
        ("family", 1, 0.5, 1, 2),
        ("empty", None, 0, 0, 1),
        ("gram1", 0.5, 1, 2, 2),
    ]


def test_case_is_ignored_and_the_commoner_variant_gives_the_vector(score):
    # Asked as KING, the answer would be pear; WOMAN is nearest, but is a word of the question.
    rarer = {"KING": [0, -1, -1], "WOMAN": [-0.3, 1, 0.7], "pear": [-1, 0, -1]}
    assert score(ROYALS | rarer, "Man Woman KING Queen")["metrics"]["accuracy"] == 1


def test_any_variant_of_the_answer_is_right(score):
    vectors = ROYALS | {"queen": [0, -1, 0], "pear": [0, 0, 1], "Queen": [0, 1, 1]}
    assert score(vectors, "man woman king queen")["metrics"]["accuracy"] == 1


def test_only_the_commonest_words_are_searched(score, capsys):
    vectors, question = ROYALS | {"rare": [-0.3, 1, 0.7]}, "man woman king queen\n"
    assert score(vectors, question, restrict_vocab=0)["metrics"]["accuracy"] == 0
    assert score(vectors, question, restrict_vocab=4)["metrics"]["accuracy"] == 1
    assert score(vectors, question, restrict_vocab=3)["metrics"]["accuracy"] is None
    assert "No question" in capsys.readouterr().err


@pytest.mark.parametrize("objective", ["3cosadd", "3cosmul"])
def test_answers_equal_the_plain_formula(score, objective):
    draw = np.random.default_rng(0)
    vectors = draw.normal(size=(40, 6)) * draw.uniform(0.1, 9, (40, 1))
    unit = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    lines = []
    for _ in range(1100):  # more than one batch
        asked = draw.choice(40, 3, replace=False)
        a, b, c = (1 + unit[asked] @ unit.T) / 2
        scores = b - a + c if objective == "3cosadd" else b * c / (a + 1e-6)
        scores[asked] = -np.inf
        lines.append("w{} w{} w{} w{}\n".format(*asked, scores.argmax()))
    named = {f"w{row}": vector for row, vector in enumerate(vectors)}
    result = score(named, "".join(lines), objective=objective, limit=1090)
    assert (result["examples"], result["metrics"]["accuracy"]) == (1090, 1)


@pytest.mark.parametrize("option", [{"objective": "mul"}, {"restrict_vocab": -1}])
def test_a_wrong_option_is_refused(score, option):
    with pytest.raises(UserError, match=next(iter(option))):
        score(ROYALS, "a b c d", **option)


@pytest.mark.full
def test_every_section_equals_gensims_evaluator(real_formats):
    from gensim.models import KeyedVectors

    path = real_formats / "word2vec/questions-words.txt"
    draw = np.random.default_rng(0)
    # Each pair shares a vector and each side of a section an offset, so many answers are right.
    vectors = {}
    for section in path.read_text().split(": ")[1:]:
        offset = draw.normal(size=24)
        for line in section.splitlines()[1:]:
            base = draw.normal(size=24)
            for word, shift in zip(line.split()[:2], (0, offset), strict=True):
                vectors.setdefault(word, base + shift + draw.normal(size=24) * 0.6)
    for word in list(vectors)[::5]:
        vectors[word.swapcase()] = vectors[word] + draw.normal(size=24) * 0.5
    words = draw.permutation(list(vectors)).tolist()
    matrix = np.array([vectors[word] for word in words], np.float32)
    theirs = KeyedVectors(24)
    theirs.add_vectors(words, matrix)

    accuracy, sections = theirs.evaluate_word_analogies(path, restrict_vocab=900)
    ours = evaluate(WordVectors(words, matrix), "analogy", data=path, restrict_vocab=900)
    assert 0.2 < ours["metrics"]["accuracy"] == accuracy < 0.9
    for our, their in zip(ours["sections"], sections[:-1], strict=True):
        right, wrong = len(their["correct"]), len(their["incorrect"])
        assert (our["examples"], our["accuracy"]) == (right + wrong, right / (right + wrong))
