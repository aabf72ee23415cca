"""One HTML page that needs no other file and runs no script. All text in it is escaped."""

import dataclasses
import importlib.resources
import shlex
from collections.abc import Sequence
from typing import Any

import jinja2

from jaxpt.studies.charts import Chart
from jaxpt.studies.summary import Table
from jaxpt.utils.console import printable, readable


@dataclasses.dataclass(frozen=True)
class Section:
    """A heading, and whichever of these parts it has, in this order."""

    title: str
    text: str = ""
    legend: Sequence[tuple[str, str]] = ()  # colours, and what each stands for
    charts: Sequence[Chart] = ()
    table: Table | None = None
    notes: Sequence[str] = ()
    commands: Sequence[Sequence[str]] = ()  # each the arguments of `jaxpt`
    is_folded: bool = False


def render(title: str, text: str, sections: Sequence[Section]) -> str:
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: printable(str(value)),
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(readable=readable, shell=shlex.join, numeric=_numeric_columns)
    template = importlib.resources.files(__package__).joinpath("page.html").read_text("utf-8")
    return environment.from_string(template).render(title=title, text=text, sections=sections)


def _numeric_columns(table: Table) -> list[bool]:
    def is_number(value: Any) -> bool:
        return value is None or type(value) in (int, float)

    return [all(is_number(row[i]) for row in table.rows) for i in range(len(table.header))]
