import bz2
import codecs
import gzip
import lzma
import pickle
import random
import struct
import tracemalloc

import numpy as np
import pytest

from jaxpt import UserError
from jaxpt.formats import word2vec as rows
from jaxpt.formats import word2vec as text_vectors
from jaxpt.formats.vectors import read_vectors
from tests.saved import zipped, zstd
from tests.vector_files import VECTORS, WORDS, binary_file, composed, fasttext_file, text_file


def bin_file(words=WORDS, vectors=VECTORS, **options):
    return fasttext_file(words, vectors, lengths=(0, 0), **options)


def glove_file(words=WORDS, vectors=VECTORS):
    return text_file(words, vectors, header=False)


WRITERS = [text_file, glove_file, binary_file, bin_file]
LAYOUTS = {
    "word2vec": text_file(),
    "glove": glove_file(),
    "trailing space": text_file(end=b" \n"),
    "some trailing spaces": text_file().replace(b"\n", b" \n", 4),
    "crlf": text_file(end=b"\r\n"),
    "cr": text_file(end=b"\r"),
    "blank lines": b"\n" + text_file(end=b"\n\n"),
    "no last line end": text_file()[:-1],
    "tabs": glove_file().replace(b" ", b"\t"),
    "wide spaces": text_file().replace(b" ", b"  "),
    "byte-order mark": codecs.BOM_UTF8 + text_file(),
    "glove with a mark": codecs.BOM_UTF8 + glove_file(),
    "utf-16": text_file(end=b"\r\n").decode().encode("utf-16"),
    "binary": binary_file(),
    "binary without newlines": binary_file(end=b""),
    "fasttext 12": bin_file(),
    "fasttext 11": bin_file(version=11),
    "fasttext without magic": bin_file(version=0),
    "fasttext classifier": bin_file(labels=["__label__a", "__label__b"]),
    "gzip": gzip.compress(text_file()),
    "bzip2": bz2.compress(binary_file()),
    "xz": lzma.compress(bin_file()),
}


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        (tmp_path / "vectors").write_bytes(content)
        return read_vectors(tmp_path / "vectors", **options)

    return read


@pytest.mark.parametrize("block_bytes", [37, 1 << 23])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_is_recognised_by_content(read, layout, block_bytes, monkeypatch):
    monkeypatch.setattr(rows, "BLOCK_BYTES", block_bytes)
    model = read(LAYOUTS[layout])
    assert model.words == WORDS
    np.testing.assert_array_equal(model.vectors, VECTORS)


@pytest.mark.parametrize("end", [b"\n", b" \n", b"\r\n", b" \r\n"])
def test_regular_text_takes_the_fast_path(end):
    words, vectors = text_vectors._parse_quickly(text_file(header=False, end=end), 4)
    assert words == [word.encode() for word in WORDS]
    np.testing.assert_array_equal(vectors, VECTORS)


@pytest.mark.parametrize("write", WRITERS)
@pytest.mark.parametrize("odd", ["\ufeffthe", "", "a\rb", "\u2028", "\x01"])
def test_odd_words_are_kept_as_they_are(read, write, odd):
    assert read(write(["the", odd, "end"], VECTORS[:3])).words == ["the", odd, "end"]


@pytest.mark.parametrize("first_bytes", [b"5\n1?", b"1 2?", b"\n\n\n?", b"    ", b"\0\0\0\0"])
def test_binary_floats_that_look_like_text_are_still_binary(read, first_bytes):
    vectors = VECTORS.copy()
    vectors[0] = struct.unpack("<f", first_bytes)
    np.testing.assert_array_equal(read(binary_file(WORDS, vectors)).vectors, vectors)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("limit", [1, 3, 100])
def test_a_limit_keeps_the_first_words(read, layout, limit):
    model = read(LAYOUTS[layout], max_words=limit)
    assert model.words == WORDS[:limit]
    np.testing.assert_array_equal(model.vectors, VECTORS[:limit])


@pytest.mark.parametrize("write", [text_file, glove_file, binary_file])
def test_damage_beyond_the_limit_does_not_matter(read, write):
    assert read(write()[:-15], max_words=len(WORDS) - 1).words == WORDS[:-1]


