"""Writes a run's frozen weights. Runs in one folder share equal ones, by hard links.

Otherwise every trial of a sweep over a head would hold its own copy of the encoder.
"""

import contextlib
import hashlib
import os
import pathlib
import shutil
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath

from jaxpt.sharding import Weights
from jaxpt.storage.checkpoints import find_damage, read_arrays, write_arrays
from jaxpt.utils import hosts
from jaxpt.utils.errors import UserError
from jaxpt.utils.files import is_local


def write_frozen(folder: epath.Path, weights: Weights) -> None:
    """`folder` is directly inside its run's."""
    are_numbers = not any(jnp.issubdtype(w.dtype, jax.dtypes.prng_key) for w in weights.values())
    if not (is_local(folder) and hosts.count() == 1 and are_numbers):
        write_arrays(folder, weights)
        return
    own, digest = pathlib.Path(folder), _digest(weights)
    label = f".content-{digest}"
    shutil.rmtree(own, ignore_errors=True)
    for found in sorted(own.parents[1].glob(f"*/{own.name}/{label}")):
        with contextlib.suppress(OSError, ValueError, UserError):  # not every disk has hard links
            if found.stat().st_uid == os.getuid():  # its owner could change it later
                shutil.copytree(found.parent, own, copy_function=os.link)
                if _holds(folder, weights, digest):
                    return
        shutil.rmtree(own, ignore_errors=True)
    write_arrays(folder, weights)
    (own / label).touch()


def _digest(weights: Weights) -> str:
    digest = hashlib.sha256()
    for name, weight in sorted(weights.items()):
        digest.update(f"{name} {weight.dtype} {weight.shape}".encode())
        digest.update(np.array(weight).tobytes())
    return digest.hexdigest()


def _holds(folder: epath.Path, weights: Weights, digest: str) -> bool:
    """A label is only a claim. The arrays are read to the host, as a device may have no room."""
    like: dict[str, Any] = {
        name: np.empty(weight.shape, weight.dtype) for name, weight in weights.items()
    }
    return not find_damage(folder) and _digest(read_arrays(folder, like)) == digest
