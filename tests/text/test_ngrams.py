import itertools

import pytest

from jaxpt.text import words as module
from jaxpt.text.words import NgramHasher
from tests.vector_files import fnv, ngrams

WORDS = ["where", "a", "", "</s>", "команда", "札幌", "🙂ok", "<a>", "naïve", "x" * 40]


def listed(hasher, words):
    ids, offsets = hasher.buckets_of(words)
    return [ids[start:stop].tolist() for start, stop in itertools.pairwise(offsets)]


@pytest.mark.parametrize("lengths", [(3, 6), (1, 1), (0, 3), (5, 5), (2, 60)])
def test_buckets_equal_the_plain_formula(lengths, monkeypatch):
    monkeypatch.setattr(module, "_WORDS_AT_ONCE", 3)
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
