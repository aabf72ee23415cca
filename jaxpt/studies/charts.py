"""A report's charts, each an SVG image."""

import base64
import contextlib
import io
import itertools
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib import rc_context, ticker
from matplotlib.figure import Figure

from jaxpt.studies.space import as_text
from jaxpt.utils.console import printable

# Okabe and Ito's, which readers with colour blindness tell apart.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#d55e00", "#cc79a7", "#56b4e9", "#000000")
GREY = "#c3c7cd"

_MAX_POINTS = 400  # of a curve
_LONGEST_TICK = 24
_STYLE: Any = {
    "text.parse_math": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "jaxpt",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#6b7280",
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#eceef1",
}


class Chart(NamedTuple):
    caption: str
    address: str  # a data: URL. As an image, an SVG can run no script.


class Curve(NamedTuple):
    steps: Sequence[int]
    values: Sequence[float]
    colour: str


class Dot(NamedTuple):
    setting: Any
    score: float
    deviation: float | None
    colour: str
    is_filled: bool


def draw_curves(metric: str, curves: Sequence[Curve]) -> Chart:
    """The first curve lies on top."""
    with _drawing("step", metric) as (axes, image):
        for curve in reversed(curves):
            steps, values = (_thinned(np.asarray(x, float)) for x in (curve.steps, curve.values))
            marker = "o" if len(steps) < 20 else None
            axes.plot(steps, values, color=curve.colour, lw=1.3, marker=marker, markersize=3)
        axes.xaxis.set_major_locator(ticker.MaxNLocator(5, integer=True))
        axes.xaxis.set_major_formatter("{x:,.0f}")
        _logarithmic_if_wide(axes, "y", [value for curve in curves for value in curve.values], 100)
    return chart_of(f"{metric} by step", image.getvalue())


def draw_scores(key: str, metric: str, dots: Sequence[Dot]) -> Chart:
    """The first dot lies on top."""
    settings = [dot.setting for dot in dots]
    are_numbers = all(type(setting) in (int, float) for setting in settings)
    names = sorted({as_text(setting) for setting in settings})
    with _drawing(key, metric) as (axes, image):
        for dot in reversed(dots):
            place = dot.setting if are_numbers else names.index(as_text(dot.setting))
            face = dot.colour if dot.is_filled else "white"
            axes.errorbar(place, dot.score, dot.deviation, fmt="o", color=dot.colour, mfc=face)
        if are_numbers:
            _logarithmic_if_wide(axes, "x", settings, 10)
            if len(names) <= 5:
                axes.set_xticks(sorted(set(settings)), map("{:g}".format, sorted(set(settings))))
        else:
            axes.set_xticks(range(len(names)), map(_tick, names), rotation=90 * (len(names) > 4))
            axes.set_xlim(-0.5, len(names) - 0.5)
        _logarithmic_if_wide(axes, "y", [dot.score for dot in dots], 100)
    return chart_of(f"{metric} against {key}", image.getvalue())


@contextlib.contextmanager
def figure_in(image: io.BytesIO, size: tuple[float, float]) -> Iterator[Any]:
    """A figure of so many inches, which ends up in the image as SVG."""
    with rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser draws the text
        figure = Figure(figsize=size, layout="constrained")
        yield figure
        figure.savefig(image, format="svg", metadata={"Date": None, "Creator": None})


@contextlib.contextmanager
def _drawing(x_label: str, y_label: str) -> Iterator[tuple[Any, io.BytesIO]]:
    image = io.BytesIO()
    with figure_in(image, (4.8, 3)) as figure:
        yield figure.add_subplot(xlabel=printable(x_label), ylabel=printable(y_label)), image


def chart_of(caption: str, image: bytes) -> Chart:
    return Chart(caption, f"data:image/svg+xml;base64,{base64.b64encode(image).decode()}")


def _thinned(values: np.ndarray) -> np.ndarray:
    """A long curve, as the means of its stretches."""
    if len(values) <= _MAX_POINTS:
        return values
    return np.array([stretch.mean() for stretch in np.array_split(values, _MAX_POINTS)])


def _logarithmic_if_wide(axes: Any, name: str, values: Sequence[float], ratio: float) -> None:
    if min(values) > 0 and max(values) >= ratio * min(values):
        axes.set(**{f"{name}scale": "log"})
        axis = getattr(axes, f"{name}axis")
        axis.set_major_formatter("{x:g}")
        axis.set_minor_formatter(ticker.NullFormatter())


def _tick(text: str) -> str:
    text = printable(text)
    return text if len(text) <= _LONGEST_TICK else f"…{text[1 - _LONGEST_TICK :]}"


def colours() -> Iterator[str]:
    """For things in order of rank: a colour for each of the first few, and then grey."""
    return itertools.chain(COLOURS, itertools.repeat(GREY))
