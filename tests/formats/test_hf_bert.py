import json
import shutil

import jax
import numpy as np
import pytest
import safetensors.numpy
from etils import epath

import jaxpt
from jaxpt.encoder import LinearHead, pack_truncated
from jaxpt.formats.export import export
from jaxpt.formats.huggingface import read_model
from jaxpt.method import Context
from jaxpt.methods.bert import Bert
from tests.berts import PIECES, TOKENIZER, random_bert


def linear_head(task, outputs, *labels, **settings):
    rng = np.random.default_rng(1)
    kernel, bias = (np.float32(rng.normal(size=size)) for size in ((16, outputs), outputs))
    return LinearHead(task, labels, kernel, bias, **settings)


# By the end of the name of the class in transformers.
HEADS = [
    ("SequenceClassification", linear_head("classify", 3, "no", "yes", "maybe")),
    ("SequenceClassification", linear_head("classify", 1)),
    ("SequenceClassification", linear_head("classify", 2, "a", "b", multi_label=True)),
    ("QuestionAnswering", linear_head("span", 2, no_answer_threshold=0.5)),
    ("TokenClassification", linear_head("tag", 11, *"OABCDEFGHIJ")),
    ("QuestionAnswering", linear_head("span", 2)),
    ("MultipleChoice", linear_head("multiple_choice", 1)),
]


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    export(random_bert(), "hf", folder := tmp_path_factory.mktemp("hf"))
    return folder


@pytest.fixture
def folder(exported, tmp_path):
    return shutil.copytree(exported, tmp_path / "hf")


def edit_config(folder, **values):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | values))


def edit_tensors(folder, rename):
    tensors = safetensors.numpy.load((folder / "model.safetensors").read_bytes())
    renamed = {rename(name): array for name, array in tensors.items() if rename(name)}
    safetensors.numpy.save_file(renamed, folder / "model.safetensors")


def assert_same(weights, others):
    assert weights.keys() == others.keys()
    for name in weights:
        np.testing.assert_array_equal(weights[name], others[name], err_msg=name)


def test_an_export_comes_back_and_so_does_the_older_layout(folder):
    assert_same(jaxpt.load(folder).weights(), random_bert().weights())
    edit_tensors(
        folder, lambda n: n.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")
    )
    (folder / "tokenizer.json").unlink()
    (folder / "vocab.txt").write_bytes("\n".join(PIECES).encode())
    model = jaxpt.load(folder)
    assert_same(model.weights(), random_bert().weights())
    assert model.tokenizer.to_bytes() == TOKENIZER.to_bytes()


def test_a_bare_encoder_without_a_pooler_pools_the_first_state(folder):
    edit_tensors(folder, lambda n: n[5:] if n.startswith("bert.e") else None)
    expected = random_bert().encoder_weights()
    expected |= {"pooler.kernel": np.eye(16), "pooler.bias": np.zeros(16)}
    assert_same(jaxpt.load(folder).weights(), {f"encoder.{n}": a for n, a in expected.items()})


def test_an_import_without_heads_is_saved_with_its_current_weights(folder, tmp_path):
    edit_tensors(folder, lambda name: name if name.startswith("bert.") else None)
    model = jaxpt.load(folder)
    model.module.encoder.pooler.bias[...] += 1
    model.save(tmp_path / "run")
    again = jaxpt.load(tmp_path / "run")
    assert_same(again.weights(), model.weights())
    assert (again.config.model.mlp_dim, again.module.word_head) == (24, None)


@pytest.mark.parametrize("head", [head for _, head in HEADS])
def test_a_task_head_comes_back(head, tmp_path):
    export(random_bert(head), "hf", tmp_path)
    assert_same(vars(read_model(epath.Path(tmp_path)).linear_head()), vars(head))


def test_a_tokenizer_without_token_types_leaves_the_second_segment_unused(folder):
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "DistilBertTokenizer"}')
    first = random_bert().weights()["encoder.segments"][:1]
    np.testing.assert_array_equal(jaxpt.load(folder).weights()["encoder.segments"], first)


def test_truncation_is_on_the_declared_side(folder):
    (folder / "tokenizer_config.json").write_text('{"truncation_side": "left"}')
    ((packed, _),) = pack_truncated(jaxpt.load(folder).method, [["a b c d"]], 4)
    assert [PIECES[i] for i in packed.arrays["ids"]] == ["[CLS]", "c", "d", "[SEP]"]


@pytest.mark.parametrize("problem", ["regression", "ranking"])
def test_a_head_of_another_problem_is_not_taken_for_a_classifier(problem, tmp_path):
    export(random_bert(HEADS[0][1]), "hf", tmp_path)
    edit_config(tmp_path, problem_type=problem)
    with pytest.raises(jaxpt.UserError, match=f"problem_type.*{problem}"):
        jaxpt.load(tmp_path)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"intermediate_size": 25}, r"has shape \(16, 24\), but .* \(16, 25\)"),
        ({"num_hidden_layers": 3}, "encoder.layer.2.* is missing"),
        ({"num_hidden_layers": 10**12}, "encoder.layer.2.* is missing"),
        ({"hidden_size": 2**40}, "word_embeddings.weight has shape"),
        ({"intermediate_size": 2**40}, "output.dense.weight has shape"),
        ({"max_position_embeddings": 2**40}, "position_embeddings.weight has shape"),
        ({"type_vocab_size": 2**40}, "token_type_embeddings.weight has shape"),
        ({"architectures": 1}, "list of names for architectures"),
        ({"architectures": ["BertForTokenClassification"], "num_labels": 10**12}, "classifier"),
        ({"vocab_size": 9}, "does not add up"),
        ({"hidden_size": "16"}, "positive whole number for hidden_size"),
        ({"layer_norm_eps": None}, "layer_norm_eps"),
        ({"hidden_act": "silu"}, "hidden_act"),
        ({"is_decoder": True}, "is_decoder"),
        ({"auto_map": {"AutoModel": "own.Bert"}}, "auto_map"),
        ({"quantization_config": {"load_in_8bit": True}}, "quantization_config"),
        ({"architectures": ["BertForTokenClassification"], "id2label": {"1": "O"}}, "id2label"),
    ],
)
def test_a_bad_config_is_named(folder, values, message):
    edit_config(folder, **values)
    with pytest.raises(jaxpt.UserError, match=message):
        jaxpt.load(folder)


