"""JSON in users' files, within limits on its nesting and its numbers."""

import json
import sys
from typing import Any

from jaxpt.data.readers import TooLarge

_DEEPEST = 100
_DECODER = json.JSONDecoder(strict=False)  # people leave tabs and line breaks in strings


def decode(place: str, text: str) -> Any:
    """The one value in a text. Bad syntax is a JSONDecodeError, which the caller explains."""
    value, end = decode_from(place, text, len(text) - len(text.lstrip()))
    if rest := text[end:].lstrip():
        raise json.JSONDecodeError("Extra data", text, len(text) - len(rest))
    return value


def decode_from(place: str, text: str, start: int) -> tuple[Any, int]:
    """The value that begins at `start`, and where it ends."""
    try:
        value, end = _DECODER.raw_decode(text, start)
    except json.JSONDecodeError:
        raise
    except RecursionError:
        raise _too_deep(place) from None
    except ValueError:
        raise TooLarge(
            f"{place}: a whole number has more than {sys.get_int_max_str_digits():,} digits, "
            "which is the limit. Put it in quotation marks."
        ) from None
    level = [value]
    for _ in range(_DEEPEST + 1):
        groups = [v.values() if type(v) is dict else v for v in level if type(v) in (dict, list)]
        if not groups:
            return value, end
        level = [item for group in groups for item in group]
    raise _too_deep(place)


def _too_deep(place: str) -> TooLarge:
    return TooLarge(
        f"{place}: the JSON is nested more than {_DEEPEST} levels deep, which is the limit. "
        "Flatten or remove the record."
    )
