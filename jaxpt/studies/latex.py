"""Tables in LaTeX that needs no package, and compiles whatever text is in it."""

import re
import unicodedata
from collections.abc import Iterator, Sequence

from jaxpt.utils.console import printable
from jaxpt.utils.wrapping import wrapped

_Cell = list[str]  # its lines
_Column = list[_Cell]  # the header first

# In ems: the text of the class `article` at 10 to 12 points, and the space between columns.
_WIDTH, _PADDING = 35, 1.3
_TIGHT = r"\footnotesize\setlength{\tabcolsep}{0.35em}"
_TIGHT_WIDTH, _TIGHT_PADDING = 39.5, 0.7
_NAMES_WIDTH, _HEADER_WIDTH = 8, 5  # the least that either is wrapped to
_LINES, _TIGHT_LINES = 35, 41  # of a page, beside a caption
_WIDTHS = (
    ("il.,:;!'`", 0.28),
    (" -fj", 0.34),
    ("()rstI", 0.4),
    ("cez", 0.45),
    ("0123456789/ago", 0.5),
    ("bdhknpquvxy", 0.56),
    ("mMW", 1.03),
)
_MARKUP_WIDTHS = {r"\_": 0.4, "{[}": 0.28, "{]}": 0.28, "{}": 0}
_SIGN = re.compile(r"\$[^$]*\$|\\[a-z]+\{\}|\{(?:[^{}]|\{[^{}]*\})*\}|\\.|.")

