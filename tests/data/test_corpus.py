import gzip
import json
import os
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jaxpt.data import cache
from jaxpt.data.corpus import Corpus, files_of, fingerprints
from jaxpt.utils.errors import UserError
from tests.buckets import stand_in_bucket
from tests.saved import tarred, workbook, zipped, zstd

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


def test_each_file_has_an_encoding_of_its_own(folder):
    (folder / "old.txt").write_bytes("one\ncafé noir".encode("cp1252"))
    (folder / "new.txt").write_bytes("thé".encode())
    assert documents(folder) == ["ay", "bee", "thé", "one\ncafé noir", "sea"]


@pytest.mark.parametrize(
    "content",
    [
        zipped("a", "b"),
        tarred(),
        b"%PDF-1.4",
        zipped("a", "word/document.xml"),
        b"text" * 99 + b"\0",
    ],
    ids=["zip", "tar", "pdf", "docx", "nul"],
)
def test_a_file_that_may_hold_text_is_never_skipped(folder, content):
    (folder / "more").write_bytes(content)
    with pytest.raises(UserError, match="texts/more"):
        Corpus(folder)


def test_a_binary_format_of_documents_is_not_skipped(folder):
    (folder / "letter.doc").write_bytes(b"\xd0\xcf\x11\xe0" + bytes(600))
    with pytest.raises(UserError, match=r"letter\.doc may hold text"):
        Corpus(folder)


def test_a_folder_with_a_sets_name_is_not_passed_over(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in {"text8/mine.txt": "mine", "data/text8/text8": "theirs"}.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setenv("JAXPT_DATA_DIR", "data")
    for read in (Corpus, files_of):
        with pytest.raises(UserError, match=r"\./text8 for the folder, or text8:train"):
            read("text8")
    assert documents(["./text8", "text8:train"]) == ["mine", "theirs"]
    (tmp_path / "text8/lease.json").write_text("{}")  # it is a run's folder
    assert documents("text8") == ["theirs"]
    monkeypatch.chdir("data")
    monkeypatch.setenv("JAXPT_DATA_DIR", ".")
    assert documents("text8") == ["theirs"]


LABELLED = 'label,Text\nx,"Well, ""yes"""\ny,\nz,no\n'


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", LABELLED.encode()),
        ("a.tsv.zst", zstd(b'label\ttext\nx\tWell, "yes"\nz\tno\n')),
        ("archive.zip", zipped(LABELLED, name="a.csv")),
        ("a.xlsx", workbook({"A": [("label", "text"), (1, 'Well, "yes"'), (2, "no")]})),
        ("a.json", json.dumps([{"text": 'Well, "yes"'}, {"text": "no"}], indent=1).encode()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_table_gives_its_text_column(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert documents(tmp_path / name) == ['Well, "yes"', "no"]
    with pytest.raises(UserError, match=r"no field 'body'.*data\.text_field"):
        Corpus(tmp_path / name, "body")


def test_a_table_that_is_named_txt_is_other_text(tmp_path):
    for name in ("a.csv", "a.csv.txt"):
        (tmp_path / name).write_text(LABELLED)
    assert documents(tmp_path / "a.csv.txt") == [LABELLED]
    assert Corpus(tmp_path / "a.csv").fingerprint() != Corpus(tmp_path / "a.csv.txt").fingerprint()


def test_a_named_set_of_pairs_gives_its_sentences(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXPT_DATA_DIR", str(tmp_path))
    (tmp_path / "glue/RTE").mkdir(parents=True)
    (tmp_path / "glue/RTE/train.tsv").write_text("index\tsentence1\tsentence2\tlabel\n0\ta\tb\tc\n")
    assert documents("rte") == ["a\nb"]


def test_a_readme_is_no_part_of_the_records_that_it_describes(tmp_path, capsys):
    (tmp_path / "README.md").write_text("About")
    (tmp_path / "0.jsonl.zst").write_bytes(zstd(b'{"text": "record"}'))
    assert documents(tmp_path) == ["record"]
    assert "README.md" in capsys.readouterr().err
    assert documents(f"{tmp_path}/*") == ["record", "About"]
    (tmp_path / "story.md").write_text("Once")
    assert documents(tmp_path) == ["record", "About", "Once"]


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


def test_unchanged_files_are_hashed_once(folder, monkeypatch):
    monkeypatch.setattr(cache, "_SETTLING_SECONDS", -1)
    before = fingerprints(folder)
    (folder / "b.txt").write_text("longer")
    monkeypatch.setattr(cache, "_sha256", lambda name, bar: "hashed again")
    assert fingerprints(folder) == before | {"b.txt": "hashed again"}


def test_compressed_files_and_workbooks_in_a_bucket(tmp_path):
    with stand_in_bucket(tmp_path) as bucket:
        (bucket / "texts").mkdir()
        (bucket / "texts/a.gz").write_bytes(gzip.compress(b"one"))
        (bucket / "texts/b.zip").write_bytes(zipped("text\ntwo\n", name="b.csv"))
        (bucket / "texts/c.xlsx").write_bytes(workbook({"A": [["text"], ["three"]]}))
        assert documents("gs://bucket/texts") == ["one", "two", "three"]


def test_an_office_lock_and_kaggles_metadata_are_not_trained_on(tmp_path):
    (tmp_path / "a.csv").write_text("text\nay\n")
    (tmp_path / "~$a.xlsx").write_bytes(b"\x03Ann" + b" " * 51 + "\x03Ann   ".encode("utf-16-le"))
    (tmp_path / "dataset-metadata.json").write_text('{"title": "A"}')
    assert documents(tmp_path) == ["ay"]
