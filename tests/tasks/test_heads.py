import jax
import numpy as np
import pytest
from ml_collections import ConfigDict
from scipy.special import expit, softmax

from jaxpt.sharding import AbstractModel
from jaxpt.tasks.heads import BiattentiveHead, Features


def by_the_formulas(weights, texts):
    """The biattentive head in NumPy, on one unpadded example."""

    def linear(name, x):
        return np.tensordot(x, weights[f"{name}.kernel"], 1) + weights[f"{name}.bias"]

    def lstm(name, xs):
        w, u, b = (weights[f"{name}.0.{n}"] for n in ("input_kernel", "recurrent_kernel", "bias"))
        cell, outputs = 0, [np.zeros(len(u))]
        for x in xs:
            i, f, g, o = np.split(x @ w + outputs[-1] @ u + b, 4)
            cell = expit(f) * cell + expit(i) * np.tanh(g)
            outputs.append(expit(o) * np.tanh(cell))
        return np.array(outputs[1:])

    def bilstm(name, xs):
        return np.hstack([lstm(f"{name}.forward", xs), lstm(f"{name}.backward", xs[::-1])[::-1]])

    def pool(name, x, context):
        z = bilstm(f"{name}.integrate", np.hstack([x, x - context, x * context]))
        beta = softmax(linear(f"{name}.focus", z)[:, 0])
        return [z.max(0), z.mean(0), z.min(0), z.T @ beta]

    x, y = (bilstm("encode", np.maximum(linear("read", w), 0)) for w in (texts[0], texts[-1]))
    affinity = x @ y.T
    c_x, c_y = softmax(affinity, axis=0).T @ x, softmax(affinity.T, axis=0).T @ y
    z = np.hstack(pool("sides.0", x, c_y) + (pool("sides.1", y, c_x) if len(texts) == 2 else []))
    for name in ("maxouts.0", "maxouts.1", "maxouts.2"):
        z = (z - z.mean()) / np.sqrt(z.var() + 1e-5)
        z = z * weights[f"{name}.norm.scale"] + weights[f"{name}.norm.bias"]
        z = linear(f"{name}.pieces", z).max(-1)
    return z


@pytest.mark.parametrize("texts", [1, 2])
def test_a_padded_batch_follows_the_papers_formulas(texts):
    settings, random = ConfigDict({"dim": 6, "dropout": 0.5}), np.random.default_rng(0)
    abstract_model = AbstractModel(lambda rngs: BiattentiveHead(5, texts, 3, settings, rngs))
    weights = {
        n: np.float32(random.normal(size=a.shape)) for n, a in abstract_model.abstract().items()
    }
    states, lengths = np.float32(random.normal(size=(4, 7, 5))), np.int32([7, 4, 2, 0])
    starts = np.int32([[0, 2], [0, 3], [0, 1], [0, 0]])[:, :texts]

    head = jax.jit(lambda weights, features: abstract_model.merge(weights)(features, None))
    outputs = np.asarray(head(weights, Features(states, None, lengths, starts, {})))
    assert np.isfinite(outputs).all()
    for row in range(3):
        expected = by_the_formulas(weights, np.split(states[row, : lengths[row]], starts[row, 1:]))
        np.testing.assert_allclose(outputs[row], expected, atol=1e-3)
