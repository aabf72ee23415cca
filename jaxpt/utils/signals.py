"""SIGTERM and Ctrl-C as a request to stop."""

import contextlib
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Any

from jaxpt.utils.errors import Interrupted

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
        """Within this block, a signal interrupts at once even if it is otherwise deferred."""
        deferred, self.deferred = self.deferred, False
        try:
            self.raise_if_due()
            yield
        finally:
            self.deferred = deferred

    def raise_if_due(self) -> None:
        """Raises for a signal that has come. A library may have swallowed the handler's error."""
        if self.received and not self.deferred:
            raise self.error(_STOPPED)

    def _handle(self, number: int, _frame: object) -> None:
        insisting = number == self.received == signal.SIGINT
        self.received = number
        if insisting or not self.deferred:
            raise self.error(_STOPPED)


@contextlib.contextmanager
def stop_requests() -> Iterator[StopRequest]:
    """Within this block, SIGTERM and Ctrl-C raise `Interrupted`, or are noted for later."""
    request = StopRequest()
    on_main_thread = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGTERM, signal.SIGINT) if on_main_thread else ()
    previous = {number: signal.signal(number, request._handle) for number in numbers}
    try:
        if isinstance(outer := getattr(previous.get(signal.SIGINT), "__self__", None), StopRequest):
            outer.raise_if_due()
        yield request
        request.raise_if_due()
    except (ImportError, RuntimeError):  # as an extension or a new class passes the error on
        request.raise_if_due()
        raise
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler or signal.SIG_DFL)


def outlast_callbacks() -> None:
    """Keeps a signal from being lost in a garbage collector's callback, such as JAX's.

    Python would print and drop an error that is raised there, so it is raised again at the next
    function call. Only the `jaxpt` command applies this.
    """
    report = sys.unraisablehook

    def raise_later(dropped: Any) -> None:
        error = dropped.exc_value

        def raise_now(_frame: object, event: str, _argument: object) -> None:
            if event == "call":
                raise error  # which also takes this function off

        if isinstance(error, Interrupted | KeyboardInterrupt):
            sys.setprofile(raise_now)
        else:
            report(dropped)

    sys.unraisablehook = raise_later
