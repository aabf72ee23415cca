"""A table's scores against one of its columns, or against a number for each column."""

import io
import itertools
import math
from typing import Any, NamedTuple

from jaxpt.studies import charts
from jaxpt.studies.tables.results import Filled
from jaxpt.utils.console import printable

_MARKERS = "os^D"
_PANEL_WIDTH, _LEGEND_WIDTH, _HEIGHT = 3.4, 1.6, 3.2
_PANELS_ACROSS = 2
_MAX_TICKS = 5


class _Point(NamedTuple):
    place: float | None  # None for a baseline, which has no cost
    mean: float
    deviation: float


def picture(table: Filled) -> bytes | None:
    """An SVG image, if the table asks for one and has scores."""
    panels = _panels(table) if table.sheet.against else {}
    points = [point for rows in panels.values() for row in rows.values() for point in row]
    places = sorted({point.place for point in points if point.place})
    if not places:
        return None

    styles = itertools.cycle(itertools.product(_MARKERS, charts.COLOURS))
    style, image = dict(zip(table.rows, styles, strict=False)), io.BytesIO()
    handles: dict[str, Any] = {}
    across = min(len(panels), _PANELS_ACROSS)
    down = math.ceil(len(panels) / across)
    size = (max(_PANEL_WIDTH * across, 4.8) + _LEGEND_WIDTH, _HEIGHT * down)
    with charts.figure_in(image, size) as figure:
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
            point = _Point(place, entry.mean, entry.deviation or 0)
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
