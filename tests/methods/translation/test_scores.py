"""A translator's loss, its evaluation and its files."""

import jax
import numpy as np
import pytest
import sacrebleu
from scipy.special import log_softmax

import jaxpt
from jaxpt.method import Context
from jaxpt.methods.transformer import Transformer
from jaxpt.models import Translator
from tests import translators

SOURCES = ["ada saw bo", "where went the zed and then cy .", "flo"]


def write_lines(path, lines):
    path.write_text("".join(f"{line}\n" for line in lines))
    return path


def write_pairs(path, sources, references):
    return write_lines(path, map("\t".join, zip(sources, references, strict=True)))


def test_the_loss_is_the_cross_entropy_of_smoothed_labels():
    model, config = translators.transformer(), jaxpt.load_config("transformer:tiny")
    config.train.label_smoothing = 0.3
    method = Transformer(config, model.pieces.to_assets())
    size, end = model.pieces.vocab_size, model.pieces.end
    batch = {
        "source": np.array([[5, 6, end], [7, end, 0], [0, 0, 0]]),
        "source_length": np.array([3, 2, 0]),
        "target": np.array([[8, 3, 9, end], [4, end, 0, 0], [0, 0, 0, 0]]),
        "target_length": np.array([4, 2, 0]),
    }
    inputs = np.array([[end, 8, 3, 9], [end, 4, 0, 0], [0, 0, 0, 0]])

    @jax.jit
    def both(network):
        terms = method.loss(network, batch, Context(None, method.scalars()))
        return terms, network(batch["source"], batch["source_length"], inputs)

    terms, logits = jax.device_get(both(model.module))
    assert logits.shape[-1] > size  # the table's spare rows get no share
    labels = 0.7 * np.eye(size)[[8, 3, 9, end, 4, end]] + 0.3 / size
    expected = -(labels * log_softmax(np.float64(logits[:6, :size]), -1)).sum(-1).mean()
    loss = sum(term.weight * term.total / term.count for term in terms.values())
    assert loss == pytest.approx(expected, rel=1e-5)


def test_the_score_is_sacrebleus(tmp_path):
    model = translators.transformer()
    translations = model.translate(SOURCES)
    references = [translations[0], f"mr {translations[1]} went", "who saw the mr ."]
    data = write_pairs(tmp_path / "test.tsv", ["", *SOURCES], ["", *references])
    result = jaxpt.evaluate(model, "translate", data=str(data))
    expected = sacrebleu.corpus_bleu(translations, [references]).score
    assert 0 < expected < 100
    assert (result["examples"], result["metrics"]["bleu"]) == (3, pytest.approx(expected))


def test_a_file_is_translated_line_by_line(tmp_path):
    model = translators.transformer()
    first, second, third = model.translate(SOURCES)
    assert len({first, second, third}) > 1
    path = write_lines(tmp_path / "news.en", ["", SOURCES[0], " ", *SOURCES[1:]])
    expected = [{"prediction": text} for text in ("", first, "", second, third)]
    assert list(model.predict_file(str(path))) == expected


def test_a_higher_length_penalty_gives_longer_translations():
    model = translators.transformer()
    usual, longer = (
        np.array([len(text.split()) for text in model.translate(SOURCES, **options)])
        for options in ({}, {"length_penalty": 8.0})
    )
    assert (longer >= usual).all()
    assert longer.sum() > usual.sum()


class Copier(Translator):
    languages = ("en", "de")

    def __init__(self):
        self.options = None

    def translate(self, texts, **options):
        self.options = options
        return list(texts)


def test_the_evaluation_searches_as_it_is_told_to(tmp_path):
    data = str(write_pairs(tmp_path / "test.tsv", SOURCES, SOURCES))
    options = {"beams": 2, "length_penalty": 1.5}
    result = jaxpt.evaluate(model := Copier(), "translate", data=data, **options)
    assert model.options == options
    assert options.items() <= result["protocol"].items()


@pytest.mark.parametrize(("limit", "partial"), [(None, None), (3, None), (2, "2 of 3 examples")])
def test_a_limit_that_leaves_pairs_out_is_reported(tmp_path, limit, partial):
    data = write_pairs(tmp_path / "test.tsv", ["", *SOURCES], ["", *SOURCES])
    result = jaxpt.evaluate(Copier(), "translate", data=str(data), limit=limit)
    assert (result["examples"], result["protocol"]["partial"]) == (limit or 3, partial)


@pytest.mark.parametrize(
    ("data", "pairs", "limit", "partial"),
    [
        ("multi30k", 3, None, "3 of 1,000 examples"),
        ("multi30k", 3, 2, "2 of 1,000 examples"),
        ("multi30k:valid", 3, None, "3 of 1,014 examples"),
        ("multi30k", 1000, None, None),
    ],
)
def test_a_shortened_named_set_is_reported(tmp_path, monkeypatch, data, pairs, limit, partial):
    monkeypatch.setenv("JAXPT_DATA_DIR", str(tmp_path))
    (tmp_path / "multi30k").mkdir()
    for name in ("test_2016_flickr.en", "test_2016_flickr.de", "val.en", "val.de"):
        write_lines(tmp_path / "multi30k" / name, ["ada"] * pairs)
    result = jaxpt.evaluate(Copier(), "translate", data=data, limit=limit)
    assert result["protocol"]["partial"] == partial
