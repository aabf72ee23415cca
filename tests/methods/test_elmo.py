import types

import jax
import numpy as np
import pytest
from flax import nnx
from scipy.special import log_softmax

import jaxpt
from jaxpt.encoder import pad
from jaxpt.formats.export import export
from jaxpt.layers.sampled_softmax import SampledSoftmax
from jaxpt.method import Context, Pretrained
from jaxpt.methods.configs import ElmoConfig
from jaxpt.methods.elmo import RESERVED, UNKNOWN, Elmo, boundaries, spell
from jaxpt.presets import checked
from jaxpt.sharding import AbstractModel, weights_of
from tests import encoders, runs
from tests.elmos import SPEC, new_elmo, random_elmo
from tests.encoders import WORDS

pytestmark = pytest.mark.xdist_group("elmo")

SENTENCE = ["mr", "Zed", "saw", *WORDS, "."]  # longer than one call of the scorer
SMALL = "model.layers=1 model.dim=8 model.cells=16 model.filters=[[1,4],[2,12]] train.batch_size=8"
VOCABULARY = RESERVED + len(WORDS)
LINES = [" ".join(f"w{line}x{n}" for n in range(1 + line % 5)) for line in range(40)]


def resolved(keys, pretrained):
    return Elmo(*Elmo.resolve(ElmoConfig.of(jaxpt.load_config("elmo:tiny", keys)), pretrained))


# Training


def method_of(*overrides):
    keys = ["precision=float32", "train.batch_size=2", *overrides]
    return resolved(keys, Pretrained((random_elmo(),), dry_run=True))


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
    batch = {
        "spellings": None,
        "targets": targets,
        "loss_mask": scored,
        "sample": np.uint32([7, 7]),
    }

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


@pytest.mark.full
def test_validation_takes_the_loss_of_a_softmax_that_has_its_own():
    class Constant(SampledSoftmax):
        def loss(self, states, targets):
            return np.full(targets.shape, 7.0)

    states, softmax = np.ones((1, 2, 3, 4), np.float32), Constant(9, 4, nnx.Rngs(0))
    network = types.SimpleNamespace(read_on=lambda *_: states, softmax=softmax)
    targets = np.ones((1, 2, 3), np.int32)
    batch = {"spellings": None, "targets": targets, "loss_mask": targets[:, 0] > 0}
    assert method_of().loss(network, batch, Context(None, {}))["forward"].total == 21


def test_perplexity_is_the_mean_of_both_directions(abstract_model, tmp_path):
    """With a table of zeros, the softmax's biases are a unigram model."""
    weights = {name: np.array(array) for name, array in random_elmo().weights().items()}
    probabilities = np.random.default_rng(0).dirichlet(np.ones(VOCABULARY))
    weights["softmax.table.embedding"][:] = 0
    weights["softmax.bias"][:VOCABULARY] = np.log(probabilities)
    model = method_of().publish(abstract_model.merge(weights))
    (path := tmp_path / "text.txt").write_text("mr ada went\n\nZed saw\n")
    result = jaxpt.evaluate(model, "perplexity", data=path)

    end, start, unknown, *known = np.log(probabilities)
    words = sum(known[WORDS.index(word)] for word in ("mr", "ada", "went", "saw")) + unknown
    total = ((words + 2 * end) + (words + 2 * start)) / 2
    assert (result["protocol"]["tokens"], result["protocol"]["window"]) == (7, None)
    assert result["metrics"]["perplexity"] == pytest.approx(np.exp(-total / 7), rel=1e-4)
    assert result["metrics"]["word_perplexity"] == pytest.approx(np.exp(-total / 5), rel=1e-4)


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
        checked(jaxpt.load_config("elmo:tiny", ["data.train=text", override]))


@pytest.mark.parametrize("has_softmax", [True, False])
def test_init_gives_its_sizes_its_weights_and_any_vocabulary(tmp_path, has_softmax):
    init = new_elmo(has_softmax=has_softmax)
    (tmp_path / "text").write_text("new new words")
    method = resolved([f"data.train={tmp_path / 'text'}"], Pretrained((init,)))
    assert method.vocabulary.words == (WORDS if has_softmax else ["new", "words"])
    given, wanted = method.warm_start(init), AbstractModel(method.build).abstract()
    softmax = set() if has_softmax else {"softmax.bias", "softmax.table.embedding"}
    assert wanted.keys() - given.keys() == {"hidden", "cell", *softmax}
    assert all(array.shape == wanted[name].shape for name, array in given.items())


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


# Batches


def method_on(path, text, *overrides):
    path.write_text(text)
    keys = [f"data.train={path}", "train.batch_size=4", "data.length=5", *overrides]
    return resolved(keys, Pretrained())


def read(spelling):
    """The word, from the original's numbering."""
    ids = (spelling[spelling > 0] - 1).tolist()
    assert (ids[0], ids[-1]) == (258, 259)
    return {(256,): "<S>", (257,): "</S>"}.get(tuple(ids[1:-1])) or bytes(ids[1:-1]).decode()


def stream(method, batches, way):
    """The inputs and targets that are scored, row after row."""
    names = ["</S>", "<S>", "<UNK>", *method.vocabulary.words]
    spellings, targets = (
        np.concatenate([batch[name][:, way] for batch in batches], 1)
        for name in ("spellings", "targets")
    )
    scored = np.concatenate([batch["loss_mask"] for batch in batches], 1)
    return [read(one) for one in spellings[scored]], [names[n] for n in targets[scored]]


def sentences(inputs, way):
    parts = " ".join(inputs).split(["<S>", "</S>"][way])[1:]
    return [" ".join(part.split()[:: 1 - 2 * way]) for part in parts]


