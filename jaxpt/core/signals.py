"""SIGTERM and Ctrl-C as a request to stop."""

import contextlib
import signal
import threading
from collections.abc import Iterator

from jaxpt.core.errors import Interrupted


class StopRequest:
    """A signal raises `Interrupted` at once, unless there is work to save first."""

    def __init__(self) -> None:
        self.received: int | None = None
        self.deferred = False

    def error(self, message: str) -> Interrupted:
        return Interrupted(message, 130 if self.received == signal.SIGINT else 75)

    def _handle(self, number: int, _frame: object) -> None:
        insisting = number == self.received == signal.SIGINT
        self.received = number
        if insisting or not self.deferred:
            raise self.error("Stopped. The same command carries on.")


@contextlib.contextmanager
def stop_requests() -> Iterator[StopRequest]:
    request = StopRequest()
    on_main_thread = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGTERM, signal.SIGINT) if on_main_thread else ()
    previous = {number: signal.signal(number, request._handle) for number in numbers}
    try:
        yield request
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler or signal.SIG_DFL)
