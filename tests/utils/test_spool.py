import tracemalloc

import numpy as np

from jaxpt.utils.spool import selected, spooled


def test_many_items_keep_their_order_and_leave_memory(monkeypatch):
    monkeypatch.setattr("jaxpt.utils.spool._MAX_IN_MEMORY", 10)
    tracemalloc.start()
    items = spooled((f"{n:1000}" for n in range(2001)), block=16)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 400_000  # of 2 MB
    assert [int(item) for item in items] == list(range(2001))
    assert (int(items[-1]), [*map(int, items[5:100:40])]) == (2000, [5, 45, 85])
    assert [*map(int, selected(items, np.array([1999, 0, 17]))[1:])] == [0, 17]
