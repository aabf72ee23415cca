"""A picture of one layer's attention: a panel per head, with the tokens on its axes."""

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxpt.core.errors import UserError
from jaxpt.core.files import PathLike, replacing
from jaxpt.core.progress import warn
from jaxpt.formats.word_map import picture_format

_MOST_TOKENS = 128
_LONGEST_LABEL = 20
_CELL_INCHES, _LETTER_INCHES, _LABEL_POINTS = 0.17, 0.075, 8
_DPI, _MOST_PIXELS = 150, 6000


def _label(token: str) -> str:
    """A token as it can be read: white space and controls are spelt out, and a long one is cut."""
    shown = token.strip(" ") or "␣"
    shown = "".join(c if c.isprintable() else repr(c)[1:-1] for c in shown)
    return shown if len(shown) <= _LONGEST_LABEL else shown[: _LONGEST_LABEL - 1] + "…"


def _inches(tokens: Sequence[str], beside: Sequence[str]) -> float:
    """The side of a panel: its cells, the labels of the other axis, and a margin."""
    return max(_CELL_INCHES * len(tokens), 1) + _LETTER_INCHES * max(map(len, beside)) + 0.5


def draw_attention(
    heads: Mapping[int, np.ndarray],
    queries: Sequence[str],
    keys: Sequence[str],
    title: str,
    path: PathLike,
) -> None:
    """`heads` holds each head's weights, (queries, keys), by its number."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    if not (queries and keys):
        raise UserError("The model finds no token to draw. Give a longer text.")
    if (count := max(len(queries), len(keys))) > _MOST_TOKENS:
        raise UserError(
            f"A picture has room for {_MOST_TOKENS} tokens, not {count:,}. Give a shorter text."
        )
    queries, keys = [*map(_label, queries)], [*map(_label, keys)]
    columns = math.ceil(math.sqrt(len(heads)))
    rows = math.ceil(len(heads) / columns)
    size = columns * _inches(keys, queries) + 1.2, rows * _inches(queries, keys) + 0.7

    style: Any = {"text.parse_math": False, "text.usetex": False, "svg.fonttype": "none"}
    with rc_context(style), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        figure = Figure(figsize=size, dpi=min(_DPI, _MOST_PIXELS / max(size)), layout="constrained")
        for place, (number, weights) in enumerate(heads.items(), 1):
            axes = figure.add_subplot(rows, columns, place)
            image = axes.imshow(weights, cmap="Blues", vmin=0, vmax=1, interpolation="nearest")
            axes.set_xticks(range(len(keys)), keys, rotation=90)
            axes.set_yticks(range(len(queries)), queries)
            axes.tick_params(length=0, labelsize=_LABEL_POINTS)
            axes.set_title(f"head {number}", size=_LABEL_POINTS + 2)
        figure.colorbar(image, ax=figure.axes, label="weight", shrink=0.6, fraction=0.3 / size[0])
        figure.suptitle(title)
        figure.supxlabel("is attended to", size=_LABEL_POINTS + 2)
        figure.supylabel("attends", size=_LABEL_POINTS + 2)
        with replacing(path) as file:
            figure.savefig(file, format=picture_format(path), bbox_inches="tight")
    if picture_format(path) != "svg" and any("Glyph" in str(one.message) for one in caught):
        warn("The font lacks some of the characters. An .svg uses the fonts of its viewer.")
