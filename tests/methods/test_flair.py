import itertools

import numpy as np
import pytest

import jaxpt
from jaxpt.data.corpus import Corpus
from jaxpt.encoder import pad
from jaxpt.methods.flair import Streams, character_store
from jaxpt.text.characters import Alphabet
from jaxpt.utils.errors import UserError
from tests import encoders, flairs, runs
from tests.torch_files import write_torch_file

LONG = "Stop a cab! débat ☃\n" * 8


@pytest.fixture(scope="module")
def forward(tmp_path_factory):
    path = tmp_path_factory.mktemp("flair") / "forward.pt"
    return flairs.write_model(path, "old"), jaxpt.load(path)


@pytest.fixture(scope="module")
def backward(tmp_path_factory):
    path = tmp_path_factory.mktemp("flair") / "backward.pt"
    return flairs.write_model(path, forward=False, layers=2, nout=4), jaxpt.load(path)


# Training


def store_of(tmp_path, text, **options):
    (tmp_path / "text.txt").write_text(text)
    alphabet = Alphabet.count([text, text.upper(), text.lower()], 1000)
    return alphabet, character_store(Corpus(tmp_path / "text.txt"), alphabet, **options)


def test_rare_characters_are_unknown_and_many_of_them_bring_a_warning(capsys):
    alphabet = Alphabet.from_bytes(Alphabet.count(["😀b😀", "ab😀"], 5).to_bytes())
    assert alphabet.decode(alphabet.encode("ab😀 \n")) == "<unk>b😀 \n"
    assert "tokenizer.vocab_size=6" in capsys.readouterr().err
    with pytest.raises(UserError, match="no text"):
        Alphabet.count([" \n"], 5)


def test_fractions_of_the_lines_are_spaced_and_recased(tmp_path):
    text = "\n".join(f"Stop, {number}" for number in range(2000))
    alphabet, store = store_of(tmp_path, text)
    assert alphabet.decode(store.tokens) == f"{text}\n"
    _, store = store_of(tmp_path, text, spaced_share=0.5, recased_share=0.2)
    varied = alphabet.decode(store.tokens)
    assert varied.lower().replace(" ,", ",") == f"{text.lower()}\n"
    counts = [varied.count(part) for part in (" , ", "stop", "STOP")]
    assert counts == pytest.approx([1000, 200, 200], rel=0.2)


def test_rows_go_on_across_steps_and_never_read_what_is_held_out(tmp_path):
    alphabet, store = store_of(tmp_path, "".join(map(chr, range(0x4E00, 0x4E00 + 99))))
    keys = ["data.length=4", "train.batch_size=2", "data.valid_share=0.2", "data.hold_out=by_seed"]
    streams = Streams(jaxpt.load_config("flair:tiny", keys), store, None)
    text = alphabet.decode(store.tokens)
    batches = [streams.batch(step, range(2)) for step in range(streams.steps_for(1))]
    for direction, order in (("forward", 1), ("backward", -1)):
        rows = np.hstack([batch[direction][:, :-1] for batch in batches])
        assert all(alphabet.decode(row)[::order] in text[:80] * 2 for row in rows)
        assert sorted(alphabet.decode(rows.ravel())) == sorted(text[:80])
        np.testing.assert_array_equal(streams.batch(3, range(1, 2))[direction][0], rows[1, 12:17])
        held_out = list(streams.validation())
        targets = np.hstack([batch[direction][:, 1:] for batch in held_out])
        mask = np.hstack([batch["mask"] for batch in held_out])
        assert alphabet.decode(targets[mask]) == text[80:][::order][1:]


@pytest.mark.full
def test_training_from_flairs_files_carries_the_state_across_steps(tmp_path):
    """At a learning rate of 0, the steps' losses add up to those of one pass in each direction."""
    forward = flairs.write_model(tmp_path / "f.pt", layers=2, nout=4)
    backward = flairs.write_model(tmp_path / "b.pt", forward=False, layers=2, nout=4)
    text = "Stop a cab!\n"
    (tmp_path / "text.txt").write_text(text)
    keys = [f"init=[{tmp_path / 'b.pt'},{tmp_path / 'f.pt'}]", "optimizer.learning_rate=0"]
    keys += [f"data.{key}={tmp_path / 'text.txt'}" for key in ("train", "valid")]
    keys += ["data.hold_out=by_seed"]  # which lets one text be both
    keys += ["data.length=4", "train.batch_size=1", "train.steps=3", "data.recased_share=0"]
    keys += ["log.every_steps=1"]
    model = runs.train("flair:tiny", tmp_path / "run", *keys, "train.reset_share=0")

    def loss(text):
        return (
            -flairs.scores_of(forward, text).mean() - flairs.scores_of(backward, text[::-1]).mean()
        )

    trained = np.mean([loss for _, loss in runs.losses_of(tmp_path / "run")])
    ring = text * 3
    turn = min(range(12), key=lambda turn: abs(trained - loss(ring[turn : turn + 13])))
    assert trained == pytest.approx(loss(ring[turn : turn + 13]), abs=1e-4)
    runs.train("flair:tiny", tmp_path / "reset", *keys, "train.reset_share=1")
    second_step = next(line for line in runs.log_of(tmp_path / "reset") if line["step"] == 2)
    from_zeros = -flairs.scores_of(forward, ring[turn + 4 : turn + 9]).mean()
    assert second_step["forward"] == pytest.approx(from_zeros, abs=1e-4)
    validated = [
        line["valid/loss"] for line in runs.log_of(tmp_path / "run") if "valid/loss" in line
    ]
    assert validated[-1] == pytest.approx(loss(text), abs=1e-4)
    wanted = np.hstack([flairs.embeddings_of(saved, ["a", "cab"]) for saved in (forward, backward)])
    np.testing.assert_allclose(model.embed(["a cab"])[0][0], wanted, atol=1e-5)


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("model.directions=[forwards]", "Did you mean 'forward'"),
        ("model.directions=[]", "The choices are: forward, backward"),
        ("model.decoder=false", "without its decoder"),
        ("init=[{0}/f.pt,{0}/f.pt]", "a forward and a backward one"),
        ("init={0}/vectors.txt", "one Flair model"),
        ("init=[{0}/f.pt,{0}/b.pt]", "differ in sizes"),
    ],
)
def test_mistakes_are_named(tmp_path, key, message):
    flairs.write_model(tmp_path / "f.pt")
    flairs.write_model(tmp_path / "b.pt", forward=False, nout=4)
    text = encoders.write_vectors(tmp_path / "vectors.txt")
    with pytest.raises(UserError, match=message):
        runs.train("flair:tiny", tmp_path / "run", f"data.train={text}", key.format(tmp_path))


