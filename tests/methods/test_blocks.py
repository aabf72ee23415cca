import threading

import numpy as np
import pytest

from jaxpt.methods.blocks import Prefetcher, locate

TURNS = [locate(step, np.ones(3, int), seed=5)[:2] for step in range(12)]


def test_the_next_blocks_are_read_before_they_are_asked_for_and_only_once():
    seen, enough = [], threading.Semaphore(0)

    def read(epoch, block):
        seen.append((epoch, block))
        enough.release()
        return np.array([epoch, block])

    prefetcher = Prefetcher(read, 3, seed=5, ahead=2)
    for turn in TURNS[1:6]:  # a resumed run, which crosses into its second epoch
        assert tuple(prefetcher.take(*turn).tolist()) == turn
    assert all(enough.acquire(timeout=30) for _ in TURNS[1:8])
    assert sorted(seen) == sorted(TURNS[1:8])
    assert tuple(prefetcher.take(*TURNS[0]).tolist()) == TURNS[0]


def test_a_failed_reading_is_raised_at_its_turn():
    def read(*turn):
        if turn == TURNS[1]:
            raise OSError("unreadable")
        return np.zeros(1)

    prefetcher = Prefetcher(read, 3, seed=5, ahead=2)
    prefetcher.take(*TURNS[0])
    with pytest.raises(OSError, match="unreadable"):
        prefetcher.take(*TURNS[1])
