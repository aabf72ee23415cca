import json
import re

import numpy as np
import pytest

import jaxpt
from jaxpt.formats import features
from jaxpt.formats.export import export
from jaxpt.methods.embeddings import SubwordVectors
from jaxpt.models import Attending, AttentionMap
from jaxpt.text.words import NgramHasher
from tests import encoders
from tests.berts import random_bert
from tests.vector_files import binary_file, fasttext_file

LINES = ["ada saw bo", "", "zed", "cy\u2028di"]


@pytest.fixture
def embed(cli, tmp_path):
    model = encoders.write_vectors(tmp_path / "vectors.txt")
    (tmp_path / "lines.txt").write_bytes("\r\n".join(LINES).encode("utf-8-sig"))
    return lambda out, *flags: cli(
        "embed", model, tmp_path / "lines.txt", "--out", tmp_path / out, *flags
    )


def expected(line):
    model = encoders.vectors()
    rows = [model[word] if word in model else np.zeros(16) for word in line.split()]
    return np.reshape(rows, (-1, 16))


@pytest.mark.parametrize("flags", [(), ("--all-layers",)])
def test_each_line_has_an_array(embed, tmp_path, flags):
    status, output, error = embed("out.npz", *flags)
    assert (status, output) == (0, "")
    assert re.search(r"^Device: \d+ x CPU$", error, re.MULTILINE)
    with np.load(tmp_path / "out.npz", allow_pickle=False) as arrays:
        assert list(arrays) == ["0", "1", "2", "3"]
        for line, array in zip(LINES, arrays.values(), strict=True):
            np.testing.assert_array_equal(array, expected(line)[None] if flags else expected(line))


def test_pooled_lines_are_one_matrix_however_the_file_is_cut(embed, tmp_path, monkeypatch):
    monkeypatch.setattr(features, "_MAX_CHARACTERS", 16)
    assert embed("out.npy", "--pooled")[0] == 0
    means = [expected(line).sum(0) / max(len(line.split()), 1) for line in LINES]
    np.testing.assert_allclose(np.load(tmp_path / "out.npy"), means, atol=1e-6)


def test_a_table_gives_a_vector_for_each_row(cli, embed, tmp_path):
    (table := tmp_path / "rows.csv").write_text('id,post\n1,"ada\nbo"\n2,\n3,cy\n')
    command = "embed", tmp_path / "vectors.txt", table, "--pooled", "--out", tmp_path / "out.npy"
    assert "--column" in cli(*command)[2]
    assert cli(*command, "--column", "post")[0] == 0
    means = [expected("ada bo").mean(0), np.zeros(16), expected("cy")[0]]
    np.testing.assert_allclose(np.load(tmp_path / "out.npy"), means, atol=1e-6)


def test_json_lines_name_their_words(embed, tmp_path):
    assert embed("out.jsonl")[0] == 0
    records = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert [record["words"] for record in records] == [line.split() for line in LINES]
    np.testing.assert_array_equal(records[0]["features"], expected(LINES[0]))


@pytest.mark.parametrize(("out", "message"), [("out.npy", "--pooled"), ("lines.txt", ".npz")])
def test_a_name_that_does_not_fit_is_refused(embed, out, message):
    status, _, error = embed(out)
    assert status == 2
    assert message in error


def test_a_bad_line_leaves_the_old_output(embed, tmp_path):
    (tmp_path / "out.npz").write_bytes(b"old")
    (tmp_path / "lines.txt").write_bytes("Zoë née Köln\n".encode() * 9 + b"bo \xff\n")
    status, _, error = embed("out.npz", "--overwrite")
    assert status == 2
    assert "lines.txt, line 10" in error
    assert (tmp_path / "out.npz").read_bytes() == b"old"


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


