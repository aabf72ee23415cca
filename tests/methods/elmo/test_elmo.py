import jax
import numpy as np
import pytest
from scipy.special import log_softmax

import jaxpt
from jaxpt.encoder import pad
from jaxpt.method import Pretrained
from jaxpt.methods.elmo import RESERVED, UNKNOWN, Elmo, ElmoModel
from jaxpt.sharding import AbstractModel
from tests import runs
from tests.elmos import SPEC, random_elmo
from tests.encoders import WORDS

pytestmark = pytest.mark.xdist_group("elmo")

SENTENCE = ["mr", "Zed", "saw", *WORDS, "."]  # longer than one call of the scorer
SMALL = "model.layers=1 model.dim=8 model.cells=16 model.filters=[[1,4],[2,12]] train.batch_size=8"


def test_a_sentence_has_the_same_states_again_and_in_any_batch():
    model, odd = random_elmo(), ["", "札幌", "\udc80", "x" * 48, "x" * 500]
    first, strange, again = model.embed([SENTENCE, odd, SENTENCE])
    np.testing.assert_allclose(first, again, atol=1e-6)
    np.testing.assert_allclose(first, model.embed([SENTENCE])[0], atol=1e-5)
    assert np.isfinite(strange).all()
    np.testing.assert_array_equal(strange[0, 3], strange[0, 4])
    np.testing.assert_array_equal(first[0, :, : SPEC.dim], first[0, :, SPEC.dim :])


def test_state_is_carried_only_on_request_and_within_one_call():
    model = random_elmo()
    first, second = model.embed([SENTENCE, SENTENCE], carry_state=True)
    assert np.abs(first - second).max() > 1e-3
    np.testing.assert_allclose(first, model.embed([SENTENCE])[0], atol=1e-5)
    np.testing.assert_array_equal(first, model.embed([SENTENCE], carry_state=True)[0])


def test_scores_are_the_softmax_of_the_states():
    model = random_elmo()
    [states] = model.embed([SENTENCE])
    words = RESERVED + len(WORDS)
    table, bias = (model.weights()[f"softmax.{n}"][:words] for n in ("table.embedding", "bias"))
    ids = [RESERVED + WORDS.index(word) if word in WORDS else UNKNOWN for word in SENTENCE]
    forward, backward = (
        log_softmax(half @ np.transpose(table) + np.asarray(bias), -1)[range(len(ids)), targets]
        for half, targets in zip(
            np.split(states[-1], 2, -1), ([*ids[1:], 0], [1, *ids[:-1]]), strict=True
        )
    )
    text = " ".join(SENTENCE)
    [tokens] = model.token_loglikelihoods([("mr", text[2:] + "\n")])
    np.testing.assert_allclose([score for score, _ in tokens], forward, atol=1e-4)
    assert model.loglikelihood([("mr", "")]) == [(0.0, True)]

    # The states leave out the boundaries, which predict the first word of each direction.
    [(opening, _)] = model.loglikelihood([("", "mr")])
    closing = model._score([["\n", "."]], 1)[0][0].sum()
    expected = (forward.sum() + opening + backward.sum() + closing) / 2
    assert model.rolling_loglikelihood([f"\n{text}\n\n", ""]) == [
        (pytest.approx(expected, abs=1e-3), len(SENTENCE) + 1),
        (0.0, 0),
    ]


def test_it_says_what_it_cannot_do():
    with pytest.raises(jaxpt.UserError, match="does not generate"):
        next(random_elmo().stream("the"))
    with pytest.raises(jaxpt.UserError, match="Leave out the window"):
        random_elmo().rolling_loglikelihood(["the"], stride=8)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.filters=[3,32]", "pairs of a width"),
        ("model.filters=[[51,99]]", "pairs of a width"),
        ("model.cells=32", "projected down"),
        ("objective.negatives=0", "at least 1"),
    ],
)
def test_impossible_keys_are_refused(override, message):
    with pytest.raises(jaxpt.UserError, match=message):
        Elmo.check(jaxpt.load_config("elmo:tiny", ["data.train=text", override]))


@pytest.mark.parametrize("has_softmax", [True, False])
def test_init_gives_its_sizes_its_weights_and_any_vocabulary(tmp_path, has_softmax):
    trained = random_elmo()
    init = trained if has_softmax else ElmoModel(trained.encoder, trained.splitter)
    (tmp_path / "text").write_text("new new words")
    config = jaxpt.load_config("elmo:tiny", [f"data.train={tmp_path / 'text'}"])
    method = Elmo(config, Elmo.prepare(config, Pretrained((init,))))
    assert method.vocabulary.words == (WORDS if has_softmax else ["new", "words"])
    given, wanted = method.warm_start(init), AbstractModel(method.build).abstract()
    softmax = set() if has_softmax else {"softmax.bias", "softmax.table.embedding"}
    assert wanted.keys() - given.keys() == {"hidden", "cell", *softmax}
    assert all(array.shape == wanted[name].shape for name, array in given.items())


@pytest.mark.full
def test_sentences_of_one_and_of_5000_words():
    one, long = random_elmo().embed([["a"], list(np.resize(SENTENCE, 5000))])
    assert (one.shape, long.shape) == ((3, 1, 8), (3, 5000, 8))
    [short] = random_elmo().embed([SENTENCE])
    np.testing.assert_allclose(long[:, : len(SENTENCE), :4], short[..., :4], atol=1e-5)
    assert np.isfinite(long).all()


@pytest.mark.full
def test_the_texts_of_a_pair_are_read_apart():
    model, texts = random_elmo(), [SENTENCE[:3], SENTENCE[5:10]]
    featurizer = model.featurizer()
    packed = featurizer.pack_tokens(*featurizer.tokenize_texts(texts))
    states = jax.jit(featurizer.apply)(model.encoder, pad([packed], (2, 16)), None)
    for start, alone in zip(packed.starts, model.embed(texts), strict=True):
        part = np.asarray(states.layers)[:, 0, start : start + alone.shape[1]]
        np.testing.assert_allclose(part, alone, atol=1e-5)
    u, v = (alone[-1].mean(0) for alone in model.embed(texts))
    expected = [np.concatenate([u, v, abs(u - v), u * v]), np.zeros(32)]
    np.testing.assert_allclose(states.pooled, expected, atol=1e-5)


@pytest.mark.full
def test_micro_batches_give_the_same_run(tmp_path):
    corpus = runs.write_corpus(tmp_path / "corpus.txt")
    keys = [f"data.train={corpus}", *SMALL.split(), "objective.negatives=16", "model.dropout=0.1"]
    keys += ["train.steps=6", "log.every_steps=1", "log.tensorboard=false"]
    whole = runs.train("elmo:tiny", tmp_path / "whole", *keys)
    pieces = runs.train("elmo:tiny", tmp_path / "pieces", *keys, "train.micro_batch_size=2")
    losses = [runs.losses_of(tmp_path / name) for name in ("whole", "pieces")]
    np.testing.assert_allclose(*losses, atol=1e-4)
    assert np.any(whole.weights()["cell"])
    np.testing.assert_allclose(whole.weights()["cell"], pieces.weights()["cell"], atol=1e-3)
