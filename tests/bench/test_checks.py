"""Each check fails when what it guards is broken, and suits an accelerator."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxpt.bench import checks
from jaxpt.bench.trainer import Trainer
from jaxpt.bench.workloads import settings_for
from jaxpt.layers import attention, lstm_kernels
from jaxpt.methods import glove
from jaxpt.methods.sparse import RowOptimizer
from jaxpt.training.state import StateLayout

BFLOAT16 = {"precision": "bfloat16"}
ATTENDING = ("transformer", "bert", "gpt", "gpt2", "gpt3", "modern")


@pytest.fixture
def check(tmp_path):
    def run(kind, method, **overrides):
        return checks.CHECKS[kind](method, settings_for(method, "checked", tmp_path, 1) | overrides)

    return run


def test_a_wrong_loss_fails(check, monkeypatch):
    right = glove.loss_and_gradients
    assert check("gradients", "glove")["passed"]
    monkeypatch.setattr(
        glove, "loss_and_gradients", lambda *args, **keys: right(*args, **keys | {"alpha": 0.749})
    )
    result = check("gradients", "glove")
    assert not result["passed"]
    assert result["loss_error"] > result["loss_tolerance"]


def test_an_optimizer_that_moves_nothing_fails(check, monkeypatch):
    monkeypatch.setattr(RowOptimizer, "apply", lambda _, tables, sums, *rest: (tables, sums))
    assert not check("learning", "glove")["passed"]


def test_a_gradient_that_is_not_a_number_fails():
    right = {"a": np.ones(2), "b": np.ones(2)}
    assert checks._compare("gpt", (1.0, right), (1.0, right), "float32")["passed"]
    assert not checks._compare("gpt", (1.0, right | {"b": [np.nan, 1]}), (1.0, right), "float32")[
        "passed"
    ]


@pytest.mark.full
def test_a_wrong_custom_gradient_fails(check, monkeypatch):
    right = lstm_kernels._summed_outer
    monkeypatch.setattr(lstm_kernels, "_summed_outer", lambda x, g: right(x[1:], g[1:]))
    result = check("gradients", "flair")
    assert not result["passed"]
    assert result["loss_error"] < result["loss_tolerance"]
    assert result["worst_weight"].endswith("recurrent_kernel")


@pytest.mark.full
def test_a_repeated_dropout_mask_fails(check, monkeypatch):
    right = attention.dropout

    def with_one_mask(x, rate, keys):
        return right(x, rate, jax.random.split(jax.random.key(0), len(x)))

    monkeypatch.setattr(attention, "dropout", with_one_mask)
    assert not check("attention-dropout", "gpt")["passed"]


@pytest.mark.full
def test_a_lost_optimizer_state_fails_even_with_a_gpus_tolerance(check, monkeypatch):
    right = StateLayout.restore

    def forgetful(*arguments):
        state = right(*arguments)
        return state._replace(optimizer=jax.tree.map(jnp.zeros_like, state.optimizer))

    monkeypatch.setattr(StateLayout, "restore", forgetful)
    result = check("resuming", "gpt")
    assert not result["passed"]
    assert result["error"] > 2 * checks._GPU_RESUMING_TOLERANCE


@pytest.mark.full
@pytest.mark.parametrize("method", ["cove", "flair", "elmo", *ATTENDING])
@pytest.mark.parametrize("only_products", [False, True], ids=["as_on_accelerators", "as_on_a_cpu"])
def test_bfloat16_passes_with_room_to_spare(check, method, only_products, monkeypatch):
    monkeypatch.setattr("jaxpt.training.step.on_one_cpu", lambda: only_products)
    result = check("gradients", method, **BFLOAT16)
    assert result["loss_error"] < result["loss_tolerance"] / 2
    assert result["gradient_error"] < result["gradient_tolerance"] / 2


@pytest.mark.full
def test_a_window_that_is_off_by_one_fails_even_in_bfloat16(check, monkeypatch):
    right = attention.Mask.ranges

    def wider(mask, *sizes):
        return right(mask._replace(window=mask.window and mask.window + 1), *sizes)

    monkeypatch.setattr(attention.Mask, "ranges", wider)
    result = check("gradients", "gpt3", **BFLOAT16)
    assert not result["passed"]


@pytest.mark.full
@pytest.mark.parametrize("method", ATTENDING)
def test_a_tpu_would_use_splash_attention_at_the_checked_size(method, tmp_path, monkeypatch):
    """cuDNN asks less of a shape than splash does, for heads of up to 128."""

    class Reached(Exception):
        pass

    def splash_attend(query, *arguments, **options):
        raise Reached(query.shape[-1])

    monkeypatch.setattr("jaxpt.layers.attention_kernels.platform", lambda: "tpu")
    monkeypatch.setattr("jaxpt.training.step.on_one_cpu", lambda: False)
    monkeypatch.setattr("jaxpt.layers.attention_kernels.splash_attend", splash_attend)
    settings = settings_for(method, "checked", tmp_path, 1) | BFLOAT16
    with pytest.raises(Reached, match="64"):
        Trainer(method, checks._as_plain_descent(method, settings)).loss(0)
