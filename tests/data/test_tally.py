import numpy as np

from jaxpt.data import word_store as tally
from jaxpt.data.word_store import sum_sorted, total


def test_sums_survive_several_levels_of_merging(tmp_path, monkeypatch):
    monkeypatch.setattr(tally, "_RUNS_PER_MERGE", 3)
    monkeypatch.setattr(tally, "_ENTRIES_PER_READ", 8)
    random = np.random.default_rng(0)
    runs = [np.sort(random.integers(200, size=size)) for size in [0, *random.integers(60, size=25)]]
    blocks = list(total((sum_sorted(keys, np.ones(len(keys))) for keys in runs), tmp_path))

    keys, counts = np.unique(np.concatenate(runs), return_counts=True)
    np.testing.assert_array_equal(np.concatenate([block.keys for block in blocks]), keys)
    np.testing.assert_array_equal(np.concatenate([block.sums for block in blocks]), counts)
    assert max(len(block.keys) for block in blocks) < 60
    assert not list(tmp_path.iterdir())
