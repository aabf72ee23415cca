import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxpt import WordVectors
from jaxpt.formats.vectors import read_vectors
from jaxpt.formats.word2vec import write_glove, write_word2vec

AWKWARD = st.sampled_from([*"12.-e#\"'\x0b\x0c\x1c\x85\xa0\u2028", "nan"])
CHARACTER = AWKWARD | st.characters(codec="utf-8", exclude_characters=" \t\n\r\0")
WORD = st.lists(CHARACTER, min_size=1, max_size=3).map("".join)
NUMBER = st.floats(width=32, allow_nan=False, allow_infinity=False)
MODELS = st.integers(2, 4).flatmap(
    lambda dim: st.dictionaries(WORD, st.tuples(*[NUMBER] * dim), min_size=1, max_size=4)
)


@pytest.mark.parametrize("write", [write_word2vec, write_glove])
@given(model=MODELS)
def test_any_words_and_numbers_come_back(tmp_path_factory, write, model):
    path, vectors = tmp_path_factory.getbasetemp() / "vectors.txt", list(model.values())
    write(WordVectors(list(model), vectors), path)
    found = read_vectors(path)
    assert found.words == list(model)
    np.testing.assert_array_equal(found.vectors, vectors)
