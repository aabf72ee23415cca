import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxpt.text.reversible import BpeTokenizer, ReversibleTokenizer, WordTokenizer

SENTENCES = ['Ein Mann (42) trägt ein T-Shirt, "sagt" sie...', "我们 don't </s> <|endoftext|> 3.5%"]


@pytest.fixture(scope="module", params=[BpeTokenizer, WordTokenizer])
def tokenizer(request):
    return ReversibleTokenizer.from_assets(request.param.train(SENTENCES * 2, 290).to_assets())


def test_plain_text_comes_back(tokenizer):
    spaced = [f" {sentence.replace(' ', '  ')}\t" for sentence in SENTENCES]
    for sentence, ids in zip(SENTENCES, tokenizer.encode(spaced), strict=True):
        assert ids.index(tokenizer.end) == len(ids) - 1
        assert tokenizer.decode(ids[:-1]) == sentence


@pytest.fixture(scope="module")
def subwords():
    return BpeTokenizer.train(SENTENCES, 290)


@given(text=st.text())
def test_any_text_returns_from_subwords_but_for_its_spacing(subwords, text):
    assert subwords.decode(subwords.encode([text])[0][:-1]) == " ".join(text.split())


@given(text=st.text("aBé1_ .,'-\"(東タ😀\u0301"))
def test_known_words_return_with_their_punctuation_in_place(text):
    words = WordTokenizer.train([text] * 2, 1000)
    assert words.decode(words.encode([text])[0][:-1]) == " ".join(text.split())


def test_a_word_is_the_same_beside_punctuation_and_a_rare_one_is_unknown():
    words = WordTokenizer.train(['"Hund" Hund, Katze', '"Maus",'], 100)
    assert words.decode(words.encode(['Hund "Katze", Maus'])[0][:-1]) == 'Hund "⁇", ⁇'
