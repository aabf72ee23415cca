import types

import jax
import numpy as np
import pytest
from scipy.special import log_softmax

import jaxpt
from jaxpt.method import Context, Pretrained
from jaxpt.methods.elmo import RESERVED, Elmo, spell
from jaxpt.sharding import AbstractModel, weights_of
from tests.elmos import SPEC, random_elmo
from tests.encoders import WORDS

pytestmark = pytest.mark.xdist_group("elmo")

VOCABULARY = RESERVED + len(WORDS)


def method_of(*overrides):
    config = jaxpt.load_config("elmo:tiny", ["precision=float32", "train.batch_size=2", *overrides])
    return Elmo(config, Elmo.stand_in_assets(config, Pretrained((random_elmo(),))))


@pytest.fixture(scope="module")
def abstract_model():
    return AbstractModel(method_of().build)


def test_two_calls_read_as_one_pass_does_in_each_direction(abstract_model):
    @jax.jit
    def read_on(weights, spellings):
        network = abstract_model.merge(weights)
        return network.read_on(spellings, None), weights_of(network)

    words = np.random.default_rng(0).choice(WORDS, 2 * 2 * 6).tolist()
    spellings = spell(words, SPEC.max_characters).reshape(2, 2, 6, -1)
    start = dict(random_elmo().weights())
    whole, end = read_on(start, spellings)
    first, middle = read_on(start, spellings[:, :, :3])
    second, after = read_on(middle, spellings[:, :, 3:])
    np.testing.assert_allclose(np.concatenate([first, second], 2), whole, atol=1e-5)
    for name in ("hidden", "cell"):
        np.testing.assert_allclose(after[name], end[name], atol=1e-5)

    forgetful, _ = read_on(start, spellings[:, :, 3:])
    assert (np.abs(np.subtract(forgetful, second)).max((2, 3)) > 1e-3).all()


@pytest.mark.parametrize(
    ("negatives", "training", "is_exact"),
    [(4, False, True), (4, True, False), (VOCABULARY, True, True)],
)
def test_only_training_samples_the_softmax(negatives, training, is_exact):
    model, method = random_elmo(), method_of(f"objective.negatives={negatives}")
    random = np.random.default_rng(0)
    states = np.float32(random.normal(size=(2, 2, 3, SPEC.dim)))
    targets, scored = random.integers(VOCABULARY, size=(2, 2, 3)), np.arange(3) < [[3], [1]]
    batch = {"spellings": None, "targets": targets, "scored": scored, "sample": np.uint32([7, 7])}

    @jax.jit
    def loss(softmax, batch):
        # Fixed states, so that dropout cannot be what differs.
        network = types.SimpleNamespace(read_on=lambda *_: states, softmax=softmax)
        keys = jax.random.split(jax.random.key(0), 2) if training else None
        return method.loss(network, batch, Context(keys, {}))

    terms = jax.device_get(loss(model.module.softmax, batch))
    table, bias = (np.array(model.weights()[f"softmax.{n}"]) for n in ("table.embedding", "bias"))
    scores = log_softmax((states @ table.T + bias)[..., :VOCABULARY], -1)
    losses = -np.take_along_axis(scores, targets[..., None], -1)[..., 0]
    for way, name in enumerate(("forward", "backward")):
        assert (terms[name].count, terms[name].weight) == (4, 0.5)
        exact = pytest.approx(losses[:, way][scored].sum(), rel=1e-4)
        assert (float(terms[name].total) == exact) == is_exact


def test_perplexity_is_the_mean_of_both_directions(abstract_model, tmp_path):
    """With a table of zeros, the softmax's biases are a unigram model."""
    weights = {name: np.array(array) for name, array in random_elmo().weights().items()}
    shares = np.random.default_rng(0).dirichlet(np.ones(VOCABULARY))
    weights["softmax.table.embedding"][:] = 0
    weights["softmax.bias"][:VOCABULARY] = np.log(shares)
    model = method_of().publish(abstract_model.merge(weights))
    (path := tmp_path / "text.txt").write_text("mr ada went\n\nZed saw\n")
    result = jaxpt.evaluate(model, "perplexity", data=path)

    end, start, unknown, *known = np.log(shares)
    words = sum(known[WORDS.index(word)] for word in ("mr", "ada", "went", "saw")) + unknown
    total = ((words + 2 * end) + (words + 2 * start)) / 2
    assert (result["protocol"]["tokens"], result["protocol"]["window"]) == (7, None)
    assert result["metrics"]["perplexity"] == pytest.approx(np.exp(-total / 7), rel=1e-4)
    assert result["metrics"]["word_perplexity"] == pytest.approx(np.exp(-total / 5), rel=1e-4)
