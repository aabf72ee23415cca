"""The check that an exported model gives the outputs of the trained one."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxpt.sharding import to_host
from jaxpt.utils.errors import UserError

_TOLERANCE = 1e-4  # of the largest output: more than sharding or another order of sums changes


def cannot_hold(format: str, cause: str) -> UserError:
    return UserError(
        f"The {format} format cannot hold this network: {cause}. Use the run folder with jaxpt."
    )


def require_stock_weights(
    format: str, weights: Mapping[str, Any], stock: Mapping[str, Any], family: str
) -> None:
    """Refuses a network that lacks one of the stock network's weights. It may have more."""
    for name, wanted in stock.items():
        if name not in weights or weights[name].shape != wanted.shape:
            raise cannot_hold(format, f"it lacks {family}'s {name} of shape {wanted.shape}")


def require_same_outputs(
    format: str, trained: Mapping[str, Any], exported: Mapping[str, Any]
) -> None:
    """Refuses an export whose outputs on a probe differ. They are named as a message calls them."""
    for name, output in exported.items():
        ours, theirs = to_host(trained[name]), to_host(output)
        limit = _TOLERANCE * np.abs(theirs).max(where=np.isfinite(theirs), initial=0)
        if ours.shape != theirs.shape or not np.allclose(ours, theirs, 0, limit, equal_nan=True):
            raise cannot_hold(format, f"the exported model would give other {name}")
