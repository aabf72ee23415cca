"""The TPU's attention kernel, interpreted on the CPU, against the plain formula."""

import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxpt.layers.attention import attend
from jaxpt.layers.attention_kernels import splash_attend
from jaxpt.sharding import make_mesh
from tests import runs

LENGTH = 384  # three blocks, so that some are skipped
CASES = {
    "causal": {"causal": True},
    "padded": {"causal": False, "lengths": np.array([LENGTH, 100])},
    "banded": {"causal": True, "window": 70, "lengths": np.array([200, LENGTH])},
}


def compare(case):
    random = np.random.default_rng(0)
    *arrays, direction = random.normal(size=(4, 2, LENGTH, 2, 16)).astype(np.float32)
    lengths = CASES[case].get("lengths", np.full(2, LENGTH))
    is_real = (np.arange(LENGTH) < lengths[:, None])[..., None, None]

    def value_and_gradients(attention):
        output, pull = jax.vjp(functools.partial(attention, **CASES[case]), *arrays)
        return output * is_real, pull(direction * is_real), jnp.isfinite(output).all()

    splash, plain = (
        jax.jit(functools.partial(value_and_gradients, attention))()
        for attention in (functools.partial(splash_attend, interpret=True), attend)
    )
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=2e-5), splash, plain)


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=[pytest.mark.full] * (case != "banded")) for case in CASES]
)
def test_outputs_and_gradients_are_the_formulas(case):
    compare(case)


@pytest.mark.full
def test_sharded_over_examples_and_heads():
    runs.on_eight_devices([sys.executable, "-m", "tests.layers.test_attention_kernels"])


if __name__ == "__main__":
    with jax.set_mesh(make_mesh(2, 1, 2, jax.devices()[:4])):
        compare("banded")
