"""What the first GPT has of its own: BPE within words, post-norm, and the auxiliary loss."""

import jax
import numpy as np
import pytest
import scipy.special
from tokenizers import Tokenizer

import jaxpt
from jaxpt.formats.export import export
from jaxpt.text.bpe import Bpe, WordBpe
from tests.gpts import TEXT, random_gpt


@pytest.fixture(scope="module")
def model():
    return random_gpt(pre_norm=False)


def test_words_are_lower_cased_and_marked_at_their_ends(model):
    tokenizer = Bpe.from_bytes(model.tokenizer.to_bytes())
    pieces = Tokenizer.from_buffer(tokenizer.to_bytes()).id_to_token
    assert [*map(pieces, tokenizer.encode("The CAT,\n\N{SNOWMAN}"))] == [
        "the</w>",
        "cat</w>",
        ",</w>",
        "<unk>",
    ]
    assert tokenizer.decode_after("so", tokenizer.encode("That hat?")) == " that hat ?"
    assert tokenizer.end_of_text not in tokenizer.encode(TEXT)
    assert WordBpe.train([TEXT], 80).to_bytes() == model.tokenizer.to_bytes()


def test_a_word_that_the_tokenizer_drops_keeps_a_token(model):
    (tokens,) = model.method.tokenize_texts([["", "the", "\x00", "cat"]])
    assert tokens.words.tolist() == [0, 1, 2, 3]
    assert tokens.spans[[1, 3]].tolist() == [[1, 4], [7, 10]]


def test_the_auxiliary_loss_scores_the_words_of_both_texts(model):
    method, network = model.as_encoder()
    ids = method.pack_tokens(*method.tokenize_texts(["the cat", "sat"])).arrays["ids"]
    batch = {"ids": np.pad(ids[None], [(0, 1), (0, 2)]), "length": np.array([6, 0])}
    states = jax.jit(lambda network: method.encoder_states(network, batch, None))(network)
    table = np.asarray(model.weights()["tokens.embedding"])[: model.tokenizer.vocab_size]
    scores = scipy.special.log_softmax(np.asarray(states.top)[0] @ table.T, axis=-1)
    term = states.auxiliary["next_token"]
    assert term.count == 3
    assert term.total == pytest.approx(-sum(scores[i - 1, ids[i]] for i in (1, 2, 4)), rel=1e-5)


def test_an_export_comes_back(model, tmp_path):
    export(model, "hf", tmp_path)
    again = jaxpt.load(tmp_path)
    assert again.config.model == model.config.model
    assert again.tokenizer.encode(TEXT) == model.tokenizer.encode(TEXT)
    jax.tree.map(np.testing.assert_array_equal, again.weights(), model.weights())


@pytest.mark.parametrize(
    ("settings", "message"), [({"window": 4}, "banded"), ({"pre_norm": False, "mlp_dim": 8}, "4 x")]
)
def test_a_gpt_without_a_layout_is_not_exported(tmp_path, settings, message):
    with pytest.raises(jaxpt.UserError, match=message):
        export(random_gpt(**settings), "hf", tmp_path)


@pytest.mark.full
def test_a_model_of_transformers_goes_in_and_out(model, tmp_path):
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {"n_layer": 2, "n_embd": 12, "n_head": 3, "n_positions": 16}
    config = transformers.OpenAIGPTConfig(vocab_size=model.tokenizer.vocab_size, **sizes)
    peer = transformers.OpenAIGPTLMHeadModel(config).eval()
    for weight in peer.parameters():  # so that no bias is zero and no scale one
        weight.data += 0.3 * torch.randn_like(weight)
    export(model, "hf", tmp_path / "ours")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "ours")
    assert type(tokenizer) is transformers.OpenAIGPTTokenizer
    peer.save_pretrained(tmp_path / "theirs")
    tokenizer.save_pretrained(tmp_path / "theirs")

    imported, text = jaxpt.load(tmp_path / "theirs"), "The cat, café hats?"
    ids = tokenizer(text, return_tensors="pt").input_ids
    assert imported.tokenizer.encode(text) == ids[0].tolist()
    theirs = peer(ids, labels=ids, output_attentions=True)
    ((total, count),) = imported.rolling_loglikelihood([text])
    assert -total / count == pytest.approx(theirs.loss.item(), abs=1e-4)
    maps = torch.cat(theirs.attentions).detach()
    np.testing.assert_allclose(imported.attention(text)["self"].weights, maps, atol=1e-5)

    export(imported, "hf", tmp_path / "back")
    back = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "back")
    assert torch.equal(back(ids).logits, theirs.logits)
