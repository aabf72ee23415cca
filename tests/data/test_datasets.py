import numpy as np
import pytest

import jaxpt
from jaxpt.data.datasets import Windows, permute, shuffled_examples
from jaxpt.data.store import StoreWriter, TokenStore


def counting(folder, size):
    """A store whose tokens are their own positions."""
    StoreWriter(folder, "uint16").append(np.arange(size), np.array([size]), np.array([size]))
    return TokenStore(folder)


def targets(batches):
    return np.concatenate([batch["targets"][batch["mask"]] for batch in batches])


@pytest.mark.parametrize("size", [1, 2, 5, 16, 17, 1000])
def test_permute_is_a_permutation(size):
    assert sorted(permute(np.arange(size), size, 7)) == list(range(size))
    one_by_one = [permute(np.array([index]), size, 7)[0] for index in range(size)]
    assert one_by_one == permute(np.arange(size), size, 7).tolist()


def test_epochs_are_unrelated_orders():
    first, second = shuffled_examples(np.arange(4000), 2000, seed=0).reshape(2, -1)
    for other in (second, np.arange(2000), np.roll(first, 1)):
        assert abs(np.corrcoef(first, other)[0, 1]) < 0.08


def test_every_token_is_a_target_once_in_training_or_validation(tmp_path):
    settings = ["data.length=10", "train.batch_size=6", "data.valid_share=0.1"]
    settings.append("data.hold_out=by_seed")
    windows = Windows(jaxpt.load_config("gpt2:tiny", settings), counting(tmp_path, 996), None)
    assert windows.steps_for(2) == 30
    held_out = targets(windows.validation())
    assert 95 <= len(held_out) <= 100
    for epoch in (0, 1):
        batches = [windows.batch(15 * epoch + step, range(6)) for step in range(15)]
        assert sorted([*targets(batches), *held_out]) == list(range(1, 996))
    batch = windows.batch(3, range(6))
    np.testing.assert_array_equal(batch["inputs"][batch["mask"]] + 1, targets([batch]))
    np.testing.assert_array_equal(windows.batch(3, range(3, 6))["inputs"], batch["inputs"][3:])
