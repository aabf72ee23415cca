import json

import numpy as np
import pytest

from jaxpt.formats import features
from tests import encoders

LINES = ["ada saw bo", "", "zed", "cy\u2028di"]


@pytest.fixture
def embed(cli, tmp_path):
    model = encoders.write_vectors(tmp_path / "vectors.txt")
    (tmp_path / "lines.txt").write_bytes("\r\n".join(LINES).encode("utf-8-sig"))
    return lambda out, *flags: cli(
        "embed", model, tmp_path / "lines.txt", "--out", tmp_path / out, *flags
    )


def expected(line):
    model = encoders.vectors()
    rows = [model[word] if word in model else np.zeros(16) for word in line.split()]
    return np.reshape(rows, (-1, 16))


@pytest.mark.parametrize("flags", [(), ("--all-layers",)])
def test_each_line_has_an_array(embed, tmp_path, flags):
    assert embed("out.npz", *flags)[:2] == (0, "")
    with np.load(tmp_path / "out.npz", allow_pickle=False) as arrays:
        assert list(arrays) == ["0", "1", "2", "3"]
        for line, array in zip(LINES, arrays.values(), strict=True):
            np.testing.assert_array_equal(array, expected(line)[None] if flags else expected(line))


def test_pooled_lines_are_one_matrix_however_the_file_is_cut(embed, tmp_path, monkeypatch):
    monkeypatch.setattr(features, "_MAX_CHARACTERS", 16)
    assert embed("out.npy", "--pooled")[0] == 0
    means = [expected(line).sum(0) / max(len(line.split()), 1) for line in LINES]
    np.testing.assert_allclose(np.load(tmp_path / "out.npy"), means, atol=1e-6)


def test_json_lines_name_their_words(embed, tmp_path):
    assert embed("out.jsonl")[0] == 0
    records = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert [record["words"] for record in records] == [line.split() for line in LINES]
    np.testing.assert_array_equal(records[0]["features"], expected(LINES[0]))


@pytest.mark.parametrize(("out", "message"), [("out.npy", "--pooled"), ("lines.txt", ".npz")])
def test_a_name_that_does_not_fit_is_refused(embed, out, message):
    status, _, error = embed(out)
    assert status == 2
    assert message in error


def test_a_bad_line_leaves_the_old_output(embed, tmp_path):
    (tmp_path / "out.npz").write_bytes(b"old")
    (tmp_path / "lines.txt").write_bytes(b"ada\nbo \xff\n")
    status, _, error = embed("out.npz")
    assert status == 2
    assert "lines.txt, line 2" in error
    assert (tmp_path / "out.npz").read_bytes() == b"old"
