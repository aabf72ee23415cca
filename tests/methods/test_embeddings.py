import jax
import numpy as np
import pytest
from flax import nnx

import jaxpt
from jaxpt.methods import embeddings as module
from jaxpt.methods.embeddings import SubwordVectors, Vectors, WordEmbeddings, vector_assets
from jaxpt.text.words import NgramHasher, WordSplitter
from tests.vector_files import composed, fasttext_file, text_file
from tests.word_methods import Trainer, resolved, write_topics

WORDS = ["red", "fox", "</s>"]
WORD_ROWS, NGRAM_ROWS = np.split(np.random.default_rng(0).normal(size=(53, 4)), [3])
LOWER = WordSplitter("split", lowercase=True)


def subword(**options):
    return SubwordVectors(WORDS, WORD_ROWS, NGRAM_ROWS, NgramHasher(3, 6, 50), **options)


def test_lookups_follow_the_splitters_case_rule():
    model = WordEmbeddings(WORDS, WORD_ROWS, splitter=LOWER)
    assert model["Red"] == pytest.approx(WORD_ROWS[0])
    assert "red" not in dict(model.most_similar("RED"))
    assert model.sentence_vector("Red, fox!") == pytest.approx(model.sentence_vector(WORDS[:2]))
    assert "Red" not in WordEmbeddings(WORDS, WORD_ROWS, splitter=WordSplitter("split", False))
    assert "Red" not in WordEmbeddings(WORDS, WORD_ROWS)


def test_a_word_is_the_mean_of_its_own_row_and_its_ngrams(monkeypatch):
    monkeypatch.setattr(module, "_WORDS_AT_ONCE", 2)
    expected = [composed(word, [WORD_ROWS[row]], NGRAM_ROWS) for row, word in enumerate(WORDS)]
    np.testing.assert_allclose(subword().vectors, expected, atol=1e-6)


@pytest.mark.parametrize("word", ["foxes", "Лиса"])
def test_an_unseen_word_is_the_mean_of_its_ngrams(word):
    assert word not in subword()
    assert subword()[word] == pytest.approx(composed(word, [], NGRAM_ROWS), abs=1e-6)
    lowered = composed(word.lower(), [], NGRAM_ROWS)
    assert subword(splitter=LOWER)[word] == pytest.approx(lowered, abs=1e-6)


def test_an_unseen_word_without_ngrams_is_zero_and_has_no_neighbours():
    model = SubwordVectors(WORDS, WORD_ROWS, NGRAM_ROWS, NgramHasher(5, 6, 50))
    np.testing.assert_array_equal(model[["ox", ""]], np.zeros((2, 4)))
    assert model[""].dtype == np.float32
    with pytest.raises(KeyError, match="Did you mean 'fox'"):
        model.most_similar("ox")


def rows_in_a_task(model, words):
    [tokens] = model.as_encoder()[0].tokenize_texts([words])
    return tokens.values["row"].tolist()


def test_a_run_folds_case_alike_in_its_store_in_lookups_and_in_tasks(tmp_path):
    (tmp_path / "text").write_text("İyi iyi İYİ Irmak ırmak kır KIR kir Straße STRASSE\n" * 3)
    method = resolved("word2vec:tiny", f"data.train={tmp_path / 'text'}")
    words = method.vocabulary.words
    assert words == ["iyi", "kır", "strasse", "ırmak", "kir"]
    model = WordEmbeddings(words, np.arange(5)[:, None], splitter=method.splitter)
    asked = ["İYİ", "KIR", "Straße", "IRMAK", "KİR"]
    assert model[asked].ravel().tolist() == rows_in_a_task(model, asked) == [0, 1, 2, 3, 4]


def test_a_file_that_another_tool_lower_cased_keeps_its_words(tmp_path):
    words = ["masse", "maße", "straße", "i\u0307zmir", "cafe\u0301"]
    model = WordEmbeddings(words, np.eye(5))
    assert rows_in_a_task(model, ["Masse", "Maße", "STRASSE", "İZMİR", "Café"]) == [0, 1, 2, 3, 4]
    assert "strasse" not in model

    (tmp_path / "text").write_text("Straße STRASSE Café nie")
    method = resolved("word2vec:tiny", f"data.train={tmp_path / 'text'}", init=model)
    assert method.vocabulary.words == [*words, "nie"]
    assert method.counts_in(method.store()).tolist() == [0, 0, 2, 0, 1, 1]


