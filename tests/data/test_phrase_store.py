import itertools

import numpy as np
import pytest

from jaxpt.data import word_store as phrase_store
from jaxpt.data.word_store import check_thresholds, find_phrases, learn_phrases, word_store
from jaxpt.text.words import WordSplitter
from jaxpt.utils.errors import UserError

FILLER = "\n".join(f"w{i} w{i + 1} w{i * 7 % 100}" for i in range(100))


def test_scores_follow_the_formula(corpus_of):
    text = "new york !?\n" * 8 + "new\nyork\nnew\n" + "hapax legomenon\n" + "so so " * 50
    store = word_store(corpus_of(text), WordSplitter())
    assert find_phrases(store, 4, min_count=5) == [("new", "york", 8, pytest.approx(3 * 137 / 90))]
    assert find_phrases(store, 4.6, min_count=5) == []


def test_a_rare_pair_stays_split_whatever_the_threshold(corpus_of):
    corpus = corpus_of("new york\n" * 6 + "hapax legomenon\n" + "five times\n" * 5)
    splitter = learn_phrases(corpus, WordSplitter(), [0], min_count=5)
    words = word_store(corpus, splitter).vocabulary(1).words
    assert words == ["new_york", "five", "times", "hapax", "legomenon"]
    listed = find_phrases(word_store(corpus, WordSplitter()), 0, min_count=5)
    assert [phrase[:2] for phrase in listed] == [("new", "york")]
    assert splitter.split("hapax legomenon") == ["hapax", "legomenon"]


def test_a_second_pass_makes_longer_phrases(corpus_of):
    corpus = corpus_of(FILLER + "\nnew york times" * 12)
    once, twice = (learn_phrases(corpus, WordSplitter(), [10] * n, 5) for n in (1, 2))
    assert once.split("New York Times") == ["new_york", "times"]
    assert twice.split("New York Times") == ["new_york_times"]


@pytest.mark.parametrize("block", [1, 2, 7, 1000])
def test_the_store_is_joined_as_the_splitter_joins_text(corpus_of, monkeypatch, block):
    monkeypatch.setattr(phrase_store, "_BLOCK_TOKENS", block)
    text = " ".join(np.random.default_rng(0).choice([*"aaabbc", "a_b", "\n", "\n\n"], 150))
    first = frozenset({("a", "a"), ("a", "b"), ("b", "c"), ("never", "seen")})
    splitter = WordSplitter(phrases=(first, frozenset({("a_b", "a"), ("c", "a_a")})))
    store = word_store(corpus_of(text), splitter)

    assert [store.words[i] for i in store.tokens] == splitter.split(text)
    assert len(set(store.words)) == len(store.words)
    for ends, separator in ((store.line_ends, "\n"), (store.document_ends, "\n\n")):
        parts = text.replace("\n \n", "\n\n").split(separator)
        lengths = filter(None, (len(splitter.split(part)) for part in parts))
        assert ends.tolist() == list(itertools.accumulate(lengths))


@pytest.mark.parametrize("thresholds", [100, [-1], ["high"], [True], [float("nan")]])
def test_bad_thresholds(thresholds):
    with pytest.raises(UserError, match=r"data\.phrases"):
        check_thresholds(thresholds)
