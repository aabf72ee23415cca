import numpy as np
import pytest

from jaxpt.methods import embeddings as module
from jaxpt.methods.embeddings import SubwordVectors, WordEmbeddings
from jaxpt.text.words import NgramHasher, WordSplitter
from tests.vector_files import composed

WORDS = ["red", "fox", "</s>"]
WORD_ROWS, NGRAM_ROWS = np.split(np.random.default_rng(0).normal(size=(53, 4)), [3])
LOWER = WordSplitter("split", lowercase=True)


def subword(**options):
    return SubwordVectors(WORDS, WORD_ROWS, NGRAM_ROWS, NgramHasher(3, 6, 50), **options)


def test_lookups_follow_the_splitters_case_rule():
    model = WordEmbeddings(WORDS, WORD_ROWS, splitter=LOWER)
    assert model["Red"] == pytest.approx(WORD_ROWS[0])
    assert "red" not in dict(model.most_similar("RED"))
    assert model.sentence_vector("Red, fox!") == pytest.approx(model.sentence_vector(WORDS[:2]))
    assert "Red" not in WordEmbeddings(WORDS, WORD_ROWS, splitter=WordSplitter("split", False))
    assert "Red" not in WordEmbeddings(WORDS, WORD_ROWS)


def test_a_word_is_the_mean_of_its_own_row_and_its_ngrams(monkeypatch):
    monkeypatch.setattr(module, "_WORDS_AT_ONCE", 2)
    expected = [composed(word, [WORD_ROWS[row]], NGRAM_ROWS) for row, word in enumerate(WORDS)]
    np.testing.assert_allclose(subword().vectors, expected, atol=1e-6)


@pytest.mark.parametrize("word", ["foxes", "Лиса"])
def test_an_unseen_word_is_the_mean_of_its_ngrams(word):
    assert word not in subword()
    assert subword()[word] == pytest.approx(composed(word, [], NGRAM_ROWS), abs=1e-6)
    lowered = composed(word.lower(), [], NGRAM_ROWS)
    assert subword(splitter=LOWER)[word] == pytest.approx(lowered, abs=1e-6)


def test_an_unseen_word_without_ngrams_has_no_vector():
    model = SubwordVectors(WORDS, WORD_ROWS, NGRAM_ROWS, NgramHasher(5, 6, 50))
    with pytest.raises(KeyError, match="Did you mean 'fox'"):
        model["ox"]


def test_a_sentence_includes_unseen_words():
    vectors = [composed("red", [WORD_ROWS[0]], NGRAM_ROWS), composed("wolf", [], NGRAM_ROWS)]
    expected = np.mean([vector / np.linalg.norm(vector) for vector in vectors], axis=0)
    assert subword().sentence_vector("red wolf") == pytest.approx(expected, abs=1e-6)
