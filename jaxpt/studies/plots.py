"""The charts of reports and tables, each an SVG image."""

import contextlib
import io
import itertools
import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib import rc_context, ticker
from matplotlib.figure import Figure

from jaxpt.storage.metrics import Scores
from jaxpt.studies.cells import Filled
from jaxpt.studies.jobs import Goal, as_text
from jaxpt.utils.console import printable

# Okabe and Ito's, which readers with colour blindness tell apart.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#d55e00", "#cc79a7", "#56b4e9", "#000000")
GREY = "#c3c7cd"

_MAX_POINTS = 400  # of a curve
_MAX_TICK_LENGTH = 24
_MARKERS = "os^D"
_PANEL_WIDTH, _LEGEND_WIDTH, _HEIGHT = 3.4, 1.6, 3.2
_PANELS_ACROSS = 2
_MAX_TICKS = 5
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

Charts = dict[str, bytes]  # images, by caption


def colours() -> Iterator[str]:
    """For things in order of rank: a colour for each of the first few, and then grey."""
    return itertools.chain(COLOURS, itertools.repeat(GREY))


def draw_curves(metrics: Iterable[str], logs: Sequence[tuple[list[Scores], str]]) -> Charts:
    """A chart for each metric that any run has logged. A run has a colour; the first is on top."""
    charts = {}
    for metric in metrics:
        score = Goal(metric, "min").score
        curves = [
            (np.array(points, float), colour)
            for log, colour in reversed(logs)
            if (points := [(line["step"], line[metric]) for line in log if score(line) is not None])
        ]
        if not curves:
            continue
        with _drawing("step", metric) as (axes, image):
            for curve, colour in curves:
                steps, values = map(_thinned, curve.T)
                marker = "o" if len(steps) < 20 else None
                axes.plot(steps, values, color=colour, lw=1.3, marker=marker, markersize=3)
            axes.xaxis.set_major_locator(ticker.MaxNLocator(5, integer=True))
            axes.xaxis.set_major_formatter("{x:,.0f}")
            _logarithmic_if_wide(axes, "y", [y for curve, _ in curves for y in curve[:, 1]], 100)
        charts[f"{metric} by step"] = image.getvalue()
    return charts


class Dot(NamedTuple):
    setting: Any
    score: float
    std: float | None
    colour: str
    is_filled: bool


def draw_scores(key: str, metric: str, dots: Sequence[Dot]) -> bytes:
    """A sweep's scores against one key. The first dot is on top."""
    settings = [dot.setting for dot in dots]
    are_numbers = all(type(setting) in (int, float) for setting in settings)
    names = sorted({as_text(setting) for setting in settings})
    with _drawing(key, metric) as (axes, image):
        for dot in reversed(dots):
            place = dot.setting if are_numbers else names.index(as_text(dot.setting))
            face = dot.colour if dot.is_filled else "white"
            axes.errorbar(place, dot.score, dot.std, fmt="o", color=dot.colour, mfc=face)
        if are_numbers:
            _logarithmic_if_wide(axes, "x", settings, 10)
            if len(names) <= 5:
                axes.set_xticks(sorted(set(settings)), map("{:g}".format, sorted(set(settings))))
        else:
            axes.set_xticks(range(len(names)), map(_tick, names), rotation=90 * (len(names) > 4))
            axes.set_xlim(-0.5, len(names) - 0.5)
        _logarithmic_if_wide(axes, "y", [dot.score for dot in dots], 100)
    return image.getvalue()


class _Point(NamedTuple):
    place: float | None  # None for a baseline, which has no cost
    mean: float
    std: float


def draw_table(table: Filled) -> bytes | None:
    """A table's scores against a column or a number for each column, if it asks for that."""
    panels = _panels(table) if table.sheet.against else {}
    points = [point for rows in panels.values() for row in rows.values() for point in row]
    places = sorted({point.place for point in points if point.place})
    if not places:
        return None

    styles = itertools.cycle(itertools.product(_MARKERS, COLOURS))
    style, image = dict(zip(table.rows, styles, strict=False)), io.BytesIO()
    handles: dict[str, Any] = {}
    across = min(len(panels), _PANELS_ACROSS)
    down = math.ceil(len(panels) / across)
    size = (max(_PANEL_WIDTH * across, 4.8) + _LEGEND_WIDTH, _HEIGHT * down)
    with _figure(image, size) as figure:
        for number, (panel, rows) in enumerate(panels.items(), 1):
            axes = figure.add_subplot(down, across, number, ylabel=printable(panel))
            _set_axis(axes, table, places)
            handles |= {row: _draw(axes, rows[row], *style[row]) for row in rows}
        drawn = [row for row in table.rows if row in handles]
        figure.legend(
            [handles[row] for row in drawn],
            list(map(printable, drawn)),
            loc="outside right center",
            frameon=False,
        )
    return image.getvalue()


def _panels(table: Filled) -> dict[str, dict[str, list[_Point]]]:
    """The points of each panel and row."""
    against, entries = table.sheet.against, table.entries
    panels: dict[str, dict[str, list[_Point]]] = {}
    for (row, column), entry in entries.items():
        if isinstance(against, str):
            panel, place = column, entries[row, against].mean if (row, against) in entries else None
        else:
            panel, place = "score", against[table.columns.index(column)]
        is_on_axis = place is None or place > 0
        if is_on_axis and entry.mean is not None and not entry.is_cost and column != against:
            point = _Point(place, entry.mean, entry.std or 0)
            panels.setdefault(panel, {}).setdefault(row, []).append(point)
    return panels


def _set_axis(axes: Any, table: Filled, places: list[float]) -> None:
    """The same in every panel. Left to itself, an axis shorter than a decade gets no numbers."""
    against = table.sheet.against
    axes.set(xlabel=printable(table.sheet.axis or str(against)), xscale="log")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter("")
    if isinstance(against, str) or len(places) > _MAX_TICKS:
        low, high = math.log10(places[0]), math.log10(places[-1])
        axes.set_xlim(10.0 ** (math.ceil(low) - 1), 10.0 ** (math.floor(high) + 1))
    else:
        axes.set_xticks(places)


def _draw(axes: Any, points: list[_Point], marker: str, colour: str) -> Any:
    if points[0].place is None:
        return axes.axhline(points[0].mean, color=colour, lw=1.2, linestyle="--")
    return axes.errorbar(
        *zip(*points, strict=True), marker=marker, color=colour, lw=1.2, markersize=5
    )


@contextlib.contextmanager
def _figure(image: io.BytesIO, size: tuple[float, float]) -> Iterator[Any]:
    """A figure of so many inches, which ends up in the image as SVG."""
    with rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser draws the text
        figure = Figure(figsize=size, layout="constrained")
        yield figure
        figure.savefig(image, format="svg", metadata={"Date": None, "Creator": None})


@contextlib.contextmanager
def _drawing(x_label: str, y_label: str) -> Iterator[tuple[Any, io.BytesIO]]:
    image = io.BytesIO()
    with _figure(image, (4.8, 3)) as figure:
        yield figure.add_subplot(xlabel=printable(x_label), ylabel=printable(y_label)), image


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
    return text if len(text) <= _MAX_TICK_LENGTH else f"…{text[1 - _MAX_TICK_LENGTH :]}"
