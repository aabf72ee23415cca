import json
import shutil

import numpy as np
import pytest
import safetensors.numpy

import jaxpt
from jaxpt.formats.export import export
from tests.berts import random_bert

TEXTS = ["the cafe", "", "a b c d e f g h i j"]
DENSE = np.float32(np.random.default_rng(0).normal(0, 0.2, (5, 32)))


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    export(random_bert(layers=1), "hf", folder := tmp_path_factory.mktemp("hf") / "bert")
    return folder


@pytest.fixture
def folder(exported, tmp_path):
    return shutil.copytree(exported, tmp_path / "hf")


def declare(folder, *modules, **files):
    """Each module after the Transformer is its type, its config and its weights."""
    listed = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
    for index, (kind, config, weights) in enumerate(modules, 1):
        (path := folder / f"{index}_{kind}").mkdir()
        (path / "config.json").write_text(json.dumps(config))
        if weights:
            safetensors.numpy.save_file(weights, path / "model.safetensors")
        listed.append({"path": path.name, "type": f"sentence_transformers.models.{kind}"})
    for name, content in (files | {"modules": listed}).items():
        (folder / f"{name}.json").write_text(json.dumps(content))


@pytest.mark.full
def test_the_declared_embedding_survives_saving_and_export(folder, tmp_path, capsys):
    pooling = {"pooling_mode_max_tokens": True, "pooling_mode_mean_tokens": True}
    declare(
        folder,
        ("Pooling", pooling | {"include_prompt": False}, {}),
        ("Dense", {"out_features": 5, "bias": False}, {"linear.weight": DENSE}),
        ("Normalize", {}, {}),
        sentence_bert_config={"max_seq_length": 8},
        config_sentence_transformers={"prompts": {"q": "q "}, "default_prompt_name": "q"},
    )
    model, expected = jaxpt.load(folder), []
    for text in ["the cafe", "", "a b c d e"]:
        ids = np.array([[2, *model.tokenizer.encode(f"q {text}"), 3]])
        padded = np.pad(ids, [(0, 0), (0, 8 - ids.size)])
        states = np.asarray(model.module(padded, padded > 0))[0, 2 : ids.size]
        vector = np.tanh(DENSE @ np.concatenate([states.max(0), states.mean(0)]))
        expected.append(vector / np.linalg.norm(vector))
    model.save(tmp_path / "run")
    for _ in range(2):  # the second replaces the first
        export(jaxpt.load(tmp_path / "run"), "hf", tmp_path / "again")
    for one in (model, jaxpt.load(tmp_path / "again")):
        np.testing.assert_allclose(one.pool(TEXTS), expected, atol=1e-5)
    assert "Truncated 1 of 3 texts to 8 tokens" in capsys.readouterr().err


MEAN = ("Pooling", {"pooling_mode": "mean"}, {})


@pytest.mark.parametrize(
    ("modules", "files", "message"),
    [
        ([("WeightedLayerPooling", {}, {}), MEAN], {}, "WeightedLayerPooling"),
        ([MEAN, ("Router", {}, {})], {}, "Router"),
        ([("Pooling", {"pooling_mode": "median"}, {})], {}, "median"),
        ([MEAN, ("Dense", {"out_features": 5}, {})], {}, "pickled"),
        (
            [MEAN, ("Dense", {"out_features": 5}, {"linear.weight": DENSE})],
            {},
            "weights in 2_Dense",
        ),
        ([MEAN, ("Dense", {"activation_function": "own.Swish"}, {})], {}, "own.Swish"),
        ([MEAN], {"sentence_bert_config": {"transformer_task": "fill-mask"}}, "transformer_task"),
    ],
)
def test_what_cannot_be_computed_is_refused(folder, modules, files, message):
    declare(folder, *modules, **files)
    model = jaxpt.load(folder)
    with pytest.raises(jaxpt.UserError, match=message):
        model.pool(TEXTS)


@pytest.mark.full
def test_a_published_model_gives_the_normalised_mean_of_transformers_states():
    import torch
    import transformers

    name, texts = "sentence-transformers/all-MiniLM-L6-v2", ["Rain fell.", "a long day " * 99]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    peer = transformers.AutoModel.from_pretrained(name)
    for text, ours in zip(texts, jaxpt.load(name).pool(texts), strict=True):
        inputs = tokenizer(text, truncation=True, max_length=256, return_tensors="pt")
        with torch.no_grad():
            mean = peer(**inputs).last_hidden_state[0].mean(0)
        np.testing.assert_allclose(ours, mean / mean.norm(), atol=1e-5)
