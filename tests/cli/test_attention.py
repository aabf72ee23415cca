import re

import numpy as np
import pytest

import jaxpt
from jaxpt.formats.export import export
from jaxpt.models import Attending, AttentionMap
from tests import encoders
from tests.berts import random_bert


class Translator(Attending):
    """Each word of the text attends to one of two source words, which differs by layer."""

    def attention(self, text):
        words, source = text.split(" "), ["eins", "zwei"]
        weights = np.broadcast_to(np.eye(2)[:, None, None], (2, 3, len(words), 2))
        return {
            "encoder": AttentionMap(np.full((2, 3, 2, 2), 0.5), source, source),
            "cross": AttentionMap(weights, words, source),
        }


@pytest.fixture
def draw(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("jaxpt.cli.models.load_model", lambda _: Translator())
    return lambda *arguments: cli("attention", "model", "--out", tmp_path / "a.svg", *arguments)


def test_tokens_are_on_the_axes_as_they_are(draw, tmp_path):
    assert draw("$x^$ <b> a\nb 札幌", "--heads", 2)[0] == 0
    labels = set(re.findall(r">([^<]+)</text>", (tmp_path / "a.svg").read_text()))
    assert {"$x^$", "&lt;b&gt;", r"a\nb", "札幌", "eins", "cross attention, layer 1"} <= labels
    assert [label for label in labels if label.startswith("head")] == ["head 2"]


def test_the_chosen_layer_is_drawn(draw, monkeypatch):
    calls = []
    monkeypatch.setattr("jaxpt.formats.plots.draw_attention", lambda *a: calls.append(a))
    draw("one", "--layer", 0)
    draw("one", "--heads", -1)
    np.testing.assert_equal(
        [call[0] for call in calls], [{head: [[1, 0]] for head in range(3)}, {2: [[0, 1]]}]
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["a", "--layer", 2], "layers 0 to 1"),
        (["a", "--heads", 0, 3], "no head 3"),
        (["a", "--kind", "self"], "encoder, cross"),
        (["a", "--out", "a.txt"], ".png"),
        ([" "], "empty"),
        (["a " * 200], "room for 128"),
    ],
)
def test_a_mistake_draws_nothing(draw, tmp_path, arguments, message):
    status, _, error = draw(*arguments)
    assert (status, list(tmp_path.iterdir())) == (2, [])
    assert message in error


def test_a_model_without_attention_and_a_text_beyond_the_context_are_refused(cli, tmp_path):
    vectors = encoders.write_vectors(tmp_path / "vectors.txt")
    assert "with attention" in cli("attention", vectors, "a", "--out", tmp_path / "a.png")[2]
    with pytest.raises(jaxpt.UserError, match="17 tokens, and the model sees 16"):
        random_bert().attention("a " * 15)


@pytest.mark.full
def test_berts_attention_equals_transformers(tmp_path):
    import transformers

    model, text = random_bert(), "The café [MASK] unable."
    export(model, "hf", tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    peer = transformers.BertModel.from_pretrained(tmp_path, attn_implementation="eager").eval()
    inputs = tokenizer(text, return_tensors="pt")
    theirs = [layer[0].detach() for layer in peer(**inputs, output_attentions=True).attentions]
    weights, queries, keys = model.attention(text)["self"]
    assert queries == keys == inputs.tokens()
    np.testing.assert_allclose(weights, np.stack(theirs), atol=1e-5)
