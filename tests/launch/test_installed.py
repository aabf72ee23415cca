"""The launcher as a wheel lays it out, in a folder of the user's own."""

import os
import shutil
import subprocess
import sys
import tomllib
import zipfile

import pytest

from tests import runs

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="a TPU's hosts run Linux")
RUN = ["run", "t", "--zone=z", "--accelerator=v5e-8", "--interval=0.02"]
JOB = ["--", "train", "glue:rte", "--workdir=gs://b/run", "init=gs://b/bert", "data.train=a.tsv"]


@pytest.fixture
def installed(tmp_path, gcloud, monkeypatch):
    """Runs the launcher of a jaxpt that is installed as pyproject.toml says."""
    build = tomllib.loads((runs.ROOT / "pyproject.toml").read_text())["tool"]["hatch"]["build"]
    site = tmp_path / "site"
    for source, place in {"jaxpt": "jaxpt", **build["targets"]["wheel"]["force-include"]}.items():
        shutil.copytree(runs.ROOT / source, site / place)
    (info := site / "jaxpt-9.dist-info").mkdir()
    fields = "Name: jaxpt", "Version: 9", "Requires-Dist: rich", "Requires-Dist: a; extra == 'ray'"
    (info / "METADATA").write_text("\n".join(fields))
    for name in ("WHEEL", "entry_points.txt", "direct_url.json"):
        (info / name).touch()
    files = [file.relative_to(site) for file in site.rglob("*") if file.is_file()]
    (info / "RECORD").write_text("".join(f"{file},,\n" for file in files))

    (own := tmp_path / "own").mkdir()
    for name, text in {"a.tsv": "a", "secret": "", ".gitignore": "secret"}.items():
        (own / name).write_text(text)
    monkeypatch.chdir(own)
    variables = {"PYTHONPATH": str(site), "GIT_CEILING_DIRECTORIES": str(tmp_path)}

    def run(*arguments):
        command = [sys.executable, "-m", "jaxpt.launch", *arguments]
        return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)

    return run


@pytest.mark.full
def test_no_file_is_sent_from_outside_a_repository(installed):
    done = installed(*RUN, "--dry-run", *JOB)
    assert (done.returncode, "git init" in done.stderr) == (2, True), done.stderr


def test_the_hosts_get_the_users_folder_and_the_installed_jaxpt(installed, program, tmp_path):
    subprocess.run(["git", "init", "-q"], check=True)
    (tmp_path / "buckets/b/bert").touch()
    program("uv", '[ $1 != pip ] || { p=${@: -1}; cp "${p%[*}" versions.txt $BUCKET; }')
    program("jaxpt", "ls")
    done = installed(*RUN, *JOB)
    assert (done.returncode, done.stdout) == (0, "a.tsv\n"), done.stderr
    assert "rich==" in (tmp_path / "versions.txt").read_text()
    with zipfile.ZipFile(tmp_path / "jaxpt-9-py3-none-any.whl") as wheel:
        names = wheel.namelist()
        listed = wheel.read("jaxpt-9.dist-info/RECORD").decode().splitlines()
    assert [line.partition(",")[0] for line in listed] == names
    assert {"jaxpt/configs/gpt2.py", "jaxpt/examples/next_byte.py"} <= set(names)
    assert not any("direct_url" in name or "__pycache__" in name for name in names)
