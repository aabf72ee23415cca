import pytest

from jaxpt.text import chunks as module
from jaxpt.text.chunks import chunks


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
