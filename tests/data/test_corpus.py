import gzip
import json
import os
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jaxpt.data import cache
from jaxpt.data.corpus import Corpus, fingerprints, warn_of_training_split
from jaxpt.utils.errors import UserError

PICTURE = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + bytes(20)


@pytest.fixture
def folder(tmp_path):
    files = {"b.txt": "bee", "a.txt": "ay", "sub/c.md": "sea", "empty.txt": " \n", ".git/x": "no"}
    for name, text in files.items():
        (tmp_path / "texts" / name).parent.mkdir(exist_ok=True)
        (tmp_path / "texts" / name).write_text(text)
    return tmp_path / "texts"


def documents(source, **options):
    return list(Corpus(source, **options).documents())


def test_folders_globs_and_lists(folder):
    assert documents(folder) == ["ay", "bee", "sea"]
    assert documents(f"{folder}/*.txt") == ["ay", "bee"]
    assert documents(f"{folder}/**") == ["ay", "bee", "sea"]
    assert documents([folder / "b.txt", f"{folder}/**/*.md", folder / "a.txt"]) == [
        "bee",
        "sea",
        "ay",
    ]


def test_a_link_to_a_parent_is_not_followed_round(folder):
    (folder / "sub" / "up").symlink_to(folder)
    assert documents(folder) == ["ay", "bee", "sea"]


def test_a_binary_file_among_texts_is_skipped_aloud(folder, capsys):
    (folder / "logo.png").write_bytes(PICTURE)
    assert documents(folder) == ["ay", "bee", "sea"]
    assert "logo.png" in capsys.readouterr().err
    for source in (folder / "logo.png", f"{folder}/*.png"):
        with pytest.raises(UserError, match=r"logo\.png is binary"):
            Corpus(source)


def test_text_in_a_wrong_encoding_is_never_skipped(folder):
    (folder / "old.txt").write_bytes("one\ncafé noir".encode("cp1252"))
    with pytest.raises(UserError, match=r"old\.txt, line 2"):
        Corpus(folder)


def test_records(tmp_path):
    bodies = ["one\r\ntwo", None, "", "東京"]
    lines = "\n\n".join(json.dumps({"id": 1, "body": body}) for body in bodies)
    (tmp_path / "shard-0").write_bytes(gzip.compress(lines.encode("utf-8-sig")))
    pq.write_table(pa.table({"id": range(4), "body": bodies}), tmp_path / "shard-1", 2)
    assert documents(tmp_path, text_field="body") == ["one\ntwo", "東京"] * 2
    for name in ("shard-0", "shard-1"):
        with pytest.raises(UserError, match=r"no field 'text'.*data\.text_field.*id, body"):
            Corpus(tmp_path / name)
        with pytest.raises(UserError, match="1: 'id' holds int"):
            Corpus(tmp_path / name, "id")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"text": "cut', "is not JSON"),
        ('["text"]', "is not a JSON object"),
        ('{"txt": "a"}', "has no field"),
        (r'{"text": "\ud83d"}', "not valid UTF-8"),
    ],
)
def test_a_bad_record_is_named_by_line(tmp_path, line, cause):
    (tmp_path / "a.jsonl").write_text(f'{{"text": "fine"}}\n\n{line}\n')
    with pytest.raises(UserError, match=rf"a\.jsonl, line 3.*{cause}"):
        documents(tmp_path / "a.jsonl")


def test_a_truncated_parquet_file(tmp_path):
    pq.write_table(pa.table({"text": ["a"]}), tmp_path / "a.parquet")
    os.truncate(tmp_path / "a.parquet", 60)
    with pytest.raises(UserError, match="cut short"):
        Corpus(tmp_path / "a.parquet")


def test_sources_without_text_are_refused(folder):
    os.mkfifo(folder / ".pipe")
    for source, message in [
        (folder / "a.text", "does not exist. Did you mean 'a.txt'"),
        (folder / "empty.txt", "is empty"),
        (f"{folder}/*.csv", "no text in"),
        (folder / ".pipe", "more than once"),
        (iter(["a sentence"]), "is not a corpus"),
        (None, "data.train"),
        ([], "is not a corpus"),
    ]:
        with pytest.raises(UserError, match=message):
            Corpus(source)


def test_a_pipe_and_a_dead_link_in_a_folder_are_skipped_aloud(folder, capsys):
    os.mkfifo(folder / "pipe")
    (folder / "link").symlink_to(folder / "gone")
    assert documents(folder) == ["ay", "bee", "sea"]
    assert "link, pipe" in capsys.readouterr().err


def test_fingerprints_follow_content_and_not_place(folder, tmp_path):
    before = fingerprints(folder)
    assert list(before) == ["a.txt", "b.txt", "sub/c.md"]
    assert fingerprints(shutil.copytree(folder, tmp_path / "moved")) == before
    assert len(fingerprints([folder, tmp_path / "moved"])) == 6
    (folder / "a.txt").write_text("oy")
    assert [name for name, d in fingerprints(folder).items() if d != before[name]] == ["a.txt"]


@pytest.mark.parametrize("source", ["wikitext-2", "sst2", "conll2000", "squad", "tfds:a/b:1.0.0"])
def test_a_bare_name_is_not_silently_taken_for_held_out_data(source, capsys):
    warn_of_training_split([f"{source}:test", "mine.txt", "text8", "multi30k:valid.en"])
    assert not capsys.readouterr().err
    warn_of_training_split(source)
    assert f"{source} is the set's training split" in capsys.readouterr().err


def test_unchanged_files_are_hashed_once(folder, monkeypatch):
    monkeypatch.setattr(cache, "_SETTLING_SECONDS", -1)
    before = fingerprints(folder)
    (folder / "b.txt").write_text("longer")
    monkeypatch.setattr(cache, "_sha256", lambda name, bar: "hashed again")
    assert fingerprints(folder) == before | {"b.txt": "hashed again"}
