"""Runs in one folder share equal frozen weights."""

import os
import shutil

import jax
import jax.numpy as jnp
import numpy as np

from jaxpt.storage.frozen import write_frozen
from jaxpt.storage.run_folder import RunFolder


def weights(seed):
    table = jax.random.normal(jax.random.key(seed), (300, 100))
    return {"table": table, "bias": jnp.full(3, seed, jnp.bfloat16)}


def written(path, seed):
    path.mkdir(exist_ok=True)
    write_frozen((run := RunFolder(path)).frozen_folder, weights(seed))
    return run


def largest_file(run):
    files = (f"{folder}/{one}" for folder, _, names in os.walk(run.frozen_folder) for one in names)
    return max(files, key=os.path.getsize)


def assert_holds(run, seed):
    wanted = {
        n: jax.ShapeDtypeStruct(w.shape, w.dtype, sharding=w.sharding)
        for n, w in weights(seed).items()
    }
    jax.tree.map(np.testing.assert_array_equal, run.read_frozen(wanted), weights(seed))


def test_equal_weights_take_the_disk_once_and_outlive_the_first_run(tmp_path):
    first, other, second = (written(tmp_path / n, s) for n, s in (("a", 0), ("b", 1), ("c", 0)))
    assert os.path.samefile(largest_file(first), largest_file(second))
    assert not os.path.samefile(largest_file(first), largest_file(other))
    written(tmp_path / "a", 2)  # started afresh
    assert_holds(second, 0)
    shutil.rmtree(tmp_path / "a")
    assert_holds(second, 0)
    assert_holds(other, 1)


def test_damaged_weights_are_not_shared(tmp_path):
    with open(largest_file(written(tmp_path / "a", 0)), "r+b") as file:
        file.seek(50_000)
        file.write(b"flipped")
    assert_holds(written(tmp_path / "b", 0), 0)


def test_other_weights_under_the_same_label_are_not_shared(tmp_path):
    written(tmp_path / "a", 1), written(tmp_path / "b", 0)
    [label] = tmp_path.glob("b/frozen/.content-*")
    label.rename(tmp_path / "a" / "frozen" / label.name)
    assert_holds(written(tmp_path / "c", 0), 0)


def test_a_disk_without_hard_links_gets_copies(tmp_path, monkeypatch):
    def refuse(*_):
        raise PermissionError("Operation not permitted")

    monkeypatch.setattr(os, "link", refuse)
    for name in "ab":
        assert_holds(written(tmp_path / name, 0), 0)