class Translator(Attending):
    """Each word of the text attends to one of two source words, which differs by layer."""

    def attention(self, text):
        words, source = text.split(" "), ["eins", "zwei"]
        weights = np.broadcast_to(np.eye(2)[:, None, None], (2, 3, len(words), 2))
        return {
            "encoder": AttentionMap(np.full((2, 3, 2, 2), 0.5), source, source),
            "cross": AttentionMap(weights, words, source),
        }


@pytest.fixture
def draw(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("jaxpt.cli.models.load_model", lambda _: Translator())
    return lambda *arguments: cli("attention", "model", "--out", tmp_path / "a.svg", *arguments)


def test_tokens_are_on_the_axes_as_they_are(draw, tmp_path):
    assert draw("$x^$ <b> a\nb 札幌", "--heads", 2)[0] == 0
    labels = set(re.findall(r">([^<]+)</text>", (tmp_path / "a.svg").read_text()))
    assert {"$x^$", "&lt;b&gt;", r"a\nb", "札幌", "eins", "cross attention, layer 1"} <= labels
    assert [label for label in labels if label.startswith("head")] == ["head 2"]


def test_the_chosen_layer_is_drawn(draw, monkeypatch):
    calls = []
    monkeypatch.setattr("jaxpt.formats.plots.draw_attention", lambda *a: calls.append(a))
    draw("one", "--layer", 0)
    draw("one", "--heads", -1)
    np.testing.assert_equal(
        [call[0] for call in calls], [{head: [[1, 0]] for head in range(3)}, {2: [[0, 1]]}]
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["a", "--layer", 2], "layers 0 to 1"),
        (["a", "--heads", 0, 3], "no head 3"),
        (["a", "--kind", "self"], "encoder, cross"),
        (["a", "--out", "a.txt"], ".png"),
        ([" "], "empty"),
        (["a " * 200], "room for 128"),
    ],
)
def test_a_mistake_draws_nothing(draw, tmp_path, arguments, message):
    status, _, error = draw(*arguments)
    assert (status, list(tmp_path.iterdir())) == (2, [])
    assert message in error


def test_a_model_without_attention_and_a_text_beyond_the_context_are_refused(cli, tmp_path):
    vectors = encoders.write_vectors(tmp_path / "vectors.txt")
    assert "with attention" in cli("attention", vectors, "a", "--out", tmp_path / "a.png")[2]
    with pytest.raises(jaxpt.UserError, match="17 tokens, and the model sees 16"):
        random_bert().attention("a " * 15)


@pytest.mark.full
def test_berts_attention_equals_transformers(tmp_path):
    import transformers

    model, text = random_bert(), "The café [MASK] unable."
    export(model, "hf", tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    peer = transformers.BertModel.from_pretrained(tmp_path, attn_implementation="eager").eval()
    inputs = tokenizer(text, return_tensors="pt")
    theirs = [layer[0].detach() for layer in peer(**inputs, output_attentions=True).attentions]
    weights, queries, keys = model.attention(text)["self"]
    assert queries == keys == inputs.tokens()
    np.testing.assert_allclose(weights, np.stack(theirs), atol=1e-5)


def test_an_imported_model_exports(cli, tmp_path):
    source, target = tmp_path / "in", tmp_path / "new/out"
    source.write_bytes(binary_file(["a", "b"], [[1, 0.5], [2, 3]]))
    status, out, _ = cli(
        "export", source, "--format", "word2vec", "--out", target, "--max-words", 1
    )
    assert (status, out, target.read_text()) == (0, "", "1 2\na 1 0.5\n")


def test_the_model_itself_is_never_replaced(cli, tmp_path):
    (tmp_path / "in").write_text("a 1 2\n")
    (tmp_path / "link").symlink_to(tmp_path / "in")
    status, _, err = cli(
        "export", tmp_path / "link", "--format", "word2vec", "--out", tmp_path / "in"
    )
    assert (status, (tmp_path / "in").read_text()) == (2, "a 1 2\n")
    assert "replace the model" in err
