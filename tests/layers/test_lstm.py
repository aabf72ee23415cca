import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jaxpt.bench import formulas
from jaxpt.formats.torch_models import bilstm_from_torch, lstm_from_torch
from jaxpt.layers.lstm import LSTM, BiLSTM, LSTMState
from jaxpt.sharding import AbstractModel

LENGTHS = np.array([5, 2, 0])
CLIPPED = {"projection": 3, "cell_clip": 0.5, "projection_clip": 0.3}


def case(**options):
    """A abstract_model, and its weights, an input and a first state, all random."""
    abstract_model = AbstractModel(lambda rngs: LSTM(2, 4, rngs, **options))
    random = np.random.default_rng(0)

    def draw(*shape):
        return random.standard_normal(shape, np.float32)

    weights = {name: draw(*value.shape) for name, value in abstract_model.abstract().items()}
    state = LSTMState(draw(3, options.get("projection", 4)), draw(3, 4))
    return abstract_model, weights, draw(3, 5, 2), state


def with_gradients(function, *arguments):
    def loss(*arguments):
        results = function(*arguments)
        leaves = jax.tree.leaves(results)
        return sum(jnp.sin(leaf.astype(jnp.float32) + 1).sum() for leaf in leaves), results

    return jax.jit(jax.grad(loss, (0, 1, 2), has_aux=True))(*arguments)


@pytest.mark.parametrize(
    ("options", "lengths", "reverse", "dtype", "tolerance"),
    [
        (CLIPPED, LENGTHS, True, jnp.float32, 1e-5),
        ({}, None, False, jnp.float32, 1e-5),
        pytest.param({"projection": 3}, LENGTHS, False, jnp.bfloat16, 0.2, marks=pytest.mark.full),
    ],
)
def test_outputs_and_gradients_are_those_of_the_formula(
    options, lengths, reverse, dtype, tolerance, monkeypatch
):
    # The recurrent kernel then counts as large, and the projection as small.
    monkeypatch.setattr("jaxpt.layers.lstm_kernels._BEYOND_THE_CACHE", 13 if options else 1000)
    abstract_model, *arguments = case(**options)

    def fast(weights, x, state):
        return abstract_model.merge(weights)(x.astype(dtype), lengths, state, reverse=reverse)

    def slow(*arguments):
        clips = {name: value for name, value in options.items() if name.endswith("clip")}
        return formulas.lstm(*arguments, lengths, reverse, **clips)

    found, wanted = with_gradients(fast, *arguments), with_gradients(slow, *arguments)
    assert found[1][0].dtype == dtype
    for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(wanted), strict=True):
        np.testing.assert_allclose(np.float32(ours), theirs, atol=tolerance, rtol=tolerance)


@pytest.mark.full
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="a CPU's kind of mixed precision")
def test_bfloat16_products_stay_close_to_the_formula(monkeypatch):
    monkeypatch.setattr("jaxpt.layers.lstm_kernels._BEYOND_THE_CACHE", 13)
    monkeypatch.setattr("jaxpt.layers.cpu_kernels._MANY_ROWS", 1)
    abstract_model, *arguments = case(projection=3)

    def fast(weights, x, state):
        return abstract_model.merge(weights)(x, LENGTHS, state)

    with jax.default_matmul_precision("bfloat16"):
        found = with_gradients(fast, *arguments)
    wanted = with_gradients(lambda *arrays: formulas.lstm(*arrays, LENGTHS, False), *arguments)
    pairs = zip(jax.tree.leaves(found), jax.tree.leaves(wanted), strict=True)
    errors = [np.linalg.norm(ours - theirs) / np.linalg.norm(theirs) for ours, theirs in pairs]
    assert 1e-4 < max(errors) < 0.05


def test_single_steps_follow_the_sequence():
    abstract_model, weights, x, state = case(**CLIPPED)
    lstm = abstract_model.merge(weights)
    wanted, _ = jax.jit(lambda: lstm(x, state=state))()
    step = jax.jit(lambda x, state: lstm.step(x, state))
    for t in range(5):
        output, state = step(x[:, t], state)
        np.testing.assert_allclose(output, wanted[:, t], atol=1e-6)


@pytest.mark.full
def test_the_forget_gate_starts_open():
    bias = LSTM(2, 2, nnx.Rngs(0), forget_bias=1.0).bias[...]
    np.testing.assert_array_equal(bias, [0, 0, 1, 1, 0, 0, 0, 0])


@pytest.mark.full
def test_stacked_directions_and_projection_agree_with_pytorch():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    x, lengths = torch.randn(3, 5, 2), [5, 2, 1]
    rnn = torch.nn.utils.rnn

    def tensors(module):
        return {name: value.numpy() for name, value in module.state_dict().items()}

    theirs = torch.nn.LSTM(2, 4, num_layers=2, bidirectional=True, batch_first=True)
    packed, (hidden, cell) = theirs(rnn.pack_padded_sequence(x, lengths, batch_first=True))
    wanted = rnn.pad_packed_sequence(packed, batch_first=True)[0]
    abstract_model = AbstractModel(lambda rngs: BiLSTM(2, 4, rngs, layers=2))
    ours = abstract_model.merge(bilstm_from_torch(tensors(theirs), layers=2))
    outputs, states = jax.jit(lambda: ours(x.numpy(), jnp.array(lengths)))()
    np.testing.assert_allclose(outputs[-1], wanted.detach(), atol=1e-6)
    for found, last in zip(states[-1], (hidden, cell), strict=True):
        np.testing.assert_allclose(found, torch.cat([*last[-2:]], 1).detach(), atol=1e-6)

    theirs = torch.nn.LSTM(2, 4, proj_size=3, batch_first=True)
    abstract_model = AbstractModel(lambda rngs: LSTM(2, 4, rngs, projection=3))
    ours = abstract_model.merge(lstm_from_torch(tensors(theirs)))
    found, _ = jax.jit(lambda: ours(x.numpy()))()
    np.testing.assert_allclose(found, theirs(x)[0].detach(), atol=1e-6)
