"""A table's picture can be read: every axis has numbers, and every score is drawn."""

import types
from xml.etree import ElementTree

import numpy as np
import pytest

from jaxpt.formats import figures
from jaxpt.studies import plots
from jaxpt.studies.cells import Entry
from jaxpt.studies.curves import Line
from jaxpt.studies.plots import draw_table


def drawn(rows, against):
    entries = {
        (row, column): Entry([] if value is None else [value], None, [], column == "cost")
        for row, cells in rows.items()
        for column, value in cells.items()
    }
    table = types.SimpleNamespace(
        sheet=types.SimpleNamespace(against=against, axis="axis", title=""),
        paths=[],
        entries=entries,
        rows=list(rows),
        columns=list(dict.fromkeys(column for _, column in entries)),
    )
    image = draw_table(table)
    return image and ElementTree.fromstring(image)


def groups(svg, kind):
    return [group for group in svg.iter() if group.get("id", "").startswith(f"{kind}_")]


def words(*elements):
    return [text.text for element in elements for text in element.findall(".//{*}text")]


def numbers_below(svg):
    return [list(map(float, words(*groups(axes, "xtick")))) for axes in groups(svg, "axes")]


@pytest.mark.parametrize(
    ("costs", "numbers"),
    [((2e11, 6e11), [1e11, 1e12]), ((2e13, 2e13), [1e13, 1e14]), ((10, 100), [1, 10, 100, 1000])],
)
def test_every_panel_has_the_same_numbered_axis(costs, numbers):
    rows = {"a": {"cost": costs[0], "x": 1, "y": 2}, "b": {"cost": costs[1], "x": 3, "z": 4}}
    assert numbers_below(drawn(rows, "cost")) == [numbers] * 3


def test_columns_are_ticked_at_their_numbers_and_zero_is_off_the_axis():
    assert numbers_below(drawn({"a": {"x": 1, "y": 2, "z": 3}}, [0, 2, 5])) == [[2, 5]]


def test_a_row_without_a_cost_is_a_dashed_line():
    rows = {"random": {"cost": None, "x": 1}, "trained": {"cost": 5, "x": 2}}
    svg = drawn(rows, "cost")
    assert words(*groups(svg, "legend")) == ["random", "trained"]
    assert b"stroke-dasharray" in ElementTree.tostring(*groups(svg, "axes"))
    assert drawn({"random": rows["random"]}, "cost") is None


LONG = "valid/wikipedia-sentences-2018-en/bits_per_byte_of_it"
RED = plots.Style("red")


def curve(label, values):
    return plots.curves("step", label, [(RED, Line(np.array([1, 2]), np.array(values)))])


@pytest.mark.parametrize(
    ("label", "draw"),
    [
        ("learning_rate", curve("learning_rate", [1e-4, 2.7e-4])),  # its numbers are wide
        (LONG, curve(LONG, [1, 2])),
        (LONG, plots.scores(f"model.{LONG}", LONG, [plots.Dot(1, 2, None, RED, True)])),
    ],
    ids=["wide numbers", "long metric", "long key"],
)
def test_no_label_is_clipped(monkeypatch, label, draw):
    save, saved = figures.save, []

    def save_and_measure(figure, *arguments):
        save(figure, *arguments)
        saved.append((figure, figure.get_tightbbox()))

    monkeypatch.setattr(figures, "save", save_and_measure)
    chart = plots.Chart("", draw)
    chart.svg()
    chart.pdf({plots.Style(colour): 40 * "n" for colour in figures.COLOURS})
    for figure, box in saved:
        assert (box.min >= 0).all()
        assert (box.max <= figure.get_size_inches()).all()
        assert figure.axes[0].get_ylabel().replace("\n", "") == label
    assert len(saved) == 2
