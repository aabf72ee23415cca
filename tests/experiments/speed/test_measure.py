import sys

import pytest

from experiments.speed.measure import Failed, markdown_table, measure


def python(code, **options):
    return measure([sys.executable, "-S", "-c", code], **options)


def test_the_peak_is_the_commands_own():
    ballast = b"x" * 200_000_000
    assert python("pass").peak_bytes < len(ballast) / 4
    assert 100e6 < python("b'x' * 100_000_000").peak_bytes < 150e6


def test_a_command_gets_its_folder_and_environment(tmp_path):
    done = python("import os; print(os.getcwd(), os.environ['A'])", cwd=tmp_path, env={"A": "b"})
    assert done.stdout == f"{tmp_path.resolve()} b\n"


def test_a_failure_is_never_a_timing():
    with pytest.raises(Failed, match="status 1: no good"):
        python("raise SystemExit('no good')")


def test_a_table_is_markdown():
    assert markdown_table(["a", "b"], [[1, 2]]) == "| a | b |\n| --- | --- |\n| 1 | 2 |"
