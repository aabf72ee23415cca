"""Attention and its kernels, interpreted on the CPU, against a formula with an explicit mask."""

import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractDevice, AbstractMesh

from jaxpt.layers import attention_kernels
from jaxpt.layers.attention import attend
from jaxpt.layers.attention_kernels import flash_attend, splash_attend
from jaxpt.layers.attention_mask import Mask
from jaxpt.layers.basic import dropout
from jaxpt.sharding import make_mesh
from jaxpt.utils.console import notice_once
from tests import runs

LENGTH = 384  # three of splash's blocks, so that some are skipped
SEGMENTS = np.stack([np.repeat([0, 1, 3, 4], [5, 200, 60, 119]), np.zeros(LENGTH, int)])
CASES = {
    "causal": Mask(True),
    "padded": Mask(False, np.array([LENGTH, 100])),
    "banded": Mask(True, np.array([200, LENGTH]), window=70),
    "packed": Mask(False, segments=SEGMENTS),
    "everything": Mask(True, np.array([300, LENGTH]), SEGMENTS, 70),
    "symmetric window": Mask(False, window=70),
}
KEYS = jax.random.split(jax.random.key(3))
KERNELS = {
    "plain": lambda *arrays, mask: attend(*arrays, **mask._asdict(), dropout_rate=0.3, keys=KEYS),
    "flash": functools.partial(flash_attend, rate=0.3, keys=KEYS, interpret=True),
    "splash": functools.partial(splash_attend, interpret=True),
}


def formula(query, key, value, mask, rate):
    rows, columns = np.ogrid[: query.shape[1], : key.shape[1]]
    visible = np.ones((2, 1, 1), bool) & (abs(rows - columns) < (mask.window or LENGTH))
    visible &= (columns <= rows) | (not mask.causal)
    if mask.lengths is not None:
        visible &= columns < mask.lengths[:, None, None]
    if mask.segments is not None:
        visible &= mask.segments[:, :, None] == mask.segments[:, None]
    shared = np.arange(query.shape[2]) * key.shape[2] // query.shape[2]
    scores = jnp.einsum("bqhd,bkhd->bhqk", query, key[:, :, shared]) / query.shape[-1] ** 0.5
    weights = dropout(jax.nn.softmax(jnp.where(visible[:, None], scores, -1e9)), rate, KEYS)
    return jnp.einsum("bhqk,bkhd->bqhd", weights, value[:, :, shared])


def compare(kernel, mask, queries=LENGTH, keys=LENGTH, size=16):
    random = np.random.default_rng(0)
    query, direction = random.normal(size=(2, 2, queries, 4, size)).astype(np.float32)
    key, value = random.normal(size=(2, 2, keys, 2, size)).astype(np.float32)
    lengths = np.full(2, queries) if mask.lengths is None or queries != keys else mask.lengths
    is_real = (np.arange(queries) < lengths[:, None])[..., None, None]

    def value_and_gradients(attention):
        output, pull = jax.vjp(functools.partial(attention, mask=mask), query, key, value)
        return output * is_real, pull(direction * is_real), jnp.isfinite(output).all()

    found, expected = (
        jax.jit(functools.partial(value_and_gradients, attention))()
        for attention in (
            KERNELS[kernel],
            functools.partial(formula, rate=0 if kernel == "splash" else 0.3),
        )
    )
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=2e-5), found, expected)


@pytest.mark.parametrize(
    "kernel", ["plain", "flash", pytest.param("splash", marks=pytest.mark.full)]
)
@pytest.mark.parametrize(
    "case", [pytest.param(c, marks=[pytest.mark.full] * (c != "everything")) for c in CASES]
)
def test_outputs_and_gradients_are_the_formulas(kernel, case):
    compare(kernel, CASES[case])


@pytest.mark.full
def test_flash_takes_any_lengths_and_head_size():
    compare("flash", Mask(False, np.array([77, 1])), queries=21, keys=77, size=24)


@pytest.mark.full
@pytest.mark.parametrize(
    ("kernel", "device", "call"),
    [
        (
            functools.partial(flash_attend, rate=0.1, keys=KEYS),
            ("NVIDIA H100", None, "cuda"),
            "triton",
        ),
        (splash_attend, ("TPU v5 lite", 1, "tpu"), "tpu_custom_call"),
    ],
)
def test_the_three_passes_lower_for_the_device(kernel, device, call):
    arrays = [jnp.zeros((2, LENGTH, heads, 64), jnp.bfloat16) for heads in (4, 2, 2)]

    def total(*arrays):
        return kernel(*arrays, CASES["everything"]).sum()

    mesh = AbstractMesh((1,), ("data",), abstract_device=AbstractDevice(*device))
    with jax.sharding.use_abstract_mesh(mesh):
        traced = jax.jit(jax.grad(total, (0, 1, 2))).trace(*arrays)
        assert traced.lower(lowering_platforms=device[2:]).as_text().count(call) >= 3


@pytest.mark.parametrize(
    ("device", "dtype", "mask", "rate", "outcome"),
    [
        ("gpu", "bfloat16", "banded", 0, "cudnn"),
        ("gpu", "bfloat16", "padded", 0.1, "flash"),
        ("gpu", "bfloat16", "packed", 0, "flash"),
        ("gpu", "float32", "causal", 0, "the precision is float32"),
        ("tpu", "bfloat16", "packed", 0, "splash"),
        ("tpu", "bfloat16", "causal", 0.1, "model.attention_dropout"),
    ],
)
def test_the_choice_of_kernel(device, dtype, mask, rate, outcome, monkeypatch, capsys):
    monkeypatch.setattr(attention_kernels, "platform", lambda: device)
    monkeypatch.setattr(attention_kernels, "_compute_capability", lambda: 9.0)
    for name in ("cudnn", "flash", "splash"):
        monkeypatch.setattr(attention_kernels, f"{name}_attend", lambda *_, name=name: name)
    notice_once.cache_clear()
    arrays = [jax.ShapeDtypeStruct((2, LENGTH, heads, 64), dtype) for heads in (4, 2, 2)]
    if dtype == "float32":  # as when FLOPs are counted
        assert attention_kernels.fused_attend(*arrays, CASES[mask], rate, KEYS) is None
        assert not capsys.readouterr().err
    with jax.set_mesh(make_mesh()):
        chosen = attention_kernels.fused_attend(*arrays, CASES[mask], rate, KEYS)
    assert outcome in (chosen or capsys.readouterr().err)


@pytest.mark.full
def test_sharded_over_examples_and_heads():
    runs.on_eight_devices([sys.executable, "-m", "tests.layers.test_attention_kernels"])


if __name__ == "__main__":
    with jax.set_mesh(make_mesh(2, 1, 2, jax.devices()[:4])):
        compare("splash", CASES["everything"])
        compare("flash", CASES["everything"])
