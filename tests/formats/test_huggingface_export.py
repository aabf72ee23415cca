import contextlib
import json

import numpy as np
import pytest

import jaxpt
from jaxpt.formats.export import export
from jaxpt.methods.embeddings import WordEmbeddings
from jaxpt.text.bpe import ByteBpe
from jaxpt.utils import files
from tests.berts import random_bert
from tests.gpts import random_gpt


@pytest.fixture(scope="module")
def gpt():
    tokenizer = ByteBpe.train(["so what ? so what now ? " * 9], 262)
    return random_gpt(tokenizer, mlp_dim=12, activation="relu", norm_eps=1e-3)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_gpt_comes_back(gpt, tmp_path):
    export(gpt, "hf", tmp_path)
    again = jaxpt.load(tmp_path)
    assert again.module.transformer.spec == gpt.module.transformer.spec
    assert again.tokenizer.to_bytes() == gpt.tokenizer.to_bytes()
    for name, array in gpt.weights().items():
        np.testing.assert_array_equal(again.weights()[name], array)


@pytest.mark.parametrize(
    ("words", "next_sentence", "kind"),
    [
        (True, True, "BertForPreTraining"),
        (True, False, "BertForMaskedLM"),
        (False, False, "BertModel"),
    ],
)
def test_a_bert_is_written_as_the_class_that_has_its_heads(tmp_path, words, next_sentence, kind):
    export(model := random_bert(words=words, next_sentence=next_sentence), "hf", tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["architectures"] == [kind]
    assert jaxpt.load(tmp_path).weights().keys() == model.weights().keys()


def test_an_export_replaces_an_earlier_one_and_nothing_else(gpt, tmp_path):
    export(gpt, "hf", tmp_path)
    export(random_bert(), "hf", tmp_path)
    assert jaxpt.load(tmp_path).config.method == "bert"
    (tmp_path / "notes.txt").write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(jaxpt.UserError, match="holds other files"):
        export(gpt, "hf", tmp_path)
    assert contents(tmp_path) == before


def test_a_full_disk_leaves_things_as_they_were(gpt, tmp_path, monkeypatch):
    export(gpt, "hf", tmp_path / "old")
    before, replacing = contents(tmp_path / "old"), files.replacing

    @contextlib.contextmanager
    def full_at_the_last_file(path):
        with replacing(path) as file:
            if path.name == "tokenizer_config.json":
                raise OSError("No space left on device")
            yield file

    monkeypatch.setattr(files, "replacing", full_at_the_last_file)
    for name in ("old", "new"):
        with pytest.raises(OSError, match="No space"):
            export(random_bert(), "hf", tmp_path / name)
    assert contents(tmp_path / "old") == before
    assert not (tmp_path / "new").exists()


def test_what_transformers_cannot_hold_is_refused(tmp_path):
    with pytest.raises(jaxpt.UserError, match="of the kind bert or gpt"):
        export(WordEmbeddings(["a"], np.ones((1, 2), np.float32)), "hf", tmp_path)
    with pytest.raises(jaxpt.UserError, match="left_to_right"):
        export(random_bert(left_to_right=True), "hf", tmp_path)
    assert not contents(tmp_path)


@pytest.mark.full
def test_a_gpt_scores_the_same_in_transformers(gpt, tmp_path):
    import transformers

    export(gpt, "hf", tmp_path)
    peer, report = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, output_loading_info=True
    )
    assert not any(report.values())
    text = "so what, café ?"
    ids = transformers.AutoTokenizer.from_pretrained(tmp_path)(text, return_tensors="pt").input_ids
    assert ids[0].tolist() == gpt.tokenizer.encode(text)
    ((score, count),) = gpt.rolling_loglikelihood([text])
    assert -score / count == pytest.approx(peer(ids, labels=ids).loss.item(), abs=1e-4)
