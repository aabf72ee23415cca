"""The repository's structure and its Makefile."""

import os
import shutil
import subprocess

import grimp
import pytest

from tests import runs

# Replaces Python in the Makefile. It logs its arguments, and fails if they hold $REFUSED.
FAKE_PYTHON = """#!/bin/bash
echo "$*" >>calls
if [ "$2" = venv ]; then mkdir -p "$3/bin" && cp "$0" "$3/bin/python"; fi
[[ -z "$REFUSED" || "$*" != *"$REFUSED"* ]]
"""


def import_circles(*packages):
    """Imports inside functions and under TYPE_CHECKING count too."""
    graph = grimp.build_graph(*packages, cache_dir=None)
    return [
        " -> ".join([module, *chain])
        for module in sorted(graph.modules)
        for imported in sorted(graph.find_modules_directly_imported_by(module))
        if module < imported and (chain := graph.find_shortest_chain(imported, module))
    ]


def test_no_modules_import_each_other():
    assert import_circles("jaxpt", "launch") == []


def test_a_circle_through_a_function_is_found(tmp_path, monkeypatch):
    (package := tmp_path / "circular").mkdir()
    (package / "__init__.py").touch()
    (package / "a.py").write_text("from circular import b")
    (package / "b.py").write_text("from circular import c")
    (package / "c.py").write_text("def late():\n    from circular import a")
    monkeypatch.syspath_prepend(tmp_path)
    assert import_circles("circular")[0] == "circular.a -> circular.b -> circular.c -> circular.a"


@pytest.fixture
def make_test_all(tmp_path):
    """Runs `make test-all` with the fake Python, and returns the process and the calls made."""
    if not shutil.which("make"):
        pytest.skip("make is not installed")
    for name in ("Makefile", "pyproject.toml"):
        shutil.copy(runs.ROOT / name, tmp_path)
    (python := tmp_path / "python").write_text(FAKE_PYTHON)
    python.chmod(0o755)

    def make(refused=""):
        (tmp_path / "calls").write_text("")
        done = subprocess.run(
            ["make", "test-all", f"PYTHON={python}"],
            cwd=tmp_path,
            env={"PATH": os.environ["PATH"], "REFUSED": refused},
            capture_output=True,
            text=True,
        )
        return done, (tmp_path / "calls").read_text().splitlines()

    return make


def test_all_tests_run_where_libtpu_cannot_be_installed(make_test_all):
    done, calls = make_test_all(refused="tpu")
    assert done.returncode == 0
    assert "libtpu could not be installed" in done.stderr
    assert {"pytest", "-rs"} <= set(calls[-1].split())

    done, (retry, _) = make_test_all()
    assert retry.endswith(".[tpu]")
    assert "libtpu" not in done.stderr
    assert len(make_test_all()[1]) == 1  # nothing is left to install


@pytest.mark.parametrize("refused", ["peers]", "pytest"])
def test_any_other_failure_is_fatal(make_test_all, refused):
    done, calls = make_test_all(refused)
    assert done.returncode != 0
    assert refused in calls[-1]