@pytest.mark.parametrize("write", WRITERS)
def test_a_word_that_is_not_utf8_is_named_or_spelt_out(read, write):
    content = write([b"a", b"caf\xc3", b"caf\xc4", b"z"], VECTORS[:4])
    with pytest.raises(UserError, match=r"row 2: the word b'caf\\xc3'.*--lenient"):
        read(content)
    model = read(content, lenient=True)
    assert model.words == ["a", r"caf\xc3", r"caf\xc4", "z"]
    np.testing.assert_array_equal(model.vectors, VECTORS[:4])


@pytest.mark.parametrize("write", WRITERS)
def test_a_repeated_word_keeps_its_first_vector(read, write, capsys):
    model = read(write(["a", "b", "a", "c"], VECTORS[:4]))
    assert model.words == ["a", "b", "c"]
    np.testing.assert_array_equal(model.vectors, VECTORS[[0, 1, 3]])
    assert "row 3: 'a' has come before" in capsys.readouterr().err


@pytest.mark.parametrize("write", WRITERS)
@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_a_value_that_is_not_finite_is_refused(read, write, value):
    vectors = VECTORS.copy()
    vectors[4, 2] = value
    with pytest.raises(UserError, match=r"row 5: the vector of 'паровоз'.*finite"):
        read(write(WORDS, vectors))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a 1 2\nb 1\nc 1 2\n", r"line 2 \(row 2, 'b'\): 1 numbers .* sets 2"),
        (b"3 2\na 1 2\n\nb 1 2 3\n", r"line 4 \(row 2, 'b'\): 3 numbers"),
        (b"2 3\na 1 2\nb 1 2\n", r"line 2 \(row 1, 'a'\): 2 numbers .* sets 3"),
        (b"a 1 2\nb 1 \nc 1 2\n", "row 2, 'b'"),
        (b"a 1 2\nred wine 1 2\n", "row 2, 'red'.* has a space"),
        (b"a 1 2\nb 1 0,5\n", "row 2, 'b'.*'0,5' is not a number"),
        (b"a 1 2\nb 1 1e99\n", "row 2: .*finite"),
        (b"a 1 2\nb 1", "row 2, 'b'.*cut short"),
        (b"3 2\na 1 2\nb 1 2\n", "cut short at row 3: its header promises 3"),
        (b"3 2\n", "cut short at row 1"),
        (b"0 300\n", "no vectors"),
        (b" \n", "is empty"),
        (b"Some ordinary prose, from 1851.\nMore of it.\n", "not a file of word vectors"),
        (binary_file()[:-6], "cut short at row 9"),
        (binary_file().replace(b"9 4", b"8 4", 1), "goes on after row 8"),
        (bin_file()[:100], "cut short of the 9 dictionary entries"),
        (gzip.compress(bin_file()[:100]), "cut short at row 1 of its 9 dictionary entries"),
        (gzip.compress(bin_file()[:-170]), "cut short at row 9 of the 9 in its input matrix"),
        (fasttext_file(["a" * 10**5], VECTORS, lengths=(1, 100)), "n-grams .* far too many"),
        (fasttext_file(["a" * 10**4], np.ones((2, 10**4))), "n-grams .* far too many"),
        (fasttext_file([b"\x80" * 5000], VECTORS, labels=["a"]), "row 1: .* more than 4,096"),
        (fasttext_file(["fox"], np.full((2, 4), 3e38)), "'fox' add up to infinity"),
        (bin_file()[:-170], "cut short at row 9 of the 9 in its input matrix"),
        (bin_file()[:-1], "cut short at row 9 of the 9 in its output matrix"),
        (bin_file(quantised=True), r"quantised fastText model \(\.ftz\)"),
        (bin_file(version=13), "version 13"),
        (pickle.dumps({"a": 1}), "pickle"),
        (zipped("a 1", "other"), "zip archive of several files"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_the_place_and_the_cause(read, content, message):
    with pytest.raises(UserError, match=f"vectors.*{message}"):
        read(content)


@pytest.mark.parametrize(
    ("content", "warning"),
    [(b"1 2\na 1 2\n<unk> 3 4\n", "header says 1"), (b"a 1 2\n<unk> 3 4", "may be cut short")],
)
def test_a_doubtful_end_is_read_with_a_warning(read, content, warning, capsys):
    assert read(content)["<unk>"].tolist() == [3, 4]
    assert warning in capsys.readouterr().err


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
@pytest.mark.parametrize(
    "content",
    [
        text_file().replace(b"9 4", b"900000000 4", 1),
        text_file().replace(b"9 4", b"9 400000000", 1),
        binary_file().replace(b"9 4", b"900000000 4", 1),
        binary_file().replace(b"9 4", b"9 400000000", 1),
        bin_file()
        .replace(struct.pack("<3i", 2, 2, 0), struct.pack("<3i", 2, 2, 10**9), 1)
        .replace(struct.pack("<2q", 9, 4), struct.pack("<2q", 9 + 10**9, 4), 1),
    ],
    ids=["text rows", "text dim", "binary rows", "binary dim", "buckets"],
)
def test_what_a_header_promises_is_never_allocated(read, content, compress):
    tracemalloc.start()
    try:
        with pytest.raises(UserError, match="cut short"):
            read(compress(content))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 100e6


@pytest.mark.parametrize("write", [binary_file, bin_file])
def test_a_file_that_is_shorter_than_it_promises_is_not_read_through(read, write, monkeypatch):
    content, reads = write(WORDS[:4], np.ones((4, 10**5))), []
    refill = rows.Source._refill
    monkeypatch.setattr(rows, "BLOCK_BYTES", 1 << 18)
    monkeypatch.setattr(rows.Source, "_refill", lambda self: reads.append(1) or refill(self))
    with pytest.raises(UserError, match="cut short"):
        read(content[:1_500_000])
    assert len(reads) == 1
    assert read(gzip.compress(content)).dim == 10**5  # whose size on disk says nothing


@pytest.mark.parametrize("version", [0, 11, 12])
def test_a_bin_composes_seen_and_unseen_words(read, version):
    inputs = np.random.default_rng(1).normal(size=(32, 4))
    model = read(fasttext_file(["fox", "лиса"], inputs, version=version), max_words=1)
    assert model["fox"] == pytest.approx(composed("fox", inputs[:1], inputs[2:]), abs=1e-6)
    assert model["волк"] == pytest.approx(composed("волк", [], inputs[2:]), abs=1e-6)
    assert (model.counts.tolist(), model.settings["ws"]) == ([100], 7)


def test_a_classifiers_stray_bytes_only_warn(read, capsys):
    assert read(bin_file([b"a", b"\x97"], VECTORS[:2], labels=["__label__a"])).words[1] == r"\x97"
    assert "row 2" in capsys.readouterr().err


def test_a_version_11_classifier_has_no_ngrams(read):
    model = read(fasttext_file(WORDS[:2], VECTORS, version=11, labels=["__label__a"]))
    np.testing.assert_array_equal(model.vectors, VECTORS[:2])


@pytest.mark.filterwarnings("error")
def test_damaged_files_raise_nothing_but_user_errors(read):
    draw, outcomes = random.Random(0), set()
    samples = [*LAYOUTS.values(), fasttext_file(WORDS[:3], VECTORS)]
    for _ in range(1500):
        content = bytearray(draw.choice(samples))
        for _ in range(draw.randint(1, 3)):
            start = draw.randrange(1 + min(len(content), draw.choice([12, 100, 1000])))
            patch = draw.choice(
                [b"", b" ", b"\n", b"\0", b"\xff" * 4, b"9" * 12, draw.randbytes(2)]
            )
            content[start : start + draw.choice([0, 1, len(patch), len(patch), 1000])] = patch
        try:
            model = read(content, lenient=draw.random() < 0.5, max_words=draw.choice([None, 2]))
        except UserError:
            outcomes.add("refused")
        else:
            assert np.isfinite(model.vectors).all()
            outcomes.add("read")
    assert outcomes == {"refused", "read"}


@pytest.mark.parametrize("compress", [zipped, zstd])
def test_vectors_are_read_as_they_are_published(tmp_path, compress):
    (tmp_path / "vectors").write_bytes(compress(b"2 2\ncat 1 2\ndog 3 4\n"))
    assert read_vectors(tmp_path / "vectors").vectors.tolist() == [[1, 2], [3, 4]]


def test_a_header_of_column_numbers_is_no_word(read):
    vectors = read(b"word\t0\t1\ncat\t0.5\t1.5\ndog\t2.5\t3.5\n")
    assert list(vectors.words) == ["cat", "dog"]


def test_rows_without_words_are_refused(read):
    with pytest.raises(UserError, match="no words"):
        read(b"0.1\t0.2\t0.3\n" * 4)
