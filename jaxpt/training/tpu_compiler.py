"""TPUs that programs can be compiled for, and not run on. Nothing here touches the network."""

import importlib.util
import os
from typing import Any

import jax
from jax.experimental import topologies

from jaxpt.core.accelerators import Accelerator
from jaxpt.core.errors import UserError


def keep_off_the_tpu(accelerator: Accelerator) -> None:
    """Before any computation: makes this process use the CPU, even on a TPU VM."""
    # libtpu reads these when it loads. It would ask Google's metadata server for the rest.
    os.environ.update(
        TPU_SKIP_MDS_QUERY="1",
        TPU_ACCELERATOR_TYPE=accelerator.google_name,
        TPU_WORKER_ID="0",
        TPU_WORKER_HOSTNAMES="localhost",
        ENABLE_RUNTIME_UPTIME_TELEMETRY="0",
        ALLOW_MULTIPLE_LIBTPU_LOAD="1",
    )
    os.environ.setdefault("TPU_LOG_DIR", "disabled")
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_compilation_cache", False)  # only a TPU could load an entry


def described_devices(accelerator: Accelerator) -> list[Any]:
    if not importlib.util.find_spec("libtpu"):
        raise UserError(
            "Planning needs the TPU compiler, which exists for Linux on x86-64. "
            "In jaxpt's clone: pip install '.[tpu]'"
        )
    keep_off_the_tpu(accelerator)
    chip = accelerator.chip
    return topologies.get_topology_desc(
        f"{chip.name}:{accelerator.topology}",
        "tpu",
        chip_config_name="megacore" if chip.cores == 2 else "default",
        chips_per_host_bounds=(1, 1, 1) if accelerator.chips == 1 else (2, 2, 1),
    ).devices
