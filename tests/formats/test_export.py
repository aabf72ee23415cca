import gzip
import re
import shutil
import subprocess

import numpy as np
import pytest

from jaxpt import Model, UserError, WordVectors
from jaxpt.formats import word2vec as rows
from jaxpt.formats import word2vec as text_vectors
from jaxpt.formats.export import export
from jaxpt.formats.vectors import read_vectors
from jaxpt.methods.embeddings import SubwordVectors
from jaxpt.text.words import NgramHasher
from tests.vector_files import VECTORS, WORDS, binary_file

FORMATS = ["word2vec", "word2vec-binary", "glove", "fasttext"]
PLAIN = WordVectors(WORDS, VECTORS)
SUBWORD = SubwordVectors(
    WORDS,
    VECTORS,
    np.random.default_rng(1).normal(size=(101, 4)),
    NgramHasher(2, 5, 101),
    counts=np.arange(20, 20 - len(WORDS), -1),
    settings={"ws": 8, "model": "cbow", "t": 0.001},
)


@pytest.mark.parametrize("suffix", ["", ".gz", ".bz2", ".xz"])
@pytest.mark.parametrize("format", FORMATS)
def test_every_float32_comes_back_exactly(tmp_path, format, suffix, monkeypatch):
    monkeypatch.setattr(rows, "BLOCK_BYTES", 1 << 13)
    bits = np.random.default_rng(0).integers(2**32, size=(len(WORDS), 200), dtype=np.uint32)
    vectors = np.nan_to_num(bits.view(np.float32))
    vectors[:, :3] = [np.finfo(np.float32).max, np.finfo(np.float32).smallest_subnormal, 0]
    export(WordVectors(WORDS, vectors), format, tmp_path / f"out{suffix}")
    model = read_vectors(tmp_path / f"out{suffix}")
    assert model.words == WORDS
    np.testing.assert_array_equal(model.vectors, vectors)


@pytest.mark.parametrize(
    ("format", "expected"),
    [
        ("word2vec", b"2 2\nthe 0.1 -2\n\xc3\xa9 0.25 0\n"),
        ("glove", b"the 0.1 -2\n\xc3\xa9 0.25 0\n"),
        ("word2vec-binary", binary_file(["the", "é"], [[0.1, -2], [0.25, 0]])),
    ],
)
def test_files_have_the_originals_layout(tmp_path, format, expected):
    export(WordVectors(["the", "é"], [[0.1, -2], [0.25, 0]]), format, tmp_path / "out.gz")
    assert gzip.decompress((tmp_path / "out.gz").read_bytes()) == expected


@pytest.mark.parametrize("format", ["word2vec-binary", "fasttext"])
def test_random_models_come_back_from_the_binary_formats(tmp_path, format, monkeypatch):
    draw, letters = np.random.default_rng(0), list("ab1.-<>/é\x01\x0b\x85\xa0\ufeff語😀")
    for case in range(150):
        monkeypatch.setattr(rows, "BLOCK_BYTES", int(draw.choice([64, 101, 1 << 16])))
        spelt = ("".join(draw.choice(letters, draw.integers(1, 9))) for _ in range(case % 20 + 1))
        words, dim = list(dict.fromkeys(spelt)), draw.choice([1, 2, 3, 50])
        shortest, buckets = draw.integers(1, 4), draw.choice([0, 1, 37])
        model = SubwordVectors(
            words,
            draw.normal(size=(len(words), dim)) * 10.0 ** draw.integers(-40, 30),
            draw.normal(size=(buckets, dim)),
            NgramHasher(shortest, shortest + draw.integers(4), buckets),
            counts=draw.integers(1, 2**40, len(words)),
        )
        export(model, format, path := tmp_path / draw.choice(["out", "out.gz"]))
        back = read_vectors(path)
        assert back.words == words
        np.testing.assert_array_equal(back.vectors, model.vectors)
        if format == "fasttext":
            np.testing.assert_array_equal(back.get("unseen"), model.get("unseen"))
            np.testing.assert_array_equal(back.counts, model.counts)


