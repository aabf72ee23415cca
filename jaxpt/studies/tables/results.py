"""A table's cells, from whatever its folder holds so far."""

import dataclasses
import itertools
import statistics
import string
from collections.abc import Iterator

from jaxpt.studies.tables.folder import TableFolder
from jaxpt.studies.tables.record import COST, Record, Sheet, Slot
from jaxpt.utils.errors import did_you_mean

NO_RESULT = "No result: the scale smoke only shows that the table runs."

# Papers give these as percentages.
_SHARES = ("accuracy", "f1", "precision", "recall", "match", "coverage", "rouge")
_CORRELATIONS = ("matthews", "pearson", "spearman")


@dataclasses.dataclass
class Entry:
    values: list[float]  # one for each seed, or none: a mean of the survivors would flatter
    paper: float | None
    notes: list[str]
    is_cost: bool = False

    @property
    def mean(self) -> float | None:
        return statistics.fmean(self.values) if self.values else None

    @property
    def deviation(self) -> float | None:
        return statistics.stdev(self.values) if len(self.values) > 1 else None


class Filled:
    """One sheet with its entries."""

    def __init__(self, sheet: Sheet, record: Record, folder: TableFolder) -> None:
        self.sheet = sheet
        self.entries = {(s.row, s.column): _entry(s, record, folder) for s in sheet.slots}
        self.rows = list(dict.fromkeys(row for row, _ in self.entries))
        self.columns = list(dict.fromkeys(column for _, column in self.entries))
        notes = dict.fromkeys(note for entry in self.entries.values() for note in entry.notes)
        self.marks = dict(zip(notes, _letters(), strict=False))
        self.caption = " ".join(
            filter(None, [NO_RESULT * record.is_smoke, sheet.note, self._legend()])
        )

    def _legend(self) -> str:
        entries, parts = self.entries.values(), []
        if any(entry.deviation is not None for entry in entries):
            parts.append("± is the standard deviation over seeds.")
        if any(entry.paper is not None for entry in entries):
            parts.append(f"In parentheses: {self.sheet.source or 'the paper'}.")
        return " ".join(parts)


def filled(record: Record, folder: TableFolder) -> list[Filled]:
    return [Filled(sheet, record, folder) for sheet in record.sheets]


def _letters() -> Iterator[str]:
    for length in itertools.count(1):
        yield from map("".join, itertools.product(string.ascii_lowercase, repeat=length))


def _entry(slot: Slot, record: Record, folder: TableFolder) -> Entry:
    values, notes = [], list(slot.notes)
    is_percentage = any(word.startswith(_SHARES + _CORRELATIONS) for word in slot.metric.split("_"))
    for name in slot.scores:
        if not folder.is_finished(name):
            return Entry([], slot.paper, [_obstacle(name, record, folder)])
        result = folder.result(name)
        metrics = result["metrics"]
        if slot.metric not in metrics:
            hint = did_you_mean(slot.metric, metrics)
            return Entry([], slot.paper, [f"There is no metric {slot.metric!r}.{hint}"])
        if metrics[slot.metric] is None:
            return Entry([], slot.paper, ["Nothing could be scored."])
        values.append(metrics[slot.metric] * (100 if is_percentage else 1))
        if part := result.get("trained_on"):
            notes.append(f"Trained on {part}.")
        protocol = result.get("protocol", {})
        if part := protocol.get("partial"):
            notes.append(f"Scored on {part}.")
        if protocol.get("dropped_demonstrations"):
            notes.append(f"The context holds only {protocol['mean_shots']:.1f} shots on average.")
    is_cost = any(record.jobs[name].arguments == [COST] for name in slot.scores)
    notes = [NO_RESULT] if record.is_smoke and values else list(dict.fromkeys(notes))
    return Entry(values, slot.paper, notes, is_cost)


def _obstacle(name: str, record: Record, folder: TableFolder) -> str:
    """Why a job has no result: its own failure, or that of one that it needs."""
    if outcome := folder.outcome(name):
        return f"Failed: {outcome.reason}"
    lacking = [needed for needed in record.needs(name) if not folder.is_finished(needed)]
    return _obstacle(lacking[0], record, folder) if lacking else "Not run."
