"""Learning rates by step. They are computed on the host, so they are never compiled in."""

from collections.abc import Callable

import numpy as np
from ml_collections import ConfigDict

# The share of the fall that remains, given how much of the time after warm-up has passed.
_DECAYS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "constant": np.ones_like,
    "linear": lambda passed: 1 - passed,
    "cosine": lambda passed: (1 + np.cos(np.pi * passed)) / 2,
}
SCHEDULES = (*_DECAYS, "linear_from_start", "inverse_sqrt")


def learning_rates(config: ConfigDict, steps: np.ndarray, total_steps: int) -> np.ndarray:
    """The rate of each step, counted from 0."""
    schedule = config.schedule
    warmup = round(schedule.warmup * total_steps if schedule.warmup < 1 else schedule.warmup)
    if schedule.name == "inverse_sqrt":
        share = np.sqrt(max(warmup, 1) / (steps + 1))
    else:
        # A fall that is measured from step 0 makes the rate drop where the warm-up ends.
        decay, from_start, _ = schedule.name.partition("_from_start")
        start = 0 if from_start else warmup
        length = max(schedule.get("decay_end", 1) * total_steps - start, 1)
        remaining = _DECAYS[decay](np.minimum((steps - start) / length, 1))
        share = schedule.final_share + (1 - schedule.final_share) * remaining
    share = np.where(steps < warmup, (steps + 1) / max(warmup, 1), share)
    return (config.optimizer.learning_rate * share).astype(np.float32)
