"""Spans from tags, and their scores, by the rules of CoNLL's `conlleval`.

A span is right when its type and both ends are. Tags that break their scheme still make spans:
`B-PER I-LOC I-LOC` is two.
"""

import collections
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

Tags = Sequence[str]

_SPAN_TAG = re.compile(r"O|[BIESLU](-.+)?")
_OPENING, _CLOSING = "BSU", "ESLU"  # BILOU's L and U are BIOES's E and S


class Span(NamedTuple):
    type: str
    start: int
    stop: int


def mark_spans(tags: Iterable[str]) -> bool:
    """Whether the tags are those of IOB1, IOB2, BIOES or BILOU."""
    return all(map(_SPAN_TAG.fullmatch, set(tags)))


def spans_of(tags: Tags) -> list[Span]:
    spans: list[Span] = []
    is_open = False
    for index, tag in enumerate(tags):
        role, _, kind = tag.partition("-")
        if role != "O":
            if is_open and role not in _OPENING and kind == spans[-1].type:
                spans[-1] = spans[-1]._replace(stop=index + 1)
            else:
                spans.append(Span(kind, index, index + 1))
        is_open = role != "O" and role not in _CLOSING
    return spans


def scheme_of(sentences: Sequence[Tags]) -> str | None:
    """None if the tags do not mark spans."""
    distinct = {tag for tags in sentences for tag in tags}
    if not mark_spans(distinct):
        return None
    roles = {tag[0] for tag in distinct}
    if roles & set(_CLOSING):
        return "BILOU" if roles & set("LU") else "BIOES"
    first = collections.Counter(tags[s.start][0] for tags in sentences for s in spans_of(tags))
    return "IOB1" if first["I"] > first["B"] else "IOB2"


def in_scheme(tags: Tags, scheme: str) -> list[str]:
    """The same spans, as that scheme writes them."""
    last, single = {"BIOES": ("E", "S"), "BILOU": ("L", "U")}.get(scheme, ("I", "B"))
    written, before = ["O"] * len(tags), None
    for kind, start, stop in spans_of(tags):
        roles = single if stop - start == 1 else "B" + "I" * (stop - start - 2) + last
        if scheme == "IOB1" and before != (kind, start):  # it has B only between two of a type
            roles = "I" * len(roles)
        written[start:stop] = [f"{role}-{kind}" if kind else role for role in roles]
        before = kind, stop
    return written


def accuracy(truth: Sequence[Tags], predicted: Sequence[Tags]) -> float:
    hits = [
        a == b for pair in zip(truth, predicted, strict=True) for a, b in zip(*pair, strict=True)
    ]
    return sum(hits) / len(hits)


def span_scores(
    truth: Sequence[Tags], predicted: Sequence[Tags]
) -> tuple[dict[str, float], list[dict[str, Any]]]:
    """Precision, recall and F1 over all spans, and a row for each type."""
    true, found = (
        {(span.type, index, span) for index, tags in enumerate(side) for span in spans_of(tags)}
        for side in (truth, predicted)
    )
    counts = [collections.Counter(s[0] for s in spans) for spans in (true & found, found, true)]
    rows = [
        {"type": kind, **_shares(*(count[kind] for count in counts)), "spans": counts[-1][kind]}
        for kind in sorted({kind for kind, _, _ in true | found})
    ]
    return _shares(*(count.total() for count in counts)), rows


def _shares(right: int, found: int, true: int) -> dict[str, float]:
    return {
        "f1": 2 * right / max(found + true, 1),
        "precision": right / max(found, 1),
        "recall": right / max(true, 1),
    }
