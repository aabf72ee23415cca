"""Breaks a label into lines, also where it has no spaces, as in `valid/bits_per_byte`."""

from collections.abc import Callable, Iterable

_BREAKS_AFTER = (" ", "/_,=.-")  # in order of preference


def wrapped(signs: Iterable[str], room: float, width: Callable[[str], float]) -> list[str]:
    """Lines no wider than `room`. A sign is a character, or the markup that stands for one."""
    lines, line = list[list[str]](), list[str]()
    for sign in signs:
        while line and sign != " " and width("".join([*line, sign])) > room:
            cut = _last_break(line)
            lines.append(line[:cut])
            line = line[cut:]
        line.append(sign)
    return [text for one in (*lines, line) if (text := "".join(one).strip())] or [""]


def _last_break(line: list[str]) -> int:
    for marks in _BREAKS_AFTER:
        if places := [at for at, sign in enumerate(line, 1) if sign[-1] in marks]:
            return places[-1]
    return len(line)
