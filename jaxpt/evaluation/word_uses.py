"""The uses of a word whose states are nearest to one use's, as ELMo's paper shows for "play"."""

import heapq
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxpt.core.encoder import Encoder
from jaxpt.core.errors import UserError
from jaxpt.core.progress import progress
from jaxpt.core.word_vectors import WordVectors, unit_length
from jaxpt.text.words import WordSplitter

_SPLITTER = WordSplitter("split", lowercase=False)
_READ, _SHOWN = 400, 60  # characters on each side of a use
_USES_PER_CALL = 256


class Use(NamedTuple):
    line: int  # from 1
    before: str
    word: str
    after: str

    def excerpt(self) -> str:
        before = "..." + self.before[-_SHOWN:] if len(self.before) > _SHOWN else self.before
        after = self.after[:_SHOWN] + "..." if len(self.after) > _SHOWN else self.after
        return " ".join(f"{before}[{self.word}]{after}".split())


def uses_of(word: str, lines: Iterable[str]) -> Iterator[Use]:
    """Where it stands as a whole word or phrase, in any case."""
    pattern = re.compile(r"\s+".join(map(re.escape, word.split())), re.IGNORECASE)
    for number, line in enumerate(lines, 1):
        for match in pattern.finditer(line):
            start, stop = match.span()
            before, after = line[max(start - _READ, 0) : start], line[stop : stop + _READ]
            parts = before[-2:], match[0], after[:2]
            if _SPLITTER.split("".join(parts)) == _SPLITTER.split(" ".join(parts)):
                yield Use(number, before, match[0], after)


def _directions(model: Encoder, uses: Sequence[Use], layer: int) -> np.ndarray:
    """The unit vector of each use. That of a phrase comes from the mean of its words."""
    split = [[_SPLITTER.split(part) for part in (u.before, u.word, u.after)] for u in uses]
    embedded = model.embed([[*before, *word, *after] for before, word, after in split])
    vectors = [
        states[layer, len(before) : len(before) + len(word)].mean(0)
        for states, (before, word, _) in zip(embedded, split, strict=True)
    ]
    return unit_length(np.stack(vectors))


def nearest_uses(
    model: Encoder, word: str, context: str, lines: Iterable[str], topn: int, layer: int = -1
) -> list[tuple[float, Use]]:
    """The uses in the lines that are nearest to the first in the context, with their cosines."""
    if isinstance(model, WordVectors):
        raise UserError(
            "Word vectors are the same in every context. Use a contextual encoder, such as ELMo."
        )
    count = model.featurizer().layer_count
    if not -count <= layer < count:
        raise UserError(f"The model has layers 0 to {count - 1}, and no layer {layer}.")
    asked = next(uses_of(word, [context]), None) if _SPLITTER.split(word) else None
    if asked is None:
        raise UserError(f"{word!r} is not a word of the context. Give a sentence that holds it.")
    (query,) = _directions(model, [asked], layer)

    uses = uses_of(word, lines)
    nearest: list[tuple[float, Use]] = []
    with progress("Comparing uses") as bar:
        while group := list(itertools.islice(uses, _USES_PER_CALL)):
            found = zip((_directions(model, group, layer) @ query).tolist(), group, strict=True)
            nearest = heapq.nlargest(topn, [*nearest, *found], key=lambda pair: pair[0])
            bar.advance(len(group))
    return nearest
