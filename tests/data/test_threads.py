import threading

from jaxpt.data.store import map_in_threads


def test_closing_a_stream_does_not_wait_for_its_threads():
    begun, released, ended = threading.Event(), threading.Event(), threading.Event()

    def work(item):
        if item:
            begun.set()
            released.wait(20)
            ended.set()

    stream = map_in_threads(work, range(100))
    next(stream)
    assert begun.wait(20)
    stream.close()
    assert not ended.is_set()
    released.set()
