"""A run knows its data and its starting model by content, and a score says what it was of."""

import json
import math
import shutil

import pytest

import jaxpt
from jaxpt.data.held_out import Corpora
from jaxpt.data.seen import Seen
from jaxpt.studies.comparing import Incomparable, Results
from tests import runs

TINY = (
    *("model.dim=16", "model.layers=1", "model.heads=2", "model.context=16", "train.batch_size=8"),
    *("tokenizer.vocab_size=300", "train.steps=2", "data.valid_share=0.1", "log.tensorboard=false"),
)


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return runs.write_corpus(tmp_path_factory.mktemp("text") / "corpus.txt")


@pytest.fixture(scope="module")
def parent(corpus):
    runs.train("gpt2:tiny", corpus.parent / "parent", *TINY, f"data.train={corpus}")
    return corpus.parent / "parent"


def child(workdir, init, corpus, *keys):
    keys = f"init={init}", f"data.train={corpus}", "optimizer.learning_rate=0", *keys
    return runs.train("gpt2:tiny", workdir, *TINY, *keys)


def test_a_model_has_one_validation_score_whatever_the_seed(parent, corpus, tmp_path):
    own = jaxpt.load(parent).metrics["valid/loss"]
    for seed in (1, 2):
        model = child(tmp_path / str(seed), parent, corpus, f"seed={seed}")
        assert model.metrics["valid/loss"] == pytest.approx(own, rel=1e-6)


def test_bits_per_byte_are_the_loss_over_the_held_out_bytes(parent):
    model = jaxpt.load(parent)
    documents = list(Corpora(model.config, Seen()).valid.documents())
    predicted = sum(len(model.tokenizer.encode(text)) + 1 for text in documents) - 1
    bits = model.metrics["valid/loss"] * predicted / math.log(2)
    size = len("".join(documents).encode())
    assert model.metrics["valid/bits_per_byte"] == pytest.approx(bits / size, rel=1e-5)


def test_a_score_on_training_text_says_so_also_after_saving(parent, corpus, tmp_path):
    new, other = tmp_path / "new.txt", tmp_path / "other.txt"
    new.write_text("".join(f"the nab will vab {number} more times\n" for number in range(200)))
    other.write_text("a line that neither run was trained on\n")
    child(tmp_path / "run", parent, new).save(tmp_path / "saved")
    model = jaxpt.load(tmp_path / "saved")
    on_corpus, on_other = (
        jaxpt.evaluate(model, "perplexity", data=str(path))["protocol"]["trained_on"]
        for path in (corpus, other)
    )
    assert 80 < float(on_corpus.removesuffix("% of the text")) <= 90
    assert on_other is None


def test_an_unfinished_run_says_so(corpus, parent, tmp_path, cli):
    with runs.signal_after(1), pytest.raises(jaxpt.Interrupted):
        child(tmp_path / "run", parent, corpus, "train.steps=9", "log.every_steps=1")
    (step,) = runs.saved_steps(tmp_path / "run")[-1:]
    for model, expected in ((tmp_path / "run", (step, False)), (parent, (2, True))):
        _, out, err = cli("eval", model, "perplexity", "--data", corpus, "--limit", 2, "--json")
        protocol = json.loads(out)["protocol"]
        assert (protocol["step"], protocol["finished"]) == expected
        assert (f"step {step} of 9" in err) == (not expected[1])


def test_init_may_move_or_go_and_may_not_change(parent, corpus, tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    shutil.copytree(parent, first)
    child(tmp_path / "run", first, corpus)
    first.rename(second)
    assert child(tmp_path / "run", second, corpus).provenance == {"step": 2, "finished": True}
    shutil.rmtree(second)
    child(tmp_path / "run", second, corpus)
    runs.train("gpt2:tiny", second, *TINY, f"data.train={corpus}", "seed=1")
    with pytest.raises(jaxpt.UserError, match=r"init: .*second has changed"):
        child(tmp_path / "run", second, corpus)


def test_a_tokenizer_may_not_change(parent, corpus, tmp_path):
    source = shutil.copytree(parent / "tokenizer", tmp_path / "pieces")
    keys = *TINY, f"data.train={corpus}", f"tokenizer.source={source}"
    runs.train("gpt2:tiny", tmp_path / "run", *keys)
    (source / "notes.txt").write_text("no part of the tokenizer")
    runs.train("gpt2:tiny", tmp_path / "run", *keys)
    fields = json.loads((source / "tokenizer.json").read_text())
    fields["model"]["merges"].pop()
    (source / "tokenizer.json").write_text(json.dumps(fields))
    with pytest.raises(jaxpt.UserError, match=r"tokenizer\.source: .*pieces has changed"):
        runs.train("gpt2:tiny", tmp_path / "run", *keys)


@pytest.mark.full
def test_runs_that_were_validated_on_different_text_are_not_ranked(parent, corpus, tmp_path):
    fresh = "".join(f"the nab will vab {number} more times\n" for number in range(40))
    (valid := tmp_path / "valid.txt").write_text(fresh + corpus.read_text()[:300])
    (new := tmp_path / "new.txt").write_text(fresh.replace("more", "fewer"))
    results = Results("valid/bits_per_byte")
    model = child(tmp_path / "a", parent, new, f"data.valid={valid}")
    results.add(model.config, tmp_path / "a")
    keys = f"data.train={new}", f"data.valid={valid}", f"tokenizer.source={parent}"
    model = runs.train("gpt2:tiny", tmp_path / "b", *TINY, *keys)
    with pytest.raises(Incomparable, match="different examples"):
        results.add(model.config, tmp_path / "b")


def test_a_method_that_reads_its_own_files_cannot_validate_on_them(corpus, tmp_path):
    with pytest.raises(jaxpt.UserError, match=r"data\.valid is in data\.train"):
        runs.train(runs.TOY, tmp_path, f"data.train={corpus}", f"data.valid={corpus}")


@pytest.mark.parametrize(
    "preset", ["gpt2:tiny", "bert:tiny", "elmo:tiny", "flair:tiny", "word2vec:tiny", "glove:tiny"]
)
def test_no_method_validates_on_its_training_file(preset, corpus, tmp_path):
    with pytest.raises(jaxpt.UserError, match="nothing is left to train on"):
        runs.train(preset, tmp_path, f"data.train={corpus}", f"data.valid={corpus}")
