import itertools
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxpt.data.word_store import word_store
from jaxpt.text.words import WordSplitter
from jaxpt.utils.errors import UserError

pytestmark = pytest.mark.usefixtures("tiny_shards")

AWKWARD = st.sampled_from(
    [*"aAB1_.' \n\n\t\x0b\x0c\x1c\x85\xa0\u2028\u0301ΣİßĲ東タ。", "  ", "Cat"]
)
ANY = st.characters(codec="utf-8", min_codepoint=27, exclude_characters="\ufeff")
TEXTS = st.lists(AWKWARD | AWKWARD | ANY, max_size=40).map("".join).map("{} z".format)


def lines_of(store):
    ends = itertools.pairwise([0, *store.line_ends])
    return [[store.words[i] for i in store.read(start, stop)] for start, stop in ends]


@pytest.mark.parametrize("splitter", [WordSplitter(), WordSplitter("whitespace", False)], ids=str)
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


def test_a_corpus_without_words_is_refused(corpus_of):
    with pytest.raises(UserError, match="no text in"):
        word_store(corpus_of("\u200b"), WordSplitter())
