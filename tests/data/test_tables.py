import contextlib
import csv
import datetime
import gzip
import io
import json
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxpt.data.tables import read_table
from jaxpt.utils.errors import UserError
from tests.saved import workbook, zipped, zstd

LAYOUTS = [{"text": "text", "label": "label"}]
ROWS = [("Café, très “bon”", "yes"), ('She said "no"; twice\nover', "no"), ("plain", "yes")]
CSV = 'text,label\n"Café, très “bon”",yes\n"She said ""no""; twice\nover",no\nplain,yes\n'
SEMICOLONS = 'text;label\nCafé, très “bon”;yes\n"She said ""no""; twice\nover";no\nplain;yes\n'
OBJECTS = [{"Label": label, "text": text} for text, label in ROWS]


def read(tmp_path, content, layouts=LAYOUTS, **options):
    path = tmp_path / "table.csv"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return list(read_table(path, layouts, **options))


def cells(rows):
    return [tuple(row.values.values()) for row in rows]


SAVED = {
    "clean": CSV,
    "pandas' columns": json.dumps({k: dict(enumerate(o[k] for o in OBJECTS)) for k in OBJECTS[0]}),
    "semicolons": SEMICOLONS,
    "tabs": SEMICOLONS.replace(";l", "\tl").replace(";y", "\ty").replace(";n", "\tn"),
    "byte-order mark": CSV.encode("utf-8-sig"),
    "utf-16": CSV.encode("utf-16"),
    "windows": SEMICOLONS.replace("\n", "\r\n").encode("cp1252"),
    "compressed windows": gzip.compress(CSV.encode("cp1252")),
    "header case": CSV.replace("text,label", '"Text", LABEL '),
    "title": "Reviews, by month\ntext\n\n" + CSV,
    "blank rows": CSV.replace("yes\n", "yes\n\n,\n"),
    "trailing delimiter": CSV.replace("yes\n", "yes,\n").replace(",no\n", ",no,\n"),
    "joined files": CSV.replace("plain", "text,label\nplain"),
    "zip": zipped(CSV),
    "zstd": zstd(CSV.encode()),
    "separator line": "sep=;\n" + SEMICOLONS,
    "commas in the header": SEMICOLONS.replace("label", "label;notes, if any, here, please")
    .replace("yes\n", "yes;\n")
    .replace(";no\n", ";no;\n"),
    "workbook": workbook({"Sheet": [("text", "label"), *ROWS]}),
    "workbook with a title and notes": workbook(
        {"Notes": [["Read me"]], "Data": [["Reviews"], [], ("Text", "Label"), *ROWS]}, (3, 2)
    ),
    "json lines": "\n\n".join(map(json.dumps, OBJECTS)),
    "json list": json.dumps(OBJECTS, indent=2),
}


@pytest.mark.parametrize("form", SAVED)
def test_every_way_of_saving_gives_the_same_rows(tmp_path, form):
    assert cells(read(tmp_path, SAVED[form])) == ROWS


# A row of nothing but blanks is skipped, so each cell has a letter.
CELL = st.text(st.sampled_from([*",;|\t\n\"' {[#é東\u2028\x85a1"]), max_size=6)
TABLES = st.lists(st.tuples(*[st.tuples(CELL, CELL).map("x".join)] * 2), min_size=1, max_size=4)


@pytest.mark.parametrize("delimiter", ",;\t|")
@given(rows=TABLES, quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]))
def test_what_the_csv_module_writes_comes_back(tmp_path_factory, delimiter, rows, quoting):
    rows = [(text.lstrip(" "), label.lstrip(" ")) for text, label in rows]
    writer = csv.writer(saved := io.StringIO(), delimiter=delimiter, quoting=quoting)
    writer.writerows([("text", "label"), *rows])
    with contextlib.redirect_stderr(io.StringIO()) as said:
        found = cells(read(tmp_path_factory.getbasetemp(), saved.getvalue()))
    # Between tabs, such a cell can look just like two rows with stray marks.
    is_ambiguous = delimiter == "\t" and any({"\t", "\n"} <= set("".join(row)) for row in rows)
    assert found == rows or (is_ambiguous and "save the file as CSV" in said.getvalue())


@given(rows=st.lists(st.tuples(st.text(), st.integers()), min_size=1), as_list=st.booleans())
def test_what_the_json_module_writes_comes_back(tmp_path_factory, rows, as_list):
    records = [{"text": text, "label": label} for text, label in rows]
    saved = json.dumps(records, indent=1) if as_list else "\n".join(map(json.dumps, records))
    assert cells(read(tmp_path_factory.getbasetemp(), saved)) == rows