def test_a_sentence_includes_unseen_words():
    vectors = [composed("red", [WORD_ROWS[0]], NGRAM_ROWS), composed("wolf", [], NGRAM_ROWS)]
    expected = np.mean([vector / np.linalg.norm(vector) for vector in vectors], axis=0)
    assert subword().sentence_vector("red wolf") == pytest.approx(expected, abs=1e-6)


def assert_alike(found, expected):
    assert (type(found), found.words) == (type(expected), expected.words)
    assert (found.splitter, found.settings) == (expected.splitter, expected.settings)
    np.testing.assert_array_equal(found.vectors, expected.vectors)
    np.testing.assert_equal(found.counts, expected.counts)
    np.testing.assert_equal(found.weights(), expected.weights())
    np.testing.assert_equal(found.get("zoology"), expected.get("zoology"))


@pytest.mark.parametrize("preset", ["word2vec:tiny", "glove:tiny", "fasttext:tiny"])
def test_trained_vectors_follow_their_module_and_reopen(tmp_path, preset):
    corpus = write_topics(tmp_path / "text", 20)
    model = Trainer(preset, f"data.train={corpus}", "model.dim=12", "model.row_multiple=8").model()
    before, tables = model.vectors.copy(), model.weights()
    nearest = model.most_similar("aology")

    nnx.update(model.module, jax.tree.map(lambda table: 2 * table, nnx.state(model.module)))
    assert model.most_similar("aology") == nearest  # the lengths are measured again too
    np.testing.assert_array_equal(model.vectors, 2 * before)
    np.testing.assert_equal(model.weights(), {name: 2 * table for name, table in tables.items()})

    model.save(tmp_path / "saved")
    reopened = jaxpt.load(tmp_path / "saved")
    assert_alike(reopened, model)
    assert (reopened.config.method, reopened.config.model.dim) == (preset.split(":")[0], 12)


@pytest.fixture(params=["text", "bin"])
def opened(tmp_path, request):
    files = {
        "text": text_file(WORDS, WORD_ROWS),
        "bin": fasttext_file(WORDS, np.concatenate([WORD_ROWS, NGRAM_ROWS])),
    }
    (tmp_path / "file").write_bytes(files[request.param])
    return jaxpt.load(tmp_path / "file")


def test_a_files_vectors_are_saved_as_a_run(opened, tmp_path):
    opened.save(tmp_path / "saved")
    reopened = jaxpt.load(tmp_path / "saved")
    assert_alike(reopened, opened)
    assert (reopened.config.method, opened.config.method, opened.metrics) == (*["vectors"] * 2, {})
    if isinstance(opened, SubwordVectors):
        np.testing.assert_allclose(reopened.word_rows, WORD_ROWS, atol=1e-5)


def test_a_files_vectors_follow_their_module(opened, tmp_path):
    [[[before]]], fox = opened.embed(["red"]), opened["fox"]
    assert before != pytest.approx(3 * fox)
    opened.module.vectors[0] = 3 * fox
    assert opened.embed(["red"])[0][0, 0] == pytest.approx(3 * fox)
    assert opened.most_similar("fox")[0] == ("red", pytest.approx(1))

    opened.module.vectors = nnx.Param(-opened.module.vectors[...])
    opened.save(tmp_path / "saved")
    np.testing.assert_array_equal(jaxpt.load(tmp_path / "saved")["red"], -3 * fox)
    np.testing.assert_array_equal(opened["fox"], -fox)


def test_an_unseen_word_follows_the_modules_ngrams():
    model = subword()
    before = model["wolf"]
    model.module.ngrams[...] *= 2
    np.testing.assert_array_equal(model["wolf"], 2 * before)


def test_tables_are_not_copied_until_a_device_needs_them():
    table = np.float32(WORD_ROWS)
    model = WordEmbeddings(WORDS, table)
    assert model.config.method == "vectors"
    assert np.shares_memory(model.vectors, table)
    assert np.shares_memory(model.as_encoder()[1].vectors.get_value(), table)


def test_a_custom_methods_plain_vectors_follow_its_module():
    class Plain(Vectors):
        def publish(self, model):
            return jaxpt.WordVectors(self.words, model.vectors[...])

    model = Plain.from_assets(vector_assets(WORDS, 4, LOWER)).as_model(subword().module, {"x": 1})
    assert model["fox"].all()
    model.module.vectors[1] = 0
    assert not model["fox"].any()
    assert model.metrics == {"x": 1}