def test_a_bin_keeps_ngrams_counts_and_settings(tmp_path):
    export(SUBWORD, "fasttext", tmp_path / "out")
    model = read_vectors(tmp_path / "out")
    np.testing.assert_array_equal(model[[*WORDS, "unseen"]], SUBWORD[[*WORDS, "unseen"]])
    np.testing.assert_array_equal(model.counts, SUBWORD.counts)
    assert model.settings.items() >= SUBWORD.settings.items()


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("word", ["red wine", "a\nb", "a\tb", "a\0", "", "caf\udcc3"])
def test_a_word_that_could_not_be_read_back_is_refused(tmp_path, format, word):
    with pytest.raises(UserError, match=re.escape(repr(word))):
        export(WordVectors(["ok", word], VECTORS[:2]), format, tmp_path / "out")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("model", "format", "message"),
    [
        (WordVectors(["a", "b"], [[1], [np.nan]]), "glove", "'b' is not finite"),
        (WordVectors([], np.ones((0, 3))), "word2vec", "no vectors"),
        (Model(), "glove", "needs word vectors"),
        (PLAIN, "word2vek", "Did you mean 'word2vec'"),
    ],
)
def test_what_cannot_be_written_is_refused(tmp_path, model, format, message):
    with pytest.raises(UserError, match=message):
        export(model, format, tmp_path / "out")


def test_a_failed_export_leaves_the_old_file(tmp_path, monkeypatch):
    def fill_the_disk(words, vectors):
        raise OSError("No space left on device")

    monkeypatch.setattr(text_vectors, "_format_rows", fill_the_disk)
    (tmp_path / "out").write_text("old")
    with pytest.raises(OSError, match="No space"):
        export(PLAIN, "word2vec", tmp_path / "out")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.full
@pytest.mark.parametrize("format", FORMATS[:3])
def test_gensim_opens_our_vectors(tmp_path, format):
    from gensim.models import KeyedVectors

    export(SUBWORD, format, tmp_path / "out")
    theirs = KeyedVectors.load_word2vec_format(
        tmp_path / "out", binary=format == "word2vec-binary", no_header=format == "glove"
    )
    assert theirs.index_to_key == WORDS
    np.testing.assert_array_equal(theirs.vectors, SUBWORD.vectors)


@pytest.mark.full
@pytest.mark.parametrize(("model", "unseen"), [(SUBWORD, ["steamtrain", "волк"]), (PLAIN, [])])
class TestOurBin:
    @pytest.fixture
    def path(self, tmp_path, model):
        export(model, "fasttext", tmp_path / "out.bin")
        return str(tmp_path / "out.bin")

    def test_opens_in_gensim(self, path, model, unseen):
        from gensim.models.fasttext import load_facebook_model

        theirs = load_facebook_model(path).wv
        assert theirs.index_to_key == WORDS
        np.testing.assert_allclose(theirs[WORDS + unseen], model[WORDS + unseen], atol=1e-6)

    @pytest.mark.skipif(not shutil.which("fasttext"), reason="needs the fasttext program")
    def test_opens_in_the_original_program(self, path, model, unseen):
        def ask(command, text):
            printed = subprocess.check_output(["fasttext", command, path], input=text.encode())
            return np.array([line.split()[-4:] for line in printed.splitlines()], float)

        words = WORDS + unseen
        text = " ".join(words) + "\n"
        np.testing.assert_allclose(ask("print-word-vectors", text), model[words], atol=1e-4)
        sentence = ask("print-sentence-vectors", text)[0]
        np.testing.assert_allclose(sentence, model.sentence_vector(text), atol=1e-4)


def test_untouched_buckets_are_no_decompression_bomb(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxpt.data.readers._ANY_EXPANSION_BYTES", 1000)
    buckets = np.zeros((100_000, 4), np.float32)
    model = SubwordVectors(["ab"], np.ones((1, 4), np.float32), buckets, NgramHasher(3, 6, 100_000))
    export(model, "fasttext", tmp_path / "model.bin.xz")
    assert (tmp_path / "model.bin.xz").stat().st_size * 500 < buckets.nbytes
    assert read_vectors(tmp_path / "model.bin.xz").words == ["ab"]
