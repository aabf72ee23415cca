import math
import re
import sys

import jax
import numpy as np
import pytest

from jaxpt.models import WordVectors
from jaxpt.utils.errors import UserError
from tests import runs
from tests.word_methods import TOPICS, Trainer, topic_gap, write_topics


@pytest.mark.parametrize(
    ("lines", "overrides"),
    [
        (40, []),
        (40, ["model.architecture=cbow"]),
        (3000, []),
        (3000, ["train.batch_size=1024", "data.subsample=0"]),
        (3000, ["model.architecture=cbow", "model.objective=softmax"]),
    ],
)
def test_defaults_separate_two_topics_of_ten_words(tmp_path, lines, overrides):
    corpus = write_topics(tmp_path / "text", lines)
    trainer = Trainer("word2vec", f"data.train={corpus}", *overrides).train()
    assert topic_gap(trainer.model()) > 0.3
    assert np.linalg.norm(trainer.model().vectors, axis=1).max() < 10


def test_the_loss_is_a_mean_over_predictions_in_training_and_validation(tmp_path):
    corpus, valid = (
        write_topics(tmp_path / "text", 400),
        write_topics(tmp_path / "valid", 50, seed=1),
    )
    arguments = f"data.train={corpus}", f"data.valid={valid}", "model.objective=softmax"
    trainer = Trainer("word2vec:tiny", *arguments, "data.subsample=0")

    def valid_loss():
        term = trainer.update.validate(trainer.state.weights)["loss"]
        return term.total / term.count

    assert valid_loss() == pytest.approx(math.log(20))  # outputs start at zero
    assert trainer.train().losses[0] == pytest.approx(math.log(20))
    assert valid_loss() == pytest.approx(math.log(10), abs=0.15)


def test_one_compilation_serves_any_steps_and_learning_rates(tmp_path, caplog):
    trainer = Trainer("word2vec:tiny", f"data.train={write_topics(tmp_path / 'text', 400)}")
    with jax.log_compiles():
        for steps in (1, 3, 40):
            trainer.train(steps)
    assert caplog.text.count("Finished XLA compilation of jit(take_steps)") == 1
    assert trainer.update.loop._cache_size() == 1


def test_init_goes_on_with_new_text_and_adds_its_words(tmp_path):
    old = write_topics(tmp_path / "old", 400)
    first = Trainer("word2vec:tiny", f"data.train={old}", "model.dim=12").train().model()
    (tmp_path / "new").write_text(f"{' '.join(TOPICS[0][:5])} Novel\n" * 300)
    trainer = Trainer("word2vec:tiny", f"data.train={tmp_path / 'new'}", init=first)
    for name, table in first.weights().items():
        np.testing.assert_array_equal(trainer.model().weights()[name][:20], table)
    second = trainer.train().model()
    assert second.words == [*first.words, "novel"]
    assert second.dim == 12
    assert second.counts.sum() == first.counts.sum() + 6 * 300
    np.testing.assert_array_equal(second[TOPICS[1]], first[TOPICS[1]])
    assert second.similarity("novel", TOPICS[0][0]) > second.similarity("novel", TOPICS[1][0])


def test_init_takes_a_file_of_vectors(tmp_path):
    (tmp_path / "vectors.txt").write_text(f"2 3\nabsent 1 2 3\n{TOPICS[0][0]} 0.5 0 0\n")
    corpus = write_topics(tmp_path / "text", 100)
    arguments = f"data.train={corpus}", f"init={tmp_path / 'vectors.txt'}"
    model = runs.train("word2vec:tiny", tmp_path / "run", *arguments)
    assert len(model) == 21
    np.testing.assert_array_equal(model["absent"], [1, 2, 3])
    assert 0 < np.abs(model[TOPICS[0][0]] - [0.5, 0, 0]).max() < 2