def test_a_spelling_is_cut_to_its_first_bytes():
    long, empty = spell(["é" * 30, ""], 50) - 1
    assert long.tolist() == [258, *("é" * 24).encode(), 259]
    assert empty[:3].tolist() == [258, 259, -1]
    assert [read(one) for one in boundaries(50)] == ["<S>", "</S>"]


@pytest.mark.parametrize("way", [0, 1])
def test_rows_go_on_through_every_sentence_once_an_epoch(tmp_path, way):
    method = method_on(tmp_path / "text", "\n".join(LINES), "data.valid_share=0")
    dataset, orders = method.dataset(), []
    assert dataset.steps_for(1) == 8  # 120 words and 40 boundaries
    for first in (0, 8):
        batches = [dataset.batch(first + step, range(4)) for step in range(8)]
        inputs, targets = stream(method, batches, way)
        swapped = {"<S>": "</S>", "</S>": "<S>"}
        assert targets == [swapped.get(word, word) for word in [*inputs[1:], inputs[0]]]
        orders.append(sentences(inputs, way))
        assert sorted(orders[-1]) == sorted(LINES)
    assert orders[0] != orders[1]


def test_held_out_sentences_are_scored_once_and_never_trained_on(tmp_path):
    method = method_on(tmp_path / "text", "\n".join(LINES), "data.valid_share=0.25")
    dataset = method.dataset()
    held_out = [sentences(stream(method, list(dataset.validation()), w)[0], w) for w in (0, 1)]
    assert held_out[0] == held_out[1][::-1]
    assert len(set(held_out[0]) & set(LINES)) == len(held_out[0])
    sizes = [len(line) + 1 for line in held_out[0]]
    assert sum(sizes) - max(sizes) < 0.25 * len("\n".join(LINES)) <= sum(sizes)
    trained, _ = stream(method, [dataset.batch(step, range(4)) for step in range(30)], 0)
    assert set(" ".join(LINES).split()) - set(trained) == set(" ".join(held_out[0]).split())


def test_a_host_gets_its_rows_of_the_global_batch(tmp_path):
    dataset = method_on(tmp_path / "text", "\n".join(LINES)).dataset()
    whole = dataset.batch(11, range(4))
    np.testing.assert_equal(dataset.batch(11, range(2, 4)), {n: a[2:] for n, a in whole.items()})
    assert len({*whole["sample"], *dataset.batch(12, range(4))["sample"]}) == 2


def test_a_rare_word_is_read_by_its_spelling_and_predicted_as_unknown(tmp_path):
    method = method_on(tmp_path / "text", "a a rare a", "data.min_count=2")
    inputs, targets = stream(method, [method.dataset().batch(0, range(1))], 0)
    assert (inputs, targets) == (["<S>", "a", "a", "rare", "a"], ["a", "a", "<UNK>", "a", "</S>"])
    assert not list(method.dataset().validation())


# The trained model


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
    closing = model._score([(["\n", "."], 1)], 1)[0][0].sum()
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
    method, encoder = model.as_encoder()
    packed = method.pack_tokens(*method.tokenize_texts(texts))
    states = jax.jit(method.encoder_states)(encoder, pad([packed], (2, 16)), None)
    for start, alone in zip(packed.starts, model.embed(texts), strict=True):
        part = np.asarray(states.layers)[:, 0, start : start + alone.shape[1]]
        np.testing.assert_allclose(part, alone, atol=1e-5)
    u, v = (alone[-1].mean(0) for alone in model.embed(texts))
    expected = [np.concatenate([u, v, abs(u - v), u * v]), np.zeros(32)]
    np.testing.assert_allclose(states.pooled, expected, atol=1e-5)


@pytest.mark.parametrize("has_softmax", [True, pytest.param(False, marks=pytest.mark.full)])
def test_a_changed_weight_is_used_and_saved(tmp_path, has_softmax):
    model = new_elmo(has_softmax=has_softmax)

    def outputs(model):
        scores = model.loglikelihood([("", "mr")])[0][:1] if has_softmax else ()
        return [model.embed([SENTENCE], carry_state=True)[0], *scores]

    before = outputs(model)
    model.as_encoder()[1].stacks[0].layers[0].bias[...] += 1
    model.save(tmp_path / "saved")
    reopened = jaxpt.load(tmp_path / "saved")
    assert isinstance(reopened, jaxpt.LanguageModel) == has_softmax
    for old, new, again in zip(before, outputs(model), outputs(reopened), strict=True):
        assert np.abs(new - old).max() > 1e-3
        np.testing.assert_allclose(again, new, atol=1e-6)


@pytest.mark.full
def test_a_tasks_run_is_exported_and_trained_on(tmp_path):
    random_elmo().save(tmp_path / "elmo")
    story = encoders.story(np.random.default_rng(0), 2)
    data = encoders.write_tagged(tmp_path / "tags.txt", [story] * 4)
    keys = [f"data.train={data}", "data.valid_share=0", "train.steps=2", "train.batch_size=4"]
    tuning = [f"init={tmp_path / 'elmo'}", "encoder.frozen=false", "head.kind=linear"]
    tagger = runs.train("tag", tmp_path / "tagger", *keys, *tuning)
    export(tagger, "elmo", tmp_path / "exported")
    again = [f"init={tmp_path / 'tagger'}", "optimizer.learning_rate=0"]
    [tuned] = tagger.embed([SENTENCE])
    assert np.abs(tuned - random_elmo().embed([SENTENCE])[0]).max() > 1e-4
    for model in (
        jaxpt.load(tmp_path / "exported"),
        runs.train("elmo:tiny", tmp_path / "on", *keys, *again),
    ):
        np.testing.assert_allclose(model.embed([SENTENCE])[0], tuned, atol=1e-5)
