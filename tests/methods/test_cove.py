import jax
import numpy as np
import pytest
from flax import nnx
from scipy.special import expit, softmax

import jaxpt
from jaxpt.encoder import pad, stored_encoder
from jaxpt.method import Pretrained
from jaxpt.methods.configs import CoveConfig
from jaxpt.methods.cove import Cove
from jaxpt.models import Translator, WordVectors
from jaxpt.presets import checked
from jaxpt.sharding import AbstractModel
from jaxpt.training.step import Loss
from jaxpt.utils.errors import UserError
from tests import encoders, translators
from tests.torch_files import write_torch_file


def test_the_decoder_follows_the_papers_equations():
    model, words, inputs = translators.cove(), ["ada", "saw", "the", "zed"], np.array([[0, 5, 3]])
    w = {name: np.asarray(array, np.float64) for name, array in model.weights().items()}

    def lstm(name, x, state):
        gates = x @ w[f"{name}.input_kernel"] + state[0] @ w[f"{name}.recurrent_kernel"]
        i, f, g, o = np.split(gates + w[f"{name}.bias"], 4)
        cell = expit(f) * state[1] + expit(i) * np.tanh(g)
        return np.stack([expit(o) * np.tanh(cell), cell])

    def read(name, xs):
        states = [np.zeros((2, 4))]
        for x in xs:
            states.append(lstm(name, x, states[-1]))
        return np.array(states[1:])

    def linear(name, x):
        return x @ w[f"decoder.{name}.kernel"] + w[f"decoder.{name}.bias"]

    table, states = w["encoder.words.vectors"], []
    source = np.array([*(table[encoders.WORDS.index(word)] for word in words[:3]), np.zeros(16)])
    for layer in range(2):
        forward = read(f"encoder.lstm.forward.{layer}", source)
        backward = read(f"encoder.lstm.backward.{layer}", source[::-1])
        source = np.concatenate([forward[:, 0], backward[::-1, 0]], -1)
        states.append(np.concatenate([forward[-1], backward[-1]], -1))
    context, expected = np.zeros(8), []
    for token in inputs[0]:
        x = np.concatenate([w["decoder.tokens.embedding"][token], context])
        for layer in range(2):
            states[layer] = lstm(f"decoder.lstms.{layer}", x, states[layer])
            x = states[layer][0]
        attended = softmax(source @ linear("query", x)) @ source
        context = np.tanh(linear("combine", np.concatenate([attended, x])))
        expected.append(w["decoder.output.embedding"] @ context + w["decoder.bias"])

    method, size = model.method, model.tokenizer.vocab_size
    batch = pad([method.pack_tokens(*method.tokenize_texts([words]))], (1, 6))
    logits = jax.jit(lambda network: network(batch, inputs))(model.module)
    np.testing.assert_allclose(logits[:, :size], np.array(expected)[:, :size], atol=1e-5)


def test_a_pair_is_read_in_two_passes():
    model = translators.cove()
    method = stored_encoder(model.method.to_assets(), "float32")
    first, second = method.tokenize_texts(["ada saw bo", "who went"])
    pairs = [(first, second), (first, second[:0]), (first[:0], second)]
    batch = pad([method.pack_tokens(*pair) for pair in pairs], (3, 8))
    top = np.asarray(
        jax.jit(lambda n: method.encoder_states(n, batch, None).top)(model.module.encoder)
    )
    np.testing.assert_allclose(top[0, :5], np.concatenate([top[1, :3], top[2, :2]]), atol=1e-6)


def resolved(folder, init, *keys):
    (folder / "pairs.tsv").write_text("ada adamant\tx\n")
    keys = [f"data.train={folder / 'pairs.tsv'}", "precision=float32", *keys]
    config = CoveConfig.of(jaxpt.load_config("cove:tiny", keys))
    return Cove(*Cove.resolve(config, Pretrained((init,))))


@pytest.mark.parametrize("kind", ["plain", "fasttext"])
def test_training_reads_the_vector_that_each_word_has(tmp_path, kind):
    table = encoders.vectors()
    vectors = WordVectors(table.words, table.vectors) if kind == "plain" else encoders.fasttext()
    method = resolved(tmp_path, vectors)
    rows = np.vstack([np.zeros(16), method.warm_start(vectors)["encoder.words.vectors"]])
    expected = [vectors["ada"], np.zeros(16) if kind == "plain" else vectors["adamant"]]
    np.testing.assert_array_equal(rows[method.encode_sources(["ada adamant"])[0]], expected)


