import jax
import numpy as np
import pytest

import jaxpt
from jaxpt.formats.export import export
from jaxpt.methods import fasttext as ngram_rows
from jaxpt.methods.fasttext import VocabularyNgrams, share_movement
from jaxpt.methods.sparse import locate
from jaxpt.text.words import NgramHasher
from jaxpt.utils.errors import UserError
from tests import runs
from tests.word_methods import TOPICS, Trainer, topic_gap, write_topics

pytestmark = pytest.mark.xdist_group("fasttext_tests")


def buckets_of(hasher, word):
    return hasher.buckets_of([word])[0]


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return write_topics(tmp_path_factory.mktemp("topics") / "text", 1000)


@pytest.fixture(scope="module")
def models(corpus):
    return {
        updates: Trainer("fasttext:tiny", f"data.train={corpus}", f"train.ngram_updates={updates}")
        .train()
        .model()
        for updates in ("deferred", "exact")
    }


@pytest.mark.parametrize("architecture", ["skipgram", "cbow"])
def test_an_exact_step_gives_each_row_its_words_gradient(tmp_path, monkeypatch, architecture):
    monkeypatch.setattr("jaxpt.methods.sparse.MAX_USES", 100)  # plain SGD
    (tmp_path / "text").write_text("a cat sat on the mat by banana")
    overrides = f"data.train={tmp_path / 'text'} data.subsample=0 train.ngram_updates=exact"
    overrides += f" model.architecture={architecture} model.objective=softmax train.batch_size=48"
    trainer = Trainer("fasttext:tiny", *overrides.split()).train(3)
    before = trainer.model()
    update, word_rows, bucket_rows = (
        trainer.update,
        before.word_rows.copy(),
        before.ngram_rows.copy(),
    )
    assert bucket_rows.any()

    # The gradients of whole vectors are word2vec's, which have their own tests.
    place = locate(3, update.block_steps, update.seed)
    tiles = jax.tree.map(lambda a: a[place.step], update.train.batches(*place[:2], ()))
    vectors = np.take(before.vectors, tiles.words, axis=0, mode="clip")
    outputs = jax.device_put(before.weights()["outputs"])
    scored, _ = jax.jit(update.predictor.score)(jax.device_put(vectors), outputs, (), tiles)
    for word, gradient in zip(
        np.ravel(tiles.words), np.reshape(scored.d_hidden, (-1, 16)), strict=True
    ):
        if word < len(before):
            word_rows[word] -= 0.05 * gradient
            np.add.at(bucket_rows, buckets_of(before.ngrams, before.words[word]), -0.05 * gradient)

    after = trainer.train(1).model()
    np.testing.assert_allclose(after.word_rows, word_rows, rtol=1e-4, atol=1e-7)
    np.testing.assert_allclose(after.ngram_rows, bucket_rows, rtol=1e-4, atol=1e-7)


def test_sharing_a_small_movement_equals_the_exact_update(monkeypatch):
    monkeypatch.setattr(ngram_rows, "_LINKS_AT_ONCE", 8)
    monkeypatch.setattr(ngram_rows, "_ROWS_AT_ONCE", 4)
    words, hasher = ["cat", "cats", "scatter", "dog", "aaaaa"], NgramHasher(3, 6, 40)
    ngrams, random = VocabularyNgrams(words, hasher), np.random.default_rng(0)
    moved = random.normal(size=(5, 4)) * 1e-4
    rows = len(ngrams.buckets)
    weights = {"inputs": moved, "anchors": 0 * moved, "ngrams": np.zeros((rows, 4))}
    links = ngrams.links()
    assert len(links.rows) > 5
    shared = jax.jit(share_movement)(weights | {"travel": np.zeros(rows)}, links, ngrams.sizes)

    table = np.zeros((40, 4))
    for word, step in zip(words, moved, strict=True):
        np.add.at(table, buckets_of(hasher, word), step)
    vectors = [
        np.mean([own, *table[buckets_of(hasher, word)]], axis=0)
        for word, own in zip(words, moved, strict=True)
    ]
    np.testing.assert_allclose(shared["ngrams"], table[ngrams.buckets], atol=1e-8)
    np.testing.assert_allclose(shared["inputs"], vectors, atol=1e-8)


@pytest.mark.parametrize("updates", ["deferred", "exact"])
def test_unseen_words_land_in_the_topic_of_their_spelling(models, updates):
    model = models[updates]
    assert topic_gap(model) > 0.3
    for unseen, topic in zip(["zoology", "picturesque"], TOPICS, strict=True):
        assert unseen not in model
        assert {word for word, _ in model.most_similar(unseen, topn=10)} == set(topic)


@pytest.mark.parametrize("updates", ["deferred", "exact"])
def test_init_from_a_bin_file_keeps_its_vectors_and_composes_new_words(models, tmp_path, updates):
    first = models["deferred"]
    export(first, "fasttext", tmp_path / "model.bin")
    (tmp_path / "text").write_text("zoology aology " * 10)
    overrides = f"data.train={tmp_path / 'text'}", f"train.ngram_updates={updates}"
    second = Trainer("fasttext", *overrides, init=jaxpt.load(tmp_path / "model.bin")).model()
    assert second.ngrams == first.ngrams
    assert second.words == [*first.words, "zoology"]
    for word in [*first.words, "picturesque"]:
        np.testing.assert_allclose(second[word], first[word], atol=1e-5)
    assert second.similarity("zoology", "aology") > 0.8


def test_words_too_short_for_any_ngram_are_trained(corpus):
    overrides = f"data.train={corpus}", "model.min_ngram=20", "model.max_ngram=20"
    assert topic_gap(Trainer("fasttext:tiny", *overrides).train().model()) > 0.3


@pytest.mark.parametrize(
    "override", ["model.max_ngram=2", "model.buckets=0", "train.ngram_updates=x"]
)
def test_what_cannot_work_is_refused(corpus, tmp_path, override):
    with pytest.raises(UserError, match=override.split("=")[0]):
        runs.train("fasttext:tiny", tmp_path, f"data.train={corpus}", override)
