"""The package as users get it."""

import os
import subprocess
import sys

import pytest

from tests import runs


def test_help_imports_nothing_heavy():
    script = (
        "import sys, contextlib, jaxpt.cli\n"
        "for name in jaxpt.cli.COMMANDS:\n"
        "    with contextlib.suppress(SystemExit): jaxpt.cli.main([name, '--help'])\n"
        "assert not {'jax', 'numpy'} & set(sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, cwd=runs.ROOT)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count(b"usage: jaxpt") > 5


def test_list_shows_presets_tasks_and_keys(cli):
    assert all(word in cli("list")[1] for word in ("skipgram", "1558m", "analogy", "--stride"))
    assert ["model.dim", "128"] in [
        line.split() for line in cli("list", "gpt2:tiny")[1].splitlines()
    ]


@pytest.mark.full
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_quick_start_runs_from_an_empty_environment(tmp_path, source):
    """The git case installs the last commit, not the working tree."""

    def run(*arguments):
        environment = {k: v for k, v in os.environ.items() if not k.startswith(("JAX", "PYTHON"))}
        environment["JAXPT_CACHE_DIR"] = str(tmp_path / "cache")
        done = subprocess.run(
            arguments, cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    uv = (sys.executable, "-m", "uv", "--system-certs")  # pip takes minutes to fill an environment
    run(*uv, "venv", "--python", sys.executable, "env")
    if source == "wheel":
        run(*uv, "build", "--wheel", "--out-dir", ".", runs.ROOT)
        requirement = f"{next(tmp_path.glob('jaxpt-*.whl'))}[demo]"
    else:
        requirement = f"jaxpt[demo] @ git+{runs.ROOT.as_uri()}"
    run(*uv, "pip", "install", "--python", "env/bin/python", requirement)
    output = run("env/bin/jaxpt", "train", "quickstart", "--workdir", "run")
    assert "Nearest words" in output
    assert "jaxpt neighbors run" in output
