import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxpt.text import words as module
from jaxpt.text.words import chunks


def test_cuts_fall_before_white_space():
    texts = ["one tw", "o \n\n three extraordinarily four"]
    assert list(chunks(texts, 9)) == ["one two", " \n\n three", " extraordinarily", " four"]


@pytest.mark.parametrize("text", ["你好吗。" * 100, "x" * 400, " " * 400])
def test_text_without_spaces_is_bounded_too(text, monkeypatch):
    monkeypatch.setattr(module, "_LONGEST_WORD", 50)
    found = list(chunks(text, 10))
    assert "".join(found) == text
    assert max(map(len, found)) <= 50
    assert all(chunk[0] == text[-1] for chunk in found[1:])


@given(texts=st.lists(st.text("ab \n\t\u00a0")), size=st.integers(1, 9))
def test_chunks_add_up_to_the_text_and_cut_no_word(texts, size):
    found, whole = list(chunks(texts, size)), "".join(texts)
    assert "".join(found) == whole
    assert [word for chunk in found for word in chunk.split()] == whole.split()
