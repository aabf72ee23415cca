import csv
import json
import shutil

import jax.numpy as jnp
import numpy as np
import pytest

import jaxpt
from jaxpt.encoder import LinearHead
from jaxpt.formats.export import export
from jaxpt.tasks.classify import class_metrics, multi_label_metrics, score_metrics
from tests import runs
from tests.berts import random_bert
from tests.encoders import NAMES, bert, vectors, write_vectors
from tests.tasks.building import built

pytestmark = pytest.mark.xdist_group("classify")


KINDS = {"mr": "=person", "in": "café"}


def write_table(path, count, seed):
    """One word decides the label. The file is as a European spreadsheet saves it."""
    random, lines = np.random.default_rng(seed), ["My examples", "Text;Label"]
    for cue in random.choice(list(KINDS), count):
        words = random.permutation([cue, *random.choice(NAMES, random.integers(1, 6))])
        lines.append(f"{' '.join(words)};{KINDS[cue]}")
    path.write_bytes("\r\n".join(lines).encode("cp1252"))
    return path


def train_on_vectors(folder, name):
    keys = f"init={folder / 'vectors.txt'}", f"data.train={folder / 'train.csv'}"
    return runs.train("classify", folder / name, *keys, "log.tensorboard=false")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("classify")
    write_vectors(folder / "vectors.txt")
    write_table(folder / "train.csv", 60, seed=0)
    write_table(folder / "test.csv", 6, seed=1)
    return folder


@pytest.fixture(scope="module")
def model(folder):
    return train_on_vectors(folder, "run")


def test_frozen_vectors_learn_from_a_small_table_with_no_other_key(folder, model):
    assert model.labels == ["=person", "café"]
    assert runs.log_of(folder / "run")[-1]["valid/accuracy"] == 1
    result = jaxpt.evaluate(model, "classify", data=str(folder / "test.csv"))
    assert (result["examples"], result["metrics"]["accuracy"]) == (6, 1)
    np.testing.assert_allclose(model.encoder_weights()["vectors"], vectors().vectors, rtol=1e-6)
    assert not [name for name in runs.last_checkpoint(folder / "run") if "encoder" in name]


def test_resuming_within_the_second_epoch_changes_nothing(folder, model):
    with runs.signal_after(2), pytest.raises(jaxpt.Interrupted):
        train_on_vectors(folder, "resumed")
    assert runs.saved_steps(folder / "resumed") == [3]  # 54 examples make an epoch of two steps
    assert (model.task.config.train.batch_size, model.task.config.head.dropout) == (32, 0.2)
    train_on_vectors(folder, "resumed")
    runs.assert_same_run(folder / "run", folder / "resumed")


def test_a_moved_run_predicts_in_order_and_writes_no_formula(folder, model, tmp_path, cli):
    shutil.copytree(folder / "run", tmp_path / "run")
    (tmp_path / "new.txt").write_text("in bo\nada bo cy mr di\n\nmr ed\nflo in\nmr\nin\n")
    status, out, _ = cli("predict", tmp_path / "run", tmp_path / "new.txt", "--format", "csv")
    header, *rows = csv.reader(out.splitlines())
    assert (status, header) == (0, ["prediction", "probabilities.=person", "probabilities.café"])
    assert [rows[n][0] for n in (0, 1, 3, 4)] == ["café", "'=person", "'=person", "café"]
    assert len(rows) == 7


def test_a_run_is_scored_on_its_own_held_out_rows(folder, model, tmp_path):
    result = jaxpt.evaluate(loaded := jaxpt.load(folder / "run"), "classify")
    assert result["metrics"]["loss"] == pytest.approx(model.metrics["valid/loss"], rel=1e-4)
    assert (result["protocol"]["trained_on"], result["protocol"]["partial"]) == (None, None)
    whole = jaxpt.evaluate(loaded, "classify", data=str(folder / "train.csv"))
    assert whole["protocol"]["trained_on"] == f"{60 - result['examples']} of 60 examples"

    rows = f"in zorbium,café\n{'mr ' * 600},=person\n"
    (tmp_path / "odd.csv").write_text(f"text,label\n{rows}")
    _, protocol = loaded.sample(str(tmp_path / "odd.csv"), None)
    assert (protocol["truncated"], protocol["known_words"]) == (1, round(601 / 602, 4))


@pytest.mark.parametrize("form", ["jsonl", "csv", "text", "glue"])
def test_every_row_has_a_prediction_in_every_format(cli, folder, model, tmp_path, form):
    (tmp_path / "new.csv").write_text('id,text\n1,"mr\nbo"\n,\n3,\n4,in cy\n')
    keep = ["--keep", "id"] if form in ("jsonl", "csv") else []
    out = cli("predict", folder / "run", tmp_path / "new.csv", "--format", form, *keep)[1]
    first, _, _, last = out.splitlines()[form in ("csv", "glue") :]
    assert ("=person" in first.split("prob")[0], "café" in last.split("prob")[0]) == (True, True)
    assert not keep or ("1" in first[:10] and "4" in last[:10])


