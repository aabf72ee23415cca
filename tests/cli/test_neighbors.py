import re

import numpy as np
import pytest

from jaxpt.formats.export import export
from jaxpt.methods.embeddings import SubwordVectors
from jaxpt.text.words import NgramHasher
from tests.vector_files import fasttext_file


@pytest.fixture
def model(tmp_path):
    path = tmp_path / "vectors"
    path.write_text("man 1 0 0\nwoman 0 1 0\nking 1 0 1\nqueen 0 1 1\n$x^$\x1b 0 0 -1\n")
    return path


def test_each_word_has_its_own_neighbours(cli, model):
    assert cli("neighbors", model, "man", "--topn", 1) == (0, "king  0.7071\n", "")
    _, out, _ = cli("neighbors", model, "man", "woman", "--topn", 1)
    assert out == "man:\nking  0.7071\n\nwoman:\nqueen  0.7071\n"


def test_minus_and_sum_make_one_query(cli, model):
    _, out, _ = cli("neighbors", model, "king", "woman", "--minus", "man")
    assert out.split() == ["queen", "0.9586", r"$x^$\x1b", "-0.5615"]
    _, out, _ = cli("neighbors", model, "man", "woman", "--sum", "--topn", 2)
    assert out.split() == ["king", "0.5000", "queen", "0.5000"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["man", "kng"], "Did you mean 'king'?"),
        (["man", "--topn", 0], "--topn"),
        (["man", "--plot", "map.txt"], ".png"),
    ],
)
def test_a_mistake_prints_no_result(cli, model, arguments, message):
    status, out, err = cli("neighbors", model, *arguments)
    assert (status, out) == (2, "")
    assert message in err


def test_a_composed_vector_is_announced(cli, tmp_path):
    (tmp_path / "model").write_bytes(fasttext_file(["fox"], np.ones((9, 2))))
    status, out, err = cli("neighbors", tmp_path / "model", "foxes")
    assert (status, out.split()) == (0, ["fox", "1.0000"])
    assert "'foxes' is not in the vocabulary" in err


def test_the_picture_labels_every_word(cli, model, tmp_path):
    assert cli("neighbors", model, "man", "woman", "--plot", tmp_path / "map.svg")[0] == 0
    labels = re.findall(r">([^<]+)</text>", (tmp_path / "map.svg").read_text())
    assert {"man", "woman", "king", "queen", r"$x^$\x1b", "near man"} <= set(labels)


def test_an_unseen_word_without_a_trained_ngram_is_refused(cli, tmp_path):
    model = SubwordVectors(["a", "b"], np.eye(2), np.zeros((9, 2)), NgramHasher(3, 6, 9))
    export(model, "fasttext", tmp_path / "model.bin")
    status, output, error = cli("neighbors", tmp_path / "model.bin", "東京")
    assert (status, output) == (2, "")
    assert "nor any of its n-grams" in error
