import itertools

import hypothesis
import numpy as np
from hypothesis import strategies as st

from jaxpt.utils.bin_packing import Packer, filled_rows


@hypothesis.given(st.lists(st.integers(0, 20), min_size=1, max_size=8), st.integers(1, 8))
def test_rows_hold_everything_once_and_the_first_is_as_full_as_can_be(lengths, slots):
    rows = list(filled_rows(lengths, 20, slots))
    assert sorted(itertools.chain(*rows)) == list(range(len(lengths)))
    assert all(len(row) <= slots and sum(lengths[i] for i in row) <= 20 for row in rows)
    longest, *others = sorted(lengths, reverse=True)
    subsets = (s for n in range(len(lengths)) for s in itertools.combinations(others, n))
    fullest = max(longest + sum(s) for s in subsets if longest + sum(s) <= 20)
    assert sum(lengths[index] for index in next(filled_rows(lengths, 20, 8))) == fullest


def test_calls_share_a_shape_unless_it_is_too_narrow_or_far_too_large():
    packer, lengths = Packer(), np.random.default_rng(0).integers(3, 60, 1000).tolist()

    def shapes(lengths):
        return [shape for _, shape in packer.batches(lengths, 512, 2048)]

    first = shapes(lengths)
    assert sum(lengths) > 0.9 * 2048 * len(first)
    assert set(first) == set(shapes([length + 9 for length in lengths[:300]])) == {first[0]}
    assert {shape.width for shape in shapes([*lengths, 200])} == {256}
    assert shapes([9]) == [(1, 1, 16)]
    assert shapes([]) == []
