import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxpt.text.words import WordSplitter
from jaxpt.utils.errors import UserError


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Hello, World!!", "hello , world ! !"),
        ("don't re-use new_york 3.5", "don ' t re - use new_york 3 . 5"),
        ("«Привет», ΟΔΟΣ.", "« привет » , οδος ."),
        ("Cafe\u0301s naïve", "cafe\u0301s naïve"),
        ("हिन्दी भाषा।", "हिन्दी भाषा ।"),
        ("كَتَبَ، می\u200cخواهم", "كَتَبَ ، می\u200cخواهم"),
        ("東京のタワーにGo。", "東 京 の タワー に go 。"),
        ("한국어 말", "한국어 말"),
        ("a\u00a0b\u200bc\u3000d\x07e", "a b c d e"),
        ("ok👍🏽❤️👩\u200d🔬", "ok 👍🏽 ❤️ 👩\u200d🔬"),
    ],
)
def test_split_puts_punctuation_apart_in_any_script(text, expected):
    assert WordSplitter().split(text) == expected.split(" ")


def test_whitespace_cuts_at_ascii_spaces_only():
    splitter = WordSplitter("whitespace", lowercase=False)
    assert splitter.split(" Hi,\tthere.\u00a0.\r\n東京 ") == ["Hi,", "there.\u00a0.", "東京"]


@pytest.mark.parametrize("rule", ["split", "whitespace"])
@given(text=st.text())
def test_spans_point_at_the_words(rule, text):
    splitter = WordSplitter(rule)
    assert [text[a:b].lower() for a, b in splitter.spans(text)] == splitter.split(text)


def test_phrases_are_joined_from_the_left_and_within_lines():
    first = frozenset({("new", "york"), ("york", "times")})
    splitter = WordSplitter(phrases=(first, frozenset({("new_york", "times")})))
    text = "The New  York Times, new\nYork Times"
    assert splitter.split(text) == ["the", "new_york_times", ",", "new", "york_times"]
    assert text[slice(*splitter.spans(text)[1])] == "New  York Times"
    assert WordSplitter.from_bytes(splitter.to_bytes()) == splitter


def test_the_first_stored_format_still_opens():
    stored = b'{"format": 1, "rule": "whitespace", "lowercase": false, "phrases": [[["A", "b"]]]}'
    assert WordSplitter.from_bytes(stored).split("A b c.") == ["A_b", "c."]


@pytest.mark.parametrize(
    ("stored", "cause"),
    [
        (b"{", "damaged"),
        (b"[]", "damaged"),
        (b'{"format": 1}', "damaged"),
        (b'{"format": 9}', "newer"),
    ],
)
def test_a_bad_stored_splitter_is_refused(stored, cause):
    with pytest.raises(UserError, match=cause):
        WordSplitter.from_bytes(stored)
