"""Runs that released commits trained for two steps, with what those computed from them."""

import json

import numpy as np
import pytest

import jaxpt
from jaxpt.method import Pretrained
from jaxpt.presets import checked
from jaxpt.registry import method_class
from jaxpt.storage.migrations import migrate_config, migrate_sweep
from jaxpt.storage.run_folder import RunFolder
from jaxpt.studies.comparing import Incomparable, Results
from jaxpt.studies.costs import Costs
from jaxpt.studies.jobs import conclude
from jaxpt.studies.table_study import TableStudy
from jaxpt.training.resuming import with_its_split
from jaxpt.utils.files import as_path
from tests import runs
from tests.language_models import Echo
from tests.tables import write_table

ENCODERS = ("gpt2", "bert", "elmo", "flair", "cove", "transformer", "fasttext", "bytes")
COMMITS = {
    **dict.fromkeys(["cbow", "glove", "gpt2", "bert", "classify"], "4fa89fd"),
    **dict.fromkeys(["fasttext", "elmo", "flair", "transformer", "cove", "tag", "span"], "e4e7f75"),
    "bytes": "c0d0800",
    **{f"over-{encoder}": "c0d0800" for encoder in ENCODERS},
}


@pytest.fixture
def expected(unpack, name):
    return json.loads((unpack(COMMITS[name]) / "expected.json").read_text())[name]


@pytest.mark.parametrize("name", COMMITS)
def test_opens_with_the_same_features(expected, name):
    model = jaxpt.load(name, trust_code="bytes" in name)
    if "probabilities" in expected:
        [found] = model.predict(["mr ada went in zed"])
        assert found["probabilities"] == pytest.approx(expected["probabilities"], abs=1e-5)
    [layers] = model.embed([expected.get("words", ["the", "nab", "will"])])
    np.testing.assert_allclose(layers[-1].ravel(), expected["top_layer"], atol=1e-4)


@pytest.mark.parametrize("name", COMMITS)
def test_resumes_with_the_same_losses(expected, name):
    config, *keys = expected["command"].split()
    jaxpt.train(jaxpt.load_config(config, [*keys, "train.steps=4"]), name, trust_code=True)
    losses = [loss for _, loss in runs.losses_of(name)]
    np.testing.assert_allclose(losses, expected["losses_to_step_4"], rtol=1e-4)
    assert RunFolder(name).info()["format_version"] == 2
    jaxpt.load(name, trust_code=True)


@pytest.mark.parametrize(
    ("name", "key"), [("gpt2", "model.window=4"), ("classify", "encoder.both_orders=true")]
)
def test_a_key_that_is_newer_than_the_run_cannot_change_it(expected, name, key):
    config, *keys = expected["command"].split()
    with pytest.raises(jaxpt.UserError, match=key.split("=")[0]):
        runs.train(config, name, *keys, key)


@pytest.mark.parametrize("name", ["over-gpt2", "over-bytes"])
def test_a_tasks_old_descriptions_of_its_encoder_are_not_passed_on(expected, name):
    old = {"gpt.json", "stack.json", "0.outside.json", "0.outside-encoder.py"}
    assert old & RunFolder(name).info()["assets"].keys()
    assert not old & RunFolder(name).assets().keys()


@pytest.mark.parametrize("name", ["classify"])
def test_what_began_without_packing_goes_on_without(expected, name):
    """A table takes its new runs' values from its old runs, and a sweep from its record."""
    config, *keys = expected["command"].split()
    run, requested = RunFolder(name), jaxpt.load_config(config, keys)
    assert run.config().data.pack is False
    assert with_its_split(run, checked(requested), requested).data.pack is False
    record = migrate_sweep({"shared": {"method": name}, "keys": ["seed"]})
    assert record["shared"]["data.pack"] is False


