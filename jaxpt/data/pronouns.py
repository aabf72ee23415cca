"""Sentences with an ambiguous pronoun: the Winograd schemas' XML, and DPRD's blocks of lines.

A row holds the text `before` and `after` the pronoun, and `referents` that can stand in its place.
"""

import itertools
import re
from collections.abc import Iterator, Sequence
from xml.etree import ElementTree

from jaxpt.core.errors import UserError
from jaxpt.data.readers import read_bytes
from jaxpt.data.tables import Row, table_text

_POSSESSIVES = {"my", "his", "its", "our", "their"}
_OPENING = re.compile(r"(A|An|The|She|He|It|They|My|His|Her|Its|Our|Their)\b")
# "Her" is an object if one of these follows it, and otherwise taken for a possessive.
_AFTER_AN_OBJECT = re.compile(r"\W*$|[.,;!?]| (a|an|and|at|for|in|on|the|to|up|with)\b")


def read_winograd(path: str) -> Iterator[Row]:
    content = read_bytes(path)
    try:
        collection = ElementTree.fromstring(content)
    except (ElementTree.ParseError, LookupError, ValueError) as error:  # the last two: an encoding
        raise UserError(f"{path} is not XML ({error}). Give WSCollection.xml.") from None
    for number, schema in enumerate(collection.iter("schema"), 1):
        place = f"{path}, schema {number}"
        before, pronoun, after, letter = (
            _tidy(schema.findtext(name))
            for name in ("text/txt1", "text/pron", "text/txt2", "correctAnswer")
        )
        referents = [_tidy(answer.text) for answer in schema.iterfind("answers/answer")]
        letters = list("ABCDE"[: len(referents)])
        if not pronoun or letter.rstrip(".") not in letters:
            raise UserError(f"{place} needs a pron, answers, and a letter as its correctAnswer.")
        after = after if after.startswith(tuple(".,;:!?")) else f" {after}"
        yield _row(place, before, pronoun, after, referents, letters.index(letter.rstrip(".")))


def read_dprd(path: str) -> Iterator[Row]:
    lines = enumerate(map(_tidy, table_text(path).split("\n")), 1)
    for is_block, group in itertools.groupby(lines, key=lambda line: bool(line[1])):
        if not is_block:
            continue
        numbers, block = zip(*group, strict=True)
        place = f"{path}, line {numbers[0]}"
        if len(block) != 4:
            raise UserError(
                f"{place}: a block has {len(block)} line(s). Give a sentence, its pronoun, the "
                "candidates with a comma between them, and the answer; then a blank line."
            )
        sentence, pronoun, candidates, answer = block
        referents = [candidate.strip() for candidate in candidates.split(",")]
        found = list(re.finditer(rf"\b{re.escape(pronoun)}\b", sentence, re.IGNORECASE))
        if not found or answer not in referents:
            raise UserError(
                f"{place}: the pronoun must be in the sentence, and the answer a candidate."
            )
        # The files do not say which of two equal pronouns is meant.
        mentioned = max(sentence.lower().find(referent.lower()) for referent in referents)
        meant = next((one for one in found if one.start() > mentioned), found[-1])
        before, after = sentence[: meant.start()].rstrip(), sentence[meant.end() :]
        yield _row(place, before, pronoun, after, referents, referents.index(answer))


def _tidy(text: str | None) -> str:
    return " ".join((text or "").split())


def _row(
    place: str, before: str, pronoun: str, after: str, referents: Sequence[str], label: int
) -> Row:
    if pronoun.lower() in _POSSESSIVES or (
        pronoun.lower() == "her" and not _AFTER_AN_OBJECT.match(after)
    ):
        referents = [f"{referent}'s" for referent in referents]
    if not before or before.endswith(tuple(".!?")):
        referents = [referent[:1].upper() + referent[1:] for referent in referents]
    else:
        referents = [r[0].lower() + r[1:] if _OPENING.match(r) else r for r in referents]
    return Row(place, {"before": before, "referents": referents, "after": after, "label": label})