def test_faults_in_the_validation_file_stop_training_at_once(folder, tmp_path):
    keys = f"init={folder / 'vectors.txt'}", f"data.train={folder / 'train.csv'}"
    for content, message in [
        ("text,label\na,café\nb,town\n", "line 3: the label 'town'"),
        ("text,text_pair,label\na,b,café\n", "line 2 has a pair"),
    ]:
        (tmp_path / "valid.csv").write_text(content)
        with pytest.raises(jaxpt.UserError, match=message):
            runs.train("classify", tmp_path / "run", *keys, f"data.valid={tmp_path}/valid.csv")
        assert not (tmp_path / "run").exists()


@pytest.mark.full
def test_fine_tuned_scores_keep_their_scale_through_an_export(tmp_path):
    export(start := random_bert(layers=1), "hf", tmp_path / "bert")
    pairs = [("a b", "c"), ("d", "e f g"), ("the " * 30, "h"), ("i", "j")]
    scores = [1000.5, 1200, 1400, 1600]
    rows = "".join(f"{a},{b},{y}\n" for (a, b), y in zip(pairs, scores, strict=True))
    (table := tmp_path / "pairs.csv").write_text(f"text,text_pair,label\n{rows}")
    keys = [f"init={tmp_path / 'bert'}", f"data.train={table}", "train.steps=60", "head.dropout=0"]
    tuned = runs.train(
        "classify", tmp_path / "run", *keys, "train.batch_size=4", "optimizer.learning_rate=0.003"
    )
    predicted = [record["prediction"] for record in tuned.predict(pairs)]
    assert 900 < min(predicted) < 1300 < max(predicted) < 1700
    name = "pooler.kernel"
    assert not np.allclose(tuned.encoder_weights()[name], start.encoder_weights()[name])

    export(tuned, "hf", tmp_path / "tuned")
    again = [record["prediction"] for record in jaxpt.load(tmp_path / "tuned").predict(pairs)]
    np.testing.assert_allclose(again, predicted, rtol=1e-5)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """It orders MNLI's labels in its own way, and is certain of entailment."""
    labels, bias = ("CONTRADICTION", "NEUTRAL", "ENTAILMENT"), np.float32([0, 0, 200])
    head = LinearHead("classify", labels, np.zeros((16, 3), np.float32), bias)
    path = tmp_path_factory.mktemp("checkpoint") / "mnli"
    export(random_bert(head, layers=1), "hf", path)
    return path


