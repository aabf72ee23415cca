import numpy as np
import pytest

from jaxpt import UserError, WordVectors, evaluate
from jaxpt.evaluation.word_vectors import CaselessIndex, nearest_uses, uses_of
from jaxpt.formats.vectors import read_vectors
from jaxpt.methods.embeddings import SubwordVectors, WordEmbeddings
from jaxpt.text.words import NgramHasher
from tests import encoders
from tests.elmos import random_elmo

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
    known = result["protocol"]["known_words"], result["protocol"]["known_questions"]
    assert known == (5 / 11, 3 / 5)
    assert result["metrics"] == {
        "accuracy": 2 / 3,
        "coverage": 3 / 5,
        "semantic_accuracy": 1,
        "semantic_coverage": 1 / 3,
        "syntactic_accuracy": 1 / 2,
        "syntactic_coverage": 1,
        "overall_accuracy": 2 / 5,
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


def test_common_words_that_follow_those_of_init_are_searched(tmp_path):
    (tmp_path / "questions").write_text("man woman king queen")
    vectors = {"rare": [-0.3, 1, 0.7]} | ROYALS
    model = WordEmbeddings(list(vectors), list(vectors.values()), counts=[1, 5, 5, 9, 9])
    result = evaluate(model, "analogy", data=tmp_path / "questions", restrict_vocab=4)
    assert result["metrics"]["accuracy"] == 1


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


# The cosine with `a` falls from `b` to `e`. `B` is a rarer variant that points elsewhere.
WORDS = ["a", "b", "c", "d", "e", "B"]
VECTORS = [[1, 0], [9, 1], [1, 1], [1, 3], [0, 1], [-1, 0]]
MODEL = WordVectors(WORDS, VECTORS)


@pytest.fixture
def pairs(tmp_path):
    (tmp_path / "pairs").write_text("A B 9\na c 5\na d 7\na e 1\na unknown 3\n")
    return tmp_path / "pairs"


def test_spearman_is_reported_with_coverage(pairs):
    result = evaluate(MODEL, "similarity", data=pairs)
    spearman = 1 - 6 * (0 + 1 + 1 + 0) / (4 * (4**2 - 1))
    assert result["metrics"] == {"spearman": pytest.approx(spearman), "coverage": 4 / 5}
    assert (result["examples"], result["protocol"]["pairs"]) == (4, 5)
    assert (result["protocol"]["known_words"], result["protocol"]["known_pairs"]) == (5 / 6, 4 / 5)


def test_turkish_words_are_found_in_any_case_and_kept_apart(score, tmp_path):
    vectors = dict(zip(["kır", "kir", "iyi", "ılık"], ROYALS.values(), strict=True))
    assert score(vectors, "KIR KİR İyi ILIK")["metrics"]["accuracy"] == 1
    (tmp_path / "pairs").write_text("KIR İyi 9\nKİR İyi 1\n")
    model = WordVectors(list(vectors), list(vectors.values()))
    result = evaluate(model, "similarity", data=tmp_path / "pairs")
    assert result["metrics"] == {"spearman": pytest.approx(1), "coverage": 1}


def test_too_few_pairs_are_unscored(pairs, capsys):
    result = evaluate(MODEL, "similarity", data=pairs, limit=1)
    assert result["metrics"] == {"spearman": None, "coverage": 1}
    assert "at least two" in capsys.readouterr().err


def test_unseen_words_are_composed_only_on_request(pairs):
    model = SubwordVectors(WORDS, VECTORS, np.ones((5, 2)), NgramHasher(4, 6, 5))
    assert evaluate(model, "similarity", data=pairs)["examples"] == 4
    assert evaluate(model, "similarity", data=pairs, compose_unknown=True)["examples"] == 5


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "file"), [(None, "EN-WS-353-ALL.txt"), ("simlex999", "EN-SIMLEX-999.txt")]
)
def test_scores_equal_gensims_evaluator(real_data, real_formats, name, file):
    from gensim.models import KeyedVectors

    path = real_formats / "fasttext/lee_fasttext.vec"  # cased
    theirs = KeyedVectors.load_word2vec_format(path)
    _, spearman, unknown = theirs.evaluate_word_pairs(real_data / "word-similarity" / file)
    ours = evaluate(read_vectors(path), "similarity", data=name)["metrics"]
    assert ours == pytest.approx({"spearman": spearman.statistic, "coverage": 1 - unknown / 100})