def test_a_pipe_is_refused_because_its_first_rows_would_be_lost(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(UserError, match="a pipe"):
        read_table(tmp_path / "pipe", LAYOUTS)


def test_parquet(tmp_path):
    import pyarrow as pa
    import pyarrow.parquet as pq

    pq.write_table(pa.Table.from_pylist(OBJECTS), tmp_path / "table")
    assert cells(read_table(tmp_path / "table", LAYOUTS)) == ROWS


def test_a_row_is_placed_at_the_line_where_it_starts(tmp_path, capsys):
    rows = read(tmp_path, "A title\n\n" + CSV)
    assert [row.place.rpartition(" ")[2] for row in rows] == ["4", "5", "7"]
    assert "Skipped the 1 line(s) above" in capsys.readouterr().err


@pytest.mark.parametrize("ending", ["\n", "\t\n"])
def test_bare_quotes_between_tabs_swallow_no_row(tmp_path, ending):
    texts = ['" It opens', "nothing here", 'it closes "', '"Whole"']
    rows = read(tmp_path, "label\ttext\n" + "".join(f"1\t{text}{ending}" for text in texts))
    assert [row.values["text"] for row in rows] == texts


def test_one_column_is_not_split_at_commas(tmp_path):
    rows = read(tmp_path, 'text\nwell, yes\n"no, never"\n', optional={"label"})
    assert cells(rows) == [("well, yes",), ("no, never",)]


def test_a_workbooks_cells_are_those_of_its_csv(tmp_path):
    values = [1, 4.5, True, "#N/A", "007", datetime.date(2024, 5, 1)]
    rows = read(tmp_path, workbook({"A": [("text", "label"), *(("a", v) for v in values)]}, (3, 2)))
    assert [row.values["label"] for row in rows] == [
        "1",
        "4.5",
        "TRUE",
        "#N/A",
        "007",
        "2024-05-01",
    ]
    assert rows[0].place.endswith("table.csv, row 4")


@pytest.mark.parametrize(
    ("content", "texts"),
    [
        ('text\na\n""\n\ntext\nb\n\n\n', ["a", "", "", "text", "b"]),
        ("id,text\n1,a\n,\n\n3\n4,b\n", ["a", "", "", "b"]),
        (workbook({"A": [["text"], ["a"], [], ["b"]]}), ["a", "", "b"]),
        ('{"text": "a"}\n{}\n\n{"text": "b"}', ["a", None, "b"]),
    ],
    ids=["one column", "two columns", "workbook", "json"],
)
def test_every_row_can_be_kept(tmp_path, content, texts):
    rows = read(tmp_path, content, [{"text": "text"}], keep_blank=True)
    assert [row.values["text"] for row in rows] == texts


def test_a_cell_that_is_a_columns_name_is_no_header(tmp_path):
    with pytest.raises(UserError, match="there is no column 'text'"):
        read(tmp_path, "kind,body\nimage,a\ntext,b\nlink,c\n", [{"text": "text"}])


def test_without_a_header_the_separator_is_what_makes_rows_alike(tmp_path):
    rows = read(tmp_path, "well, yes;1\nno;0\na, b, c;1\n", [{"text": "1", "label": "2"}])
    assert cells(rows) == [("well, yes", "1"), ("no", "0"), ("a, b, c", "1")]


@pytest.mark.parametrize("as_list", [False, True])
def test_a_record_may_be_cut_anywhere_by_the_end_of_a_block(tmp_path, monkeypatch, as_list):
    records = [{"text": "é😀" * n, "label": [True, None, -1.5e30][n % 3]} for n in range(40)]
    saved = json.dumps(records, indent=1) if as_list else "\n".join(map(json.dumps, records))
    monkeypatch.setattr(
        "jaxpt.data.tables.read_blocks", lambda *_, **__: iter([saved[:20], *saved[20:]])
    )
    rows = read(tmp_path, saved)
    assert [row.values for row in rows] == records
    assert rows[-1].place.endswith("line 158" if as_list else "line 40")


def test_columns_by_number_have_no_header(tmp_path):
    rows = read(tmp_path, '3,Title,"One, two"\n1,Other,three\n', [{"text": "3", "label": "1"}])
    assert cells(rows) == [("One, two", "3"), ("three", "1")]


def test_a_first_row_without_a_header_may_span_lines(tmp_path):
    rows = read(tmp_path, '"one\ntwo";1\nthree;0\n', [{"text": "1", "label": "2"}])
    assert cells(rows) == [("one\ntwo", "1"), ("three", "0")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("Title\nText;stars\na;1\n", "line 2: there is no column 'label' among 'Text', 'stars'"),
        ("text,label\na,1\nb, c,1\n", "line 3 has 3 column"),
        ("text,label,note\na,1,\nb, c,1,\n", "line 3 has 4 column"),
        ("text,label\na,1\nb\n", "line 3 has 1 column"),
        ('text,label\na,1\n"b,1\nc,0\n', "line 3: a quotation mark opens"),
        ("text,label,label\na,1,0\n", "line 1: two columns are named 'label'"),
        ('{"text": "a", "label": 1}\n\n{"text": "b"}\n', "line 3: there is no column 'label'"),
        ('{"text": "a", "label": 1}\n{"text": \n', "line 2 is not JSON"),
        ('{"text": "a", "label": 1}\n[1]\n', "line 2 is not a JSON object"),
        ("text,label\né,1\n".encode() + b"\xe9,0\n", "line 3: byte 0xe9"),
        (workbook({"A": [("text", "label")]})[:-50], "damaged or cut short"),
        (workbook({"A": [[], ("text", "stars")]}), "row 2: there is no column 'label'"),
        (workbook(dict.fromkeys("AB", (("text", "label"),))), "several sheets.*'A', 'B'"),
        (
            workbook({"Notes": [("none",)], "B": [("review", "label"), ("a", 1)]}),
            "sheet 'B', row 1: there is no column 'text' among 'review', 'label'",
        ),
        (workbook({"A": [("Title",), ("review", "stars")]}), "row 2: .* among 'review', 'stars'"),
        (workbook({"A": []}), "is empty"),
        ('[{"text": "a", "label": 1},\n', "ends within its JSON list"),
        ("\n \n", "is empty"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_fault_is_named_with_its_line(tmp_path, content, message):
    with pytest.raises(UserError, match=f"table.csv.*{message}"):
        read(tmp_path, content)


@pytest.mark.parametrize(
    "content",
    [
        '"Row\nid",text,label\n1,a,x\n2,"b",y\n',
        'text,label,"Notes\n(optional)"\na,x,\n"b",y,\n',
        'text,label,"Notes\na,x,\n"b",y,\n',
    ],
)
def test_a_name_in_the_header_may_hold_a_line_break(tmp_path, capsys, content):
    assert cells(read(tmp_path, content)) == [("a", "x"), ("b", "y")]
    assert not capsys.readouterr().err
