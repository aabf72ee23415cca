"""Which records of `data.train` a task trains on, and which it holds out."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from ml_collections import ConfigDict


class Split(NamedTuple):
    training: list[Any]
    held_out: list[Any]


def split(config: ConfigDict, records: Sequence[Any]) -> Split:
    """With one seed, a larger `data.train_examples` adds to a smaller, and holds out the same."""
    data = config.data
    count = 0 if data.valid else min(int(data.valid_share * len(records)), data.valid_limit)
    order = np.random.default_rng([config.seed, 0]).permutation(len(records))
    training, held_out = order[count:][: data.get("train_examples")], order[:count]
    return Split([records[i] for i in sorted(training)], [records[i] for i in sorted(held_out)])
