import gzip

import jax
import numpy as np
import pytest
from scipy.linalg import expm

import jaxpt
from jaxpt.formats.export import export
from jaxpt.methods import fasttext as ngram_rows
from jaxpt.methods.blocks import locate
from jaxpt.methods.fasttext import VocabularyNgrams, share_movement
from jaxpt.methods.word2vec import Word2Vec
from jaxpt.text.words import NgramHasher
from jaxpt.utils.errors import UserError
from tests import runs
from tests.word_methods import TOPICS, Trainer, resolved, topic_gap, write_topics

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
    tiles = jax.tree.map(lambda a: a[place.step], update.batches(update.read_block(*place[:2]))[1])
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


def shared(words, hasher, moved, exposure, outputs):
    """The weights after one sharing. The Hessian is outputsᵀ outputs."""
    ngrams, dim = VocabularyNgrams(words, hasher), moved.shape[1]
    weights = {"inputs": moved, "anchors": 0 * moved, "exposure": exposure, "outputs": outputs}
    weights["ngrams"] = np.zeros((len(ngrams.buckets), dim))
    share = jax.jit(share_movement, static_argnames=("table", "dim"))
    return share(weights, ngrams.links(), ngrams.sizes, np.ones(len(outputs)), "outputs", dim)


def test_sharing_a_small_movement_equals_the_exact_update(monkeypatch):
    monkeypatch.setattr(ngram_rows, "_LINKS_AT_ONCE", 8)
    monkeypatch.setattr(ngram_rows, "_ROWS_AT_ONCE", 4)
    words, hasher = ["cat", "cats", "scatter", "dog", "aaaaa"], NgramHasher(3, 6, 40)
    ngrams, random = VocabularyNgrams(words, hasher), np.random.default_rng(0)
    moved = random.normal(size=(5, 4)) * 1e-4
    assert len(ngrams.links().rows) > 5
    after = shared(words, hasher, moved, np.full(5, 1e-4), random.normal(size=(5, 4)))

    table = np.zeros((40, 4))
    for word, step in zip(words, moved, strict=True):
        np.add.at(table, buckets_of(hasher, word), step)
    vectors = [
        np.mean([own, *table[buckets_of(hasher, word)]], axis=0)
        for word, own in zip(words, moved, strict=True)
    ]
    np.testing.assert_allclose(after["ngrams"], table[ngrams.buckets], atol=1e-8)
    np.testing.assert_allclose(after["inputs"], vectors, atol=1e-8)
    assert not after["exposure"].any()


def test_sharing_follows_gradient_flow_in_a_steep_and_a_flat_direction_at_once():
    """On a quadratic loss, fastText's vectors follow dv/dt = -K (v - optimum) H."""
    words, hasher = [f"{a}{b}ization" for a in "abcdef" for b in "ghijk"], NgramHasher(3, 6, 9999)
    rows = np.array([np.bincount(buckets_of(hasher, word), minlength=9999) for word in words])
    coupling = (rows @ rows.T + np.eye(30)) / (rows.sum(axis=1, keepdims=True) + 1)
    basis, curvatures = np.array([[0.6, 0.8], [-0.8, 0.6]]), np.array([100, 1e-3])
    alone = np.tile(-np.expm1(-curvatures), (30, 1))  # towards an optimum at (1, 1) in the basis
    together = np.stack([1 - expm(-c * coupling).sum(axis=1) for c in curvatures], axis=1)
    assert together[0, 1] > 10 * alone[0, 1]

    after = shared(words, hasher, alone @ basis, np.ones(30), np.sqrt(curvatures)[:, None] * basis)
    np.testing.assert_allclose(after["inputs"] @ basis.T, together, rtol=0.03)


@pytest.mark.full
def test_a_small_corpus_gives_gensims_accuracy(real_data, tmp_path):
    from gensim.models import FastText

    with gzip.open(real_data / "text8-like/text8-like.gz", "rt") as file:
        words = file.read(2_000_000).split()[:300_000]
    lines = [words[start : start + 1000] for start in range(0, len(words), 1000)]
    (tmp_path / "text").write_text("\n".join(map(" ".join, lines)))
    runs.train("fasttext", tmp_path / "run", f"data.train={tmp_path / 'text'}")
    theirs = FastText(lines, sg=1, alpha=0.05, sample=1e-4, workers=1).wv
    ours, gensims = (
        jaxpt.evaluate(model, "analogy")["metrics"]["accuracy"]
        for model in (
            jaxpt.load(tmp_path / "run"),
            jaxpt.WordVectors(theirs.index_to_key, theirs.vectors),
        )
    )
    assert ours > max(gensims, 0.3)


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
    assert (tmp_path / "model.bin").read_bytes().endswith(first.weights()["outputs"].tobytes())
    (tmp_path / "text").write_text("zoology aology " * 10)
    overrides = f"data.train={tmp_path / 'text'}", f"train.ngram_updates={updates}"
    second = Trainer("fasttext", *overrides, init=jaxpt.load(tmp_path / "model.bin")).model()
    assert second.ngrams == first.ngrams
    assert second.words == [*first.words, "zoology"]
    for word in [*first.words, "picturesque"]:
        np.testing.assert_allclose(second[word], first[word], atol=1e-5)
    assert second.similarity("zoology", "aology") > 0.8


@pytest.mark.parametrize(("words", "rate"), [(10**5, 0.05), (1_500_000, 0.041), (10**9, 0.035)])
def test_the_default_learning_rate_follows_the_corpus(corpus, monkeypatch, words, rate):
    method = resolved("fasttext", f"data.train={corpus}")
    method.config = method.config.replace({"optimizer.learning_rate": None})
    monkeypatch.setattr(Word2Vec, "derived_keys", lambda *_: {})
    monkeypatch.setattr(method, "store", lambda: range(words))
    assert method.derived_keys(None)["optimizer.learning_rate"] == rate


def test_words_too_short_for_any_ngram_are_trained(corpus):
    overrides = f"data.train={corpus}", "model.min_ngram=20", "model.max_ngram=20"
    assert topic_gap(Trainer("fasttext:tiny", *overrides).train().model()) > 0.3


@pytest.mark.parametrize(
    "override", ["model.max_ngram=2", "model.buckets=0", "train.ngram_updates=x"]
)
def test_what_cannot_work_is_refused(corpus, tmp_path, override):
    with pytest.raises(UserError, match=override.split("=")[0]):
        runs.train("fasttext:tiny", tmp_path, f"data.train={corpus}", override)