_GREEK = (
    "α alpha β beta γ gamma δ delta ε varepsilon ϵ epsilon ζ zeta η eta θ theta ι iota κ kappa "
    "λ lambda μ mu µ mu ν nu ξ xi π pi ρ rho σ sigma ς varsigma τ tau υ upsilon φ varphi ϕ phi "
    "χ chi ψ psi ω omega Γ Gamma Δ Delta Θ Theta Λ Lambda Ξ Xi Π Pi Σ Sigma Υ Upsilon Φ Phi "
    "Ψ Psi Ω Omega"
)
_SYMBOLS = (
    "± pm × times · cdot ≤ leq ≥ geq ≠ neq ≈ approx ∼ sim ∝ propto ∞ infty √ surd ℓ ell ∈ in "
    "→ rightarrow ← leftarrow ↔ leftrightarrow ↑ uparrow ↓ downarrow"
)
_ESCAPES = {
    **{character: "\\" + character for character in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"{\fontencoding{T1}\selectfont\textquotedbl}",
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",  # after a line break they would be its arguments
    "−": "$-$",
    **{sign: rf"$\{name}$" for sign, name in re.findall(r"(\S) (\w+)", f"{_GREEK} {_SYMBOLS}")},
    **dict(zip("ΑΒΕΖΗΙΚΜΝΟΡΤΧο", "ABEZHIKMNOPTXo", strict=True)),
    **{sign: f"$^{{{n}}}$" for sign, n in zip("⁰¹²³⁴⁵⁶⁷⁸⁹⁻", "0123456789-", strict=True)},
    **{sign: f"$_{{{n}}}$" for n, sign in enumerate("₀₁₂₃₄₅₆₇₈₉")},
    # LaTeX knows these, but its default font encoding lacks them.
    **{one: rf"{{\fontencoding{{T1}}\selectfont {one}}}" for one in "ĄąĘęĮįŲųǪǫÐðÞþĐđŊŋ«»‹›‚„˛"},
}


def escape(text: str) -> str:
    text = printable(unicodedata.normalize("NFC", " ".join(text.split())))
    return re.sub("-(?=-)", "-{}", "".join(_ESCAPES.get(one, one) for one in text))


def table(caption: str, rows: Sequence[Sequence[str]], notes: Sequence[str] = ()) -> str:
    """`rows` begins with the header. All the text is escaped already.

    What is too large for a page is set tighter, and then goes on in further tables.
    """
    columns = [[[cell] for cell in column] for column in zip(*rows, strict=True)]
    width = sum(_column_width(column) + _PADDING for column in columns)
    if width <= _WIDTH and len(rows) <= _LINES:
        style, parts = r"\small", [columns]
    else:
        style, parts = _TIGHT, _narrowed(columns)
    pages, room = list[list[str]](), 0
    for part in parts:
        for tabular, height in _tabulars(part):
            if height > room:
                pages.append([])
                room = _TIGHT_LINES
            pages[-1] += [r"\par\medskip"] * bool(pages[-1]) + tabular
            room -= height + 1
    pages[-1] += [rf"\par{{\footnotesize {' '.join(notes)}\par}}"] * bool(notes)
    captions = [caption, *["Continued."] * (len(pages) - 1)]
    return "\n".join(_float(one, style, page) for one, page in zip(captions, pages, strict=True))


def _float(caption: str, style: str, body: Sequence[str]) -> str:
    lines = [rf"\centering{style}", rf"\caption{{{caption}}}", *body]
    listed = [rf"\addtocontents{{lot}}{{\detokenize{{{one}}}}}" for one in _fallbacks(caption)]
    return "\n".join(
        [r"\begin{table}", *_fallbacks("".join(lines)), *listed, *lines, r"\end{table}", ""]
    )


def _width(text: str) -> float:
    """In ems of Computer Modern, and rather too much. Without a package, TeX scales nothing."""

    def of(sign: str) -> float:
        if len(sign) > 1:
            is_raised = sign.startswith("$^")  # the letters of a cell's notes
            return _MARKUP_WIDTHS.get(sign, 0.4 * (len(sign) - 5) + 0.1 if is_raised else 0.85)
        if not sign.isascii():
            return 1 if sign < "\u0250" else 3.7  # which may show as its code point
        return next((width for signs, width in _WIDTHS if sign in signs), 0.79)

    return sum(map(of, _SIGN.findall(text)))


def _column_width(column: _Column) -> float:
    return max(_width(line) for cell in column for line in cell)


def _narrowed(columns: Sequence[_Column]) -> list[list[_Column]]:
    """Groups of columns that each fit a page, beside the rows' names. Long text is wrapped."""

    def wrap(cell: _Cell, room: float) -> _Cell:
        return wrapped(_SIGN.findall(cell[0]), room, _width)

    def width(some: Sequence[_Column]) -> float:
        return sum(_column_width(column) + _TIGHT_PADDING for column in some)

    names, *others = columns
    room = _TIGHT_WIDTH - _TIGHT_PADDING - min(_column_width(names), _NAMES_WIDTH)
    groups: list[list[_Column]] = [[]]
    for header, *cells in others:
        body = [wrap(cell, room - _TIGHT_PADDING) for cell in cells]
        words = [min(_width(word), _NAMES_WIDTH) for word in re.findall("[^ /_]+.?", header[0])]
        column = [wrap(header, max(_column_width([[""], *body]), _HEADER_WIDTH, *words)), *body]
        if groups[-1] and width([*groups[-1], column]) > room:
            groups.append([])
        groups[-1].append(column)
    return [
        [[wrap(name, _TIGHT_WIDTH - _TIGHT_PADDING - width(group)) for name in names], *group]
        for group in groups
    ]


def _tabulars(columns: Sequence[_Column]) -> Iterator[tuple[list[str], int]]:
    """The source and the height in lines of each piece that fits a page."""

    def height(rows: Sequence[Sequence[_Cell]]) -> int:
        return sum(max(map(len, row)) for row in rows)

    def source(row: Sequence[_Cell], place: str = "t") -> str:
        cells = (_stacked(cell, place, "r" if at else "l") for at, cell in enumerate(row))
        return " & ".join(cells) + r" \\"

    header, *rows = zip(*columns, strict=True)
    pieces: list[list[Sequence[_Cell]]] = [[]]
    for row in rows:
        if pieces[-1] and height([header, *pieces[-1], row]) > _TIGHT_LINES:
            pieces.append([])
        pieces[-1].append(row)
    for piece in pieces:
        lines = [
            rf"\begin{{tabular}}{{l{'r' * (len(header) - 1)}}}",
            *(r"\hline", source(header, "b"), r"\hline", *map(source, piece), r"\hline"),
            r"\end{tabular}",
        ]
        yield lines, height([header, *piece])


def _stacked(cell: _Cell, place: str, side: str) -> str:
    lines = r"\\".join(cell)
    stack = rf"\begin{{tabular}}[{place}]{{@{{}}{side}@{{}}}}{lines}\end{{tabular}}"
    return stack if len(cell) > 1 else lines


def _fallbacks(text: str) -> list[str]:
    """pdfLaTeX would stop at a character that the document has no font for. It shows its number."""
    return [
        rf"\expandafter\providecommand\csname u8:\detokenize{{{one}}}\endcsname{{U+{ord(one):04X}}}"
        for one in sorted(set(text))
        if not one.isascii()
    ]