@pytest.mark.full
def test_training_goes_on_from_a_tasks_run(tmp_path):
    saved = flairs.write_model(tmp_path / "b.pt", forward=False)
    story = encoders.story(np.random.default_rng(0), 2)
    data = encoders.write_tagged(tmp_path / "tags.txt", [story] * 4)
    keys = [f"data.train={data}", "data.valid_share=0", "train.steps=1", "train.batch_size=4"]
    runs.train("tag", tmp_path / "tagger", *keys, f"init={tmp_path / 'b.pt'}", "head.kind=linear")
    again = [f"init={tmp_path / 'tagger'}", "optimizer.learning_rate=0"]
    [[found]] = runs.train("flair:tiny", tmp_path / "on", *keys, *again).embed(["a cab"])
    np.testing.assert_allclose(found, flairs.embeddings_of(saved, ["a", "cab"]), atol=1e-5)


# The trained model


@pytest.mark.parametrize("direction", [pytest.param("forward", marks=pytest.mark.full), "backward"])
def test_a_word_is_the_state_at_the_space_beyond_it(request, direction):
    saved, model = request.getfixturevalue(direction)
    sentences = [["Stop", "!"], ["a"], ["☃é", "", "a b", "\ud800", "abcde" * 12, "top"]]
    for words, found in zip(sentences, model.embed(sentences), strict=True):
        np.testing.assert_allclose(found[0], flairs.embeddings_of(saved, words), atol=1e-5)


def test_running_text_is_split_and_its_offsets_point_into_it(forward):
    (tokens,) = forward[1].method.tokenize_texts(["  Stop!"])
    assert tokens.values.tolist() == ["Stop", "!"]
    assert tokens.spans.tolist() == [[2, 6], [6, 7]]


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
    (method, network), texts = model.as_encoder(), [["a", "cab"], ["Stop", "a", "!"]]
    batch = pad([method.pack_tokens(*method.tokenize_texts(texts))], (2, 7))
    states = method.encoder_states(network, batch, None)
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


def test_greedy_text_is_the_most_likely_known_character_each_time(forward):
    saved, model = forward
    (text,) = model.generate(["Stop"], 70)
    argmax = 1 + flairs.predictions_of(saved, f"Stop{text}")[3:-1, 1:].argmax(-1)
    assert flairs.ids_of(text) == argmax.tolist()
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
def test_enough_beams_find_the_most_likely_text(forward):
    saved, model = forward

    def score(characters):
        predictions = flairs.predictions_of(saved, "Stop" + "".join(characters))[3:-1]
        known = np.log1p(-np.exp(predictions[:, 0]))
        return (predictions[range(3), flairs.ids_of(characters)] - known).sum()

    best = max(itertools.product(flairs.ITEMS[1:], repeat=3), key=score)
    assert model.generate(["Stop"], 3, beams=len(flairs.ITEMS) ** 2) == ["".join(best)]


def test_a_changed_weight_is_used_and_saved_with_the_files_delimiter(tmp_path):
    saved = flairs.saved_model() | {"document_delimiter": "!"}
    model = jaxpt.load(write_torch_file(tmp_path / "lm.pt", saved))
    before = model.loglikelihood([("", "Stop")]), model.embed(["a"])[0]
    model.module.network.forward.lstms[0].bias[...] += 1
    saved["state_dict"]["rnn.bias_ih_l0"] += 1
    model.save(tmp_path / "saved")
    for each in model, jaxpt.load(tmp_path / "saved"):
        [(score, _)], [[[state]]] = each.loglikelihood([("", "Stop")]), each.embed(["a"])
        assert before[0][0][0] != pytest.approx(score) == flairs.scores_of(saved, "!Stop").sum()
        np.testing.assert_allclose(state, flairs.outputs_of(saved, "!a ")[-1], atol=1e-5)
