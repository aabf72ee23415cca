"""Checks of the fused kernels by themselves, at shapes and with masks that no workload reaches."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxpt.bench import formulas
from jaxpt.layers.attention import attend
from jaxpt.layers.basic import dropout
from jaxpt.layers.cross_entropy import OutputLayer, loss_and_hits

Result = dict[str, Any]

_FLOAT32_TOLERANCE, _BFLOAT16_TOLERANCE = 1e-4, 0.02  # of an output's or gradient's relative error
_LENGTH, _HEADS, _KEY_HEADS, _HEAD_SIZE = 384, 4, 2, 64


def attention() -> Result:
    """With grouped queries, under each kind of mask, and with dropout."""
    keys, distance = jax.random.split(jax.random.key(0)), np.subtract(*np.ogrid[:_LENGTH, :_LENGTH])
    lengths = np.array([_LENGTH, 100])
    segments = np.stack([np.repeat(range(4), [5, 200, 60, 119]), np.zeros(_LENGTH, int)])
    is_real = np.arange(_LENGTH) < lengths[:, None, None]
    is_own = segments[:, :, None] == segments[:, None]
    cases: dict[str, tuple[np.ndarray, dict[str, Any]]] = {
        "padding": (is_real, {"causal": False, "lengths": lengths}),
        "window": ((distance >= 0) & (distance < 4), {"causal": True, "window": 4}),
        "segments": (is_own & (distance >= 0), {"causal": True, "segments": segments}),
        "dropout": (is_real, {"causal": False, "lengths": lengths, "dropout_rate": 0.3}),
    }

    def plain(visible: np.ndarray, rate: float, *arrays: jax.Array) -> jax.Array:
        query, key, value = (x.repeat(_HEADS // x.shape[2], 2) for x in arrays)
        scores = jnp.einsum("bshk,bthk->bhst", query, key) / _HEAD_SIZE**0.5
        weights = jax.nn.softmax(jnp.where(visible[..., None, :, :], scores, -1e9))
        return jnp.einsum("bhst,bthk->bshk", dropout(weights, rate, keys), value)

    shapes = [(2, _LENGTH, heads, _HEAD_SIZE) for heads in (_HEADS, _KEY_HEADS, _KEY_HEADS)]
    errors = {
        name: _error(
            functools.partial(attend, **options, keys=keys),
            functools.partial(plain, visible, options.get("dropout_rate", 0.0)),
            shapes,
        )
        for name, (visible, options) in cases.items()
    }
    return _verdict(errors)


def cross_entropy() -> Result:
    """Over several blocks, with a padded vocabulary, a bias, a mask and a soft cap."""
    positions, size = (2503, 1000) if jax.default_backend() == "cpu" else (5003, 32_700)
    random, rows = np.random.default_rng(0), size + -size % 128
    targets = jnp.asarray(random.integers(size, size=(2, positions)))
    mask = jnp.asarray(random.random((2, positions)) < 0.8)

    def fused(cap: float | None, states: jax.Array, table: jax.Array, bias: jax.Array) -> jax.Array:
        layer = OutputLayer(table / 4, bias.astype(jnp.float32), size, cap)
        return loss_and_hits(layer, states, targets, mask)[0] / mask.sum()

    def plain(cap: float | None, states: jax.Array, table: jax.Array, bias: jax.Array) -> jax.Array:
        logits = (states @ table.T / 4 + bias)[..., :size]
        return formulas.cross_entropy(
            cap * jnp.tanh(logits / cap) if cap else logits, targets, mask
        )

    shapes = [(2, positions, 32), (rows, 32), (rows,)]
    errors = {
        name: _error(functools.partial(fused, cap), functools.partial(plain, cap), shapes)
        for name, cap in (("plain", None), ("soft cap", 3.0))
    }
    return _verdict(errors)


KERNELS: dict[str, Callable[[], Result]] = {"attention": attention, "cross-entropy": cross_entropy}


def _dtype() -> Any:
    return jnp.float32 if jax.default_backend() == "cpu" else jnp.bfloat16


def _error(fused: Callable[..., Any], plain: Callable[..., Any], shapes: Sequence[Any]) -> float:
    """The largest relative error of the output and of each argument's gradient."""
    random = np.random.default_rng(1)
    arrays = [random.standard_normal(shape, np.float32).astype(_dtype()) for shape in shapes]

    def outputs(function: Callable[..., Any], *arrays: Any) -> list[jax.Array]:
        output, pull = jax.vjp(function, *arrays)
        direction = jnp.cos(jnp.arange(output.size, dtype=jnp.float32)).reshape(output.shape)
        return [x.astype(jnp.float32) for x in (output, *pull(direction.astype(output.dtype)))]

    found = jax.jit(functools.partial(outputs, fused))(*arrays)
    with jax.default_matmul_precision("highest"):
        expected = jax.jit(functools.partial(outputs, plain))(*map(np.float32, arrays))
    pairs = zip(jax.device_get(found), jax.device_get(expected), strict=True)
    return float(np.max([np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in pairs]))


def _verdict(errors: dict[str, float]) -> Result:
    tolerance = _FLOAT32_TOLERANCE if _dtype() == jnp.float32 else _BFLOAT16_TOLERANCE
    worst = list(errors)[np.argmax(list(errors.values()))]  # unlike `max`, it finds a NaN
    passed = errors[worst] <= tolerance
    return {"passed": passed, "error": errors[worst], "tolerance": tolerance, "worst_case": worst}