def test_init_from_cased_vectors_trains_their_capitalised_words(tmp_path):
    (tmp_path / "text").write_text("Oslo is cold\n" * 50)
    init = WordVectors(["is", "Oslo"], np.eye(2))
    model = Trainer("word2vec:tiny", f"data.train={tmp_path / 'text'}", init=init).model()
    assert model.words == ["is", "Oslo", "cold"]


def test_a_softmax_step_that_cannot_fit_is_refused(tmp_path):
    (tmp_path / "text").write_text(" ".join(f"w{i}" for i in range(10_000)))
    settings = [f"data.train={tmp_path / 'text'}", "model.objective=softmax", "data.min_count=1"]
    with pytest.raises(UserError, match=r"train\.batch_size=26843 or less"):
        Trainer("word2vec:large_batch", *settings)


def test_phrases_become_words(tmp_path):
    lines = (f"w{i % 50} New York w{i % 47} w{i % 43}" for i in range(500))
    (tmp_path / "text").write_text("\n".join(lines))
    model = Trainer("word2vec:tiny", f"data.train={tmp_path / 'text'}", "data.phrases=[3]").model()
    assert "new_york" in model


@pytest.mark.parametrize(
    ("text", "override", "message"),
    [
        ("a b", "optimizer.name=adamw", "sgd, adagrad"),
        ("a b", "optimizer.weight_decay=0.1", "weight_decay"),
        ("a b", "train.micro_batch_size=4", "train.batch_size"),
        ("a b", "precision=bfloat16", "float32"),
        ("a b", "model.objective=hierarchical", "Did you mean 'hierarchical_softmax'"),
        ("a b", "model.window=0", "model.window"),
        ("a b", "data.subsample=-1", "data.subsample"),
        ("a b", "data.min_count=2", "vocabulary is empty"),
        ("a a a", "seed=0", "one word"),
        ("a\nb\nc\n", "seed=0", "two words"),
        ("1 a\n2 b\n3 a\n4 b\n", "data.min_count=2", "two words of the vocabulary"),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, text, override, message):
    (tmp_path / "text").write_text(text)
    with pytest.raises(UserError, match=re.escape(message)):
        runs.train("word2vec:tiny", tmp_path / "run", f"data.train={tmp_path / 'text'}", override)


def test_text_that_shares_no_word_with_the_vocabulary_is_refused(tmp_path):
    (tmp_path / "text").write_text("some other words")
    with pytest.raises(UserError, match=r"No word of data\.train"):
        Trainer("word2vec", f"data.train={tmp_path / 'text'}", init=WordVectors("ab", np.eye(2)))


EXCHANGES = """
import sys, numpy as np, jax
from tests.word_methods import Trainer
trainer = Trainer("word2vec:tiny", f"data.train={sys.argv[1]}", "train.batch_size=200")
update = trainer.update
with jax.set_mesh(trainer.mesh):
    data = update.batches(update.read_block(0, 0))
    print(update.loop.lower(trainer.state, data, 0, 1, np.ones(4096)).compile().as_text())
"""


@pytest.mark.full
def test_devices_share_out_the_tiles_and_exchange_rows_but_no_tables(tmp_path):
    (tmp_path / "text").write_text(" ".join(map(str, range(1234))))
    program = runs.on_eight_devices([sys.executable, "-c", EXCHANGES, str(tmp_path / "text")])
    exchanged = re.findall(r"= (.*?) (?:all-\w+|collective-permute|reduce-scatter)\(", program)
    assert any(shapes.startswith("f32[16,16,16]") for shapes in exchanged)  # 13 tiles, padded
    assert not any("1234" in shapes for shapes in exchanged)
    assert "f32[2,16,32]" in program  # a device's scores


@pytest.mark.full
def test_the_quick_start_finds_convincing_neighbours(tmp_path):
    model = runs.train("quickstart", tmp_path)
    for word, near in {"france": "spain", "army": "navy", "three": "four"}.items():
        assert near in dict(model.most_similar(word))
