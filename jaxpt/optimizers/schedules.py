"""Learning-rate schedules."""

from collections.abc import Callable

import numpy as np

from jaxpt.config import Config

# The fraction of the decay that remains, given how much of its time has passed.
_DECAYS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "constant": np.ones_like,
    "linear": lambda passed: 1 - passed,
    "cosine": lambda passed: (1 + np.cos(np.pi * passed)) / 2,
    "wsd": lambda passed: 1 - passed,
}


def learning_rates(config: Config, steps: np.ndarray, total_steps: int) -> np.ndarray:
    """The learning rate of each step, counted from 0. The host computes it, so none is compiled."""
    schedule = config.schedule
    warmup = round(schedule.warmup * total_steps if schedule.warmup < 1 else schedule.warmup)
    if schedule.name == "inverse_sqrt":
        fraction = np.sqrt(max(warmup, 1) / (steps + 1))
    else:
        # A decay that is measured from step 0 makes the learning rate drop after the warm-up.
        decay, from_start, _ = schedule.name.partition("_from_start")
        start, end = 0.0 if from_start else warmup, schedule.decay_end * total_steps
        if decay == "wsd":  # warm-up, stable, decay
            start = max(start, end - schedule.decay_fraction * total_steps)
        remaining = _DECAYS[decay](np.clip((steps - start) / max(end - start, 1), 0, 1))
        fraction = schedule.final_share + (1 - schedule.final_share) * remaining
    fraction = np.where(steps < warmup, (steps + 1) / max(warmup, 1), fraction)
    return (config.optimizer.learning_rate * fraction).astype(np.float32)
