"""Each limit on size and nesting, through every reader that it guards."""

import gzip
import json
import os
import random
import tracemalloc

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jaxpt.data import conll, readers, squad, tables
from jaxpt.data.corpus import Corpus
from jaxpt.data.labelled import as_number
from jaxpt.data.parallel import Languages, ParallelText
from jaxpt.data.word_sets import read_analogies, read_rated_pairs
from jaxpt.evaluation.prompted.readers import read_coqa, read_winograd
from jaxpt.formats.vectors import read_vectors
from jaxpt.utils.errors import UserError
from tests.saved import COMPRESSORS, workbook, zipped


def corpus(path):
    return list(Corpus(path).documents())


def table(path):
    return list(tables.read_table(path, [{"text": "text"}]))


def parallel(path):
    return list(ParallelText(path, Languages()))


def winograd(path):
    return list(read_winograd(path))


def read_tagged(path):
    return list(conll.read_tagged(path))


def read_squad(path):
    return list(squad.read_squad(path))


JSON_READERS = [corpus, table, read_squad, read_coqa]
WHOLE_READERS = [*JSON_READERS, read_tagged, read_analogies, read_rated_pairs, winograd]


@pytest.fixture
def file(tmp_path):
    def write(content):
        (tmp_path / "data").write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / "data"

    return write


def record_with(extra):
    """One that suits every reader of JSON."""
    turn = [{"input_text": "a"}]
    story = {"story": "a", "questions": turn, "answers": turn, "question": "a", "context": "a"}
    story["qas"] = [{"question": "a", "answers": ["a"]}]
    return f'{{"text": "a", "data": {json.dumps([story])}, "extra": {extra}}}'


@pytest.mark.parametrize("read", JSON_READERS)
def test_json_has_at_most_100_levels_and_4300_digits(file, read):
    for extra in ("[" * 99 + "1" + "]" * 99, "9" * 4300):
        assert len(read(file(record_with(extra)))) == 1
    for extra, limit in [
        ("[" * 100 + "]" * 100, "100 levels"),
        ('{"a":' * 100_000, "100 levels"),
        ("9" * 4301, "4,300 digits"),
    ]:
        with pytest.raises(UserError, match=f"data.*more than {limit}"):
            read(file(record_with(extra)))


@pytest.mark.parametrize("read", [corpus, parallel])
@pytest.mark.parametrize("end", ["", "\n"])
def test_a_line_has_a_limit(file, read, end, monkeypatch):
    first, second = '{"text":\t"a"}', '{"text":\t"' + "a" * 1_500_000 + '"}'
    if read is parallel:  # two cells, and not JSON
        first, second = (line.replace("{", "(") for line in (first, second))
    path = file(f"{first}\n{second}{end}")
    monkeypatch.setattr(readers, "_LONGEST_LINE", len(second))
    assert len(read(path)) == 2
    monkeypatch.setattr(readers, "_LONGEST_LINE", len(second) - 1)
    with pytest.raises(UserError, match=r"data, line 2: .*more than 1,500,011 characters"):
        read(path)


def test_a_corpus_of_text_has_no_limit_on_its_lines_or_its_size(file, monkeypatch):
    monkeypatch.setattr(readers, "_LONGEST_LINE", 10)
    monkeypatch.setattr(readers, "_LARGEST_WHOLE", 10)
    assert "".join(Corpus(file("word " * 100)).texts()) == "word " * 100


@pytest.mark.parametrize("read", WHOLE_READERS[1:])
def test_a_huge_file_is_refused_unread(file, read):
    os.truncate(path := file("text\n"), 2**31 + 1)  # sparse, and its zeros would be an error
    with pytest.raises(UserError, match="data holds more than 2 GiB"):
        read(path)


@pytest.mark.parametrize(
    ("read", "encoding"), [*((read, "utf-8") for read in WHOLE_READERS), (table, "cp1252")]
)
def test_what_is_read_whole_is_counted_after_decompression(file, read, encoding, monkeypatch):
    monkeypatch.setattr(readers, "_LARGEST_WHOLE", 1000)
    rows = "café,a,b,b\n".encode(encoding) * 200
    with pytest.raises(UserError, match=r"data holds more than .* GiB"):
        read(file(gzip.compress(b"text,question,context,answer\n" + rows)))


