import itertools

import numpy as np
import pytest

import jaxpt
from jaxpt.encoder import pad
from tests import flairs

LONG = "Stop a cab! débat ☃\n" * 8


@pytest.fixture(scope="module")
def forward(tmp_path_factory):
    path = tmp_path_factory.mktemp("flair") / "forward.pt"
    return flairs.write_model(path, "old"), jaxpt.load(path)


@pytest.fixture(scope="module")
def backward(tmp_path_factory):
    path = tmp_path_factory.mktemp("flair") / "backward.pt"
    return flairs.write_model(path, forward=False, layers=2, nout=4), jaxpt.load(path)


@pytest.mark.parametrize("direction", [pytest.param("forward", marks=pytest.mark.full), "backward"])
def test_a_word_is_the_state_at_the_space_beyond_it(request, direction):
    saved, model = request.getfixturevalue(direction)
    sentences = [["Stop", "!"], ["a"], ["☃é", "", "a b", "\ud800", "abcde" * 12, "top"]]
    for words, found in zip(sentences, model.embed(sentences), strict=True):
        np.testing.assert_allclose(found[0], flairs.embeddings_of(saved, words), atol=1e-5)


def test_running_text_is_split_and_its_offsets_point_into_it(forward):
    (units,) = forward[1].featurizer().tokenize_texts(["  Stop!"])
    assert units.values.tolist() == ["Stop", "!"]
    assert units.spans.tolist() == [[2, 6], [6, 7]]


@pytest.mark.full
def test_any_length_of_sentence_or_word_is_read(forward):
    saved, model = forward
    words = list(np.random.default_rng(0).choice(["a", "cab", "Stop"], 5000))
    many, none, blob = model.embed([words, [], ["ab" * 50_000, "a"]])
    np.testing.assert_allclose(many[0], flairs.embeddings_of(saved, words), atol=1e-4)
    assert none.shape == (1, 0, flairs.CELLS)
    np.testing.assert_allclose(blob[0], flairs.embeddings_of(saved, ["ab" * 128, "a"]), atol=1e-4)


@pytest.mark.full
def test_the_texts_of_a_pair_are_read_apart(backward):
    saved, model = backward
    featurizer, texts = model.featurizer(), [["a", "cab"], ["Stop", "a", "!"]]
    batch = pad([featurizer.pack_tokens(*featurizer.tokenize_texts(texts))], (2, 7))
    states = featurizer.encoder_states(model.module, batch, None)
    first, second = (flairs.embeddings_of(saved, words) for words in texts)
    np.testing.assert_allclose(states.top[0, :5], np.vstack([first, second]), atol=1e-5)
    np.testing.assert_allclose(states.pooled[0, 4:8], second.mean(0), atol=1e-5)
    assert not np.any(states.pooled[1])


def test_scores_are_those_of_one_pass_over_the_text(forward):
    saved, model = forward
    scores = flairs.scores_of(saved, LONG)
    assert model.rolling_loglikelihood([LONG]) == [(pytest.approx(scores.sum()), len(LONG) - 1)]
    assert model.loglikelihood([(LONG[:70], LONG[70:])])[0][0] == pytest.approx(scores[69:].sum())
    (opening,) = model.token_loglikelihoods([("", "Stop")])
    assert [score for score, _ in opening] == pytest.approx(
        flairs.scores_of(saved, "\nStop"), abs=1e-5
    )
    assert model.loglikelihood([("a", "")]) == [(0, True)]


@pytest.mark.full
def test_a_window_starts_from_nothing_and_scores_what_is_new(forward):
    saved, model = forward
    total = (
        flairs.scores_of(saved, LONG[:100]).sum() + flairs.scores_of(saved, LONG[70:])[29:].sum()
    )
    found = model.rolling_loglikelihood(["", LONG, "a"], window=100, stride=70)
    assert found == [(0, 0), (pytest.approx(total), len(LONG) - 1), (0, 0)]


def test_greedy_text_is_the_likeliest_known_character_each_time(forward):
    saved, model = forward
    (text,) = model.generate(["Stop"], 70)
    likeliest = 1 + flairs.predictions_of(saved, f"Stop{text}")[3:-1, 1:].argmax(-1)
    assert flairs.ids_of(text) == likeliest.tolist()
    assert len(text) == 70
    assert model.loglikelihood([("Stop", text)])[0][1]
    assert not model.loglikelihood([("Stop", "☃")])[0][1]
    assert model.generate(["Stop"], 70, stop=[text[5:7]]) == [text[: text.index(text[5:7])]]


@pytest.mark.full
def test_a_sample_depends_on_its_seed_and_not_on_its_batch(forward):
    model = forward[1]
    (alone,) = model.generate(["a"], 200, temperature=5)
    together = model.generate(["a", LONG[:90], "a"], 200, temperature=5)
    assert together[0] == alone != together[2]
    assert alone[:64] != alone[64:128]
    assert model.generate(["a"], 200, temperature=5, seed=1) != [alone]
    assert set(alone) == set(flairs.ITEMS[1:])


@pytest.mark.full
def test_enough_beams_find_the_likeliest_text(forward):
    saved, model = forward

    def score(characters):
        predictions = flairs.predictions_of(saved, "Stop" + "".join(characters))[3:-1]
        known = np.log1p(-np.exp(predictions[:, 0]))
        return (predictions[range(3), flairs.ids_of(characters)] - known).sum()

    best = max(itertools.product(flairs.ITEMS[1:], repeat=3), key=score)
    assert model.generate(["Stop"], 3, beams=len(flairs.ITEMS) ** 2) == ["".join(best)]
