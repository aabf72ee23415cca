import collections

import numpy as np
import pytest
from scipy import stats

from jaxpt.data.draws import GENERATORS, SplitMix64


def test_splitmix64_is_the_published_recurrence():
    draws = SplitMix64([1, 2], range(3, 4))
    state, expected = int(draws._counters[0]), []
    for _ in range(5):
        bits = state = (state + 0x9E3779B97F4A7C15) % 2**64
        bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % 2**64
        expected.append(((bits ^ bits >> 31) >> 11) / 2**53)
    assert [*draws.uniform(2, 4)[0, :2], *draws.uniform(3, 3)[0]] == expected


@pytest.mark.parametrize("generator", GENERATORS.values())
def test_draws_are_uniform_and_independent(generator):
    draws, mask = generator([0], range(3000)), np.tile([True, False, True, True, False], (3000, 1))
    orders = draws.shuffled(mask)[:, :3]
    assert (np.sort(orders) == [0, 2, 3]).all()
    numbers = draws.below(3)
    counts = collections.Counter(zip(map(tuple, orders), numbers, np.roll(numbers, 1), strict=True))
    assert len(counts) == 6 * 3 * 3
    assert stats.chisquare(list(counts.values())).pvalue > 0.001