@pytest.fixture
def mnli(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXPT_DATA_DIR", str(tmp_path))
    (folder := tmp_path / "glue/MNLI").mkdir(parents=True)
    header = "sentence1\tsentence2\tgold_label\n"
    rows = ['"a\tb\tentailment\n'] * 3 + [f"{'a ' * 20}\tb\tcontradiction\n"]
    (folder / "dev_matched.tsv").write_text(header + "".join(rows))
    (folder / "test_matched.tsv").write_text(header + f"{'a ' * 20}\tb\t-1\n" * 4)


def test_an_imported_head_is_matched_by_name(checkpoint, mnli, cli):
    status, out, err = cli("eval", checkpoint, "glue:mnli", "--json")
    result = json.loads(out)
    assert (status, result["metrics"]["accuracy"]) == (0, 0.75)
    assert result["protocol"]["partial"] == "4 of 9,815 examples"
    assert "Truncated 1 of 4 inputs to 16 positions" in err
    assert "dev_matched.tsv, line 5" in err

    renamed = cli("eval", checkpoint, "glue:mnli", "--labels", "entailment,neutral,contradiction")
    assert "0.2500" in renamed[1]
    assert "has the labels 0, 1" in cli("eval", checkpoint, "glue:sst2")[2]


def test_secret_labels_are_predicted_and_not_scored(checkpoint, mnli, cli):
    status, _, err = cli("eval", checkpoint, "glue:mnli", "--data", "mnli:test")
    assert (status, "has no labels" in err) == (2, True)
    out = cli("predict", checkpoint, "mnli:test", "--format", "glue")[1]
    assert out.splitlines() == ["index\tprediction", *(f"{n}\tentailment" for n in range(4))]
    lines = cli("predict", checkpoint, "mnli:test")[1].splitlines()
    assert [json.loads(line)["probabilities"]["entailment"] for line in lines] == [1.0] * 4


def test_kept_columns_stand_beside_their_predictions(cli, folder, model, tmp_path):
    texts = [f"{cue} {NAMES[0]}" for cue in KINDS]
    rows = [f"={number},x,{text}\n" for number, text in enumerate(texts)]
    (tmp_path / "new.csv").write_text("\n".join(["ID,other,text", *rows]))
    command = "predict", folder / "run", tmp_path / "new.csv", "--format", "csv"
    header, *found = csv.reader(cli(*command, "--keep", "id")[1].splitlines())
    assert header[:2] == ["id", "prediction"]
    assert [(a, b.lstrip("'")) for a, b, *_ in found] == [
        (f"'={number}", kind) for number, kind in enumerate(KINDS.values())
    ]


def test_two_classes():
    truth, predicted = np.repeat([[1, 1, 0, 0], [1, 0, 1, 0]], [6, 2, 3, 4], axis=1)
    precision, recall = 6 / 9, 6 / 8
    assert class_metrics(truth, predicted, 2, positive=1) == pytest.approx(
        {
            "accuracy": 10 / 15,
            "f1": 2 * precision * recall / (precision + recall),
            "matthews": np.corrcoef(truth, predicted)[0, 1],
        }
    )
    assert class_metrics(truth, 0 * truth, 2, positive=1)["matthews"] == 0


def test_more_classes_leave_out_one_that_never_occurs():
    truth, predicted = np.array([[0, 0, 1, 1, 2, 2], [0, 1, 1, 1, 2, 0]])
    x, y = (np.eye(4)[one] - np.eye(4)[one].mean(0) for one in (truth, predicted))
    metrics = class_metrics(truth, predicted, 4, positive=None)
    assert metrics["f1"] == pytest.approx((1 / 2 + 4 / 5 + 2 / 3) / 3)
    assert metrics["matthews"] == pytest.approx(
        (x * y).sum() / np.sqrt((x**2).sum() * (y**2).sum())
    )


def test_scores_with_ties():
    truth, predicted = np.array([[1.0, 2, 2, 5], [1, 4, 2, 3]])
    assert score_metrics(truth, predicted) == pytest.approx(
        {
            "pearson": np.corrcoef(truth, predicted)[0, 1],
            "spearman": np.corrcoef([1, 2.5, 2.5, 4], predicted)[0, 1],
            "rmse": 2**0.5,
        }
    )
    assert score_metrics(truth, np.ones(4))["pearson"] is None


def test_f1_over_several_labels():
    truth = np.array([[1, 1, 0, 0], [1, 0, 0, 0], [0, 0, 1, 0]], bool)
    predicted = np.array([[1, 0, 0, 0], [1, 0, 0, 0], [1, 1, 0, 0]], bool)
    precision, recall = 2 / 4, 2 / 4
    assert multi_label_metrics(truth, predicted) == pytest.approx(
        {
            "f1": 2 * precision * recall / (precision + recall),
            "macro_f1": (4 / 5 + 0 + 0) / 3,
            "accuracy": 1 / 3,
        }
    )


def write_label_lists(path, count):
    """An example's labels are the names in its text."""
    random, lines = np.random.default_rng(0), []
    for _ in range(count):
        words = random.choice([*NAMES[:3], "the", "and", "saw", "went"], 4).tolist()
        lines.append({"text": " ".join(words), "label": sorted({*words} & {*NAMES})})
    path.write_text("\n".join(map(json.dumps, lines)))
    return path


def test_several_labels_have_a_sigmoid_each(tmp_path):
    data = f"data.train={write_label_lists(tmp_path / 'lists.jsonl', 20)}"
    task, network = built("classify", [vectors()], data, "head.kind=linear")
    logits, truth = np.float32([[2, -1, 0.5], [9, 9, 9]]), np.array([[1, 0, 0], [0, 0, 0]], bool)
    batch = {"real": np.array([[True], [False]]), "label": truth[:, None]}
    term = task.task_loss(network, logits[:, None], batch)["label"]
    p = 1 / (1 + np.exp(-logits[0]))
    expected = -np.log([p[0], 1 - p[1], 1 - p[2]]).mean()
    assert (term.total, term.count) == (pytest.approx(expected), 1)

    network.head.output.kernel[...] *= 0
    network.head.output.bias[...] = jnp.asarray(logits[0])
    [record] = task.publish(network).predict(["who"])
    assert record["prediction"] == ["ada", "cy"]
    assert record["probabilities"] == pytest.approx(dict(zip(NAMES[:3], p, strict=True)))


@pytest.mark.full
def test_several_labels_are_learned_and_go_to_transformers_and_back(tmp_path):
    import torch
    import transformers

    data = write_label_lists(tmp_path / "lists.jsonl", 300)
    keys = f"data.train={data}", "log.tensorboard=false"
    init = f"init={write_vectors(tmp_path / 'vectors.txt')}"
    assert runs.train("classify", tmp_path / "run", init, *keys).metrics["valid/f1"] > 0.95

    task, network = built("classify", [bert()], *keys)
    export(ours := task.publish(network), "hf", folder := tmp_path / "hf")
    theirs = transformers.AutoModelForSequenceClassification.from_pretrained(folder).eval()
    inputs = transformers.AutoTokenizer.from_pretrained(folder)("cy saw bo", return_tensors="pt")
    with torch.no_grad():
        outputs = theirs(**inputs, labels=torch.tensor([[0.0, 1, 1]]))
    (tmp_path / "one.csv").write_text("text,label\ncy saw bo,bo|cy\n")
    for model in (ours, jaxpt.load(folder)):
        found = list(model.predict(["cy saw bo"])[0]["probabilities"].values())
        np.testing.assert_allclose(found, outputs.logits[0].sigmoid(), atol=1e-5)
        metrics = jaxpt.evaluate(model, "classify", data=str(tmp_path / "one.csv"))["metrics"]
        assert metrics["loss"] == pytest.approx(outputs.loss.item(), abs=1e-5)
