import json

import jax
import numpy as np
import pytest
import safetensors.numpy

import jaxpt
from jaxpt.formats.export import export
from jaxpt.inference.decoding import Sampler
from jaxpt.method import Context
from jaxpt.methods.gpt import Gpt
from jaxpt.text.bpe import ByteBpe
from tests.gpts import random_gpt

TOKENIZER = ByteBpe.train(["so what ? so what now ? " * 9], 262)


@pytest.fixture
def folder(tmp_path):
    sizes = {"n_layer": 1, "n_embd": 4, "n_head": 2, "n_positions": 8, "vocab_size": 262}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gpt2", **sizes}))
    (tmp_path / "tokenizer.json").write_bytes(TOKENIZER.to_bytes())
    safetensors.numpy.save_file({"wte.weight": np.zeros((262, 5))}, tmp_path / "model.safetensors")
    return tmp_path


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: None, r"wte.weight has shape \(262, 5\), but config.json calls for \(262, 4\)"),
        (lambda f: (f / "model.safetensors").write_bytes(b"\xff" * 64), "is damaged"),
        (lambda f: (f / "model.safetensors").rename(f / "pytorch_model.bin"), "pickled"),
        (lambda f: (f / "config.json").write_text('{"model_type": "t5"}'), "model_type 't5'"),
        (lambda f: (f / "config.json").write_text('{"model_type": "gpt2"}'), "n_layer"),
        (lambda f: (f / "adapter_config.json").touch(), "PEFT adapter"),
        (lambda f: (f / "config.json").unlink(), "is not a model"),
    ],
)
def test_a_bad_folder_is_named(folder, damage, message):
    damage(folder)
    with pytest.raises(jaxpt.UserError, match=message):
        jaxpt.load(folder)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"n_layer": 10**12}, r"h\.2\.ln_1\.weight is missing"),
        ({"num_attention_heads": 3}, "3 heads for 8"),
        ({"is_causal": False}, "is_causal"),
        ({"eos_token_id": "end"}, "eos_token_id"),
        ({"n_inner": 32.0}, "whole number for n_inner"),
        ({"layer_norm_epsilon": "1e-5"}, "from 0 to 1 for layer_norm_epsilon"),
    ],
)
def test_a_bad_config_is_named(tmp_path, values, message):
    export(random_gpt(), "hf", tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | values))
    with pytest.raises(jaxpt.UserError, match=message):
        jaxpt.load(tmp_path)


@pytest.fixture
def exported(tmp_path):
    export(random_gpt(TOKENIZER), "hf", tmp_path / "hf")
    return tmp_path / "hf"


def with_generation(folder, **keys):
    (folder / "generation_config.json").write_text(json.dumps(keys))
    return jaxpt.load(folder)


def test_an_output_matrix_of_its_own_is_refused(exported):
    tensors = safetensors.numpy.load((exported / "model.safetensors").read_bytes())
    tensors["lm_head.weight"] = tensors["transformer.wte.weight"] + 1
    safetensors.numpy.save_file(tensors, exported / "model.safetensors")
    with pytest.raises(jaxpt.UserError, match="lm_head of its own"):
        jaxpt.load(exported)


def test_the_checkpoints_decoding_is_the_default_and_is_kept(exported, tmp_path):
    keys = {"do_sample": True, "temperature": 0.7, "eos_token_id": [3, 261], "bos_token_id": 5}
    with_generation(exported, **keys, num_beams=1).save(tmp_path / "run")
    export(jaxpt.load(tmp_path / "run"), "hf", tmp_path / "again")
    assert json.loads((tmp_path / "again" / "generation_config.json").read_text()) == keys
    sampler = jaxpt.load(tmp_path / "again").generation.sampler
    assert sampler(None, None, None, 1) == Sampler(0.7, 50)
    assert sampler(0, None, None, 1) == Sampler(0)


def test_a_decoding_that_jaxpt_lacks_is_refused(exported):
    model = with_generation(exported, repetition_penalty=1.3)
    for generate in (model.generate, model.stream):
        with pytest.raises(jaxpt.UserError, match=r"repetition_penalty=1\.3"):
            list(generate("so"))