@pytest.mark.parametrize("name", ["gpt2", "bert", "flair"])
def test_what_began_without_a_sample_trains_its_tokenizers_on_the_whole_text(
    expected, name, tmp_path, monkeypatch
):
    preset, *keys = expected["command"].split()
    run, requested = RunFolder(name), jaxpt.load_config(preset, keys)
    new = checked(requested)
    old = with_its_split(run, new, requested)
    assert (new.tokenizer.sample, old.tokenizer.sample) == (True, False)
    record = migrate_sweep({"shared": {"method": new.method}, "keys": ["seed"]})
    assert record["shared"]["tokenizer.sample"] is False

    # Each file has a letter of its own, so a sample lacks some.
    (folder := tmp_path / "letters").mkdir()
    for letter in "abcdefghijklmnopqrstuvwxyz":
        (folder / f"{letter}.txt").write_text(f"{letter * 2} {letter * 3}\n" * 9)
    data = {"data.train": str(folder), "data.valid": None, "data.valid_share": 0.0}

    def assets(sample, cache):
        monkeypatch.setenv("JAXPT_CACHE_DIR", str(tmp_path / cache))
        config = new.replace(data | {"tokenizer.sample": sample})
        return method_class(new.method).resolve(config, Pretrained())[1]

    whole = assets(True, "of a short text")
    for module in ("methods.flair", "data.store"):  # the first imports it from the second
        monkeypatch.setattr(f"jaxpt.{module}.SAMPLE_CHARACTERS", 500)
    assert assets(True, "of a long text") != whole
    assert assets(False, "of a long text") == whole


def test_a_stored_choice_of_sample_stands_and_translation_gets_none():
    for data, tokenizer in [({}, {"sample": True}), ({"source": "en"}, {})]:
        stored = {"method": "any", "data": {"valid_limit": 1, **data}, "tokenizer": {**tokenizer}}
        assert migrate_config(stored, 2)["tokenizer"] == tokenizer


@pytest.mark.full
@pytest.mark.parametrize("name", ["cbow", "gpt2"])
def test_an_old_run_is_counted_as_a_new_one_logs(expected, name):
    config, *keys = expected["command"].split()
    assert Costs(name).total[::2] == (None, None)
    old = Costs(name, count=True).total
    runs.train(config, name, *keys, "train.steps=4")
    assert Costs(name).total[::2] == (old.parameters, None), "two steps were never counted"
    runs.train(config, "new", *keys, "train.steps=4")
    for counted, step in ((old, 2), (Costs(name, count=True).total, 4)):
        logged = Costs("new").at(step)
        assert (counted.parameters, counted.flops) == (logged.parameters, logged.flops)
        # A new run holds other text out, so its batches have other padding.
        assert counted.tokens == pytest.approx(logged.tokens, rel=0.1)


@pytest.fixture
def ptb_results(tmp_path):
    """A result as the first release wrote it, and one of today."""
    (text := tmp_path / "ptb.txt").write_text(" the cat sat on N mats \n")
    new = jaxpt.evaluate(Echo(), "ptb", data=text)
    return new | {"protocol": new["protocol"] | {"text": "de-tokenised as ptb"}}, new


def test_a_table_scores_ptb_again_if_it_had_the_old_protocol(ptb_results, tmp_path):
    cell = f"Cell(vectors(), 'ptb/word_perplexity', options={{'data': '{tmp_path}/ptb.txt'}})"
    arguments = str(write_table(tmp_path, f"{{'a': {{'b': {cell}}}}}")), "small", tmp_path / "table"
    study = TableStudy(*arguments)
    run, score = study.jobs
    study.folder.job(score).mkdir(parents=True)
    study.folder.write(study.record)
    conclude(study.folder.job(score), "finished")
    for result, name in zip(ptb_results, (f"{score}-2", score), strict=True):
        study.folder.write_result(score, result)
        assert list(TableStudy(*arguments).jobs) == [run, name]


def test_runs_are_not_ranked_across_ptbs_protocols(ptb_results, tmp_path):
    config = checked(jaxpt.load_config("gpt2:tiny", ["data.train=a", "eval.tasks=[ptb]"]))
    (old, new), results = ptb_results, Results("ptb/word_perplexity")

    def add(result):
        (tmp_path / "results.json").write_text(json.dumps({"evaluations": {"ptb": result}}))
        results.add(config, as_path(tmp_path))

    add(old)
    add(old)
    with pytest.raises(Incomparable, match="different protocols"):
        add(new)
