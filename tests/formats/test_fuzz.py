import json
import pathlib
import subprocess
import sys

import pytest

from tests.torch_files import CRAFTED


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux caps the address space")
@pytest.mark.parametrize(
    ("first", "count", "crafted"),
    [(0, 400, []), pytest.param(400, 6000, list(CRAFTED), marks=pytest.mark.full)],
)
def test_a_damaged_file_gives_a_model_or_a_user_error(tmp_path, first, count, crafted):
    command = [sys.executable, "-m", "tests.formats.fuzzer", tmp_path, str(first), str(count)]
    root = pathlib.Path(__file__).parents[2]
    child = subprocess.run([*command, *crafted], cwd=root, capture_output=True, text=True)
    assert child.returncode == 0, child.stderr[-3000:]
    outcomes = json.loads(child.stdout)
    assert outcomes.pop("crafted refused", 0) == len(crafted)
    assert sum(outcomes.values()) == count
    assert len(outcomes) == 8  # files of all four kinds were both opened and refused
