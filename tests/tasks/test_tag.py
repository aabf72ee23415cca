import itertools
import json

import jax
import numpy as np
import pytest

import jaxpt
from jaxpt.data.conll import read_tagged
from jaxpt.tasks import tag as scoring
from jaxpt.tasks.heads import Features
from jaxpt.tasks.tag import BiLstmCrfHead, Chain, LinearTagHead, head_inputs, in_scheme
from tests import encoders, runs
from tests.tasks.building import built

pytestmark = pytest.mark.xdist_group("tag")


def stories(count, clauses, seed):
    random = np.random.default_rng(seed)
    return [encoders.story(random, clauses) for _ in range(count)]


HELD_OUT = stories(8, 3, seed=1)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tag")
    model = runs.train(
        "tag",
        folder / "run",
        f"init={encoders.write_vectors(folder / 'vectors.txt')}",
        f"data.train={encoders.write_tagged(folder / 'train.txt', stories(200, 3, seed=0))}",
        f"data.valid={encoders.write_tagged(folder / 'valid.txt', HELD_OUT)}",
        "head.dim=64",
        "encoder.max_length=16",
        "data.buckets=1",
        "checkpoint.every_steps=1000",
        "log.tensorboard=false",
    )
    return folder, model


def test_frozen_vectors_learn_tags_that_depend_on_neighbours(run, cli):
    status, output, _ = cli("eval", run[0] / "run", "tag", "--json")
    result = json.loads(output)
    assert (status, result["examples"], result["protocol"]["partial"]) == (0, 8, None)
    assert result["metrics"]["f1"] == result["metrics"]["accuracy"] == 1


def test_every_word_of_a_long_sentence_is_tagged(run):
    words, tags = zip(*stories(1, 17, seed=2)[0], strict=True)
    assert run[1].tag([words, []]) == [list(tags), []]


@pytest.mark.parametrize("scheme", ["IOB1", "BIOES"])
def test_equal_spans_score_equally_in_another_scheme(run, tmp_path, scheme):
    columns = [list(zip(*sentence, strict=True)) for sentence in HELD_OUT]
    rewritten = [zip(words, in_scheme(tags, scheme), strict=True) for words, tags in columns]
    data = encoders.write_tagged(tmp_path / "other.txt", rewritten)
    metrics = jaxpt.evaluate(run[1], "tag", data=data)["metrics"]
    assert metrics == jaxpt.evaluate(run[1], "tag")["metrics"]


def test_a_result_on_part_of_a_file_says_so(run):
    result = jaxpt.evaluate(run[1], "tag", limit=7)
    assert (result["examples"], result["protocol"]["partial"]) == (7, "7 of 8 examples")


def test_predictions_name_their_spans(run, tmp_path):
    (tmp_path / "text.txt").write_text("mr ada bo went in cy saw mr di and\n" * 8)
    record = next(run[1].predict_file(tmp_path / "text.txt"))
    assert record["prediction"][:6] == ["O", "B-PER", "I-PER", "O", "O", "B-LOC"]
    assert record["spans"][0] == {"type": "PER", "start": 1, "stop": 3, "text": "ada bo"}


def test_an_unseen_type_is_named_and_counts_as_an_error(run, tmp_path, capsys):
    data = encoders.write_tagged(
        tmp_path / "new.txt", [[("mr", "B-ORG"), *HELD_OUT[0]], *HELD_OUT[1:]]
    )
    assert jaxpt.evaluate(run[1], "tag", data=data)["metrics"]["recall"] == pytest.approx(24 / 25)
    assert "new.txt, line 1: the model has no tag 'B-ORG'" in capsys.readouterr().err


def test_another_columns_tags_are_refused(run, tmp_path):
    data = encoders.write_tagged(tmp_path / "pos.txt", [[("mr", "O"), ("ada", "NNP")]])
    with pytest.raises(jaxpt.UserError, match=r"pos.txt, line 2.*'NNP'.*--tag-column"):
        jaxpt.evaluate(run[1], "tag", data=data)


def test_a_mistyped_tag_stops_training_before_it_starts(run, tmp_path):
    data = encoders.write_tagged(tmp_path / "typo.txt", [[("the", "0")], *HELD_OUT])
    with pytest.raises(jaxpt.UserError, match=r"typo.txt, line 1.*'0'"):
        runs.train("tag", tmp_path / "run", f"init={run[0] / 'vectors.txt'}", f"data.train={data}")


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


LABELS = ["I-LOC", "I-PER", "O"]


