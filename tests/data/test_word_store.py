import itertools
import re
import tracemalloc

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxpt.data.word_store import (
    _words_of,
    find_phrases,
    learn_phrases,
    sum_sorted,
    total,
    word_store,
)
from jaxpt.methods.configs import check_thresholds
from jaxpt.text.words import FOLDINGS, WordSplitter
from jaxpt.utils.errors import UserError

pytestmark = pytest.mark.usefixtures("tiny_shards")

AWKWARD = st.sampled_from(
    [*"aAB1_.' \n\n\t\x0b\x0c\x1c\x85\xa0\u2028\u0301ΣİIıßĲ東タ。", "  ", "Cat"]
)
ANY = st.characters(codec="utf-8", min_codepoint=27, exclude_characters="\ufeff")
TEXTS = st.lists(AWKWARD | AWKWARD | ANY, max_size=40).map("".join).map("{} z".format)
SPLITTERS = [WordSplitter(), WordSplitter(folding="turkic"), WordSplitter("whitespace", False)]


def lines_of(store):
    ends = itertools.pairwise([0, *store.line_ends])
    return [[store.words[i] for i in store.read(start, stop)] for start, stop in ends]


@pytest.mark.parametrize("splitter", SPLITTERS, ids=str)
@given(texts=st.lists(TEXTS, min_size=1, max_size=2))
@settings(deadline=None, max_examples=60)
def test_the_store_holds_what_the_splitter_gives(corpus_of, splitter, texts):
    store = word_store(corpus_of(*texts), splitter)
    lines = [splitter.split(line) for text in texts for line in [*text.split("\n"), ""]]
    documents = [sum(map(len, group)) for full, group in itertools.groupby(lines, bool) if full]
    assert lines_of(store) == list(filter(None, lines))
    assert store.document_ends.tolist() == np.cumsum(documents).tolist()
    words = list(itertools.chain(*lines))
    assert dict(zip(store.words, store.counts, strict=True)) == {w: words.count(w) for w in words}


def test_vocabulary_and_ids(corpus_of):
    store = word_store(corpus_of("c b a\nB d d d c"), WordSplitter())
    vocabulary = store.vocabulary(min_count=2)
    assert (vocabulary.words, vocabulary.counts.tolist()) == (["d", "b", "c"], [3, 2, 2])
    assert store.ids_in(vocabulary)[store.tokens].tolist() == [2, 1, -1, 1, 0, 0, 0, 2]
    assert store.vocabulary(1, max_words=2).words == ["d", "b"]
    assert store.lines_in(1, 99).tolist() == [0, 0, 1, 1, 1, 1, 1]
    with pytest.raises(UserError, match=re.escape("commonest occurs 3 time(s)")):
        store.vocabulary(4)


def test_each_folding_has_its_own_store(corpus_of):
    corpus = corpus_of("İyi iyi KIR")
    stores = [word_store(corpus, WordSplitter(folding=name)) for name in FOLDINGS]
    expected = [{"iyi", "kir"}, {"iyi", "kır"}, {"i\u0307yi", "iyi", "kir"}]
    assert [set(store.words) for store in stores] == expected


def test_a_line_without_spaces_is_not_held_as_a_string_a_word():
    count = 200_000
    line = "".join(map(chr, np.random.default_rng(0).integers(0x4E00, 0x5000, count)))
    splitter, pieces = WordSplitter(), pa.array([line])
    splitter.split("compiled")
    tracemalloc.start()
    words, indices, _ = _words_of(splitter, pieces)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert "".join(words[i] for i in indices) == line
    assert peak < 25 * count  # a string of one character takes 76 bytes


def test_a_corpus_without_words_is_refused(corpus_of):
    with pytest.raises(UserError, match="no text in"):
        word_store(corpus_of("\u200b"), WordSplitter())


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
    monkeypatch.setattr("jaxpt.data.word_store._BLOCK_TOKENS", block)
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


def test_sums_survive_several_levels_of_merging(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxpt.data.word_store._RUNS_PER_MERGE", 3)
    monkeypatch.setattr("jaxpt.data.word_store._ENTRIES_PER_READ", 8)
    random = np.random.default_rng(0)
    runs = [np.sort(random.integers(200, size=size)) for size in [0, *random.integers(60, size=25)]]
    blocks = list(total((sum_sorted(keys, np.ones(len(keys))) for keys in runs), tmp_path))

    keys, counts = np.unique(np.concatenate(runs), return_counts=True)
    np.testing.assert_array_equal(np.concatenate([block.keys for block in blocks]), keys)
    np.testing.assert_array_equal(np.concatenate([block.sums for block in blocks]), counts)
    assert max(len(block.keys) for block in blocks) < 60
    assert not list(tmp_path.iterdir())
