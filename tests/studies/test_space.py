import pytest

import jaxpt
from jaxpt.studies import space
from jaxpt.studies.plan import Plan
from jaxpt.studies.space import Range
from jaxpt.studies.sweep import Request
from tests.runs import TOY
from tests.sweeps import RATE


def read(*arguments, declared=None):
    return space.read_arguments(jaxpt.load_config(TOY), declared or {}, arguments)


def test_values_are_read_by_their_keys_types():
    fixed, axes = read(
        f"{RATE}=1e-3,0.001,1",
        "--config.optimizer.clip_norm=None,1",
        "optimizer.no_decay=[bias,scale],[]",
        "data.train=[a.txt,b.txt]",
        "data.valid='a, b.txt'",
        "train.batch_size=log:8:64",
        "model.dropout=uniform:0:0.5",
    )
    assert fixed == {"data.train": ["a.txt", "b.txt"], "data.valid": "a, b.txt"}
    assert axes == {
        RATE: [0.001, 1.0],
        "optimizer.clip_norm": [None, 1.0],
        "optimizer.no_decay": [["bias", "scale"], []],
        "train.batch_size": Range(8, 64, log=True),
        "model.dropout": Range(0.0, 0.5, log=False),
    }
    for point in space.grid(axes):
        values = space.values_of(space.configured(jaxpt.load_config(TOY), fixed | point))
        assert {key: values[key] for key in fixed | point} == fixed | point


def test_arguments_replace_what_a_file_declares():
    declared = {"train.epochs": [3, 4], RATE: "log:0.1:1", "seed": (0, 1)}
    fixed, axes = read("train.steps=5", f"{RATE}=1,2", declared=declared)
    assert (fixed, axes) == ({"train.steps": 5}, {RATE: [1.0, 2.0], "seed": [0, 1]})


def test_berts_grid_is_a_preset(tmp_path):
    (data := tmp_path / "data.csv").write_text("text,label\na,0\nb,1\n")
    settings = (f"init={tmp_path}", f"data.train={data}", f"data.valid={data}")
    plan = Plan(Request("bert_grid:cola", "", settings))
    assert len(list(space.grid(plan.axes))) == 12
    assert plan.goal == ("valid/matthews", "max")


def numbers(count):
    return ",".join(str(number) for number in range(count))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("optimizer.lerning_rate=1,2", f"Did you mean '{RATE}'"),
        ("train.steps=1,2,many", "must be a whole number, not 'many'"),
        (f"seed=0,1 {RATE}=1,2,-1", f"at least 0, not -1.0. (In the trial seed=0 {RATE}=-1.0.)"),
        ("optimizer.name=sgd,adamm", "Did you mean 'adam'"),
        ("data.train=missing.txt,other.txt", "missing.txt"),
        ("init=missing.bin,other.bin", "no model at 'missing.bin'"),
        ("seed", "Write key=a,b,c"),
        (f"seed={numbers(101)} {RATE}={numbers(100)}", "10,100 trials (101 of seed x 100 of"),
        (f"seed=0,1 {RATE}=log:1:2 --trials 5001", "10,002 trials"),
        (f"{RATE}=log:1:2", "--trials N"),
        (f"{RATE}=log:0:2 --trials 3", "0 < LOW < HIGH"),
        (f"{RATE}=uniform:2 --trials 3", "uniform:LOW:HIGH"),
        ("optimizer.name=log:1:2 --trials 3", "for a key that is a number"),
        ("optimizer.b1=uniform:0:1 --trials 3", "below 1"),
        ("seed=0,1 --trials 3", "needs a key to search"),
        (f"{RATE}=log:1:2 --trials 0", "at least 1"),
        ("seed=0,1 --metric loss", "validation data only"),
        ("seed=0,1 --metric valid/size", "--mode min or max"),
        ("seed=0,1 data.valid=sst5:test", "validation data only"),
        ("seed=0,1 data.valid=[a.txt,tfds:imdb_reviews:test]", "validation data only"),
        ("seed=0,1 eval.tasks=[sst5] --metric sst5/accuracy", "may be a test set"),
        ("eval.tasks=[{'task':'sst5','data':'sst5'}] --metric sst5/accuracy", "has a test set"),
    ],
)
def test_a_mistake_anywhere_fails_before_anything_is_written(cli, tmp_path, arguments, message):
    workdir = tmp_path / "sweep"
    status, out, err = cli("sweep", TOY, "--workdir", workdir, "--workers=0", *arguments.split())
    assert (status, out, workdir.exists()) == (2, "", False)
    assert message in err


def test_an_evaluator_on_validation_data_may_rank():
    settings = ("seed=0,1", "eval.tasks=[{'task':'sst5','data':'sst5:valid','name':'dev'}]")
    assert Plan(Request(TOY, "", settings, metric="dev/accuracy")).goal == ("dev/accuracy", "max")
