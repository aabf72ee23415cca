"""The Children's Book Test (Hill et al., 2015): its questions, and questions made from its books.

A question is twenty numbered sentences and a line `21 QUERY<tab>ANSWER<tab><tab>A|B|...`, in whose
query XXXXX stands for the missing word.
"""

import itertools
import random
import re
from collections.abc import Iterator, Sequence

from jaxpt.core.errors import UserError
from jaxpt.data.tables import Row, table_text
from jaxpt.text.detokenizers import treebank

_GAP = "XXXXX"
_SENTENCES = 21
_CANDIDATES = 10
_NAME = re.compile(r"(?<=[a-z,] )[A-Z][a-z]{2,}(?= )")
_NOUN = re.compile(r"\b(?:the|a|his) ([a-z]{3,})(?= (?:[.,;]|of|was|had) )")


def read_cbt(path: str) -> Iterator[Row]:
    sentences = list[str]()
    for number, line in enumerate(table_text(path).split("\n"), 1):
        if not line.strip():
            continue
        place = f"{path}, line {number}"
        position, _, text = line.strip().partition(" ")
        if position != str(len(sentences) + 1):
            raise UserError(
                f"{place} should start with {len(sentences) + 1}, as each question numbers its "
                "sentences from 1. For plain books, use the task cbt:books."
            )
        sentence, *rest = filter(None, map(str.strip, text.split("\t"))) if text else [""]
        sentences.append(sentence)
        if rest:
            candidates = [word for word in rest[-1].split("|") if word]
            if len(rest) != 2 or _GAP not in sentence or rest[0] not in candidates:
                raise UserError(
                    f"{place} needs a query with {_GAP}, its answer, and candidates A|B|... that "
                    "include the answer, with tabs between the three."
                )
            yield _question(place, sentences, rest[0], candidates)
            sentences = []
    if sentences:
        raise UserError(f"{path} ends within a question. Download or copy it again.")


def questions_from_books(path: str) -> Iterator[Row]:
    """Questions on each 21 sentences of tokenised books. Patterns stand in for the tagger."""
    draws = random.Random(0)
    lines = enumerate(table_text(path).split("\n"), 1)
    for is_title, group in itertools.groupby(lines, lambda line: "_BOOK_TITLE_" in line[1]):
        if is_title:
            continue
        book = [(number, line.strip()) for number, line in group if line.strip()]
        text = " \n".join(line for _, line in book) + " "
        words = set(text.split())
        names = {name for name in _NAME.findall(text) if name.lower() not in words}
        nouns = set(_NOUN.findall(text))
        for end in range(_SENTENCES, len(book) + 1, _SENTENCES):
            numbers, (*context, query) = zip(*book[end - _SENTENCES : end], strict=True)
            seen, tokens = set(" ".join(context).split()), query.split()
            for kind, known in (("common nouns", nouns), ("names", names)):
                answers = sorted(known & seen & set(tokens))
                # As in the published test, nouns make up the number where names are too few.
                pools = [sorted(known & seen), sorted((nouns - known) & seen)]
                if not answers or sum(map(len, pools)) < _CANDIDATES:
                    continue
                answer = draws.choice(answers)
                others = [w for pool in pools for w in draws.sample(pool, len(pool)) if w != answer]
                at = tokens.index(answer)
                sentences = [*context, " ".join([*tokens[:at], _GAP, *tokens[at + 1 :]])]
                candidates = sorted([answer, *others[: _CANDIDATES - 1]])
                row = _question(f"{path}, line {numbers[-1]}", sentences, answer, candidates)
                yield Row(row.place, {**row.values, "kind": kind})


def _question(place: str, sentences: Sequence[str], answer: str, candidates: Sequence[str]) -> Row:
    before, _, after = treebank(" ".join(sentences)).partition(_GAP)
    fields = {"before": before.rstrip(), "after": after, "sentences": list(sentences)}
    return Row(place, {**fields, "candidates": candidates, "label": candidates.index(answer)})
