"""Arguments and output that several commands share."""

import argparse
import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxpt.core.interfaces import Model


# Terminal controls but for tab and newline, overrides of direction, and halves of characters.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="MODEL", help="a run folder, a Hugging Face id or folder, or a vector file"
    )
    loading = parser.add_argument_group("opening the model")
    loading.add_argument(
        "--trust-code",
        action="store_true",
        help="run the code stored in a run of an outside method",
    )
    loading.add_argument(
        "--max-words", type=int, metavar="N", help="read only the first N words of a vector file"
    )
    loading.add_argument(
        "--lenient", action="store_true", help="accept words that are not UTF-8 in a vector file"
    )


def load_model(args: argparse.Namespace) -> "Model":
    from jaxpt.loading import load

    return load(
        args.model, trust_code=args.trust_code, max_words=args.max_words, lenient=args.lenient
    )


def printable(text: str) -> str:
    """Text from a user's file, with its control characters spelt out."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


def _cell(value: Any) -> str:
    if value is None:
        return "-"
    if isinstance(value, float):
        return f"{value:.4f}"
    return f"{value:,}" if type(value) is int else printable(str(value))


def print_table(rows: Iterable[Sequence[Any]], header: Sequence[str] = ()) -> None:
    """Prints aligned columns, never cut or wrapped."""
    from rich.cells import cell_len

    lines = [[_cell(value) for value in row] for row in ([header, *rows] if header else rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        padded = (cell + " " * (w - cell_len(cell)) for cell, w in zip(line, widths, strict=True))
        print("  ".join(padded).rstrip())
