import contextlib
import signal
import subprocess
import sys

import pytest

from jaxpt.utils.errors import Interrupted
from jaxpt.utils.signals import stop_requests
from tests import runs

IN_A_CALLBACK = """
import gc, signal
from jaxpt.utils.signals import outlast_callbacks

def callback(phase, info):
    if phase == "start":
        gc.callbacks.remove(callback)
        signal.raise_signal(signal.SIGINT)

def go_on():
    print("went on")

signal.signal(signal.SIGINT, signal.default_int_handler)
outlast_callbacks()
gc.callbacks.append(callback)
try:
    gc.collect()
    go_on()
except KeyboardInterrupt:
    print("stopped")
"""


def test_a_signal_in_the_garbage_collectors_callback_is_not_lost():
    command = [sys.executable, "-c", IN_A_CALLBACK]
    done = subprocess.run(command, capture_output=True, text=True, cwd=runs.ROOT)
    assert (done.stdout, done.stderr) == ("stopped\n", "")


def start_more_work():
    with stop_requests():
        pytest.fail("it went on")


def fail_to_import():
    raise ImportError("while initializing the extension")


@pytest.mark.parametrize("then", [start_more_work, fail_to_import, lambda: None])
def test_a_signal_that_a_library_swallows_still_stops(then):
    def work():
        with stop_requests():
            with contextlib.suppress(Exception):
                signal.raise_signal(signal.SIGTERM)
            then()

    with pytest.raises(Interrupted) as stop:
        work()
    assert stop.value.exit_status == 75
