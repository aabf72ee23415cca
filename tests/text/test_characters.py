import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxpt.text.characters import Alphabet

KNOWN = "aZé\u0301東😀\x00\ud800\U0010ffff"


@pytest.fixture(scope="module")
def alphabet():
    return Alphabet.from_bytes(Alphabet.count([KNOWN], 100).to_bytes())


@given(text=st.text(st.sampled_from(f"{KNOWN} \n") | st.characters()))
def test_known_characters_return_and_each_other_one_is_unknown(alphabet, text):
    expected = "".join(c if c in f"{KNOWN} \n" else "<unk>" for c in text)
    assert alphabet.decode(alphabet.encode(text)) == expected
