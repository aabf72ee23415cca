"""How much a score would vary over other samples of as many examples. One example cannot tell."""

from collections.abc import Callable, Sequence

import numpy as np

_RESAMPLES = 1000


def mean_error(values: Sequence[float]) -> float | None:
    return float(np.std(values, ddof=1) / np.sqrt(len(values))) if len(values) > 1 else None


def bootstrap_error(rows: np.ndarray, score: Callable[[np.ndarray], float]) -> float | None:
    """For a score that is not a mean over the examples, which are the rows."""
    if len(rows) < 2:
        return None
    random = np.random.default_rng(0)
    scores = [score(rows[random.integers(len(rows), size=len(rows))]) for _ in range(_RESAMPLES)]
    return float(np.std(scores, ddof=1))
