"""What evaluations on labelled data share: which records are scored, and saying so."""

from typing import Any

from jaxpt.core.errors import UserError
from jaxpt.data import catalogue
from jaxpt.tasks.model import Record, TaskModel


def own_data(model: TaskModel, task: str) -> str:
    """The file that the model's run validated on."""
    valid = model.task.config.data.valid
    if not isinstance(valid, str):
        raise UserError(
            f"Say what to score on: jaxpt eval MODEL {task} --data FILE, or in a table's cell "
            "options={'data': FILE}. The scores on held-out rows are in the run's results.json."
        )
    return valid


def sample_of(
    records: list[Record], data: str, split: str, limit: int | None
) -> tuple[list[Record], dict[str, Any]]:
    """The records to score, and the start of a protocol, which tells if they are not all."""
    whole = catalogue.check_size(data, len(records), split) or len(records)
    scored = records[:limit]
    part = None if len(scored) == whole else f"{len(scored):,} of {whole:,} examples"
    file = catalogue.locate(data, split) if catalogue.is_named(data) else data
    return scored, {"data": str(file), "partial": part}
