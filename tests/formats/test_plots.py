import numpy as np
from scipy.spatial.distance import pdist

from jaxpt.formats.plots import project


def test_directions_in_a_plane_keep_their_distances():
    angles = np.array([0, 0.3, 2, 4])
    circle = np.stack([np.cos(angles), np.sin(angles)], axis=1)
    plane, _ = np.linalg.qr(np.random.default_rng(0).normal(size=(9, 2)))
    points, shares = project(circle @ plane.T * [[1], [5], [2], [9]])
    np.testing.assert_allclose(pdist(points), pdist(circle), atol=1e-6)
    np.testing.assert_allclose(shares.sum(), 1)


def test_a_single_word_lies_at_the_origin():
    assert project(np.ones((1, 1)))[0].tolist() == [[0, 0]]
