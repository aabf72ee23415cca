import os
import pathlib
import shlex
import subprocess
import sys

import pytest

from launch import environment, trackers
from tests.launch.launching import TOKEN

PROJECT = """
[project]
dependencies = ["filelock>=3", "rich"]
optional-dependencies = {tpu = ["not-installed"], gcs = [], demo = [], wandb = ["pytest"]}
"""


@pytest.fixture
def program(tmp_path, monkeypatch):
    """Puts a shell script first on the PATH."""
    (tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")

    def write(name, body):
        (tmp_path / "bin" / name).write_text(f"#!/bin/bash\n{body}\n")
        (tmp_path / "bin" / name).chmod(0o755)

    return write


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    """A small clone, in which git ignores whatever is named `secret`."""
    folder = tmp_path / "checkout"
    folder.mkdir()
    files = {".gitignore": "secret*", "secret": "", "mine.py": "", "pyproject.toml": PROJECT}
    for name, text in files.items():
        (folder / name).write_text(text)
    subprocess.run(["git", "init", "-q", folder], check=True)
    monkeypatch.setattr(environment, "CHECKOUT", folder)
    return folder


@pytest.fixture
def gcloud(tmp_path, monkeypatch, program):
    """The fake gcloud's TPUs, a folder each. It has one bucket, gs://b."""
    (tmp_path / "cloud").mkdir()
    (tmp_path / "buckets/b").mkdir(parents=True)
    monkeypatch.setenv("STAND_IN_CLOUD", str(tmp_path / "cloud"))
    monkeypatch.setenv("STAND_IN_BUCKET", str(tmp_path / "buckets"))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setenv("BUCKET", str(tmp_path))
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    for name in trackers.variables(["wandb", "mlflow", "trackio"]):
        monkeypatch.delenv(name)
    fake = pathlib.Path(__file__).with_name("fake_gcloud.py")
    program("gcloud", f'exec {shlex.join([sys.executable, "-IS", str(fake)])} "$@"')
    program("uv", "true")
    program("ssh-add", "exit 2")
    return tmp_path / "cloud"