@pytest.mark.parametrize("scheme", ["BIOES", "BIO"])
def test_the_allowed_paths_are_those_that_the_scheme_writes(scheme):
    chain = Chain(LABELS, "IOB1", scheme)
    states = len(chain.states)
    allowed = np.asarray(chain.constrained(np.zeros((states + 1,) * 2))) == 0
    for path in itertools.product(range(states), repeat=3):
        tags = [chain.states[index] for index in path]
        is_allowed = all(allowed[move] for move in itertools.pairwise([states, *path, states]))
        assert is_allowed == (in_scheme(tags, scheme) == tags)
        if is_allowed:
            assert chain.path(chain.tags(path)) == list(path)


def test_sentences_are_decoded_in_order_and_written_as_the_data_is():
    chain = Chain(LABELS, "IOB1", "BIOES")
    truth = [["I-PER", "B-PER", "I-PER", "O"], [], ["I-LOC"]]
    emissions = [30 * np.eye(9)[chain.path(tags)] for tags in truth]
    best, losses = chain.decode(emissions, np.zeros((10, 10)), [truth[0], [], ["I-ORG"]])
    assert best == truth
    assert losses == [pytest.approx(0, abs=1e-4)]  # the model has no ORG


def test_other_tags_are_states_as_they_stand():
    chain = Chain(["NOUN", "VERB"], None, "BIOES")
    assert (chain.path(["VERB", "NOUN"]), chain.tags([1, 1])) == ([1, 0], ["VERB", "VERB"])
    assert not np.any(chain.constrained(np.zeros((3, 3))))


SCHEMES = {
    "IOB1": "I-PER I-PER B-PER O I-LOC I-LOC I-LOC I-ORG",
    "IOB2": "B-PER I-PER B-PER O B-LOC I-LOC I-LOC B-ORG",
    "BIOES": "B-PER E-PER S-PER O B-LOC I-LOC E-LOC S-ORG",
    "BILOU": "B-PER L-PER U-PER O B-LOC I-LOC L-LOC U-ORG",
}


@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_scheme_writes_the_same_spans(scheme):
    tags = SCHEMES[scheme].split()
    assert scoring.spans_of(tags) == [("PER", 0, 2), ("PER", 2, 3), ("LOC", 4, 7), ("ORG", 7, 8)]
    assert scoring.scheme_of([tags]) == scheme
    for other in SCHEMES.values():
        assert scoring.in_scheme(other.split(), scheme) == tags


def test_a_change_of_type_starts_a_span():
    assert scoring.spans_of(["B-PER", "I-LOC", "I-LOC"]) == [("PER", 0, 1), ("LOC", 1, 3)]


def test_parts_of_speech_are_not_spans():
    assert scoring.scheme_of([["-LRB-", "IN", "O"]]) is None


def test_a_span_is_right_only_as_a_whole_and_ends_with_its_sentence():
    truth = [["B-PER", "I-PER"], ["I-PER", "O", "B-LOC"]]
    predicted = [["B-PER", "O"], ["B-PER", "O", "O"]]
    scores, rows = scoring.span_scores(truth, predicted)
    assert scores == pytest.approx({"precision": 1 / 2, "recall": 1 / 3, "f1": 2 / 5})
    assert [(row["type"], row["f1"], row["spans"]) for row in rows] == [
        ("LOC", 0, 1),
        ("PER", 0.5, 2),
    ]
    assert scoring.accuracy(truth, predicted) == 2 / 5


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "scheme"),
    [
        ("conll2003/eng.testa.gz", "IOB1"),
        ("conll2000/test.txt.gz", "IOB2"),
        ("conll2003/eng.testb.gz", "BIOES"),
    ],
)
def test_scores_equal_conlleval(real_data, name, scheme):
    import conlleval

    truth = [scoring.in_scheme(one.tags, scheme) for one in read_tagged(real_data / name)]
    random, known = np.random.default_rng(0), sorted({tag for tags in truth for tag in tags})
    predicted = [
        [known[random.integers(len(known))] if random.random() < 0.2 else tag for tag in tags]
        for tags in truth
    ]
    lines = []
    for pair in zip(truth, predicted, strict=True):
        lines += [*(f"word {a} {b}" for a, b in zip(*pair, strict=True)), ""]
    theirs = conlleval.evaluate(lines)

    scores, rows = scoring.span_scores(truth, predicted)
    evals = theirs["overall"]["chunks"]["evals"]
    expected = {"f1": evals["f1"], "precision": evals["prec"], "recall": evals["rec"]}
    assert scores == pytest.approx(expected, abs=1e-12)
    by_type = {kind: row["evals"]["f1"] for kind, row in theirs["slots"]["chunks"].items()}
    assert {row["type"]: row["f1"] for row in rows} == pytest.approx(by_type, abs=1e-12)
    assert scoring.accuracy(truth, predicted) == theirs["overall"]["tags"]["evals"]["rec"]
