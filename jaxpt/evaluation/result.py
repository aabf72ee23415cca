"""The outcome of an evaluation."""

from typing import Any, NotRequired, TypedDict


class Result(TypedDict):
    """A score with the protocol that gave it. `jaxpt eval --json` prints exactly this."""

    task: str
    protocol: dict[str, Any]
    examples: int
    metrics: dict[str, float | None]  # None where nothing could be scored
    standard_errors: NotRequired[dict[str, float | None]]  # by metric
    sections: NotRequired[list[dict[str, Any]]]  # a breakdown, as rows with the same keys
