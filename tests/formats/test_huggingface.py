import contextlib
import json
import tempfile

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxpt
from jaxpt.encoder import LinearHead
from jaxpt.formats.export import export
from jaxpt.layers.attention import attend
from jaxpt.layers.basic import LayerNorm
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


def overridden(model, **methods):
    """The model, whose network now has these methods. Each is first given the stock one."""
    stock = type(model.module)

    def method(name, function):
        return lambda self, *arguments, **options: function(
            getattr(stock, name).__get__(self), *arguments, **options
        )

    model.module.__class__ = type(
        "Changed", (stock,), {n: method(n, f) for n, f in methods.items()}
    )
    return model


def scaled(stock, *arguments, **options):
    return 0.99 * stock(*arguments, **options)


def windowed(stock, ids, keys):
    def attention_fn(query, key, value, window):
        return attend(query, key, value, causal=True, window=200)

    return stock(ids, keys, attention_fn=attention_fn)


class UncentredNorm(LayerNorm):
    def __call__(self, x):
        return x / jnp.std(x, -1, keepdims=True) * self.scale[...] + self.bias[...]


def with_another_norm(model):
    model.module.final_norm = UncentredNorm(8, 1e-5)
    return model


def without_positions(model):
    del model.module.positions
    return model


def small_bert(head=None):
    return random_bert(head, layers=1)


TAGGER = LinearHead("tag", ("O", "X"), np.eye(16, 2, dtype=np.float32), np.zeros(2, np.float32))
CHANGED = {
    "gpt-states": (lambda: overridden(random_gpt(), __call__=scaled), "other hidden states"),
    "gpt-logits": (lambda: overridden(random_gpt(), logits=scaled), "other logits"),
    "gpt-norm": (lambda: with_another_norm(random_gpt()), "other hidden states"),
    "gpt-weights": (lambda: without_positions(random_gpt()), "lacks GPT-2's positions"),
    "gpt-window": (lambda: overridden(random_gpt(context=256), __call__=windowed), "other hidden"),
    "bert-states": (lambda: overridden(small_bert(), __call__=scaled), "other hidden states"),
    "bert-logits": (lambda: overridden(small_bert(), logits=scaled), "other logits"),
    "bert-pool": (lambda: overridden(small_bert(), pool=scaled), "other pooled vectors"),
    "bert-tagger": (lambda: overridden(small_bert(TAGGER), __call__=scaled), "other hidden"),
}
QUICK = ("gpt-states", "gpt-logits", "gpt-weights", "bert-logits")


@pytest.mark.parametrize(
    "name",
    [name if name in QUICK else pytest.param(name, marks=pytest.mark.full) for name in CHANGED],
)
def test_a_network_that_computes_something_else_is_refused(name, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    make, message = CHANGED[name]
    with pytest.raises(jaxpt.UserError, match=message):
        export(make(), "hf", tmp_path / "new" / "hf")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("make", [random_gpt, pytest.param(small_bert, marks=pytest.mark.full)])
def test_an_added_head_is_left_out(make, tmp_path):
    model = overridden(make(), logits=lambda stock, states: stock(states))
    names = model.weights().keys()
    model.module.detector = nnx.Linear(8, 1, rngs=nnx.Rngs(0))
    export(model, "hf", tmp_path)
    assert jaxpt.load(tmp_path).weights().keys() == names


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
