import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer

from jaxpt.data.store import subword_store
from jaxpt.text.bpe import END_OF_TEXT, ByteBpe

pytestmark = pytest.mark.usefixtures("tiny_shards")

PIECES = [*"at1!é東 \n\t\x1c\x85\xa0\u2003\u2028\u3000", "'s", "  ", " \n", "\n\n", "cat"]


@pytest.fixture(scope="module")
def tokenizer():
    """Has a merge for any two pieces that the pre-tokenizer leaves together."""
    return ByteBpe.train([a + b for a in PIECES for b in PIECES], 1000)


@given(texts=st.lists(st.lists(st.sampled_from(PIECES), max_size=30), min_size=1, max_size=2))
@settings(deadline=None, max_examples=60)
def test_each_document_is_encoded_as_if_whole(corpus_of, tokenizer, texts):
    texts = ["x" + "".join(pieces) for pieces in texts]
    library = Tokenizer.from_buffer(tokenizer.to_bytes())
    expected = [i for text in texts for i in [*library.encode(text).ids, tokenizer.end_of_text]]
    store = subword_store(corpus_of(*texts), tokenizer)
    assert store.read(0, len(store)).tolist() == expected


def test_documents_and_lines(corpus_of, tokenizer):
    corpus = corpus_of("a cat\nsat\n \n\nthen left\n\n", f"one {END_OF_TEXT} more")

    def cut(store, ends):
        spans = zip([0, *ends], ends, strict=False)
        return [tokenizer.decode(store.read(a, b)).removesuffix(END_OF_TEXT) for a, b in spans]

    store = subword_store(corpus, tokenizer)
    assert cut(store, store.document_ends) == list(corpus.documents())
    store = subword_store(corpus, tokenizer, blank_lines_end_documents=True)
    expected = ["a cat\nsat\n", "then left\n", f"one {END_OF_TEXT} more"]
    assert cut(store, store.document_ends) == expected
    assert cut(store, store.line_ends)[:2] == ["a cat\n", "sat\n"]
