"""Models with a head, on small files that lie where the named sets do."""

import json

import numpy as np
import pytest
from scipy import stats

import jaxpt
from tests import encoders
from tests.tasks.building import built, write_pairs

RANDOM = np.random.default_rng(0)
PAIRS = [tuple(" ".join(RANDOM.choice(encoders.WORDS, 2)) for _ in "ab") for _ in range(12)]
CLASSES = np.array([1, 0, 1, 1, 0, 1, 1, 1, 0, 0, 1, 1])
SCORES = np.array([0, 5, 0.4, 4.8, 2.5, 1.2, 3.6, 5, 0, 0.2, 4.4, 3])

# A set's folder, its header and the form of a row, as GLUE publishes them.
GLUE = {
    "cola": ("CoLA", "", "gj04\t{label}\t\t{0}\n"),
    "mrpc": ("MRPC", "Quality\t#1 ID\t#2 ID\t#1 String\t#2 String\n", "{label}\t1\t2\t{0}\t{1}\n"),
    "qqp": ("QQP", "id\tquestion1\tquestion2\tis_duplicate\n", "0\t{0}\t{1}\t{label}\n"),
    "stsb": ("STS-B", "index\tsentence1\tsentence2\tscore\n", "0\t{0}\t{1}\t{label}\n"),
    "rte": ("RTE", "index\tsentence1\tsentence2\tlabel\n", "0\t{0}\t{1}\t{label}\n"),
}


@pytest.fixture(autouse=True)
def data_dir(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXPT_DATA_DIR", str(tmp_path))
    for name, (folder, header, row) in GLUE.items():
        labels = {"stsb": SCORES, "rte": ["entailment"] * len(PAIRS)}.get(name, CLASSES)
        rows = [row.format(*pair, label=label) for pair, label in zip(PAIRS, labels, strict=True)]
        (tmp_path / "glue" / folder).mkdir(parents=True)
        for split in ("dev", "test"):
            (tmp_path / "glue" / folder / f"{split}.tsv").write_text(header + "".join(rows))


def model_for(task, data):
    """It is given a file and not a set's name, so the evaluation's name has to decide."""
    task, network = built(task, [encoders.vectors()], f"data.train={data}", "head.kind=linear")
    return task.publish(network)


def predictions(model, texts):
    return np.array([float(record["prediction"]) for record in model.predict(texts)])


@pytest.mark.parametrize(
    ("name", "metrics"),
    [("cola", ["matthews", "accuracy"]), ("mrpc", ["accuracy", "f1"]), ("qqp", ["accuracy", "f1"])],
)
def test_a_set_of_classes_is_scored_by_its_own_metrics(tmp_path, name, metrics):
    model = model_for("classify", tmp_path / "glue" / GLUE[name][0] / "dev.tsv")
    found = predictions(model, [pair[0] if name == "cola" else pair for pair in PAIRS])
    assert set(found) == {0, 1}
    expected = {
        "accuracy": np.mean(found == CLASSES),
        "f1": 2 * (found * CLASSES).sum() / (found.sum() + CLASSES.sum()),
        "matthews": np.corrcoef(found, CLASSES)[0, 1],
    }
    result = jaxpt.evaluate(model, f"glue:{name}")["metrics"]
    assert list(result) == [*metrics, "loss"]
    assert [result[key] for key in metrics] == pytest.approx([expected[key] for key in metrics])


def test_stsb_is_scored_by_correlations_and_submitted_between_0_and_5(tmp_path, monkeypatch, cli):
    model = model_for("classify", tmp_path / "glue/STS-B/dev.tsv")
    found = predictions(model, PAIRS)
    result = jaxpt.evaluate(model, "glue:stsb")["metrics"]
    assert list(result) == ["pearson", "spearman", "loss"]
    assert result["pearson"] == pytest.approx(np.corrcoef(found, SCORES)[0, 1])
    ranks = stats.rankdata(found), stats.rankdata(SCORES)
    assert result["spearman"] == pytest.approx(np.corrcoef(*ranks)[0, 1])

    assert set(np.digitize(found, [0, 5])) == {0, 1, 2}  # below, within and above the range
    monkeypatch.setattr("jaxpt.cli.models.load_model", lambda _: model)
    status, out, _ = cli("predict", "model", "stsb:test", "--format", "glue")
    rows = [f"{index}\t{score:.3f}" for index, score in enumerate(found.clip(0, 5))]
    assert (status, out.splitlines()) == (0, ["index\tprediction", *rows])


@pytest.mark.parametrize(
    ("labels", "data", "written", "warns"),
    [
        (("LABEL_0", "LABEL_1"), "rte:test", ["LABEL_0", "LABEL_1"], True),
        (("LABEL_0", "LABEL_1"), "mrpc:test", ["0", "1"], False),
        (("ENTAILMENT", "NOT_ENTAILMENT"), "rte:test", ["entailment", "not_entailment"], False),
    ],
)
def test_labels_that_a_set_cannot_spell_are_warned_of(
    tmp_path, capsys, labels, data, written, warns
):
    model = model_for("classify", write_pairs(tmp_path / "train.jsonl", labels))
    capsys.readouterr()
    assert list(next(model.predict_file(data))["probabilities"]) == written
    error = capsys.readouterr().err
    assert ("warning:" in error) == ("LABEL_0" in error) == warns


def test_race_weights_its_two_levels_by_their_questions(tmp_path):
    options = ["ada", "bo", "cy", "di"]

    def write(level, answers):
        article = {
            "article": "mr ada went",
            "questions": ["who went"] * len(answers),
            "options": [options] * len(answers),
            "answers": ["ABCD"[answer] for answer in answers],
        }
        (path := tmp_path / "race" / f"test-{level}.jsonl").write_text(json.dumps(article))
        return path

    (tmp_path / "race").mkdir()
    model = model_for("multiple_choice", write("middle", [0, 1, 2]))
    shares = next(model.predict_file("race:test-middle"))["probabilities"]
    best, worst = np.argmax(shares), np.argmin(shares)
    write("middle", [best] * 3)
    write("high", [best, worst, worst, worst])
    result = jaxpt.evaluate(model, "race")
    assert [(one["examples"], one["accuracy"]) for one in result["sections"]] == [(3, 1), (4, 0.25)]
    loss = -(4 * np.log(shares[best]) + 3 * np.log(shares[worst])) / 7
    assert result["metrics"] == pytest.approx({"accuracy": 4 / 7, "loss": loss}, rel=1e-5)
    assert result["protocol"]["partial"] == "3 of 1,436 examples; 4 of 3,498 examples"
