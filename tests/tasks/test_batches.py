import itertools

import numpy as np

from jaxpt.encoder import Packed
from jaxpt.tasks.batches import Example, Examples, TaskDataset
from jaxpt.tasks.configs import TaskConfig
from jaxpt.utils.padding import padded_lengths

LENGTHS = np.random.default_rng(0).integers(1, 100, 1003)


def dataset(seed=0):
    config = TaskConfig(seed=seed).replace({"train.batch_size": 8, "encoder.max_length": 100})
    packed = [Packed({"ids": np.ones(size, np.int32)}, size, (0,)) for size in LENGTHS]
    examples = (Example((one,), {"number": n}) for n, one in enumerate(packed))
    return TaskDataset(config, Examples.of(examples))


def members(batch):
    return batch["number"][batch["real"][:, 0]].tolist()


def test_an_epoch_has_every_example_once_and_whole():
    data = dataset()
    assert data.steps_for(2) == 2 * 126
    epochs = [[data.batch(126 * e + step, range(8)) for step in range(126)] for e in range(2)]
    for batches in epochs:
        assert sorted(n for batch in batches for n in members(batch)) == list(range(1003))
        assert sum(batch["inputs"]["ids"].sum() for batch in batches) == LENGTHS.sum()
        assert len({batch["inputs"]["ids"].shape for batch in batches}) == 3  # 4 gain little
    first, second = ({frozenset(members(batch)) for batch in batches} for batches in epochs)
    assert not first & second


def test_a_batch_follows_from_the_seed_and_the_step():
    used = dataset()
    used.batch(300, range(8))
    whole = members(dataset().batch(130, range(8)))
    assert members(used.batch(130, range(8))) == whole
    assert members(used.batch(130, range(4, 8))) == whole[4:]
    assert members(dataset(seed=1).batch(130, range(8))) != whole


def test_examples_on_disk_give_the_same_batches(monkeypatch):
    held = dataset()
    monkeypatch.setattr("jaxpt.utils.spool._MAX_IN_MEMORY", 10)
    stored = dataset()
    assert not isinstance(stored.members.items, list)
    for step in (0, 50, 200):
        np.testing.assert_equal(stored.batch(step, range(8)), held.batch(step, range(8)))


def test_no_other_lengths_need_less_padding():
    def positions(sizes):
        return np.array(sizes)[np.searchsorted(sizes, LENGTHS)].sum()

    best = min(positions([*two, 100]) for two in itertools.combinations(range(8, 100, 8), 2))
    assert padded_lengths(LENGTHS, rows=1, most=3, longest=100).sum() == best


def test_little_data_gets_one_shape():
    assert set(padded_lengths(LENGTHS[:50], rows=4, most=4, longest=100)) == {100}
