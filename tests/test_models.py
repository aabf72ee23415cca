import numpy as np
import pytest

from jaxpt import UserError, WordVectors

HALF_ROOT = np.sqrt(0.5)


@pytest.fixture
def model():
    vectors = {
        "man": [2, 0, 0],
        "woman": [0, 3, 0],
        "king": [1, 0, 1],
        "queen": [0, 1, 1],
        "nothing": [0, 0, 0],
        "new_york": [-1, 0, 0],
    }
    return WordVectors(list(vectors), list(vectors.values()))


def test_words_are_looked_up_like_keys(model):
    assert model["king"].tolist() == [1, 0, 1]
    assert model[["woman", "man"]].tolist() == [[0, 3, 0], [2, 0, 0]]
    assert ("king" in model, "King" in model, 3 in model) == (True, False, False)
    assert (len(model), model.dim, next(iter(model))) == (6, 3, "man")


def test_changing_a_result_does_not_change_the_model(model):
    vector = model["king"]
    vector += 1
    assert model["king"].tolist() == [1, 0, 1]


@pytest.mark.parametrize(
    ("word", "hint"),
    [("quen", "'queen'"), ("KING", "'king'"), ("New York", "'new_york'"), ("zzz", "commoner")],
)
def test_an_unknown_word_is_a_key_error_and_a_user_error(model, word, hint):
    with pytest.raises(KeyError) as caught:
        model[word]
    assert isinstance(caught.value, UserError)
    assert str(caught.value).startswith(f"{word!r} is not in")
    assert hint in str(caught.value)


def test_similarity_is_the_cosine(model):
    assert model.similarity("man", "king") == pytest.approx(HALF_ROOT)
    assert model.similarity("man", "nothing") == 0


def test_most_similar_leaves_out_the_query_and_breaks_ties_by_frequency(model):
    words, cosines = zip(*model.most_similar("man"), strict=True)
    assert words == ("king", "woman", "queen", "nothing", "new_york")
    assert cosines == pytest.approx([HALF_ROOT, 0, 0, 0, -1])
    assert [word for word, _ in model.most_similar("man", topn=2)] == ["king", "woman"]


def test_most_similar_sums_unit_vectors(model):
    query = np.array([HALF_ROOT - 1, 1, HALF_ROOT])
    cosine = query @ [0, HALF_ROOT, HALF_ROOT] / np.linalg.norm(query)
    expected = [("queen", pytest.approx(cosine))]
    assert model.most_similar(["king", "woman"], ["man"], topn=1) == expected
    assert model.most_similar(["king", "woman", ("man", -1)], topn=1) == expected
    assert model.most_similar(query, topn=1) == expected


def test_most_similar_can_be_limited(model):
    assert [word for word, _ in model.most_similar("queen", restrict_vocab=2)] == ["woman", "man"]
    assert model.most_similar("man", topn=0) == []
    assert model.most_similar("man", topn=None) == pytest.approx([1, 0, HALF_ROOT, 0, 0, -1])


@pytest.mark.parametrize("positive", [[], np.ones(2)])
def test_most_similar_refuses_a_query_without_direction(model, positive):
    with pytest.raises(UserError, match="word or"):
        model.most_similar(positive)


def test_a_sentence_is_the_mean_of_its_unit_vectors(model):
    assert model.sentence_vector("man  woman nothing unknown\n").tolist() == [0.5, 0.5, 0]
    assert model.sentence_vector(["man", "man", "woman"]) == pytest.approx([2 / 3, 1 / 3, 0])
    assert model.sentence_vector("").tolist() == [0, 0, 0]


def test_words_must_match_rows_one_to_one():
    with pytest.raises(UserError, match="shape"):
        WordVectors(["a", "b"], np.ones((3, 2)))
    with pytest.raises(UserError, match="'b' is given twice"):
        WordVectors(["a", "b", "b"], np.ones((3, 2)))


@pytest.mark.full
def test_most_similar_equals_gensims():
    from gensim.models import KeyedVectors

    words = [f"w{row}" for row in range(500)]
    vectors = np.random.default_rng(0).normal(size=(500, 20)).astype(np.float32)
    ours, theirs = WordVectors(words, vectors), KeyedVectors(20)
    theirs.add_vectors(words, vectors)
    for query in [
        {"positive": "w1"},
        {"negative": ["w1"]},
        {"positive": ["w1", "w2"], "negative": "w3", "topn": 50},
        {"positive": [("w1", 0.3), vectors[7]], "negative": [("w3", 2.0)]},
        {"positive": vectors[:2], "restrict_vocab": 30},
    ]:
        expected = theirs.most_similar(**query)
        assert ours.most_similar(**query) == [(w, pytest.approx(c, abs=1e-6)) for w, c in expected]
