import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxpt
from jaxpt.method import State
from jaxpt.methods import glove
from jaxpt.sharding import weights_of
from tests import runs
from tests.word_methods import resolved

pytestmark = pytest.mark.xdist_group("glove")

DIM = 16


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    path = runs.write_corpus(tmp_path_factory.mktemp("glove") / "corpus.txt")
    path.write_text(path.read_text() + "\nvery very rare\n" + "in new york\nnew york\n" * 6)
    return path


@pytest.fixture(scope="module")
def trained(corpus):
    overrides = (f"data.train={corpus}", f"data.valid={corpus}", "data.phrases=[50]")
    overrides += ("data.hold_out=by_seed",)  # which lets one text be both
    return runs.train("glove:tiny", corpus.parent / "run", *overrides, "train.epochs=30")


def method_for(corpus, *overrides, init=None):
    return resolved("glove:tiny", f"data.train={corpus}", *overrides, init=init)


def papers_loss(counts, w, w_tilde, b, b_tilde):
    errors = w @ w_tilde.T + b[:, None] + b_tilde - np.log(np.where(counts > 0, counts, 1))
    return jnp.sum(np.minimum(1, (counts / 10) ** 0.75) * errors**2) / 2


def parameters(tables):
    words, contexts = tables["words"], tables["contexts"]
    return words[:, :DIM], contexts[:, :DIM], words[:, DIM], contexts[:, DIM + 1]


def dense_counts(method):
    return method.counts().rows(range(len(method.vocabulary)), len(method.vocabulary))


def random_tables(method):
    random, size = np.random.default_rng(0), len(method.vocabulary)
    tables = {}
    for name, bias in (("words", DIM), ("contexts", DIM + 1)):
        tables[name] = np.array(glove.as_rows(name, random.normal(0, 0.3, (size, DIM))))
        tables[name][:, bias] = random.normal(size=size)
    return tables


def test_loss_and_gradients_are_the_papers(corpus):
    method = method_for(corpus, "train.batch_size=100000")
    tables, counts = random_tables(method), dense_counts(method)
    groups = glove.Groups(*(array[0] for array in method.update(None).read_block(0, 0)))
    score = jax.jit(lambda tables: glove.loss_and_gradients(tables, groups, DIM, 10.0, 0.75))
    loss, gradients = score(tables)

    plain = jax.jit(jax.value_and_grad(lambda tables: papers_loss(counts, *parameters(tables))))
    expected_loss, expected = plain(tables)
    assert counts.diagonal().any()
    assert (float(loss.total), loss.count) == (
        pytest.approx(float(expected_loss), 1e-5),
        (counts > 0).sum(),
    )
    for name, (ids, rows, squares) in jax.device_get(gradients).items():
        summed = np.zeros((len(counts) + 1, rows.shape[-1]))
        np.add.at(summed, ids, rows)
        np.testing.assert_allclose(summed[:-1], expected[name], atol=1e-4)
        np.testing.assert_allclose(squares, np.mean(rows**2, axis=-1), rtol=1e-4)


def test_each_epoch_meets_every_count_once_in_a_new_order(corpus, monkeypatch):
    monkeypatch.setattr(glove, "GROUPS_PER_BLOCK", 20)
    method = method_for(corpus, "train.batch_size=192")
    update, tables, counts = method.update(None), random_tables(method), dense_counts(method)
    state, step, epochs = jax.device_put(State(tables, update.init(tables))), 0, []
    for epoch in (1, 2):
        totals, entries = [], 0
        while step < update.steps_for(epoch):
            steps = min(update.steps_per_call(step), 3)
            state, measures = update.advance(state, step, np.zeros(steps))
            totals += np.asarray(measures.terms["loss"].total)[:steps].tolist()
            entries += np.asarray(measures.terms["loss"].count).sum()
            step += steps
        assert entries == (counts > 0).sum()
        assert sum(totals) == pytest.approx(float(papers_loss(counts, *parameters(tables))), 1e-4)
        epochs.append(totals)
    assert sorted(epochs[0]) != sorted(epochs[1])


def test_vectors_are_the_sum_of_both_tables(trained):
    w, w_tilde, *_ = parameters(trained.weights())
    np.testing.assert_array_equal(trained.vectors, w + w_tilde)


def test_the_validation_loss_is_the_mean_over_held_out_counts(corpus, trained):
    counts = dense_counts(method_for(corpus, "data.phrases=[50]"))
    expected = papers_loss(counts, *parameters(trained.weights())) / (counts > 0).sum()
    scores = [
        line["valid/loss"] for line in runs.log_of(corpus.parent / "run") if "valid/loss" in line
    ]
    assert scores[-1] == pytest.approx(float(expected), 1e-3)
    assert scores[-1] < 0.02


def test_phrases_reach_the_opened_run_and_its_analogies(corpus, trained, tmp_path):
    model = jaxpt.load(corpus.parent / "run")
    assert model.splitter.split("to New York") == ["to", "new_york"]
    (tmp_path / "questions.txt").write_text(": cities\nNew_York nab neb nib\n")
    assert (
        jaxpt.evaluate(model, "analogy", data=tmp_path / "questions.txt")["metrics"]["coverage"]
        == 1
    )


def test_init_keeps_what_was_learnt_and_adds_new_words(trained, tmp_path):
    (tmp_path / "more.txt").write_text("the zebra will graze today")
    known = len(trained)
    for init in (trained, jaxpt.WordVectors(trained.words, trained.vectors)):
        method = method_for(tmp_path / "more.txt", init=init)
        tables = method.warm_start(init)
        w, w_tilde, *_ = parameters(tables)
        assert method.vocabulary.words[known:] == ["graze", "zebra"]
        assert tables["words"].shape == weights_of(method.build(nnx.Rngs(0)))["words"].shape
        np.testing.assert_allclose((w + w_tilde)[:known], trained.vectors, atol=1e-6)
        assert (w != w_tilde).any(axis=1).all()
        assert np.array_equal(tables["words"][:known], trained.weights()["words"]) == (
            init is trained
        )


def test_going_on_from_a_run_does_not_undo_it(corpus, trained, tmp_path):
    overrides = (f"data.train={corpus}", f"init={corpus.parent / 'run'}", "train.epochs=1")
    model = runs.train("glove:tiny", tmp_path, *overrides)
    assert np.linalg.norm(model.vectors - trained.vectors) < 0.02 * np.linalg.norm(trained.vectors)


def test_a_loss_that_is_not_finite_saves_no_vectors(corpus, tmp_path):
    overrides = ("optimizer.name=sgd", "optimizer.learning_rate=1e12")
    with pytest.raises(jaxpt.Diverged, match="learning_rate"):
        runs.train("glove:tiny", tmp_path, f"data.train={corpus}", *overrides)
    with pytest.raises(jaxpt.UserError):
        jaxpt.load(tmp_path)


def test_text_without_cooccurrences_is_refused(cli, tmp_path):
    (tmp_path / "list.txt").write_text("one\ntwo\nthree\n")
    arguments = ("--workdir", tmp_path / "run", f"data.train={tmp_path / 'list.txt'}")
    status, _, error = cli("train", "glove:tiny", *arguments)
    assert status == 2
    assert "no co-occurrences" in error
