import types

import jax
import numpy as np
import pytest
from flax import nnx

from jaxpt.method import Context, Term
from jaxpt.sharding import AbstractModel
from jaxpt.training.step import Loss


class Gain(nnx.Module):
    def __init__(self, rngs):
        self.gain = nnx.Param(jax.numpy.ones(()))


def terms_of(model, batch, context):
    """The mask multiplies. One that selects, as BERT's does, would hide a division by zero."""
    values, mask = model.gain[...] * batch["x"], batch["mask"]
    return {"masked": Term((values * mask).sum(), mask.sum()), "all": Term(values.sum(), len(mask))}


@pytest.mark.parametrize("micro_batches", [1, 2])
def test_a_term_that_counts_nothing_adds_nothing_to_the_gradient(micro_batches):
    loss = Loss(types.SimpleNamespace(abstract_model=AbstractModel(Gain), loss=terms_of))

    @jax.jit
    def gradient(mask):
        batch = {"x": jax.numpy.float32([1, 2, 3, 6]), "mask": mask}
        context = Context(jax.random.split(jax.random.key(0), 4), {})
        return loss({"gain": np.float32(1)}, batch, context, micro_batches)[2]["gain"]

    assert gradient(np.float32([0, 0, 0, 0])) == pytest.approx(3)
    assert gradient(np.float32([0, 0, 0, 1])) == pytest.approx(3 + 6)
