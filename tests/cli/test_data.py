import pytest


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
    assert ["wikitext-2", "train,valid,test", "test"] in [
        r[:3] for r in rows(cli("data", "list")[1])
    ]
    shown = cli("data", "show", "wikitext-2")[1]
    assert "CC BY-SA" in shown
    assert f"missing: {tmp_path}/wikitext-2/wiki.train.tokens" in shown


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
