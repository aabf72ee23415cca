import csv

import numpy as np
import pytest
from scipy import stats

import jaxpt
from jaxpt.data.labelled import read_labelled
from tests import encoders
from tests.berts import TOKENIZER, random_bert
from tests.elmos import random_elmo
from tests.evaluation.test_blimp import flair
from tests.methods.test_modern import random_modern
from tests.tasks.building import built, stacked

RANDOM = np.random.default_rng(0)
PAIRS = [[" ".join(RANDOM.choice(encoders.WORDS, size)) for size in (2, 3)] for _ in range(8)]
RATINGS = [0, 5, 0.4, 4.8, 2.5, 1.2, 3.6, 5]


def write(path, pairs=PAIRS, ratings=RATINGS, header=("sentence1", "sentence2", "score")):
    with path.open("w", newline="") as file:
        rows = ([*pair, rating] for pair, rating in zip(pairs, ratings, strict=True))
        csv.writer(file).writerows([header, *rows])
    return path


def correlations(vector, pairs=PAIRS, ratings=RATINGS):
    found = [[np.float64(vector(text)) for text in pair] for pair in pairs]
    cosines = [a @ b / (np.linalg.norm(a) * np.linalg.norm(b) or 1) for a, b in found]
    return {
        "spearman": stats.spearmanr(np.round(cosines, 9), ratings).statistic,
        "pearson": stats.pearsonr(cosines, ratings).statistic,
    }


@pytest.fixture(autouse=True)
def few_resamples(monkeypatch):
    monkeypatch.setattr("jaxpt.evaluation.metrics._RESAMPLES", 20)


@pytest.fixture(scope="module")
def words():
    return encoders.vectors()


@pytest.mark.parametrize(
    ("pooling", "pool"),
    [(None, np.mean), ("max", np.max), ("last", lambda rows, _: rows[-1]), ("own", np.mean)],
)
def test_word_vectors_are_pooled_without_their_unknown_words(tmp_path, words, pooling, pool):
    pairs = [[f"{first} zebra", second] for first, second in PAIRS[1:]] + [["zebra", "bo"]]

    def vector(text):
        known = [word for word in text.split() if word in words]
        return pool(words[known], 0) if known else np.zeros(words.dim)

    result = jaxpt.evaluate(words, "sts", data=write(tmp_path / "a.csv", pairs), pooling=pooling)
    assert result["metrics"] == pytest.approx(correlations(vector, pairs), abs=1e-6)
    assert result["protocol"]["zero_vectors"] == 1
    assert result["protocol"]["known_words"] < 1


def test_a_table_may_name_its_columns(tmp_path, words):
    path = write(tmp_path / "a.csv", header="abc")
    with pytest.raises(jaxpt.UserError, match="--columns"):
        jaxpt.evaluate(words, "sts", data=path)
    result = jaxpt.evaluate(words, "sts", data=path, columns=("a", "b", "c"), limit=6)
    expected = correlations(lambda text: words[text.split()].mean(0), PAIRS[:6], RATINGS[:6])
    assert result["metrics"] == pytest.approx(expected, abs=1e-6)
    assert result["protocol"]["partial"] == "6 of 8 examples"


def test_pairs_that_were_fine_tuned_on_are_counted_in_either_order(tmp_path, words):
    train = write(tmp_path / "train.csv", header=("text", "text_pair", "label"))
    task, network = built("classify", [words], f"data.train={train}", "data.valid_share=0")
    task.data_history = {"examples": task.trained_on()}
    for pairs in (PAIRS, [pair[::-1] for pair in PAIRS]):
        data = write(tmp_path / "a.csv", pairs)
        result = jaxpt.evaluate(task.as_model(network), "sts", data=data)
        assert result["protocol"]["trained_on"] == "8 of 8 examples"


def test_equal_ratings_have_no_correlation(tmp_path, words):
    result = jaxpt.evaluate(words, "sts", data=write(tmp_path / "a.csv", ratings=[3] * 8))
    assert result["metrics"] == result["standard_errors"] == {"spearman": None, "pearson": None}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "line 9 needs two texts and a number"),
        ({"layer": 1}, "no layer 1"),
        ({"pooling": "own", "layer": 0}, "takes neither"),
        ({"columns": ("a",)}, "three names"),
    ],
)
def test_mistakes_are_named(tmp_path, words, options, message):
    path = write(tmp_path / "a.csv", ratings=[*RATINGS[:7], "high"])
    with pytest.raises(jaxpt.UserError, match=message):
        jaxpt.evaluate(words, "sts", data=path, **options)


@pytest.mark.full
@pytest.mark.parametrize(
    ("options", "pool"),
    [
        ({}, lambda layers: layers[-1].mean(0)),
        ({"pooling": "first"}, lambda layers: layers[-1][0]),
        ({"layer": 1, "special_tokens": False}, lambda layers: layers[1][1:-1].mean(0)),
    ],
)
def test_a_layer_of_bert_is_pooled(tmp_path, options, pool):
    model = random_bert()

    def vector(text):
        ids = np.array([[TOKENIZER.start, *TOKENIZER.encode(text)[:14], TOKENIZER.separator]])
        mask, row = np.arange(16)[None] < ids.size, np.resize(ids, (1, 16))
        return pool(np.array(model.module.hidden_states(row, mask))[:, 0, : ids.size])

    pairs = [*PAIRS[1:], ["a b c d " * 5, "the cafe"]]
    result = jaxpt.evaluate(model, "sts", data=write(tmp_path / "a.csv", pairs), **options)
    assert result["metrics"] == pytest.approx(correlations(vector, pairs), abs=1e-3)
    assert result["protocol"]["truncated"] == 1


@pytest.mark.full
@pytest.mark.parametrize(
    "make",
    [
        flair,
        lambda _: random_elmo(),
        lambda _: stacked([encoders.vectors(), random_elmo()]),
        lambda _: random_modern({"kind": "masked"}, layers=1, context=32),
    ],
)
def test_every_encoder_gives_the_states_that_it_embeds(tmp_path, make):
    model, path = make(tmp_path), write(tmp_path / "a.csv")
    result = jaxpt.evaluate(model, "sts", data=path, pooling="first", special_tokens=False)
    texts = [text for pair in PAIRS for text in pair]
    firsts = {text: states[-1, 0] for text, states in zip(texts, model.embed(texts), strict=True)}
    assert result["metrics"]["pearson"] == pytest.approx(correlations(firsts.get)["pearson"], 1e-3)


@pytest.mark.full
def test_minilm_agrees_with_transformers_and_mean_pooling(real_data):
    import torch
    import transformers

    name, rated = "sentence-transformers/all-MiniLM-L6-v2", read_labelled("stsb:valid", [])[:64]
    texts = [text for one in rated for text in one.texts]
    batch = transformers.AutoTokenizer.from_pretrained(name)(
        texts, padding=True, return_tensors="pt"
    )
    with torch.no_grad():
        states = transformers.AutoModel.from_pretrained(name)(**batch).last_hidden_state
    mask = batch["attention_mask"][..., None]
    means = dict(zip(texts, ((states * mask).sum(1) / mask.sum(1)).numpy(), strict=True))
    expected = correlations(
        means.get, [one.texts for one in rated], [float(r.label) for r in rated]
    )
    model = jaxpt.load(name)
    for asked, pooling in ((None, "own"), ("mean", "mean")):
        result = jaxpt.evaluate(model, "sts", limit=64, pooling=asked)
        assert result["metrics"] == pytest.approx(expected, abs=1e-4)
        assert result["protocol"]["pooling"] == pooling
