"""The style of every figure, and how it is saved. Matplotlib is imported only when one is drawn."""

import io
import math
import re
import warnings
from collections.abc import Callable
from typing import IO, Any

from jaxpt.utils.console import notice_once
from jaxpt.utils.wrapping import wrapped

# Okabe and Ito's, which readers with colour blindness tell apart.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#d55e00", "#cc79a7", "#56b4e9", "#000000")
GREY = "#c3c7cd"

# In inches: a figure in one of a paper's two columns, and the width of both.
COLUMN = (3.25, 2.4)
TEXT_WIDTH = 6.5
_LABEL_SHARE = 0.75  # of a panel's side, the rest of which its other axis takes
_EDGE = 0.01  # of a figure's width

_STYLE: Any = {
    "text.parse_math": False,
    "font.size": 8,
    "legend.fontsize": 7,
    "legend.frameon": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#6b7280",
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#eceef1",
    "savefig.dpi": 300,
}
# Publishers refuse the Type 3 fonts that Matplotlib embeds by default.
_FONTS_AND_IDS: Any = {"pdf.fonttype": 42, "svg.fonttype": "none", "svg.hashsalt": "jaxpt"}
_UNDATED = {
    "pdf": {"CreationDate": None, "Creator": None, "Producer": None},
    "svg": {"Date": None, "Creator": None, "Format": None, "Type": None},
}
_COORDINATES = re.compile(rb"(?m)^([ML]) (-?\d+\.\d\d)\d* (-?\d+\.\d\d)\d* $")


def picture(draw: Callable[[Any], Any], format: str, size: tuple[float, float] = COLUMN) -> bytes:
    """What `draw` puts on a figure of so many inches, as pdf, svg or png."""
    from matplotlib import style
    from matplotlib.figure import Figure

    image = io.BytesIO()
    with style.context(["default", _STYLE]), warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", "Glyph .* missing")
        figure = Figure(figsize=size, layout="constrained")
        draw(figure)
        _keep_labels_inside(figure)
        save(figure, image, format)
    if format == "svg":  # its viewer draws the text, and sees no millionths of a point
        return _COORDINATES.sub(rb"\1 \2 \3", image.getvalue())
    if any("Glyph" in str(one.message) for one in caught):
        notice_once("warning: The figures' font lacks some characters, which show as boxes.")
    return image.getvalue()


def _keep_labels_inside(figure: Any) -> None:
    """No layout shortens a label that is longer than its axis, and fixed margins never widen."""
    for axes in figure.axes:
        if place := axes.get_subplotspec():  # a colour bar has none
            down, across = place.get_geometry()[:2]
            width, height = figure.get_size_inches()
            # A figure's legend takes a part of its height.
            height = min(height / down, COLUMN[1]) if figure.legends else height / down
            _wrap(axes.xaxis.label, _LABEL_SHARE * width / across)
            _wrap(axes.yaxis.label, _LABEL_SHARE * height)
    if figure.axes and not figure.get_layout_engine():
        start = figure.axes[0].yaxis.get_tightbbox().x0 / figure.bbox.width
        figure.subplots_adjust(left=figure.subplotpars.left + max(_EDGE - start, 0))


def _wrap(label: Any, inches: float) -> None:
    from matplotlib.textpath import text_to_path

    def points(text: str) -> float:
        font = label.get_fontproperties()
        return text_to_path.get_text_width_height_descent(text, font, ismath=False)[0]

    if points(text := label.get_text()) > 72 * inches:
        label.set_text("\n".join(wrapped(text, 72 * inches, points)))


def save(figure: Any, file: IO[bytes], format: str, **options: Any) -> None:
    """The same figure always gives the same bytes."""
    from matplotlib import rc_context

    with rc_context(_FONTS_AND_IDS):
        figure.savefig(file, format=format, metadata=_UNDATED.get(format), **options)


def plain_ticks(axis: Any) -> None:
    """Numbers an axis as in 0.003, 1.5M and 2e13, once it has its scale and its data."""
    from matplotlib import ticker

    low, high = sorted(axis.get_view_interval())
    if axis.get_scale() == "log":
        decades = math.log10(high / low)
        multiples = (1,) if decades > 2.2 else (1, 3) if decades > 1.2 else (1, 2, 5)
        logarithmic = ticker.LogLocator(subs=multiples, numticks=9 if decades <= 2.2 else 6)
        axis.set_major_locator(logarithmic if decades > 0.8 else ticker.MaxNLocator(4))
        axis.set_minor_locator(ticker.NullLocator())
    largest = max(abs(low), abs(high))
    zero = 0 if axis.get_scale() == "log" else largest * 1e-12  # a tick has errors of rounding
    axis.set_major_formatter(lambda value, _: _short(value * (abs(value) > zero) + 0.0, largest))


def _short(value: float, largest: float) -> str:
    """`largest` chooses one notation for a whole axis."""
    if value and (largest >= 1e10 or abs(value) < 1e-4):
        digits, _, exponent = f"{value:.3e}".partition("e")
        return f"{float(digits):g}e{int(exponent)}"
    for unit, suffix in ((1e9, "B"), (1e6, "M"), (1e3, "k")):
        if largest >= 1e4 and abs(value) >= unit:
            return f"{value / unit:g}{suffix}"
    return f"{value:g}"
