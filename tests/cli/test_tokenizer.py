import io

import pytest
from tokenizers import Tokenizer

TEXT = "The café is open , so what ?\n" * 5


@pytest.fixture
def corpus(tmp_path):
    (tmp_path / "corpus.txt").write_bytes(TEXT.encode())
    return tmp_path / "corpus.txt"


@pytest.fixture
def stdin(monkeypatch):
    return lambda content: monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(content)))


@pytest.mark.parametrize(
    ("options", "pieces", "text"),
    [
        ([], "the cafe ?", "the cafe?"),
        (["--cased"], "The café ?", "The café?"),
        (["--kind", "bpe"], "The ĠcafÃ© Ġ?", "The café ?"),
    ],
)
def test_train_encode_and_decode(cli, corpus, tmp_path, options, pieces, text):
    out = tmp_path / "out"
    status, _, errors = cli("tokenizer", "train", corpus, "--out", out, *options)
    assert status == 0
    assert "all that the text gives" in errors
    assert cli("tokenizer", "encode", out, "The café ?", "--pieces")[1] == f"{pieces}\n"
    ids = cli("tokenizer", "encode", out, "The café ?")[1].split()
    stored = Tokenizer.from_file(f"{out}/tokenizer.json")
    assert ids == [str(i) for i in stored.encode("The café ?", add_special_tokens=False).ids]
    assert cli("tokenizer", "decode", out, *ids)[1] == f"{text}\n"


def test_bpe_gives_a_file_back_exactly(cli, corpus, tmp_path, stdin):
    out, text = tmp_path / "out", "so what ? \n\n\t中\u00a0\r\n"
    cli("tokenizer", "train", corpus, "--out", out, "--kind", "bpe")
    stdin(text.encode())
    stdin(cli("tokenizer", "encode", out)[1].encode())
    assert cli("tokenizer", "decode", out)[1] == text


def test_mistakes(cli, corpus, tmp_path, stdin):
    out = tmp_path / "out"
    cli("tokenizer", "train", corpus, "--out", out)
    for arguments, content, message in [
        (["train", corpus, "--out", tmp_path], b"", "holds other files"),
        (["train", corpus, "--out", corpus], b"", "is a file"),
        (["encode", tmp_path, "a"], b"", "holds no subword tokenizer"),
        (["encode", out], b"a\n\xff\n", "line 2, is not UTF-8"),
        (["decode", out], b"1\n99999\n", "line 2: '99999' is not an id"),
        (["decode", out, "-1"], b"", "'-1' is not an id"),
    ]:
        stdin(content)
        status, _, errors = cli("tokenizer", *arguments)
        assert status == 2
        assert message in errors
    assert corpus.read_bytes() == TEXT.encode()
