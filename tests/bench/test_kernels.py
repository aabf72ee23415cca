"""Each kernel's check passes, also with an accelerator's rounding, and fails on a small fault."""

import jax.numpy as jnp
import pytest

from jaxpt.bench import kernels

pytestmark = pytest.mark.full


@pytest.fixture(autouse=True)
def _rounded(monkeypatch):
    monkeypatch.setattr(kernels, "_dtype", lambda: jnp.bfloat16)


@pytest.mark.parametrize("name", kernels.KERNELS)
def test_bfloat16_passes_with_room_to_spare(name):
    result = kernels.KERNELS[name]()
    assert result["error"] < result["tolerance"] / 2


def test_attention_that_ignores_segments_fails(monkeypatch):
    right = kernels.attend
    monkeypatch.setattr(kernels, "attend", lambda *x, segments=None, **keys: right(*x, **keys))
    result = kernels.attention()
    assert (result["passed"], result["worst_case"]) == (False, "segments")


def test_a_loss_that_scores_the_tables_padding_fails(monkeypatch):
    right = kernels.loss_and_hits
    monkeypatch.setattr(
        kernels, "loss_and_hits", lambda layer, *x: right(layer._replace(vocab_size=None), *x)
    )
    assert not kernels.cross_entropy()["passed"]
