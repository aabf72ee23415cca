import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxpt.methods.pieces import Pieces, Subwords, Words

SENTENCES = ['Ein Mann (42) trägt ein T-Shirt, "sagt" sie...', "我们 don't </s> <|endoftext|> 3.5%"]


@pytest.fixture(scope="module", params=[Subwords, Words])
def pieces(request):
    return Pieces.from_assets(request.param.train(SENTENCES * 2, 290).to_assets())


def test_plain_text_comes_back(pieces):
    spaced = [f" {sentence.replace(' ', '  ')}\t" for sentence in SENTENCES]
    for sentence, ids in zip(SENTENCES, pieces.encode(spaced), strict=True):
        assert ids.index(pieces.end) == len(ids) - 1
        assert pieces.decode(ids[:-1]) == sentence


@pytest.fixture(scope="module")
def subwords():
    return Subwords.train(SENTENCES, 290)


@given(text=st.text())
def test_any_text_returns_from_subwords_but_for_its_spacing(subwords, text):
    assert subwords.decode(subwords.encode([text])[0][:-1]) == " ".join(text.split())


@given(text=st.text("aBé1_ .,'-\"(東タ😀\u0301"))
def test_known_words_return_with_their_punctuation_in_place(text):
    words = Words.train([text] * 2, 1000)
    assert words.decode(words.encode([text])[0][:-1]) == " ".join(text.split())


def test_units_are_the_training_ids_with_their_places(pieces):
    text = "  Ein  T-Shirt, sie"
    units = pieces.units(text)
    assert [*units.values, pieces.end] == pieces.encode([text])[0]
    assert [text[a:b] for a, b in units.spans] == [pieces.label(i) for i in units.values]
    assert set(pieces.units(["Ein", "", "a b"]).words) == {0, 1, 2}
    assert len(pieces.units(" ")) == len(pieces.units([])) == 0


def test_a_word_is_the_same_beside_punctuation_and_a_rare_one_is_unknown():
    words = Words.train(['"Hund" Hund, Katze', '"Maus",'], 100)
    assert words.decode(words.encode(['Hund "Katze", Maus'])[0][:-1]) == 'Hund "⁇", ⁇'
