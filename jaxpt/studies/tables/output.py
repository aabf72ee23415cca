"""A table as text for a terminal, Markdown, CSV and LaTeX. Names and notes stay text in each."""

import re
from collections.abc import Callable, Sequence

from jaxpt.studies.tables.results import Entry, Filled
from jaxpt.utils.console import aligned, csv_line, printable

_PREFIXES = ("", "k", "M", "G", "T", "P", "E", "Z")
_MARKDOWN_SYNTAX = re.compile(r"[\\`*_\[\]<>|&$~#!]")
_LATEX = {
    **{character: "\\" + character for character in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",  # after a line break they would be its arguments
    "±": r"$\pm$",
    "×": r"$\times$",
}


def _number(value: float, is_cost: bool) -> str:
    if not is_cost:
        return f"{value:,.{2 if abs(value) < 10 else 1}f}"
    power = min((len(f"{float(f'{value:.3g}'):.0f}") - 1) // 3, len(_PREFIXES) - 1)
    return f"{value / 1000**power:.3g}{_PREFIXES[power]}"


def grid(
    table: Filled, escape: Callable[[str], str] = str, marks: str = " [{}]"
) -> list[list[str]]:
    """The header and the rows. A cell is ours, the letters of its notes, and the paper's."""

    def cell(entry: Entry | None) -> str:
        if entry is None:
            return ""
        ours = "" if entry.mean is None else _number(entry.mean, entry.is_cost)
        ours += "" if entry.deviation is None else f" ± {_number(entry.deviation, entry.is_cost)}"
        letters = ",".join(table.marks[note] for note in entry.notes)
        paper = "" if entry.paper is None else f" ({entry.paper:g})"
        return (escape(ours) + (marks.format(letters) if letters else "") + paper).strip()

    return [
        ["", *map(escape, table.columns)],
        *(
            [escape(row), *(cell(table.entries.get((row, column))) for column in table.columns)]
            for row in table.rows
        ),
    ]


def _one_line(text: str) -> str:
    return printable(" ".join(text.split()))


def terminal(tables: Sequence[Filled]) -> str:
    parts = []
    for table in tables:
        notes = [f"[{letter}] {note}" for note, letter in table.marks.items()]
        parts += [_one_line(table.sheet.title), "\n".join(aligned(grid(table, _one_line)))]
        parts.append("\n".join(map(_one_line, filter(None, [table.caption, *notes]))))
    return "\n\n".join(filter(None, parts)) + "\n"


def markdown(tables: Sequence[Filled]) -> str:
    def escape(text: str) -> str:
        return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", _one_line(text))

    parts = []
    for table in tables:
        header, *rows = grid(table, escape, "<sup>{}</sup>")
        lines = [f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows)]
        notes = [f"- <sup>{letter}</sup> {escape(note)}" for note, letter in table.marks.items()]
        parts += [f"### {escape(table.sheet.title)}", "\n".join(lines), escape(table.caption)]
        parts.append("\n".join(notes))
    return "\n\n".join(filter(None, parts)) + "\n"


def latex(tables: Sequence[Filled]) -> str:
    """It needs no package."""

    def escape(text: str) -> str:
        return "".join(_LATEX.get(character, character) for character in _one_line(text))

    lines = []
    for table in tables:
        header, *rows = (" & ".join(row) + r" \\" for row in grid(table, escape, "$^{{{}}}$"))
        notes = [f"$^{{{letter}}}${escape(note)}" for note, letter in table.marks.items()]
        lines += [
            r"\begin{table}",
            r"\centering",
            rf"\caption{{{escape(table.sheet.title)}. {escape(table.caption)}}}",
            rf"\begin{{tabular}}{{l{'r' * len(table.columns)}}}",
            *(r"\hline", header, r"\hline", *rows, r"\hline"),
            r"\end{tabular}",
            rf"\par{{\footnotesize {' '.join(notes)}\par}}",
            r"\end{table}",
            "",
        ]
    return "\n".join(lines)


def csv(tables: Sequence[Filled]) -> str:
    """A line for each cell."""
    lines = [
        csv_line(
            ["table", "row", "column", "ours", "deviation", "seeds", "paper", "source", "notes"]
        )
    ]
    for table in tables:
        for (row, column), entry in table.entries.items():
            ours = [entry.mean, entry.deviation, len(entry.values)]
            paper = [entry.paper, None if entry.paper is None else table.sheet.source]
            lines.append(
                csv_line([table.sheet.title, row, column, *ours, *paper, " ".join(entry.notes)])
            )
    return "".join(lines)
