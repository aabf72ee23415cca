"""The parts that pages about runs and about sweeps share."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jaxpt.studies.charts import Chart, Curve, draw_curves
from jaxpt.studies.outcomes import Scores
from jaxpt.studies.page import Section
from jaxpt.studies.space import as_text
from jaxpt.studies.summary import Table


def curve_charts(metrics: Iterable[str], logs: Sequence[tuple[list[Scores], str]]) -> list[Chart]:
    """A chart for each metric that any of the runs has logged. Each run has its colour."""
    charts = []
    for metric in metrics:
        curves = []
        for log, colour in logs:
            lines = [line for line in log if _is_finite(line.get(metric))]
            if lines:
                steps, values = ([line[name] for line in lines] for name in ("step", metric))
                curves.append(Curve(steps, values, colour))
        if curves:
            charts.append(draw_curves(metric, curves))
    return charts


def settings_section(title: str, values: Mapping[str, Any]) -> Section:
    rows = [[key, as_text(value)] for key, value in sorted(values.items())]
    return Section(title, table=Table(["key", "value"], rows), is_folded=True)


def _is_finite(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)
