"""A table's LaTeX can go into a paper as it is."""

import re
import shutil
import subprocess

import pytest

from jaxpt.studies.cells import Cells, Entry, latex
from jaxpt.studies.names import short_names, without_paths
from tests.tables import HOSTILE


@pytest.mark.parametrize(
    ("text", "short"),
    [
        ("Trained on /home/ada/corpus.txt.", "Trained on corpus.txt."),
        ("Trained on ~/texts/, and ../more.", "Trained on texts, and more."),
        ("From gs://bucket/ada/run (runs/gpt).", "From run (gpt)."),
        (r"C:\Users\ada\a.txt", "a.txt"),
        (
            "init=out/bert data.train=[a/x.txt,'b/x.txt']",
            "init=bert data.train=[x.txt (a),'x.txt (b)']",
        ),
        ("out/gpt/checkpoints/500", "gpt at step 500"),
        ("On my texts/all of them.", "On all of them."),
    ],
)
def test_a_path_becomes_its_name(text, short):
    assert without_paths([text], ["my texts/all of them"])(text) == short


@pytest.mark.parametrize(
    "text",
    ["valid/loss", "P/R/F1", "1/4 and/or 0.5/0.25", "tokens / s", "https://a.org/b/c.pdf", HOSTILE],
)
def test_other_slashes_stay(text):
    assert without_paths([text])(text) == text


def test_names_stay_distinct():
    paths = ["/a/x/run", "/b/x/run", "/b/y/run", "/run", "/a/other"]
    names = short_names(paths)
    assert (len(set(names.values())), names["/a/other"]) == (5, "other")
    assert not any("/" in name for name in names.values())


@pytest.mark.parametrize(
    ("values", "kind", "text"),
    [
        ([38.3, 38.3], {}, "38.3"),
        ([38.3, 38.301], {}, "38.3"),
        ([38.2, 38.4], {}, "38.3 ± 0.14"),
        ([-0.001, 0.0], {}, "0.00"),
        ([1.9711, 1.9713], {"is_loss": True}, "1.971"),
        ([1.97, 1.972], {"is_loss": True}, "1.971 ± 0.001"),
        ([2e13, 2e13 + 0.01], {"is_cost": True}, "20T"),
        ([10, 12], {"is_cost": True}, "11 ± 1.41"),
    ],
)
def test_a_spread_that_rounds_to_zero_is_left_out(values, kind, text):
    table = Cells("Title", {("row", "column"): Entry(values, None, [], **kind)})
    assert table.entries["row", "column"].text() == text
    assert (r"\pm" in latex([table])) == ("±" in text)


def test_no_part_of_a_table_holds_a_path():
    entries = {
        ("/home/ada/a/run", "/home/ada/dev.txt"): Entry([1], None, ["On /home/ada/x.txt."]),
        ("/home/ada/b/run", "/home/ada/dev.txt"): Entry([], None, ["Failed: No ada/x y."]),
    }
    text = latex([Cells("Of /home/ada/t.py", entries, "See /home/ada/n.", "/home/ada/p.pdf")])
    assert ("ada" in text, "/" in text) == (False, False)
    assert all(part in text for part in ("run (a)", "run (b)", "On x.txt.", "Failed."))


def grid_of(names, columns):
    entries = {(n, c): Entry([11.1, 13.3], None, []) for n in names for c in columns}
    return Cells("Title", entries)


SCORES = ["valid/loss", "valid/bits_per_byte", "parameters", "tokens", "FLOPs", "seconds"]
LARGE = {
    "sweep": grid_of([f"dim={n} steps=160 cautious=False" for n in range(18)], SCORES),
    "long names": grid_of([f"{n} {'learning_rate=0.001,' * 6}" for n in range(40)], SCORES[:3]),
    "many columns": grid_of(["BERT", "μP & α"], [f"MNLI-m {n}" for n in range(20)]),
    "many rows": grid_of([f"row {n}" for n in range(70)], SCORES[:1]),
}


def test_a_small_table_is_one_plain_tabular():
    text = latex([grid_of(["a", "b"], SCORES[:2])])
    assert (text.count(r"\begin{tabular}"), "tabcolsep" in text) == (1, False)


def test_a_sweeps_scores_and_costs_stay_side_by_side():
    entries = {(row, name): Entry([3.7], None, []) for row, name in LARGE["sweep"].entries}
    assert latex([Cells("Title", entries)]).count(r"\begin{tabular}{l") == 1


@pytest.mark.parametrize("name", LARGE)
def test_a_large_table_is_wrapped_or_continued_and_keeps_every_cell(name):
    table = LARGE[name]
    text = latex([table])
    assert ("parameters" in text) == ("parameters" in table.columns)  # a word stays whole
    assert text.count(r"12.2 $\pm$ 1.56") == len(table.entries)
    for page in text.split(r"\begin{table}")[1:]:
        assert page.count(r"\\") <= 45
        for row in re.findall(r"(?m)^.* \\\\$", page):
            cells = re.sub(r"\\(begin|end){tabular}\S*?(@{}}|(?= ))|\\pm|\$", "", row).split(" & ")
            assert sum(max(map(len, cell.split(r"\\"))) for cell in cells) < 90, row


@pytest.mark.full
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not installed")
@pytest.mark.parametrize("points", [10, 11, 12])
def test_a_large_table_fits_the_page(tmp_path, points):
    start = rf"\documentclass[{points}pt]{{article}}\begin{{document}}"
    (tmp_path / "paper.tex").write_text(rf"{start}{latex(list(LARGE.values()))}\end{{document}}")
    command = ["pdflatex", "-interaction=nonstopmode", "-no-shell-escape", "paper"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, errors="replace")
    assert re.findall("(?m)^!.*|Overfull.*|Float too large.*", done.stdout) == []
    assert done.returncode == 0


@pytest.mark.full
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not installed")
def test_any_text_compiles(tmp_path):
    names = [HOSTILE, "[μP], α ≤ β² × Σ", '*"Łódź" --ą þ é «ß» – …', "中文 Жук 🙂 e\u0301 \u200b"]
    names.append(
        "".join(map(chr, [*range(0x21, 0x250), *range(0x370, 0x400), *range(0x2010, 0x2060)]))
    )
    entries = {(name, names[1]): Entry([1, 2], 3.5, [name]) for name in names}
    (tmp_path / "table.tex").write_text(latex([Cells(name, entries) for name in names[:4]]))
    source = r"\documentclass{article}\begin{document}\listoftables\input{table}\end{document}"
    (tmp_path / "paper.tex").write_text(source)
    for _ in range(2):  # the second reads the captions again
        command = ["pdflatex", "-interaction=nonstopmode", "-no-shell-escape", "paper"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, errors="replace")
        assert done.returncode == 0, re.findall("(?m)^!.*", done.stdout)
