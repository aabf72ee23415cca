"""Says which devices a command computes on, and why not on an accelerator that the machine has."""

import os
import pathlib
import re

from jaxpt.utils import hosts
from jaxpt.utils.console import notice, warn
from jaxpt.utils.installation import how_to_install

_NVIDIA_DRIVER = pathlib.Path("/proc/driver/nvidia/version")
_FIRST_CUDA_13_DRIVER = 580


def core_count() -> int:
    """The CPU cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def name_devices() -> None:
    """It starts JAX's back end, so the hosts must have joined."""
    import jax

    device = jax.local_devices()[0]
    kind = "CPU" if device.platform == "cpu" else device.device_kind
    where = f" on {hosts.count()} hosts" * (hosts.count() > 1)
    notice(f"Device: {jax.device_count()} x {kind}{where}")
    if hosts.count() > 1:  # the launcher follows the log that names process 0
        notice(f"This host is process {hosts.index()}.")
    warn_of_a_fall_back()


def warn_of_a_fall_back() -> None:
    import jax

    if jax.default_backend() != "cpu" or jax.config.values["jax_platforms"] == "cpu":
        return
    from jax._src import hardware_utils  # there is no public way to see a chip without its plugin

    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if hardware_utils.num_available_tpu_chips_and_device_id()[0]:
        chip, platform, extra = "a TPU", "tpu", "tpu"
    elif hardware_utils.has_visible_nvidia_gpu() and not is_hidden:
        chip, platform, extra = "an NVIDIA GPU", "cuda", _cuda_extra()
    else:
        return
    try:
        jax.devices(platform)
    except RuntimeError as error:
        warn(
            f"This machine has {chip}, but JAX fell back to the CPU ({error}). "
            f"{how_to_install(extra)}. If you mean to use the CPU, set JAX_PLATFORMS=cpu."
        )


def _cuda_extra() -> str:
    text = _NVIDIA_DRIVER.read_text() if _NVIDIA_DRIVER.exists() else ""
    version = re.search(r"\s(\d{3,})\.\d+", text)
    return "cuda12" if version and int(version[1]) < _FIRST_CUDA_13_DRIVER else "cuda"
