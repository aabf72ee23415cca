import jax
import numpy as np
import pytest

from jaxpt import UserError
from jaxpt.inference.decoding import make_sampler

PROBABILITIES = np.array([0.1, 0.4, 0.2, 0.3])


@pytest.mark.parametrize(
    ("options", "shares"),
    [
        ((None, None, None), [0, 1, 0, 0]),
        ((1.0, None, None), PROBABILITIES),
        ((0.5, None, None), PROBABILITIES**2),
        ((None, 2, None), [0, 0.4, 0, 0.3]),
        ((None, None, 0.75), [0, 0.4, 0.2, 0.3]),
    ],
)
def test_tokens_are_drawn_in_the_right_shares(options, shares):
    logits = np.tile(np.log(PROBABILITIES), (20_000, 1))
    drawn = jax.jit(make_sampler(*options))(logits, jax.random.split(jax.random.key(0), 20_000))
    found = np.bincount(drawn, minlength=4) / 20_000
    np.testing.assert_allclose(found, np.divide(shares, np.sum(shares)), atol=0.012)


@pytest.mark.parametrize("options", [(-1.0, None, None), (None, 0, None), (None, None, 1.5)])
def test_impossible_options_are_refused(options):
    with pytest.raises(UserError):
        make_sampler(*options)
