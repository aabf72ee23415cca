import codecs
import gzip
import random

import pytest

from jaxpt.data.readers import open_binary, read_blocks, read_lines, read_text
from jaxpt.utils.errors import UserError
from tests.saved import COMPRESSORS, tarred, zipped

TEXT = "première ligne\n\n東京 😀\u2028same line\n" * 40


@pytest.mark.parametrize("compress", [bytes, *COMPRESSORS])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_every_form_gives_the_clean_text(tmp_path, compress, newline, encoding):
    path = tmp_path / "misnamed.gz"
    path.write_bytes(compress(TEXT.replace("\n", newline).encode(encoding)))
    assert "".join(read_blocks(path, block_bytes=7)) == TEXT
    assert list(read_lines(path)) == TEXT.split("\n")[:-1]


@pytest.mark.parametrize("ascii_lines", [0, 300_000])
@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("utf-8", "Ã©"),
        ("utf-8", '<meta charset="koi8-r">é +AGE- ~{'),
        ("cp1252", "it’s fine"),
        ("cp1252", "A naïve story for £5"),
        ("cp1252", "BMW baut schöne Autos für Käufer"),
        ("cp1250", "To był bardzo dobry film, polecam każdemu"),
        ("cp1251", "Поезд пришёл вовремя"),
        ("cp932", "東京は晴れです"),
        ("gbk", "这部电影很好看"),
        ("mac-roman", "Café, très “bon”\nl’été"),
        ("utf-16-le", "no mark here, café"),
    ],
)
def test_an_encoding_is_found_however_late_it_shows(tmp_path, encoding, text, ascii_lines):
    text = "plain\n" * ascii_lines + text + "\n"
    (tmp_path / "a").write_bytes(text.encode(encoding))
    assert read_text(tmp_path / "a")[-100:] == text[-100:]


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
        ("é\r\n".encode() * 300 + b"caf\xe9\n", "line 301: byte 0xe9 is not valid UTF-8"),
        ("é\r".encode() * 300 + b"\xff", "line 301"),
        ("é\n".encode() + "é".encode()[:1], "line 2"),
        (b"un caf\xe9 noir\n" * 300 + "thé\n".encode(), "line 301 is UTF-8, and other lines"),
        (b"fine\n" * 300 + b"\0", "line 301: a NUL"),
        (random.Random(0).randbytes(2000), "binary"),
        (zipped("a", "other"), "an archive of several files"),
        (tarred(), "an archive of several files"),
        (b"%PDF-1.4 and so on", "a PDF"),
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
