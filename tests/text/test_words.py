import itertools
import unicodedata

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxpt.text.words import NgramHasher, Vocabulary, WordSplitter, chunks, fold_case, is_turkic
from jaxpt.utils.errors import UserError
from tests.vector_files import fnv, ngrams


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Hello, World!!", "hello , world ! !"),
        ("don't re-use new_york 3.5", "don ' t re - use new_york 3 . 5"),
        ("«Привет», ΟΔΟΣ.", "« привет » , οδος ."),
        ("Cafe\u0301s naïve", "cafés naïve"),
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
    assert [fold_case(text[a:b]) for a, b in splitter.spans(text)] == splitter.split(text)


@pytest.mark.parametrize(
    ("folded", "spellings"),
    [
        ("iyi", "İyi İYİ I\u0307yi i\u0307yi"),
        ("ışık", "Işık Is\u0327ık"),
        ("yağlı", "YAĞLI"),
        ("strasse", "Straße STRASSE STRAẞE"),
        ("σοφός", "ΣΟΦΌΣ Σοφόσ σοφο\u0301ς"),
        ("σ", "Σ ς"),
        ("été", "ÉTÉ E\u0301te\u0301"),
        ("fin", "ﬁn FIN"),
        ("şi", "ŞI"),  # Romanian
    ],
)
def test_spellings_of_one_word_fold_alike(folded, spellings):
    assert set(WordSplitter().split(f"{folded} {spellings}")) == {folded}


def test_the_language_decides_what_capital_i_is():
    turkish, english = "Irmak kıyısında kır, kirli değil.", "It is in Diyarbakır, I think."
    assert is_turkic([turkish])
    assert not is_turkic([english])
    assert not is_turkic([])
    splitter = WordSplitter.from_bytes(WordSplitter().for_language_of([turkish]).to_bytes())
    assert splitter.split("KIR KİR Irmak kır kir") == ["kır", "kir", "ırmak", "kır", "kir"]
    assert fold_case(english) == english.lower()


@given(text=st.text(), turkic=st.booleans())
def test_folding_is_final_and_blind_to_composition(text, turkic):
    folded = fold_case(text, turkic)
    assert fold_case(folded, turkic) == folded
    assert fold_case(unicodedata.normalize("NFD", text), turkic) == folded


def test_a_splitter_stored_without_a_folding_keeps_its_words():
    stored = b'{"format": 1, "rule": "split", "lowercase": true, "phrases": []}'
    splitter = WordSplitter.from_bytes(WordSplitter.from_bytes(stored).to_bytes())
    assert splitter.split("İyi Straße E\u0301") == ["i\u0307yi", "straße", "e\u0301"]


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


def test_commonest_first_and_ties_in_code_point_order():
    vocabulary = Vocabulary.by_count(["d", "é", "b", "a", "c"], np.array([2, 2, 2, 1, 7]), 4)
    stored = Vocabulary.from_bytes(vocabulary.to_bytes())
    assert stored.index == {"c": 0, "b": 1, "d": 2, "é": 3}
    assert stored.counts.tolist() == [7, 2, 2, 2]


WORDS = ["where", "a", "", "</s>", "команда", "札幌", "🙂ok", "<a>", "naïve", "x" * 40]


def listed(hasher, words):
    ids, offsets = hasher.buckets_of(words)
    return [ids[start:stop].tolist() for start, stop in itertools.pairwise(offsets)]


@pytest.mark.parametrize("lengths", [(3, 6), (1, 1), (0, 3), (5, 5), (2, 60)])
def test_buckets_equal_the_plain_formula(lengths, monkeypatch):
    monkeypatch.setattr("jaxpt.text.words._WORDS_AT_ONCE", 3)
    expected = [[fnv(ngram) % 2_000_000 for ngram in ngrams(word, *lengths)] for word in WORDS]
    assert listed(NgramHasher(*lengths, 2_000_000), WORDS) == expected


@pytest.mark.parametrize(
    ("text", "known"), [("asteroid", 1988297200), ("команда", 1725507386), ("札幌", 3909947444)]
)
def test_hashes_equal_the_original_programs(text, known):
    buckets = 2**31 - 1
    assert listed(NgramHasher(len(text), len(text), buckets), [text])[0][1] == known % buckets


@pytest.mark.parametrize(
    "hasher", [NgramHasher(3, 6, 0), NgramHasher(0, 0, 9), NgramHasher(4, 3, 9)]
)
def test_ngrams_can_be_switched_off(hasher):
    assert listed(hasher, ["where", "a"]) == [[], []]


def test_no_words_have_no_buckets():
    assert listed(NgramHasher(3, 6, 10), []) == []


@pytest.mark.full
def test_ngrams_equal_the_original_programs_listing(real_formats):
    listing = (real_formats / "fasttext/fb-ngrams.txt").read_text("utf-8")
    entries = [entry.split("\n<end>")[0].split("\n") for entry in listing.split("<start>\n")[1:]]
    assert len(entries) > 3
    for word, *lines in entries:
        shown = [line.rsplit(" ", 6)[0] for line in lines]
        shown = shown[1:] if shown[0] == word else shown
        assert listed(NgramHasher(3, 6, 2**31 - 1), [word]) == [
            [fnv(n) % (2**31 - 1) for n in shown]
        ]


def test_cuts_fall_before_white_space():
    texts = ["one tw", "o \n\n three extraordinarily four"]
    assert list(chunks(texts, 9)) == ["one two", " \n\n three", " extraordinarily", " four"]


@pytest.mark.parametrize("text", ["你好吗。" * 100, "x" * 400, " " * 400])
def test_text_without_spaces_is_bounded_too(text, monkeypatch):
    monkeypatch.setattr("jaxpt.text.words._LONGEST_WORD", 50)
    found = list(chunks(text, 10))
    assert "".join(found) == text
    assert max(map(len, found)) <= 50
    assert all(chunk[0] == text[-1] for chunk in found[1:])


@given(texts=st.lists(st.text("ab \n\t\u00a0")), size=st.integers(1, 9))
def test_chunks_add_up_to_the_text_and_cut_no_word(texts, size):
    found, whole = list(chunks(texts, size)), "".join(texts)
    assert "".join(found) == whole
    assert [word for chunk in found for word in chunk.split()] == whole.split()