@pytest.mark.full
def test_outputs_and_gradients_equal_transformers(folder):
    import torch
    import transformers

    torch.manual_seed(0)
    peer = transformers.BertForPreTraining(transformers.BertConfig.from_pretrained(folder)).eval()
    for weight in peer.parameters():  # so that no bias is zero and no scale one
        weight.data += 0.2 * torch.randn_like(weight)
    peer.save_pretrained(folder)
    network = jaxpt.load(folder).module

    ids, targets = torch.randint(1, len(PIECES), (2, 3, 12))
    lengths, follows = torch.tensor([12, 7, 9]), torch.tensor([True, False, True])
    segments = (torch.arange(12) > torch.tensor([[5], [2], [6]])).long()
    real = torch.arange(12) < lengths[:, None]
    scored = real & (torch.rand(3, 12) < 0.4)
    labels = {"labels": targets.where(scored, -100), "next_sentence_label": (~follows).long()}
    theirs = peer(ids, real, segments, **labels, output_hidden_states=True)
    batch = {"ids": ids, "segments": segments, "length": lengths, "follows": follows}
    batch |= {"positions": torch.arange(12).tile(3, 1), "targets": targets, "scored": scored}
    batch = {name: tensor.numpy() for name, tensor in batch.items()}

    states = network.encoder(batch["ids"], batch["segments"], batch["length"])
    logits = network.word_logits(states.top, batch["positions"])[..., : len(PIECES)]
    for ours, expected in [
        (states.layers, torch.stack(theirs.hidden_states)),
        (logits, theirs.prediction_logits),
        (network.sentence_head(states.pooled), theirs.seq_relationship_logits),
    ]:
        np.testing.assert_allclose(ours, expected.detach(), atol=1e-4)

    method = Bert(jaxpt.load_config("bert"), {"tokenizer.json": TOKENIZER.to_bytes()})

    def loss(network):
        terms = method.loss(network, batch, Context(None, {})).values()
        return sum(term.weight * term.total / term.count for term in terms)

    ours = jaxpt.Model(jax.jit(jax.grad(loss))(network)).weights()
    # Their gradients, saved as a model, come back in our layout.
    theirs.loss.backward()
    for weight in peer.parameters():
        weight.data = weight.grad
    peer.save_pretrained(folder)
    for name, gradient in jaxpt.load(folder).weights().items():
        assert np.abs(gradient).max() > 1e-3
        np.testing.assert_allclose(ours[name], gradient, atol=1e-4, err_msg=name)


@pytest.mark.full
@pytest.mark.parametrize(("kind", "head"), HEADS)
@pytest.mark.parametrize("segments", [2, 0])
def test_a_fine_tuned_export_predicts_the_same_in_transformers(kind, head, segments, tmp_path):
    import transformers

    model, texts = random_bert(head, segments=segments), ["Café, unable", "the 中文"]
    export(model, "hf", tmp_path)
    peer, report = getattr(transformers, f"AutoModelFor{kind}").from_pretrained(
        tmp_path, output_loading_info=True
    )
    assert not any(report.values())
    assert not head.labels or peer.config.id2label == dict(enumerate(head.labels))
    inputs = transformers.AutoTokenizer.from_pretrained(tmp_path)(*texts, return_tensors="pt")
    if head.task == "multiple_choice":
        inputs = {name: tensor[None] for name, tensor in inputs.items()}
    theirs = np.stack([output.detach().ravel() for output in peer(**inputs).values()], -1)

    method = model.method
    packed = method.pack_tokens(*method.tokenize_texts(texts))
    batch = {name: array[None] for name, array in packed.arrays.items()}
    states = method.encoder_states(model.module.encoder, batch | {"length": np.int32([10])}, None)
    features = states.top if head.task in ("tag", "span") else states.pooled
    ours = features @ head.kernel + head.bias
    np.testing.assert_allclose(ours.ravel(), theirs.ravel(), atol=1e-4)


@pytest.mark.full
@pytest.mark.parametrize("name", ["google/bert_uncased_L-2_H-128_A-2", None])
def test_masks_are_filled_as_transformers_fills_them(name, folder):
    import transformers

    name, text = name or str(folder), "The cafe [MASK] a b."
    theirs = transformers.pipeline("fill-mask", name, device="cpu")(text, top_k=10)
    chances = {found["token"]: found["score"] for found in theirs}
    model = jaxpt.load(name)
    ((ours,),) = model.fill_masks([text])
    for piece, chance in ours:
        assert chance == pytest.approx(chances[model.tokenizer.pieces.index(piece)], abs=1e-4)