@pytest.mark.parametrize("compress", COMPRESSORS)
def test_a_decompression_bomb_is_refused_and_ordinary_text_is_not(file, compress, monkeypatch):
    monkeypatch.setattr(readers, "_ANY_EXPANSION_BYTES", 1000)
    monkeypatch.setattr("jaxpt.formats.vectors._UNTOUCHED_BUCKETS_BYTES", 2000)
    bomb = compress(b"a" * 2**20) * (1 if compress is zipped else 16)
    for read in (corpus, table, parallel, read_tagged, read_vectors):
        with pytest.raises(UserError, match="data expands more than 500 times"):
            read(file(bomb))
    with readers.open_binary(file(bomb)) as content, pytest.raises(UserError, match="500 times"):
        content.seek(0, os.SEEK_END)  # as a reader of Parquet does
    text = " ".join(random.Random(0).choices(["the", "cat", "sat"], k=20_000))
    assert corpus(file(compress(text.encode()))) == [text]


def test_a_small_parquet_file_cannot_stand_for_a_huge_table(tmp_path, monkeypatch):
    pq.write_table(pa.table({"text": ["a" * 1000] * 1000}), path := tmp_path / "data")
    assert len(table(path)) == 1000
    monkeypatch.setattr(readers, "_LARGEST_WHOLE", 10 * path.stat().st_size)
    with pytest.raises(UserError, match="data holds more than"):
        table(path)
    monkeypatch.setattr(tables, "_MAX_PARQUET_ROWS", 999)
    with pytest.raises(UserError, match="data has more than 999 rows"):
        table(path)


def test_a_small_workbook_cannot_stand_for_a_huge_table(file, monkeypatch):
    path = file(workbook({"Sheet": [["text"], *[["a"]] * 1000]}))
    assert len(table(path)) == 1000
    monkeypatch.setattr(readers, "_LARGEST_WHOLE", 2 * path.stat().st_size)
    with pytest.raises(UserError, match="data holds more than"):
        table(path)


@pytest.mark.parametrize("row", ['"a, b",1', '"a, b"\t1', '{"text": "a, b", "label": 1}'])
def test_rows_are_streamed(file, row):
    header = "" if "{" in row else "text" + row[-2] + "label\n"
    path = file(header + f"{row.replace('a, b', 'a, b' * 1000)}\n" * 8000)
    tracemalloc.start()
    try:
        assert sum(1 for _ in tables.read_table(path, [{"text": "text"}])) == 8000
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 2
    finally:
        tracemalloc.stop()


def test_a_table_has_a_limit_on_its_columns(file):
    with pytest.raises(UserError, match="more than 100,000 columns"):
        table(file("text" + "," * 100_000))


@pytest.mark.parametrize("delimiter", ",\t")
def test_a_huge_cell_is_read_even_in_the_first_row(file, delimiter):
    text = "a b" * 100_000
    path = file(f'"{text}"{delimiter}1\nc{delimiter}0\n')
    tracemalloc.start()
    try:
        rows = list(tables.read_table(path, [{"text": "1", "label": "2"}]))
        assert tracemalloc.get_traced_memory()[1] < 10e6
    finally:
        tracemalloc.stop()
    assert [tuple(row.values.values()) for row in rows] == [(text, "1"), ("c", "0")]


def test_a_long_run_of_digits_is_no_number(file):
    digits = "1" * 100_000 + "x"
    assert as_number(digits) is None
    with pytest.raises(UserError, match="line 2"):
        read_rated_pairs(file(f"a,b,1\nc,d,{digits}\n"))


def test_text_vectors_have_limits_on_their_lines_and_dimensions(file):
    assert read_vectors(file("a" + " 1" * 65_536 + "\n")).vectors.shape == (1, 65_536)
    with pytest.raises(UserError, match="more than 65,536 numbers"):
        read_vectors(file("a" + " 1" * 65_537 + "\n"))
    with pytest.raises(UserError, match=r"not a file of word vectors.*more than 8 MiB"):
        read_vectors(file("some prose " * 800_000))


def test_xml_entities_do_not_multiply(file):
    entities = "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(9))
    with pytest.raises(UserError, match="amplification"):
        winograd(file(f'<!DOCTYPE a [<!ENTITY e0 "{"a" * 1000}">{entities}]><a>&e9;</a>'))
