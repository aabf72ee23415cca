import bz2
import codecs
import gzip
import lzma
import random

import pytest

from jaxpt.data.readers import open_binary, read_blocks, read_lines, read_text
from jaxpt.utils.errors import UserError

TEXT = "première ligne\n\n東京 😀\u2028same line\n" * 40
COMPRESSORS = [gzip.compress, bz2.compress, lzma.compress]


@pytest.mark.parametrize("compress", [bytes, *COMPRESSORS])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_every_form_gives_the_clean_text(tmp_path, compress, newline, encoding):
    path = tmp_path / "no-suffix"
    path.write_bytes(compress(TEXT.replace("\n", newline).encode(encoding)))
    assert "".join(read_blocks(path, block_bytes=7)) == TEXT
    assert list(read_lines(path)) == TEXT.split("\n")[:-1]


def test_big_endian_and_joined_files(tmp_path):
    (tmp_path / "a").write_bytes(codecs.BOM_UTF16_BE + "é\r\n".encode("utf-16-be"))
    (tmp_path / "b").write_bytes("one\n".encode("utf-8-sig") + "two".encode("utf-8-sig"))
    assert read_text(tmp_path / "a") == "é\n"
    assert list(read_lines(tmp_path / "b")) == ["one", "two"]


def test_a_line_may_be_longer_than_a_block(tmp_path):
    (tmp_path / "a").write_text("x" * 2_500_000 + "\ny")
    assert list(map(len, read_lines(tmp_path / "a"))) == [2_500_000, 1]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"fine\r\n" * 300 + "café\n".encode("cp1252"), "line 301: byte 0xe9 is not valid UTF-8"),
        (b"fine\r" * 300 + b"\xff", "line 301"),
        (b"fine\n" + "é".encode()[:1], "line 2"),
        (b"fine\n" * 300 + b"\0", "line 301: a NUL"),
        ("no mark here".encode("utf-16-le"), "UTF-16 with no byte-order mark"),
        (random.Random(0).randbytes(2000), "binary"),
        (b"PK\x03\x04 and so on", "zip archive"),
        *((compress(TEXT.encode())[:-12], "cut short") for compress in COMPRESSORS),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files_are_named_with_their_cause(tmp_path, content, message):
    (tmp_path / "bad.txt").write_bytes(content)
    with pytest.raises(UserError, match=rf"bad\.txt.*{message}"):
        list(read_blocks(tmp_path / "bad.txt", block_bytes=100))


def test_a_missing_file_and_a_folder(tmp_path):
    with pytest.raises(UserError, match="does not exist"):
        read_text(tmp_path / "none")
    with pytest.raises(UserError, match="is a folder"):
        read_text(tmp_path)


def test_the_callers_own_errors_are_not_called_damage(tmp_path):
    (tmp_path / "a").write_bytes(gzip.compress(b"text"))
    with pytest.raises(OSError, match="disk full"), open_binary(tmp_path / "a"):
        raise OSError("disk full")
