import json

import numpy as np
import pytest

import jaxpt
from jaxpt.tasks.tag import in_scheme
from tests import encoders, runs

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
