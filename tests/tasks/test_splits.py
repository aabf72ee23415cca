"""Which rows a task trains on, and which it is scored on."""

import json

import numpy as np
import pytest

import jaxpt
from jaxpt.data.corpus import fingerprints
from jaxpt.data.held_out import are_published_splits
from jaxpt.data.seen import Seen
from jaxpt.presets import checked
from jaxpt.registry import method_class
from jaxpt.tasks.splits import Sources
from tests import encoders, runs
from tests.tasks.building import built


def write(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{json.dumps(record)}\n" for record in records))
    return path


def texts(numbers):
    return [{"text": f"text {n}", "label": n % 2} for n in numbers]


def sources_of(*keys, task="classify"):
    return Sources(method_class(task), checked(jaxpt.load_config(task, ["init=x", *keys])))


def sides(*keys, task="classify", seed=0, seen=None):
    """The training records and the held-out ones."""
    sources = sources_of(*keys, task=task)
    split = sources.split(seed, seen or Seen())
    return [[sources.train.records[row] for row in rows] for rows in split[:2]]


def numbers(records):
    return {int(record.texts[0].split()[-1]) for record in records}


@pytest.fixture
def hundred(tmp_path):
    return f"data.train={write(tmp_path / 'hundred.jsonl', texts(range(100)))}"


def test_the_seed_draws_the_sample_and_not_the_held_out_rows(hundred, tmp_path):
    def parts(count, seed=0):
        return [*map(numbers, sides(hundred, f"data.train_examples={count}", seed=seed))]

    few, more, every, other = parts(5), parts(20), parts(1000), parts(5, seed=1)
    assert [len(training) for training, _ in (few, more, every)] == [5, 20, 90]
    assert few[0] < more[0] < every[0] == set(range(100)) - every[1]
    assert few[1] == more[1] == every[1] == other[1]
    assert other[0] != few[0]
    backwards = write(tmp_path / "backwards.jsonl", texts(range(100))[::-1])
    assert numbers(sides(f"data.train={backwards}")[1]) == every[1]


def test_a_split_by_seed_is_that_of_the_first_release(tmp_path):
    rows = "".join(f"text {n},{n}.5\n" for n in range(99))
    (path := tmp_path / "a.csv").write_text(f"text,label\n{rows}Total,4900.5\n")
    keys = f"data.train={path}", "data.hold_out=by_seed", "data.train_examples=30"
    order = np.random.default_rng([7, 0]).permutation(100)
    training, held_out, _ = sources_of(*keys).split(7, Seen())
    assert (training.tolist(), held_out.tolist()) == (sorted(order[10:40]), sorted(order[:10]))


def test_copies_stay_on_one_side_however_they_are_spelt(tmp_path):
    spellings = "text {}", "TEXT  {}", "Text\N{NO-BREAK SPACE}{}"
    rows = [{"text": one.format(n), "label": 0} for one in spellings for n in range(50)]
    training, held_out = sides(f"data.train={write(tmp_path / 'a.jsonl', rows)}")
    assert (len(training), len(held_out)) == (135, 15)
    assert not numbers(training) & numbers(held_out)


def test_pairs_that_share_a_text_stay_on_one_side(tmp_path):
    pairs = [(f"p{n}", f"{kind}{n}") for n in range(40) for kind in "ab"]
    rows = [{"text": a, "text_pair": b, "label": 0} for a, b in pairs + [p[::-1] for p in pairs]]
    training, held_out = sides(f"data.train={write(tmp_path / 'a.jsonl', rows)}")
    assert len(held_out) == 16
    assert not {t for one in training for t in one.texts} & {t for x in held_out for t in x.texts}


def question(task, passage, number):
    asked = {"context": f"It is {passage}.", "question": f"Which {number}?"}
    if task == "span":
        return asked | {"answers": [{"text": "It", "answer_start": 0}]}
    return asked | {"choices": ["a", "b"], "label": 0}


@pytest.mark.parametrize("task", ["multiple_choice", "span"])
@pytest.mark.parametrize(("passages", "questions", "size"), [(30, 4, 12), (5, 30, 30), (1, 90, 9)])
def test_the_questions_on_a_passage_stay_together(tmp_path, task, passages, questions, size):
    """One text in every row is an instruction."""
    rows = [question(task, p, q) for q in range(questions) for p in range(passages)]
    training, held_out = sides(f"data.train={write(tmp_path / 'a.jsonl', rows)}", task=task)
    of = method_class(task).passages_of
    shared = {of(one)[0] for one in training} & {of(one)[0] for one in held_out}
    assert (len(held_out), bool(shared)) == (size, passages == 1)


def test_a_repeated_sentence_stays_on_one_side(tmp_path):
    path = encoders.write_tagged(tmp_path / "a.txt", [[(f"w{n % 30}", "O")] * 2 for n in range(90)])
    training, held_out = sides(f"data.train={path}", task="tag")
    assert len(held_out) == 9
    assert not {one.words for one in training} & {one.words for one in held_out}


@pytest.mark.parametrize("pattern", ["", "/*.jsonl"])
def test_what_is_scored_is_not_trained_on(tmp_path, pattern):
    write(tmp_path / "train.jsonl", texts([*range(20), 25]))
    dev = write(tmp_path / "dev.jsonl", texts(range(20, 30)))
    test = write(tmp_path / "test.jsonl", texts(range(30, 40)))
    train, tasks = f"data.train={tmp_path}{pattern}", [{"task": "classify", "data": str(test)}]
    assert numbers(sides(train, f"data.valid={dev}")[0]) == {*range(20), *range(30, 40)}
    assert numbers(sides(train, f"data.valid={dev}", f"eval.tasks={tasks}")[0]) == set(range(20))
    training, held_out = sides(train, f"eval.tasks={tasks}")
    assert numbers(training + held_out) == set(range(30))
    with pytest.raises(jaxpt.UserError, match="nothing is left to train on"):
        sides(f"data.train={dev}", f"data.valid={tmp_path}{pattern}")


def test_published_splits_stay_as_they_are(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXPT_DATA_DIR", str(tmp_path))
    (folder := tmp_path / "glue/SST-2").mkdir(parents=True)
    for name, rows in (("train", range(10)), ("dev", range(9, 14))):
        lines = "".join(f"text {n}\t{n % 2}\n" for n in rows)
        (folder / f"{name}.tsv").write_text(f"sentence\tlabel\n{lines}")
    valid = "data.valid=sst2:valid"
    assert numbers(sides("data.train=sst2:train", valid)[0]) == set(range(10))
    assert numbers(sides("data.train=[sst2:train,sst2:valid]", valid)[0]) == set(range(10))
    own = f"data.train={write(tmp_path / 'own.jsonl', texts(range(12)))}"
    assert numbers(sides(own, "data.valid_share=0", "eval.tasks=[glue:sst2]")[0]) == set(range(9))
    parent = sources_of("data.train=sst2:train", valid)
    assert len(parent.unseen_valid(Seen.of([parent.train.keys]))) == 5


def test_so_do_those_of_tfds_unless_they_are_sliced():
    assert are_published_splits("tfds:glue/rte", "tfds:glue/rte:validation")
    for other in ("tfds:glue/rte:train", "tfds:glue/rte:train[:9]", "tfds:glue/wnli:validation"):
        assert not are_published_splits("tfds:glue/rte", other)


def test_what_init_was_trained_on_is_not_for_validation(hundred, tmp_path):
    first = write(tmp_path / "first.jsonl", texts(range(70)))
    seen = Seen.of([sources_of(f"data.train={first}").train.keys])
    held_out = numbers(sides(hundred, seen=seen)[1])
    assert (len(held_out), min(held_out) >= 70) == (10, True)
    digests = frozenset(fingerprints(first).values())  # all that the first release recorded
    both = f"data.train=[{first},{tmp_path / 'hundred.jsonl'}]"
    assert min(numbers(sides(both, seen=Seen(files=digests, unkeyed_files=digests))[1])) >= 70

    dev = write(tmp_path / "dev.jsonl", texts([68, 69, 200, 201]))
    assert sources_of(hundred, f"data.valid={dev}").unseen_valid(seen).tolist() == [2, 3]
    with pytest.raises(jaxpt.UserError, match=r"init was trained on data\.valid"):
        sources_of(hundred, f"data.valid={first}").unseen_valid(seen)


def test_a_run_reads_its_file_once(hundred, monkeypatch):
    kind, read = method_class("classify"), []
    whole = kind.read
    monkeypatch.setattr(kind, "read", lambda *args: read.append(args) or whole(*args))
    task, _ = built("classify", [encoders.vectors()], hundred, with_network=False)
    assert task.dataset().examples == len(task.trained_on().keys) == 90
    assert len(task.with_keys({"precision": "bfloat16"}).validation_records) == 10
    assert len(read) == 1


@pytest.mark.full
def test_random_labels_score_chance_and_a_second_run_keeps_the_held_out_rows(tmp_path):
    random = np.random.default_rng(0)
    words = [" ".join(random.choice(encoders.WORDS, 4)) for _ in range(400)]
    rows = [{"text": text, "label": int(random.integers(2))} for text in words]
    keys = [f"data.train={write(tmp_path / 'a.jsonl', rows * 3)}", "data.valid_share=0.3"]
    keys += ["train.steps=600", "head.dropout=0", "log.tensorboard=false"]
    vectors = encoders.write_vectors(tmp_path / "vectors.txt")
    first = runs.train("classify", tmp_path / "first", f"init={vectors}", *keys)
    on_all = jaxpt.evaluate(first, "classify", data=str(tmp_path / "a.jsonl"))
    assert on_all["metrics"]["accuracy"] > 0.72
    assert first.metrics["valid/accuracy"] < 0.62

    keys += ["train.steps=1", "seed=1", "data.valid_share=0.5"]
    runs.train("classify", tmp_path / "second", f"init={tmp_path / 'first'}", *keys)
    one, other = (jaxpt.evaluate(jaxpt.load(tmp_path / n), "classify") for n in ("first", "second"))
    assert (other["examples"], other["protocol"]["trained_on"]) == (one["examples"], None)
