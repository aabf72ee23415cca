import itertools

import numpy as np
import pytest

from jaxpt.encoder import Packed
from jaxpt.tasks.batches import Example, Examples, TaskDataset, by_example
from jaxpt.tasks.configs import TaskConfig
from jaxpt.utils.padding import padded_lengths

LENGTHS = np.random.default_rng(0).integers(1, 100, 1003)


def dataset(seed=0, keys=None):
    config = TaskConfig(seed=seed).replace({"train.batch_size": 8, "encoder.max_length": 100})
    config = config.replace(keys or {})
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


def packed_batch(data, step):
    return data.batch(step, range(data.batch_size(step)))


@pytest.mark.parametrize("size", [1, 8, 32, 1003, 2000])
def test_packed_epochs_have_every_example_once_in_one_shape_and_full_batches(size):
    data = dataset(keys={"data.pack": True, "train.batch_size": size})
    steps = data.steps_for(1)
    epochs = [[packed_batch(data, steps * e + step) for step in range(steps)] for e in range(2)]
    [(rows, _, _, width)] = {batch["inputs"]["ids"].shape for batch in epochs[0] + epochs[1]}
    for batches in epochs:
        found = [members(by_example(batch)) for batch in batches]
        assert sorted(itertools.chain(*found)) == list(range(1003))
        assert sum(len(batch) != size for batch in found) <= 1
        assert all(batch["inputs"]["length"].sum(1).max() <= width for batch in batches)
    if size >= 32:  # a full batch is nine tenths tokens
        assert LENGTHS.mean() * min(size, 1003) > 0.9 * rows * width


def test_a_packed_batch_follows_from_the_seed_and_the_step_and_micro_batches_add_spare_rows():
    keys = {"data.pack": True, "train.batch_size": 32}
    used = dataset(keys=keys)
    first, second = (
        {
            frozenset(members(by_example(packed_batch(used, step))))
            for step in range(32 * e, 32 * e + 32)
        }
        for e in range(2)
    )
    assert not first & second
    whole = packed_batch(dataset(keys=keys), 5)
    np.testing.assert_equal(packed_batch(used, 5), whole)
    assert packed_batch(dataset(1, keys), 5)["number"].tolist() != whole["number"].tolist()

    rows, cut = used.batch_size(5), dataset(keys=keys | {"train.micro_batch_size": 4})
    assert rows < cut.batch_size(5) == rows + -rows % 4
    np.testing.assert_equal(cut.batch(5, range(rows)), whole)
    spare = cut.batch(5, range(rows, cut.batch_size(5)))
    assert not spare["real"].any()
    estimate = cut.tokens(spare) * cut.batch_size(5) / len(spare["real"])  # as a host makes it
    assert estimate == pytest.approx(whole["inputs"]["length"].sum(), rel=0.01)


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