@pytest.mark.full
def test_extra_embeddings_and_special_token_ids_act_as_in_transformers(folder):
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {"n_layer": 1, "n_embd": 8, "n_head": 2, "n_positions": 16, "vocab_size": 300}
    peer = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)).eval()
    for weight in peer.parameters():
        weight.data += torch.randn_like(weight)
    peer.transformer.wpe.weight.data *= 5  # so that it does not repeat one token
    peer.save_pretrained(folder)
    ids = torch.tensor([TOKENIZER.encode("so what ?")])
    ((total, count),) = jaxpt.load(folder).rolling_loglikelihood(["so what ?"])
    assert -total / count == pytest.approx(peer(ids, labels=ids).loss.item(), abs=1e-4)

    made = peer.generate(torch.tensor([[7]]), max_new_tokens=9)[0, 1:].tolist()
    end = next(token for token in made if token != made[0])
    model = with_generation(folder, bos_token_id=7, eos_token_id=[261, end])
    theirs = type(peer).from_pretrained(folder).generate(max_new_tokens=9)[0, 1:-1]
    assert 0 < len(theirs) < 8
    assert model.generate([""], 9) == [TOKENIZER.decode(theirs)] != [""]


@pytest.mark.parametrize(
    "files", [["a"], None, *({"a": name} for name in (1, [], "", "../b", "/b", "a\0", "\ud800"))]
)
def test_an_index_names_only_files_beside_it(folder, files):
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    with pytest.raises(jaxpt.UserError, match="names only files in its own folder"):
        jaxpt.load(folder)


@pytest.mark.parametrize("name", ["..", "é" * 255], ids=["folder", "too long"])
def test_a_shard_that_is_no_file_is_missing(folder, name):
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": name}}))
    with pytest.raises(jaxpt.UserError, match="is missing"):
        jaxpt.load(folder)


@pytest.mark.parametrize(
    "entry",
    [
        b'{"dtype":"F32","data_offsets":[0,0],"shape":[0,9223372036854775807]}',
        b'{"dtype":"F32","data_offsets":[0,0],"shape":[0],"x":%b}' % (b"[" * 10**5 + b"]" * 10**5),
        b'["F32",[0],[0,0]]',
    ],
    ids=["shape", "nesting", "list"],
)
def test_an_odd_safetensors_header_is_called_damaged(folder, entry):
    header = b'{"a":%b}' % entry
    (folder / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
    with pytest.raises(jaxpt.UserError, match="is damaged"):
        jaxpt.load(folder)


@pytest.mark.full
def test_logits_and_gradients_equal_transformers(folder):
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {"n_layer": 3, "n_embd": 24, "n_head": 4, "n_positions": 16, "vocab_size": 262}
    peer = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)).eval()
    for weight in peer.parameters():  # so that no bias is zero and no scale one
        weight.data += 0.2 * torch.randn_like(weight)
    peer.save_pretrained(folder)
    network = jaxpt.load(folder).module

    ids = torch.randint(262, (3, 16))
    theirs = peer(ids, labels=ids)
    logits = network.logits(network(ids.numpy()))[..., :262]
    np.testing.assert_allclose(logits, theirs.logits.detach(), atol=1e-4)

    method = Gpt(jaxpt.load_config("gpt2"), {"tokenizer.json": TOKENIZER.to_bytes()})
    batch = {"inputs": ids.numpy()[:, :-1], "targets": ids.numpy()[:, 1:]}
    batch["mask"] = np.ones((3, 15), bool)

    def loss(network):
        (term,) = method.loss(network, batch, Context(None, {})).values()
        return term.total / term.count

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
def test_the_published_model_agrees_with_transformers():
    import torch
    import transformers

    name, prompt = "openai-community/gpt2", "The capital of France, so what ?"
    model, peer = jaxpt.load(name), transformers.GPT2LMHeadModel.from_pretrained(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    ids = tokenizer(prompt, return_tensors="pt").input_ids
    assert model.tokenizer.encode(prompt) == ids[0].tolist()
    with torch.no_grad():
        loss = peer(ids, labels=ids).loss.item()
        text = tokenizer.decode(peer.generate(ids, max_new_tokens=5)[0, -5:])
    ((total, count),) = model.rolling_loglikelihood([prompt])
    assert -total / count == pytest.approx(loss, abs=1e-4)
    assert model.generate([prompt], max_new_tokens=5) == [text]
    assert model.generate(["So", prompt], max_new_tokens=5)[1] == text