FILLER = " and then" * 8  # so that the sentences have a shape that other tests compile


@pytest.mark.xdist_group("elmo")
def test_uses_are_whole_words_or_phrases_in_any_case():
    lines = ["Play, replay, plays", "", "a play's (PLAY)", "New  York.", "在札幌市"]
    found = [(use.line, use.excerpt()) for use in uses_of("play", lines)]
    assert found == [
        (1, "[Play], replay, plays"),
        (3, "a [play]'s (PLAY)"),
        (3, "a play's ([PLAY])"),
    ]
    assert [use.excerpt() for use in uses_of("new york", lines)] == ["[New York]."]
    assert [use.excerpt() for use in uses_of("札幌", lines)] == ["在[札幌]市"]
    for word, line in [("straße", "STRASSE"), ("café", "Cafe\u0301"), ("kır", "KIR")]:
        assert [use.word for use in uses_of(word, [f"kir {line}."])] == [line]
    [use] = uses_of("play", ["a " * 5000 + "play" + " b" * 5000])
    assert len(use.before + use.after) == 800
    assert len(use.excerpt()) < 140


@pytest.mark.xdist_group("elmo")
def test_the_nearest_uses_are_those_of_greatest_cosine(monkeypatch):
    monkeypatch.setattr("jaxpt.evaluation.word_vectors._USES_PER_CALL", 3)
    model, lines = random_elmo(), [f"{name} saw Zed{FILLER}" for name in encoders.NAMES]
    vectors = np.stack([model.embed([line])[0][1, 1] for line in lines])
    cosines = vectors @ vectors[4] / np.linalg.norm(vectors, axis=1) / np.linalg.norm(vectors[4])
    nearest = nearest_uses(model, "saw", lines[4], iter(lines), topn=4, layer=1)
    assert [use.line - 1 for _, use in nearest] == np.argsort(-cosines)[:4].tolist()
    np.testing.assert_allclose([c for c, _ in nearest], np.sort(cosines)[::-1][:4], atol=1e-5)


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["saw"], 0, "1.0000  2     bo [saw] and then"),
        (["bo", "--corpus", "other"], 2, "does not occur in other"),
        (["went"], 2, "not a word of the context"),
        (["saw", "--layer", 3], 2, "layers 0 to 2"),
        (["saw", "bo"], 2, "one WORD"),
    ],
)
@pytest.mark.xdist_group("elmo")
def test_the_command(cli, tmp_path, monkeypatch, arguments, status, message):
    monkeypatch.setattr("jaxpt.cli.models.load_model", lambda _: random_elmo())
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text").write_text(f"nothing\nbo saw{FILLER}\n")
    (tmp_path / "other").write_text("nothing\n")
    done = cli("neighbors", "model", "--context", f"bo saw{FILLER}", "--corpus", "text", *arguments)
    assert done[0] == status
    assert message in done[2 if status else 1]


@pytest.mark.xdist_group("elmo")
def test_word_vectors_have_no_context(cli, tmp_path):
    vectors = encoders.write_vectors(tmp_path / "vectors.txt")
    _, _, error = cli("neighbors", vectors, "saw", "--context", "bo saw", "--corpus", vectors)
    assert "same in every context" in error


def test_an_accent_matches_whether_it_is_attached_or_apart():
    index = CaselessIndex(["cafe", "café", "Zoe\u0308"])
    assert index.rows(["Cafe\u0301", "zoë", "zoe"]).tolist() == [1, 2, -1]
