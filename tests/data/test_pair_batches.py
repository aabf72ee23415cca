import numpy as np
import pytest

import jaxpt
from jaxpt.data.pair_batches import PairBatches, pair_store
from jaxpt.data.parallel import Languages, ParallelText
from jaxpt.utils.errors import UserError

PAIRS = 2000
LENGTHS = np.random.default_rng(0).integers(2, 40, PAIRS)[:, None] + [0, 1]


def numbers(sentences):
    return [[int(word) for word in sentence.split()] for sentence in sentences]


@pytest.fixture
def dataset(tmp_path):
    """Pair n repeats n in its source, and -n in its target."""
    lines = [f"{f'{n} ' * a}\t{f'-{n} ' * b}" for n, (a, b) in enumerate(LENGTHS, 1)]
    (tmp_path / "pairs.tsv").write_text("\n".join([*lines, "", "7\t ", f"7\t{'7 ' * 51}"]))
    store = pair_store(ParallelText(tmp_path / "pairs.tsv", Languages()), (numbers, numbers), {})

    def make(*overrides):
        keys = ["train.batch_size=32", "data.max_length=50", "data.valid_share=0.05", *overrides]
        return PairBatches(jaxpt.load_config("transformer:tiny", keys), store, None)

    return make


def epoch(dataset, number=0):
    steps = range(dataset.steps_for(number), dataset.steps_for(number + 1))
    return [dataset.batch(step, range(dataset.batch_size(step))) for step in steps]


def members(batches):
    return [n for batch in batches for n in batch["source"][:, 0].tolist() if n]


def test_an_epoch_has_every_pair_once_and_whole(dataset, capsys):
    data = dataset()
    assert "skipping 3 of 2,003 pairs, 2 with an empty side and 1 longer" in capsys.readouterr().err
    batches, held_out = epoch(data), members(data.validation())
    assert len(held_out) == 100
    assert sorted(members(batches) + held_out) == list(range(1, PAIRS + 1))
    for batch in batches:
        names, places = batch["source"][:, :1], np.arange(batch["source"].shape[1])
        lengths = np.where(names > 0, LENGTHS[names[:, 0] - 1], 0)
        np.testing.assert_array_equal(batch["source_length"], lengths[:, 0])
        np.testing.assert_array_equal(batch["target"], -names * (places < lengths[:, 1:]))


def test_batches_have_few_shapes_and_like_numbers_of_tokens(dataset):
    batches = epoch(dataset())
    sizes = [batch["target"].size for batch in batches]
    assert 3 <= len({batch["target"].shape for batch in batches}) <= 5
    assert max(sizes) < 1.15 * min(sizes)
    assert sum(batch["target_length"].sum() for batch in batches) > 0.75 * sum(sizes)
    assert len(members(batches)) / len(batches) == pytest.approx(32, rel=0.1)


def test_a_batch_depends_on_the_seed_and_the_step_alone(dataset):
    data = dataset()
    first, second = epoch(data), epoch(data, 1)
    assert members(first) != members(second)
    assert members(first) != members(epoch(dataset("seed=1")))
    for rows in (range(3, 9), range(len(first[5]["source"]) - 1, len(first[5]["source"]))):
        part = dataset().batch(5, rows)
        np.testing.assert_array_equal(part["target"], first[5]["target"][rows])


def test_data_without_a_usable_pair_is_refused(dataset):
    with pytest.raises(UserError, match="no usable pair: 2 with an empty side and 2,001 longer"):
        dataset("data.max_length=2")
