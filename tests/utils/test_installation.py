"""Advice that holds for a user who has a wheel and no clone."""

import shlex
import subprocess
import tomllib

import pytest

from jaxpt.utils import installation
from tests import runs


@pytest.fixture
def installed(tmp_path, monkeypatch):
    (tmp_path / "site packages/jaxpt/configs").mkdir(parents=True)
    monkeypatch.setattr(installation, "PACKAGE", tmp_path / "site packages/jaxpt")
    return installation.PACKAGE


def test_an_extra_is_named_by_its_packages(installed, monkeypatch):
    needs = ["rich>=14", "a<2,>=1; extra == 'ray'", 'b[c]; extra == "ray"', "d; extra == 'tpu'"]
    monkeypatch.setattr("importlib.metadata.requires", lambda name: needs)
    assert installation.how_to_install("ray").endswith(": pip install 'a<2,>=1' 'b[c]'")
    assert installation.requirements() == ["rich>=14"]


def test_no_requirement_has_a_marker_that_would_hide_it():
    project = tomllib.loads((runs.ROOT / "pyproject.toml").read_text())["project"]
    assert ";" not in str([project["dependencies"], project["optional-dependencies"]])


def test_a_missing_example_comes_with_the_command_that_copies_it(cli, installed, monkeypatch):
    (installed / "examples").mkdir()
    (installed / "examples/idea.py").write_text("# an idea")
    monkeypatch.chdir(folder := installed.parent)
    said = cli("train", "examples/idea.py", "--workdir=run")[2]
    subprocess.run(shlex.split(said.partition("examples: ")[2]), check=True)
    assert (folder / "examples/idea.py").read_text() == "# an idea"
    assert "cp -r" not in cli("train", "examples/other.py", "--workdir=run")[2]
