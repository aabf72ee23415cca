import jax
import numpy as np
import pytest

from jaxpt.encoder import pad
from jaxpt.methods.cove import CoveTranslator
from jaxpt.utils.errors import UserError
from tests import translators

TEXTS = ["ada saw bo", "where went the zed and then cy .", "flo"]
MODELS = {
    "transformer": translators.transformer,
    "cove": translators.cove,
    "varied": lambda: translators.transformer(key_size=3, positions="learned"),
}


@pytest.fixture(params=["transformer", "cove", pytest.param("varied", marks=pytest.mark.full)])
def model(request):
    return MODELS[request.param]()


def greedy_without_a_cache(model, texts):
    """Runs the training pass over all that is written so far, for every token."""
    featurizer, end = model.featurizer(), model.pieces.end
    batch = pad(
        [featurizer.pack_tokens(units) for units in featurizer.tokenize_texts(texts)],
        (len(texts), 12),
    )
    is_cove = isinstance(model, CoveTranslator)
    source = (featurizer, batch) if is_cove else (batch["ids"], batch["length"])
    forward = jax.jit(lambda inputs: model.module(*source, inputs).reshape(*inputs.shape, -1))
    limits = batch["length"] + 50 if is_cove else [translators.MAX_LENGTH] * len(texts)
    written = np.full((len(texts), max(limits) + 1), end)
    for position in range(max(limits)):
        logits = np.array(forward(written[:, :-1]))[:, position]
        logits[:, end] -= np.inf if position == 0 else 0
        written[:, position + 1] = logits.argmax(-1)
    rows = [[*row[1 : limit + 1], end] for row, limit in zip(written, limits, strict=True)]
    return [model.pieces.decode(row[: row.index(end)]) for row in rows]


def test_one_beam_is_greedy_and_every_text_keeps_its_place(model):
    first, second, third = greedy_without_a_cache(model, TEXTS)
    assert len({first, second, third}) > 1
    texts = ["", TEXTS[0], " \t", *TEXTS[1:]]
    assert model.translate(texts, beams=1) == ["", first, "", second, third]


def test_a_long_text_is_translated_in_parts(capsys):
    model, parts = translators.transformer(), [" ".join(["ada"] * 11), "bo went", "flo"]
    first, second, third = model.translate(parts, beams=1)
    assert model.translate([" ".join(parts[:2]), "flo"], beams=1) == [f"{first} {second}", third]
    assert "1 text(s) longer than the model's 12 tokens" in capsys.readouterr().err


@pytest.mark.full
def test_attention_is_labelled_with_the_source_and_its_translation(model):
    maps = model.attention("ada saw bo")
    is_cove = isinstance(model, CoveTranslator)
    assert list(maps) == (["cross"] if is_cove else ["encoder", "decoder", "cross"])
    assert maps["cross"].keys == ["ada", "saw", "bo", "</s>"][: 3 if is_cove else 4]
    written = " ".join(maps["cross"].queries).removesuffix(" </s>")
    assert [written] == model.translate(["ada saw bo"])
    for weights, queries, keys in maps.values():
        assert weights.shape == (*((1, 1) if is_cove else (2, 2)), len(queries), len(keys))
        np.testing.assert_allclose(weights.sum(-1), 1, rtol=1e-5)
    with pytest.raises(UserError, match="1 to 12 tokens"):
        model.attention(" ")
