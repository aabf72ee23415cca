"""Tags that mark spans, and the spans' scores, by the rules of CoNLL's `conlleval`."""

import collections
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

Tags = Sequence[str]

# The roles of a span's first, middle and last words, and of a span of one word.
_ROLES = {
    "IOB2": "BIIB",
    "BIO": "BIIB",  # the same, as `head.scheme` calls it
    "IOB1": "IIII",  # and B, just after a span of the same type
    "IOE2": "IIEE",
    "IOE1": "IIII",  # and E, just before one
    "BIOES": "BIES",
    "BILOU": "BILU",
    "BMES": "BMES",
    "BMEWO": "BMEW",
}
_OPENING, _CLOSING = "BSUW", "ESLUW"
_SPAN_TAG = re.compile(r"O|[BIMESLUW]([-_].+)?")
_ANY_ROLE = re.compile(r"[bimesluw](\W.*|_.*)?|.*[\W_][bi]", re.IGNORECASE)


class Span(NamedTuple):
    type: str
    start: int
    stop: int


def are_span_tags(tags: Iterable[str]) -> bool:
    """Whether each tag is O, or a role with or without a type: `B-PER`, `M_LOC`, `S`."""
    return all(map(_SPAN_TAG.fullmatch, set(tags)))


def type_suffix(tag: str) -> str:
    """What follows a tag's role. In the scheme IO, a tag is its type alone."""
    return tag[1:] if _SPAN_TAG.fullmatch(tag) else f"-{tag}"


def spans_of(tags: Tags) -> list[Span]:
    """Tags that break their scheme still make spans: `B-PER I-LOC I-LOC` is two."""
    spans: list[Span] = []
    is_open = False
    for index, tag in enumerate(tags):
        role, kind = (tag[0], tag[2:]) if _SPAN_TAG.fullmatch(tag) else ("I", tag)
        if role != "O":
            if is_open and role not in _OPENING and kind == spans[-1].type:
                spans[-1] = spans[-1]._replace(stop=index + 1)
            else:
                spans.append(Span(kind, index, index + 1))
        is_open = role != "O" and role not in _CLOSING
    return spans


def scheme_of(sentences: Iterable[Tags]) -> str | None:
    """The name of the tagging scheme. None if the tags do not mark spans."""
    counts, firsts, lasts = (collections.Counter[str]() for _ in range(3))
    for tags in sentences:
        counts.update(tags)
        for span in spans_of(tags):
            firsts[tags[span.start][0]] += 1
            lasts[tags[span.stop - 1][0]] += 1
    if not are_span_tags(counts):
        is_mostly_outside = counts["O"] == max(counts.values())
        return "IO" if is_mostly_outside and not any(map(_ANY_ROLE.fullmatch, counts)) else None
    roles = {tag[0] for tag in counts}
    if not roles & set("BI") and all(len(tag) == 1 for tag in counts):
        return None  # classes that happen to be called S, M and L
    if roles & set("MW"):
        return "BMEWO" if "W" in roles else "BMES"
    if roles & set("LU"):
        return "BILOU"
    if "E" in roles and not roles & set("BS"):
        return "IOE1" if lasts["I"] > lasts["E"] else "IOE2"
    if roles & set("ES"):
        return "BIOES"
    return "IOB1" if firsts["I"] > firsts["B"] else "IOB2"


def in_scheme(tags: Tags, scheme: str) -> list[str]:
    """The same spans, as that scheme writes them. IO alone cannot keep two of a type apart."""
    written, spans = ["O"] * len(tags), spans_of(tags)
    starts, stops = {(s.type, s.start) for s in spans}, {(s.type, s.stop) for s in spans}
    for kind, start, stop in spans:
        if scheme == "IO":
            written[start:stop] = [kind] * (stop - start)
            continue
        first, middle, last, single = list(_ROLES[scheme])
        roles = [single] if stop - start == 1 else [first, *middle * (stop - start - 2), last]
        if scheme == "IOB1" and (kind, start) in stops:
            roles[0] = "B"
        if scheme == "IOE1" and (kind, stop) in starts:
            roles[-1] = "E"
        written[start:stop] = [role + type_suffix(tags[start]) for role in roles]
    return written


def span_scores(
    truth: Sequence[Tags], predicted: Sequence[Tags]
) -> tuple[dict[str, float], list[dict[str, Any]]]:
    """Precision, recall and F1 over all spans, and a row for each type.

    A span is right when its type and both its ends are.
    """
    right, found, true = counts = [collections.Counter[str]() for _ in range(3)]
    for pair in zip(truth, predicted, strict=True):
        theirs, ours = (set(spans_of(tags)) for tags in pair)
        for count, spans in ((right, theirs & ours), (found, ours), (true, theirs)):
            count.update(span.type for span in spans)
    rows = [
        {"type": kind, **_f1_scores(*(count[kind] for count in counts)), "spans": true[kind]}
        for kind in sorted(true | found)
    ]
    return _f1_scores(*(count.total() for count in counts)), rows


def _f1_scores(right: int, found: int, true: int) -> dict[str, float]:
    return {
        "f1": 2 * right / max(found + true, 1),
        "precision": right / max(found, 1),
        "recall": right / max(true, 1),
    }
