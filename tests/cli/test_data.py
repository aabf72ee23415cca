import io

import pytest
from tokenizers import Tokenizer


@pytest.fixture
def corpus(tmp_path):
    lines = ["Ice solid"] * 8 + ["ice gas", "steam solid"] + ["steam gas"] * 3
    (tmp_path / "corpus.txt").write_text("\n".join([*lines, "", "ice water", "steam water"]))
    return tmp_path / "corpus.txt"


def rows(output):
    return [line.split() for line in output.splitlines()]


def test_list_and_show_say_what_is_on_disk(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("JAXPT_DATA_DIR", str(tmp_path))
    (tmp_path / "wikitext-2").mkdir()
    (tmp_path / "wikitext-2/wiki.test.tokens").write_text("some words")
    assert ["wikitext-2", "train,valid,test", "test(part)"] in [
        r[:3] for r in rows(cli("data", "list")[1])
    ]
    shown = cli("data", "show", "wikitext-2")[1]
    assert "CC BY-SA" in shown
    assert f"missing: {tmp_path}/wikitext-2/wiki.train.tokens" in shown


def test_show_counts_the_examples_that_are_there(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("JAXPT_DATA_DIR", str(tmp_path))
    (tmp_path / "glue/WNLI").mkdir(parents=True)
    for name, count in (("train", 3), ("dev", 71)):
        table = "index\tsentence1\tsentence2\tlabel\n" + '0\t"a\tb\t1\n' * count
        (tmp_path / f"glue/WNLI/{name}.tsv").write_text(table)
    shown = cli("data", "show", "wnli")[1]
    assert "train.tsv (3 examples, of 635 that were published)" in shown
    assert "dev.tsv (71 examples, as published)" in shown
    assert " train(part),valid " in cli("data", "list")[1]


def test_show_measures_a_corpus(cli, corpus):
    shown = rows(cli("data", "show", corpus)[1])
    assert shown[1:5] == [
        ["documents", "2"],
        ["lines", "15"],
        ["words", "30"],
        ["distinct", "words", "5"],
    ]


def test_the_ice_and_steam_table(cli, corpus):
    command = ("data", "cooccurrence", corpus)
    assert rows(cli(*command, "Ice", "steam", "solid", "gas", "ice", "--min-count=1")[1]) == [
        ["k", "solid", "gas", "ice"],
        ["P(k|ice)", "0.8", "0.1", "0"],
        ["P(k|steam)", "0.2", "0.6", "0"],
        ["ratio", "4", "0.167", "-"],
    ]
    assert rows(cli(*command, "ice", "steam", "--min-count=1")[1])[0] == [
        "k",
        "solid",
        "water",
        "gas",
    ]
    status, _, error = cli(*command, "ice", "stem")
    assert status == 2
    assert "Did you mean 'steam'" in error


def test_phrases_are_listed(cli, corpus):
    assert rows(cli("data", "phrases", corpus, "--thresholds", "0")[1]) == [
        ["phrase", "pass", "count", "score"],
        ["ice_solid", "1", "8", "1.0"],
    ]


TEXT = "The café is open , so what ?\n" * 5


@pytest.fixture
def text_file(tmp_path):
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
def test_train_encode_and_decode(cli, text_file, tmp_path, options, pieces, text):
    out = tmp_path / "out"
    status, _, errors = cli("tokenizer", "train", text_file, "--out", out, *options)
    assert status == 0
    assert "all that the text gives" in errors
    assert cli("tokenizer", "encode", out, "The café ?", "--pieces")[1] == f"{pieces}\n"
    ids = cli("tokenizer", "encode", out, "The café ?")[1].split()
    stored = Tokenizer.from_file(f"{out}/tokenizer.json")
    assert ids == [str(i) for i in stored.encode("The café ?", add_special_tokens=False).ids]
    assert cli("tokenizer", "decode", out, *ids)[1] == f"{text}\n"


def test_bpe_gives_a_file_back_exactly(cli, text_file, tmp_path, stdin):
    out, text = tmp_path / "out", "so what ? \n\n\t中\u00a0\r\n"
    cli("tokenizer", "train", text_file, "--out", out, "--kind", "bpe")
    stdin(text.encode())
    stdin(cli("tokenizer", "encode", out)[1].encode())
    assert cli("tokenizer", "decode", out)[1] == text


def test_mistakes(cli, text_file, tmp_path, stdin):
    out = tmp_path / "out"
    cli("tokenizer", "train", text_file, "--out", out)
    for arguments, content, message in [
        (["train", text_file, "--out", tmp_path], b"", "is not empty"),
        (["train", text_file, "--out", tmp_path, "--overwrite"], b"", "holds other files"),
        (["train", text_file, "--out", text_file], b"", "is a file"),
        (["encode", tmp_path, "a"], b"", "holds no subword tokenizer"),
        (["encode", out], b"a\n\xff\n", "line 2, is not UTF-8"),
        (["decode", out], b"1\n99999\n", "line 2: '99999' is not an id"),
        (["decode", out, "-1"], b"", "'-1' is not an id"),
    ]:
        stdin(content)
        status, _, errors = cli("tokenizer", *arguments)
        assert status == 2
        assert message in errors
    assert text_file.read_bytes() == TEXT.encode()
