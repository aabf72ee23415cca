import gc
import sqlite3
import threading

import jax
import numpy as np
import pytest

import jaxpt
from jaxpt.sharding import make_mesh
from jaxpt.training.prefetch import Prefetcher


class Steps(jaxpt.Dataset):
    prefetch = True

    def __init__(self):
        self.threads, self.meshes = {}, set()

    def batch_size(self, step):
        return jax.device_count()

    def batch(self, step, rows):
        self.threads[step] = threading.current_thread()
        self.meshes.add(jax.sharding.get_abstract_mesh().size)
        if step == 5:
            raise jaxpt.UserError("There is no step 5.")
        return {"step": np.full(len(rows), step, np.int32)}


class Stored(Steps):
    def __init__(self):
        super().__init__()
        self.database = sqlite3.connect(":memory:")  # which refuses any other thread

    def batch(self, step, rows):
        return super().batch(self.database.execute("select ?", [step]).fetchone()[0], rows)


def step_of(placed):
    return int(placed.arrays["step"][0])


def test_batches_are_made_ahead_and_under_the_mesh():
    batches = Prefetcher(dataset := Steps(), make_mesh())
    assert step_of(batches.take(0)) == 0
    batches.wait()
    assert list(dataset.threads) == [0, 1, 2]
    assert threading.current_thread() not in dataset.threads.values()
    assert dataset.meshes == {jax.device_count()}


def test_steps_may_come_in_any_order_and_an_error_waits_for_its_own():
    batches, steps = Prefetcher(Steps(), make_mesh()), [3, 4, 4, 0, 9, 1, 4]
    assert [step_of(batches.take(step)) for step in steps] == steps
    batches.wait()
    with pytest.raises(jaxpt.UserError, match="no step 5"):
        batches.take(5)


def test_a_users_batch_is_called_on_its_own_thread_and_only_when_needed():
    batches = Prefetcher(dataset := Stored(), make_mesh())
    assert [step_of(batches.take(step)) for step in (0, 1)] == [0, 1]
    assert dataset.threads == dict.fromkeys([0, 1], threading.current_thread())
    dataset.database.close()


def test_the_thread_ends_with_the_run():
    batches = Prefetcher(dataset := Steps(), make_mesh())
    batches.take(0)
    batches.wait()
    del batches
    gc.collect()
    dataset.threads[0].join(30)
    assert not dataset.threads[0].is_alive()


def test_a_dataset_may_fill_the_same_buffer_again():
    class Refilled(Steps):
        prefetch = True
        memory = np.zeros(1024, np.int32)

        def batch(self, step, rows):
            # JAX would use an aligned array in place, on a CPU.
            buffer = self.memory[-self.memory.ctypes.data % 64 // 4 :][: len(rows)]
            buffer[:] = step
            return {"step": buffer}

    batches = Prefetcher(Refilled(), make_mesh())
    first = batches.take(0)
    batches.wait()
    assert step_of(first) == 0
