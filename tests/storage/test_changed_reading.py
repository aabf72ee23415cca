"""A released run does not resume on files that now give other text than it was trained on."""

import pytest

from jaxpt import load_config, registry
from jaxpt.data.corpus import fingerprints
from jaxpt.storage.migrations import migrate_config, read_differently

NUMBERED = b"1\tAnn\tB-PER\ta1\n2\tleft\tO\t-\n"
RUSSIAN = "text;label\nПоезд пришёл вовремя;1\n"


def reasons(preset, path, *keys, was=None, version=1):
    config = load_config(preset, [f"data.train={path}", *keys])
    config = registry.config_class(config.method).of(config)
    data = {"data.train": fingerprints(path)}
    info = {"format_version": version, "data": {"data.train": was} if was else data}
    return " ".join(read_differently(info, config, data))


@pytest.mark.parametrize(
    ("preset", "name", "content", "reason"),
    [
        ("gpt2:tiny", "a.csv", b"text,label\na,1\n", "was read as plain text"),
        ("gpt2:tiny", "a", b'[{"text": "a"}]', "was read as plain text"),
        ("gpt2:tiny", "a.csv.txt", b"text,label\na,1\n", None),
        ("gpt2:tiny", "a.jsonl", b'{"text": "a"}', None),
        ("classify", "a.csv", b"text,label\na,1\n", None),
        ("classify", "a.csv", b"text,label\nun caf\xe9,1\n", None),
        ("classify", "a.csv", RUSSIAN.encode("cp1251"), "misread as Windows-1252"),
        ("tag", "a", b"Ann NNP B-PER\nleft VBD O\n", None),
        ("tag", "a.csv", b"Sentence #,Word,Tag\n1,Ann,B-PER\n,left,O\n", None),
        ("tag", "a", b"1\tAnn\t_\tPROPN\t_\t_\t0\troot\t_\t_\n", None),
        ("tag", "a", NUMBERED, "first and last columns"),
        ("tag", "a", b"B-PER Ann\nO left\n", "first and last columns"),
        ("tag", "a.csv", b"sentence_no,word,tag\n1,Ann,B-PER\n", "header was misread"),
        ("transformer", "a.tsv", b"dog\tHund\n", None),
        ("transformer", "a.tsv", b"Title\nde\ten\nHund\tdog\n", None),
        ("transformer", "a.tsv", b"German\tEnglish\nHund\tdog\n", "misread as a pair"),
        ("transformer", "a.tsv", b"Title\tJune\nde\ten\nHund\tdog\n", "misread as a pair"),
        ("transformer", "a.tsv", b'"Yes, do"\tJa\n', "quotation marks"),
    ],
)
def test_only_files_that_are_read_differently_are_named(tmp_path, preset, name, content, reason):
    (tmp_path / name).write_bytes(content)
    keys = ["data.source=en", "data.target=de"] * (preset == "transformer")
    found = reasons(preset, tmp_path / name, *keys)
    assert reason in found if reason else not found
    assert not reasons(preset, tmp_path / name, *keys, version=2)


def test_a_readme_that_was_trained_on_can_be_had_back(tmp_path):
    (tmp_path / "README.md").write_text("About")
    (tmp_path / "a.jsonl").write_text('{"text": "a"}')
    was = fingerprints([tmp_path / "README.md", tmp_path / "a.jsonl"])
    assert "FOLDER/* includes it" in reasons("gpt2:tiny", tmp_path, was=was)
    assert fingerprints(f"{tmp_path}/*") == was


@pytest.mark.parametrize(
    ("content", "columns"),
    [(NUMBERED, (1, -1)), (b"Ann B-PER\nleft O\n", (None, None)), (None, (None, None))],
)
def test_a_tagger_keeps_the_columns_that_it_was_trained_on(tmp_path, content, columns):
    if content:
        (tmp_path / "a").write_bytes(content)
    data = {"train": str(tmp_path / "a"), "word_column": None, "tag_column": None}
    data = migrate_config({"method": "tag", "data": data, "encoder": {}}, 1)["data"]
    assert (data["word_column"], data["tag_column"]) == columns
