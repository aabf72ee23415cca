"""A corpus without its short, long, unpopular and repeated documents, as WebText was made."""

import collections
import contextlib
import dataclasses
import hashlib
import json
import math
import tempfile
from collections.abc import Iterator
from typing import IO, Any

import numpy as np

from jaxpt.core.compression import compressing
from jaxpt.core.errors import UserError
from jaxpt.core.files import PathLike, as_path, cache_dir, make_folder
from jaxpt.core.progress import progress
from jaxpt.data import near_duplicates
from jaxpt.data.corpus import Corpus
from jaxpt.data.parts import record_text
from jaxpt.text.sentences import sentences
from jaxpt.text.words import WordSplitter

VERDICTS = (
    *("kept", "too short", "too long", "no score", "low score"),
    *("exact duplicate", "near duplicate"),
)
_KEPT, _SHORT, _LONG, _UNSCORED, _LOW, _EXACT, _NEAR = range(len(VERDICTS))


@dataclasses.dataclass(frozen=True)
class Rules:
    min_words: int = 1
    max_words: int | None = None
    score_field: str | None = None
    min_score: float = 3
    similarity: float | None = 0.8  # None keeps near duplicates
    sentences: bool = False  # rewrite each document with a sentence on each line

    def verdict(self, place: str, record: dict[str, Any], words: int) -> int:
        if self.score_field:
            if (score := _score(place, record, self.score_field)) is None:
                return _UNSCORED
            if score < self.min_score:
                return _LOW
        if words < self.min_words:
            return _SHORT
        return _LONG if self.max_words and words > self.max_words else _KEPT


def _score(place: str, record: dict[str, Any], field: str) -> float | None:
    value = record.get(field)
    if value is None or value == "":
        return None
    try:
        return None if math.isnan(float(value)) else float(value)
    except (TypeError, ValueError, OverflowError):
        raise UserError(
            f"{place}: {field!r} is {str(value)[:40]!r}, not a number. Mend the record, or give "
            "another --score-field."
        ) from None


def _records(corpus: Corpus) -> Iterator[tuple[str, dict[str, Any]]]:
    return (record for part in corpus.parts for record in part.whole_records(corpus.text_field))


def _judge(corpus: Corpus, rules: Rules, scratch: IO[bytes]) -> tuple[np.ndarray, np.ndarray]:
    """Per document: its verdict, and the document that it repeats or else itself."""
    splitter, found, digests = WordSplitter(), bytearray(), bytearray()
    with progress("Reading documents") as bar:
        for place, record in _records(corpus):
            text = record_text(place, corpus.text_field, record[corpus.text_field])
            words = splitter.split(text)
            found.append(rules.verdict(place, record, len(words)))
            if found[-1] == _KEPT:
                digests += hashlib.blake2b(" ".join(text.split()).encode(), digest_size=16).digest()
                if rules.similarity:
                    scratch.write(near_duplicates.signature(words).tobytes())
            bar.advance()
    verdicts, originals = np.array(found, np.uint8), np.arange(len(found))
    passed = np.flatnonzero(verdicts == _KEPT)
    if not len(passed):
        return verdicts, originals
    originals[passed] = passed[near_duplicates.first_equals(np.frombuffer(digests, "V16"))]
    verdicts[passed[originals[passed] != passed]] = _EXACT
    if rules.similarity:
        scratch.flush()
        signatures = np.memmap(scratch, np.uint32, "r", shape=(len(passed), near_duplicates.HASHES))
        similar = passed[near_duplicates.resembled(signatures, rules.similarity)]
        near = (similar != passed) & (verdicts[passed] == _KEPT)
        verdicts[passed[near]], originals[passed[near]] = _NEAR, similar[near]
    return verdicts, originals


def _line(record: dict[str, Any]) -> bytes:
    def as_text(value: Any) -> Any:
        if isinstance(value, np.generic | np.ndarray):
            return value.tolist()
        return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)

    text = json.dumps(record, ensure_ascii=False, default=as_text)
    return text.encode(errors="backslashreplace") + b"\n"


def clean(
    corpus: Corpus, rules: Rules, out: PathLike, removed: PathLike | None = None
) -> dict[str, int]:
    """Writes the documents that stay as JSON Lines, and counts each verdict."""
    targets = [as_path(path) for path in (out, removed) if path]
    taken = {as_path(part.path).resolve() for part in corpus.parts}
    for target in targets:
        if target.resolve() in taken:
            raise UserError(f"{target} is in the corpus, or named twice. Write to another file.")
        taken.add(target.resolve())
    make_folder(cache_dir(), "set JAXPT_CACHE_DIR to another folder")
    with contextlib.ExitStack() as stack:
        kept, *others = (stack.enter_context(compressing(target)) for target in targets)
        scratch = stack.enter_context(tempfile.TemporaryFile(dir=cache_dir()))
        verdicts, originals = _judge(corpus, rules, scratch)
        counts = collections.Counter(VERDICTS[verdict] for verdict in verdicts)
        if not counts["kept"]:
            reasons = ", ".join(f"{verdict}: {count:,}" for verdict, count in counts.items())
            raise UserError(
                f"No document of {corpus.name} would stay ({reasons}). "
                "Check the limits, and the name of the score's field."
            )
        repeated = set(originals[verdicts >= _EXACT].tolist()) if others else set()
        places = {}
        bar = stack.enter_context(progress("Writing documents", len(verdicts)))
        for index, (place, record) in enumerate(_records(corpus)):
            if index in repeated:
                places[index] = place
            if verdicts[index] == _KEPT:
                if rules.sentences:
                    text = record_text(place, corpus.text_field, record[corpus.text_field])
                    record[corpus.text_field] = "\n".join(sentences(text))
                kept.write(_line(record))
            elif others:
                why = {"place": place, "reason": VERDICTS[verdicts[index]]}
                why |= {"of": places[originals[index]]} if verdicts[index] >= _EXACT else {}
                others[0].write(_line(why | {"record": record}))
            bar.advance()
    return {verdict: counts[verdict] for verdict in VERDICTS}
