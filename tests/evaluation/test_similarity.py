import numpy as np
import pytest

from jaxpt import WordVectors, evaluate
from jaxpt.formats.vectors import read_vectors
from jaxpt.methods.embeddings import SubwordVectors
from jaxpt.text.words import NgramHasher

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
