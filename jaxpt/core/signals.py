"""SIGTERM and Ctrl-C as a request to stop."""

import contextlib
import signal
import threading
from collections.abc import Iterator

from jaxpt.core.errors import Interrupted

_STOPPED = "Stopped. The same command carries on."


class StopRequest:
    """A signal raises `Interrupted` at once, unless there is work to save first."""

    def __init__(self) -> None:
        self.received: int | None = None
        self.deferred = False

    def error(self, message: str) -> Interrupted:
        return Interrupted(message, 130 if self.received == signal.SIGINT else 75)

    @contextlib.contextmanager
    def immediate(self) -> Iterator[None]:
        """Work that may be abandoned, in the midst of work that may not."""
        deferred, self.deferred = self.deferred, False
        try:
            if self.received:
                raise self.error(_STOPPED)
            yield
        finally:
            self.deferred = deferred

    def _handle(self, number: int, _frame: object) -> None:
        insisting = number == self.received == signal.SIGINT
        self.received = number
        if insisting or not self.deferred:
            raise self.error(_STOPPED)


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
