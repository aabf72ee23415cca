import pytest

from jaxpt.utils.errors import UserError
from jaxpt.utils.files import as_path, remove_if_empty, write_folder


def test_a_folder_with_files_is_left_alone(tmp_path):
    (tmp_path / "mine.txt").write_text("mine")
    remove_if_empty(as_path(tmp_path))
    assert (tmp_path / "mine.txt").read_text() == "mine"


def test_a_folder_with_subfolders_is_written_whole_or_not_at_all(tmp_path):
    def failing():
        yield b"half"
        raise UserError("No more.")

    with pytest.raises(UserError, match="No more"):
        write_folder(tmp_path / "out", {"a/one": b"1", "b/two": failing()})
    assert not list(tmp_path.iterdir())
    for content in (b"1", b"2"):
        write_folder(tmp_path / "out", {"a/one": content})
    assert (tmp_path / "out/a/one").read_bytes() == b"2"
