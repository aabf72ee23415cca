"""Labels as data files spell them, and the outputs of a model that they stand for."""

import collections
import re
import unicodedata
from collections.abc import Mapping, Sequence

import numpy as np

from jaxpt.core.errors import UserError, did_you_mean
from jaxpt.core.progress import notice, warn
from jaxpt.data.labelled import Labelled, as_number


def _key(label: str) -> tuple[int, float | str]:
    """Equal for `1` and `1.0`, and whatever the case. Numbers sort by value."""
    if (number := as_number(label)) is not None:
        return 0, number
    return 1, re.sub(r"[\s_]+", " ", unicodedata.normalize("NFKC", label).casefold())


def labels_of(records: Sequence[Labelled]) -> list[str]:
    """The distinct labels in order, each in its commonest spelling."""
    spellings: dict[tuple[int, float | str], str] = {}
    lone = []
    for label, count in collections.Counter(record.label for record in records).most_common():
        if (usual := spellings.setdefault(_key(label), label)) != label:
            notice(f"The label {label!r} is taken to be {usual!r}.")
        elif count == 1:
            lone.append(label)
    if lone:
        place = next(record.place for record in records if record.label == lone[0])
        warn(f"{len(lone):,} label(s) occur once, and may be mistyped: {lone[0]!r} is at {place}.")
    return [spellings[key] for key in sorted(spellings)]


def are_scores(records: Sequence[Labelled]) -> bool:
    """Whether the labels are mostly numbers, and not all whole."""
    numbers = [n for record in records if (n := as_number(record.label)) is not None]
    return 2 * len(numbers) > len(records) and not all(n.is_integer() for n in numbers)


def scores_of(records: Sequence[Labelled]) -> np.ndarray:
    numbers = [as_number(record.label) for record in records]
    for record, number in zip(records, numbers, strict=True):
        if number is None:
            raise UserError(
                f"{record.place}: the score {record.label!r} is not a number like 1234.5. Mend it "
                "or, if the labels are classes, train with data.regression=false."
            )
    return np.array(numbers)


class Labels:
    """A model's outputs, found by name. `synonyms` gives a second name to some labels."""

    def __init__(self, names: Sequence[str], synonyms: Mapping[str, str]) -> None:
        self.names = list(names)
        self._outputs = {_key(name): output for output, name in enumerate(names)}
        for output, name in enumerate(names):
            if name == f"LABEL_{output}":  # what Hugging Face calls an output that has no name
                self._outputs.setdefault(_key(str(output)), output)
        for pair in synonyms.items():
            for one, other in (pair, pair[::-1]):
                if _key(one) in self._outputs:
                    self._outputs.setdefault(_key(other), self._outputs[_key(one)])

    def find(self, label: str) -> int | None:
        return self._outputs.get(_key(label))

    def outputs(self, records: Sequence[Labelled]) -> np.ndarray:
        found = {label: self.find(label) for label in {record.label for record in records}}
        for record in records:
            if found[record.label] is None:
                raise UserError(
                    f"{record.place}: the label {record.label!r} is not one of the model's: "
                    f"{', '.join(self.names[:30])}.{did_you_mean(record.label, self.names)} Mend "
                    "it, or train with examples of it. If the model only spells its labels "
                    "otherwise, give eval the file's spellings in that order: --labels A,B."
                )
        return np.array([found[record.label] for record in records])
