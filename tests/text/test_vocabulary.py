import numpy as np

from jaxpt.text.words import Vocabulary


def test_commonest_first_and_ties_in_code_point_order():
    vocabulary = Vocabulary.by_count(["d", "é", "b", "a", "c"], np.array([2, 2, 2, 1, 7]), 4)
    stored = Vocabulary.from_bytes(vocabulary.to_bytes())
    assert stored.index == {"c": 0, "b": 1, "d": 2, "é": 3}
    assert stored.counts.tolist() == [7, 2, 2, 2]
