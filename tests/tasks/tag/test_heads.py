import jax
import numpy as np
import pytest

from jaxpt.tasks.heads import Features
from jaxpt.tasks.tag import BiLstmCrfHead, LinearTagHead, head_inputs
from tests import encoders
from tests.tasks.building import built


@pytest.fixture
def data(tmp_path):
    story = encoders.story(np.random.default_rng(0), 4)
    return f"data.train={encoders.write_tagged(tmp_path / 'train.txt', [story])}"


@pytest.mark.parametrize(
    ("encoder", "keys", "kind"),
    [
        (encoders.vectors, [], BiLstmCrfHead),
        (encoders.bert, ["encoder.frozen=true"], BiLstmCrfHead),
        (encoders.bert, [], LinearTagHead),
    ],
)
def test_a_frozen_encoder_gets_a_bilstm_and_a_crf(data, encoder, keys, kind):
    task, network = built("tag", [encoder()], data, *keys)
    assert type(network.head) is kind
    assert (task.chain is not None) == network.frozen == (kind is BiLstmCrfHead)


def test_training_drops_whole_words_and_the_same_features_of_every_word(data):
    """What is dropped has no gradient."""
    _, network = built(
        "tag", [encoders.vectors()], data, "head.word_dropout=0.4", "head.dropout=0.5"
    )
    words = encoders.WORDS
    inputs = {name: x[None] for name, x in head_inputs(words, np.arange(len(words))).items()}
    states = np.float32(np.random.default_rng(0).normal(0, 0.1, (1, len(words), 16)))

    @jax.jit
    def what_counts(head, keys):
        def total(head, states):
            return head(Features(states, None, None, None, inputs), keys).sum()

        of_head, of_states = jax.grad(total, (0, 1))(head, states)
        return of_states[0] != 0, of_head.output.kernel[...][:, 0] != 0

    assert all(np.all(kept) for kept in what_counts(network.head, None))
    keys = jax.random.split(jax.random.key(0), 1)
    read, written = jax.device_get(what_counts(network.head, keys))
    kept_words, kept_features = read.any(1), read.any(0)
    np.testing.assert_array_equal(read, np.outer(kept_words, kept_features))
    for kept in (kept_words, kept_features, written):
        assert 0 < kept.mean() < 1
