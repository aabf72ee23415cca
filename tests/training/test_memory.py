import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxpt
from jaxpt.training import memory
from jaxpt.training.estimate import least_bytes

ROW = 4096 * 4  # bytes
AUTOTUNER = "INTERNAL: Autotuning failed with error: NOT_FOUND: No valid config found!"


def test_micro_batches_shrink_until_the_step_fits(capsys):
    def trace(pieces):
        def step(x):
            return jax.lax.map(lambda rows: jnp.sort(rows * x.sum(), axis=None)[7], x)

        return jax.jit(step).trace(np.zeros((pieces, 64 // pieces, 4096), np.float32))

    compiled, _ = memory.compile_to_fit(trace, 64, 2, None, budget=64 * ROW * 1.3)
    assert compiled.memory_analysis().temp_size_in_bytes <= 0.3 * 64 * ROW
    assert "run as micro-batches" in capsys.readouterr().err

    with pytest.raises(jaxpt.UserError, match=r"does not fit.*mesh\.fsdp"):
        memory.compile_to_fit(trace, 64, 2, None, budget=1000)


@pytest.mark.parametrize("remat", [False, True])
def test_the_estimate_is_below_the_compilers_figure_and_near_it(remat):
    def layer(x, w):
        return x + jax.nn.gelu(x @ w) @ w.T, None

    def loss(weights, x):
        x, _ = jax.lax.scan(jax.checkpoint(layer) if remat else layer, x, weights)
        return jax.nn.logsumexp(x @ weights[0]).mean()

    traced = jax.jit(jax.grad(loss)).trace(np.ones((6, 32, 128), "f"), np.ones((4096, 32), "f"))
    compiled = traced.lower().compile().memory_analysis()
    arguments, working = least_bytes(traced.jaxpr.jaxpr)
    assert arguments == compiled.argument_size_in_bytes
    assert 0.4 < working / compiled.temp_size_in_bytes <= 1


def search(budget, *, estimated=1.0, constant=0, refusal=None, refused_above=0):
    """The sizes that are compiled, and the choice, for 64 examples that take a `ROW` each."""
    tried = []

    def trace(pieces):
        def compile():
            tried.append(size := 64 // pieces)
            if refusal and size > refused_above:
                raise jax.errors.JaxRuntimeError(refusal)
            figures = types.SimpleNamespace(
                argument_size_in_bytes=constant * ROW,
                output_size_in_bytes=0,
                alias_size_in_bytes=0,
                temp_size_in_bytes=(constant + size) * ROW,
            )
            return types.SimpleNamespace(memory_analysis=lambda: figures)

        width = int(4096 * estimated)
        jaxpr = jax.make_jaxpr(lambda: jnp.ones((64 // pieces, 1)) @ jnp.ones((1, width)))()
        lowered = types.SimpleNamespace(compile=compile)
        return types.SimpleNamespace(jaxpr=jaxpr, lower=lambda: lowered)

    return tried, memory.compile_to_fit(trace, 64, 1, None, budget * ROW)[1]


def test_a_good_estimate_compiles_once():
    assert search(100) == ([64], 64)
    assert search(20) == ([16], 16)


@pytest.mark.parametrize("estimated", [0.01, 0.5, 3, 100])
@pytest.mark.parametrize(("constant", "room", "size"), [(0, 64, 64), (90, 64, 64), (90, 9, 8)])
def test_a_wrong_estimate_does_not_change_the_choice(estimated, constant, room, size):
    assert search(2 * constant + room, estimated=estimated, constant=constant)[1] == size


@pytest.mark.parametrize("refusal", [AUTOTUNER, "RESOURCE_EXHAUSTED: Out of memory"])
def test_a_compiler_without_room_gets_a_smaller_micro_batch(refusal):
    assert search(100, refusal=refusal, refused_above=16) == ([64, 32, 16], 16)


@pytest.mark.parametrize("refusal", [AUTOTUNER, "INTERNAL: ptxas exited"])
def test_a_failure_that_no_size_cures_is_reported_in_its_own_words(refusal):
    with pytest.raises(jax.errors.JaxRuntimeError, match=refusal):
        search(100, refusal=refusal)
