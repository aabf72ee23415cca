import io
import re
import sys
import threading
import types

import pytest

from jaxpt.utils import console as module
from jaxpt.utils.console import notice, printable, progress
from tests.disks import room_for


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture(autouse=True)
def eager(monkeypatch):
    monkeypatch.setattr(module, "_SECONDS_BETWEEN_LINES", 0)
    module._bars.cache_clear()
    yield
    module._bars.cache_clear()


@pytest.mark.parametrize(("stream", "term"), [(io.StringIO, "xterm"), (Terminal, "dumb")])
def test_where_nothing_can_be_drawn_there_are_plain_lines(monkeypatch, stream, term):
    monkeypatch.setattr(module, "_SECONDS_BETWEEN_TICKS", 3600)
    monkeypatch.setattr(sys, "stderr", stream())
    monkeypatch.setenv("TERM", term)
    monkeypatch.setenv("FORCE_COLOR", "1")
    with progress("Counting") as bar:
        bar.advance(1200, "words")
    assert sys.stderr.getvalue() == "Counting: 1,200  words\n"


def test_a_step_that_counts_nothing_shows_a_clock(monkeypatch):
    lines, shown = [], threading.Event()
    monkeypatch.setattr(module, "_SECONDS_BETWEEN_TICKS", 0.001)
    monkeypatch.setattr(module, "notice", lambda line: (lines.append(line), shown.set()))
    with progress("Compiling"):
        assert shown.wait(60)
    assert re.fullmatch(r"Compiling: 0:00:\d\d so far", lines[0])


def test_a_step_within_another_has_a_row_of_its_own(monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    monkeypatch.setenv("TERM", "xterm")
    with progress("Training", 2):
        with progress("Scoring", 2):
            pass
        assert sys.stderr is not terminal, "notices must still go above the bar"
    assert re.search(r"Training.*\nScoring", terminal.getvalue())
    assert sys.stderr is terminal


def test_a_full_disk_under_standard_error_stops_nothing(tmp_path, monkeypatch):
    with open(tmp_path / "log", "w") as file, room_for(4):
        monkeypatch.setattr(sys, "stderr", file)
        notice("Step 1")
        notice("Step 2")
    assert (tmp_path / "log").read_text() == "Step"


def test_the_time_left_leaves_out_compilation(monkeypatch):
    clock = iter([0, 100, 102])
    monkeypatch.setattr(module, "time", types.SimpleNamespace(monotonic=lambda: next(clock)))
    state = module.Progress(11, 0, lambda state: None)
    state.advance()
    state.advance()
    assert state.status().endswith("0:00:18 left")


def test_a_line_is_one_write_so_that_workers_do_not_mix_theirs(monkeypatch):
    writes = []
    monkeypatch.setattr(sys, "stderr", types.SimpleNamespace(write=writes.append, flush=list))
    notice("[1/2] a job")
    assert list(filter(None, writes)) == ["[1/2] a job\n"]


def test_only_control_characters_are_spelt_out():
    ordinary = "Quoi\xa0?\tمی\u200cروم\u3000👩\u200d🔬\n"
    assert printable(ordinary) == ordinary
    assert printable("\x1b[2J\r\u202e") == r"\x1b[2J\r\u202e"
