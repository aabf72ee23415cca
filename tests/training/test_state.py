import numpy as np

from jaxpt.method import State
from jaxpt.training.state import is_finite


def test_one_bad_number_shows_and_large_ones_do_not():
    def sound(weight, moment=0.0, scalar=0.0):
        weights, moments = np.full((2, 3, 50), 3e38, np.float32)
        weights[1, 7], moments[2, 9] = weight, moment
        return bool(is_finite(State({"w": weights}, (moments, np.float32(scalar)))))

    assert sound(3e38, scalar=np.inf)
    assert not any([sound(np.nan), sound(-np.inf), sound(0, np.inf), sound(0, scalar=np.nan)])