def test_the_word_vectors_are_trained_only_by_a_task(tmp_path):
    method = resolved(tmp_path, encoders.vectors(), "model.layers=1")
    assert "words.vectors" in AbstractModel(method.build_encoder).names(nnx.Param)
    untrained = set(AbstractModel(method.build).names()) - set(Loss(method).parameters)
    assert untrained == {"encoder.words.vectors"}


def test_word_vectors_go_with_a_given_tokenizer(tmp_path):
    bpe = encoders.gpt().tokenizer
    (tmp_path / "tokenizer.json").write_bytes(bpe.to_bytes())
    keys = ["data.train=pairs.tsv", "init=vectors.txt", f"tokenizer.source={tmp_path}"]
    config = checked(jaxpt.load_config("cove:tiny", keys))
    method = Cove(*Cove.resolve(config, Pretrained((encoders.vectors(),), tmp_path, dry_run=True)))
    assert method.tokenizer.vocab_size == bpe.vocab_size


def test_a_run_that_lost_its_vocabulary_is_not_taken_for_an_encoder(tmp_path):
    method = resolved(tmp_path, encoders.vectors())
    with pytest.raises(UserError, match="tokenizer is damaged"):
        AbstractModel(Cove(method.config, method.vectors.assets).build)


def write_state(path, dim, without=None):
    shapes = {"weight_ih": (12, dim), "weight_hh": (12, 3), "bias_ih": (12,), "bias_hh": (12,)}
    state = {f"{n}_l0{end}": np.ones(s) for n, s in shapes.items() for end in ("", "_reverse")}
    return write_torch_file(path, {n: a for n, a in state.items() if n != without}, "old")


def test_a_state_file_says_which_vectors_it_needs(tmp_path):
    vectors, path = encoders.write_vectors(tmp_path / "a+b.txt"), tmp_path / "c++.pth"
    assert jaxpt.load(f"{write_state(path, 16)}+{vectors}").method.state_dim == 16 + 6
    with pytest.raises(UserError, match=r"word vectors of 300 dimensions, and these have 16"):
        jaxpt.load(f"{write_state(path, 300)}+{vectors}")
    with pytest.raises(UserError, match=r"of 300 dimensions.*c\+\+\.pth\+VECTORS"):
        jaxpt.load(path)
    with pytest.raises(UserError, match=r"not the whole state.*bias_hh_l0"):
        jaxpt.load(f"{write_state(path, 16, without='bias_hh_l0')}+{vectors}")


def test_an_imported_encoder_is_saved_and_starts_a_translator(tmp_path):
    vectors = encoders.write_vectors(tmp_path / "v.txt")
    model = jaxpt.load(f"{write_state(tmp_path / 'wmtlstm.pth', 16)}+{vectors}")
    (before,) = model.embed(["ada saw"])
    model.module.encoder.lstm.forward[0].bias[...] -= 3
    (after,) = model.embed(["ada saw"])
    assert not np.allclose(before, after)

    model.save(tmp_path / "saved")
    opened = jaxpt.load(tmp_path / "saved")
    assert not isinstance(opened, Translator)
    np.testing.assert_array_equal(opened.embed(["ada saw"])[0], after)

    method = resolved(tmp_path, opened)
    shapes = {n: a.shape for n, a in AbstractModel(method.build).abstract().items()}
    taken = {name: array.shape for name, array in method.warm_start(opened).items()}
    assert taken == {name: shape for name, shape in shapes.items() if name.startswith("encoder.")}
    assert "decoder.bias" in shapes


@pytest.mark.full
def test_a_file_that_pytorch_writes_gives_pytorchs_states(tmp_path):
    torch = pytest.importorskip("torch")
    peer = torch.nn.LSTM(16, 5, num_layers=2, bidirectional=True)
    torch.save(peer.state_dict(), tmp_path / "wmtlstm.pth", _use_new_zipfile_serialization=False)
    model = jaxpt.load(f"{tmp_path / 'wmtlstm.pth'}+{encoders.write_vectors(tmp_path / 'v.txt')}")
    sentences = [["ada", "saw", "zed", "."], ["who"]]
    for words, (states,) in zip(sentences, model.embed(sentences), strict=True):
        known = encoders.vectors()
        vectors = np.float32([known[word] if word in known else np.zeros(16) for word in words])
        context = peer(torch.tensor(vectors))[0].detach()
        np.testing.assert_allclose(states, np.hstack([vectors, context]), atol=1e-5)
