"""Files that the original programs wrote, with the values that they are known to hold."""

import numpy as np
import pytest

from jaxpt import UserError
from jaxpt.formats.vectors import read_vectors
from tests.vector_files import fnv

pytestmark = pytest.mark.full


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("fasttext/crime-and-punishment.bin", (291, 5)),
        ("fasttext/toy-model.bin", (22, 5)),
        ("fasttext/lee_fasttext_new.bin", (1763, 10)),
        ("fasttext/lee_fasttext.bin", (1762, 10)),
        ("fasttext/non_ascii_fasttext.bin", (171, 2)),
        ("fasttext/pang_lee_polarity_fasttext.bin", (1694, 100)),
        ("fasttext/lee_fasttext.vec", (1762, 10)),
        ("word2vec/euclidean_vectors.bin", (2747, 10)),
        ("glove/test_glove.txt", (76, 50)),
    ],
)
def test_files_have_their_sizes(real_formats, name, shape):
    model = read_vectors(real_formats / name)
    assert model.vectors.shape == shape
    assert "__label__pos" not in model


@pytest.mark.parametrize(
    ("name", "tolerance"),
    [("crime-and-punishment", 1e-5), ("toy-model", 1e-5), ("lee_fasttext", 1e-4)],
)
def test_a_bin_composes_the_vectors_of_its_vec(real_formats, name, tolerance):
    model = read_vectors(real_formats / f"fasttext/{name}.bin")
    printed = read_vectors(real_formats / f"fasttext/{name}.vec")
    assert model.words == printed.words
    # The oldest version treated </s> differently.
    words = [word for word in model.words if (name, word) != ("lee_fasttext", "</s>")]
    np.testing.assert_allclose(model[words], printed[words], atol=tolerance)


@pytest.mark.parametrize(
    ("name", "word", "start", "tolerance"),
    [
        ("fasttext/crime-and-punishment.bin", "steamtrain", [0.031988, 0.022966, 0.059483], 1e-5),
        ("fasttext/crime-and-punishment.bin", "паровоз", [-0.0033987, 0.056236, 0.036073], 1e-5),
        ("fasttext/lee_fasttext_new.bin", "rejection", [-0.49111, -0.13122, -0.02109], 1e-4),
        ("word2vec/euclidean_vectors.bin", "the", [0.42145327, 0.93435585, -0.05091386], 1e-7),
        ("glove/test_glove.txt", "the", [0.418, 0.24968, -0.41242], 1e-7),
    ],
)
def test_words_have_their_known_vectors(real_formats, name, word, start, tolerance):
    assert read_vectors(real_formats / name)[word][:3] == pytest.approx(start, abs=tolerance)


def test_a_binary_without_newlines_equals_gensims_reading(real_formats):
    from gensim.models import KeyedVectors

    path = real_formats / "word2vec/euclidean_vectors.bin"
    ours, theirs = read_vectors(path), KeyedVectors.load_word2vec_format(path, binary=True)
    assert (ours.words, ours.words[-1]) == (theirs.index_to_key, "fly")
    np.testing.assert_array_equal(ours.vectors, theirs.vectors)


def test_words_in_a_code_page_need_leniency_and_keep_their_vectors(real_formats):
    from gensim.models.fasttext import load_facebook_vectors

    assert "který" in read_vectors(real_formats / "fasttext/non_ascii_fasttext.bin")
    path = real_formats / "fasttext/cp852_fasttext.bin"
    with pytest.raises(UserError, match="--lenient"):
        read_vectors(path)
    model = read_vectors(path, lenient=True)
    assert (len(model), r"kter\xec" in model) == (171, True)

    stored = load_facebook_vectors(str(path), encoding="cp852")
    marked = "<který>".encode("cp852")
    ngrams = [marked[i : i + n] for n in range(2, 5) for i in range(len(marked) - n + 1)]
    rows = [stored.vectors_ngrams[fnv(ngram) % 1000] for ngram in ngrams]
    expected = np.mean([stored.vectors_vocab[stored.key_to_index["který"]], *rows], axis=0)
    assert model[r"kter\xec"] == pytest.approx(expected, abs=1e-5)
