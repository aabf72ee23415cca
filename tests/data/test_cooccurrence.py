import numpy as np
import pytest

from jaxpt.data import cooccurrence
from jaxpt.data.cooccurrence import cooccurrences
from jaxpt.data.word_store import word_store
from jaxpt.text.words import WordSplitter
from jaxpt.utils.errors import UserError


def counted(corpus, window, min_count=1):
    store = word_store(corpus, WordSplitter())
    vocabulary = store.vocabulary(min_count)
    counts = cooccurrences(store, vocabulary, window)
    return vocabulary, counts.rows(range(len(vocabulary)), len(vocabulary))


def test_unknown_words_take_no_room_and_lines_end_windows(corpus_of):
    vocabulary, counts = counted(corpus_of("a rare b a\nb"), window=2, min_count=2)
    assert vocabulary.words == ["a", "b"]
    assert counts.tolist() == [[1.0, 2.0], [2.0, 0.0]]


@pytest.mark.parametrize("block_pairs", [9, 300, 1 << 20])
def test_counts_equal_the_plain_loop_however_they_are_cut(corpus_of, monkeypatch, block_pairs):
    monkeypatch.setattr(cooccurrence, "_BLOCK_PAIRS", block_pairs)
    monkeypatch.setattr(cooccurrence, "_BLOCK_GROUPS", 8)
    monkeypatch.setattr(cooccurrence, "_PILES", 3)
    monkeypatch.setattr("jaxpt.data.word_store._ENTRIES_PER_READ", 32)
    random = np.random.default_rng(0)
    lines = [
        [f"w{n}" for n in random.zipf(1.2, size) % 70] for size in random.integers(40, size=30)
    ]
    vocabulary, counts = counted(corpus_of("\n".join(map(" ".join, lines))), 4, min_count=3)

    expected = np.zeros_like(counts)
    for line in lines:
        ids = [vocabulary.index[word] for word in line if word in vocabulary.index]
        for i, a in enumerate(ids):
            for j, b in enumerate(ids):
                if 0 < abs(i - j) <= 4:
                    expected[a, b] += 1 / abs(i - j)
    np.testing.assert_allclose(counts, expected, rtol=1e-6)


def test_a_list_of_words_has_no_cooccurrences(corpus_of):
    with pytest.raises(UserError, match="no line holds two words"):
        counted(corpus_of("a\nb\na\nb"), window=5)
