"""The files of a table. docs/tables.md describes the format."""

import dataclasses
from typing import Any

from etils import epath

from jaxpt.studies.outcomes import Outcome, read_outcome, store, stored
from jaxpt.studies.tables.record import Record, kind_of
from jaxpt.utils.errors import UserError
from jaxpt.utils.files import PathLike, as_path


@dataclasses.dataclass
class _Stored:
    result: dict[str, Any]


class TableFolder:
    def __init__(self, path: PathLike) -> None:
        self.path = as_path(path)
        self.record_file = self.path / "table.json"
        self.generated_data = self.path / "generated"

    def is_table(self) -> bool:
        return self.record_file.exists()

    def read(self) -> Record:
        with stored(self.record_file) as fields:
            return Record.from_fields(fields)

    def require_usable(self, record: Record) -> None:
        if self.is_table():
            there = self.read()
            if (as_path(there.name).name, there.scale) != (as_path(record.name).name, record.scale):
                raise UserError(
                    f"{self.path} holds the table {there.name} at the scale {there.scale}. "
                    "Choose another --workdir."
                )
        elif self.path.exists():
            names = (
                [e.name for e in self.path.iterdir()] if self.path.is_dir() else [self.path.name]
            )
            if visible := [name for name in names if not name.startswith(".")]:
                raise UserError(
                    f"{self.path} holds {min(visible)}, and is not a table's folder (it has no "
                    "table.json). Choose another --workdir."
                )

    def write(self, record: Record) -> None:
        store(self.record_file, record)

    def job(self, name: str) -> epath.Path:
        return self.path / name

    def outcome(self, name: str) -> Outcome | None:
        return read_outcome(self.job(name))

    def is_finished(self, name: str) -> bool:
        outcome = self.outcome(name)
        return bool(outcome and outcome.status == "finished")

    def result(self, name: str) -> dict[str, Any]:
        """Of a finished choice or score."""
        with stored(self.job(name) / "result.json") as fields:
            return fields["result"]

    def write_result(self, name: str, result: dict[str, Any]) -> None:
        store(self.job(name) / "result.json", _Stored(result))

    def run_of(self, name: str) -> str:
        """The run that a run or a finished choice stands for."""
        return self.result(name)["run"] if kind_of(name) == "choices" else name
