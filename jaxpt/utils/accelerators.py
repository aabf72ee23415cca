"""Accelerators: each chip's memory and peak FLOP/s, and the slices that Cloud TPU rents.

This module imports nothing but the standard library and `errors`, so a launcher can use it.
"""

import dataclasses
import math
import os
import sys

from jaxpt.utils.errors import UserError, did_you_mean

_CHIPS_PER_HOST = 4

_FLAT = ("1x1", "2x2", "2x4", "4x4", "4x8", "8x8", "8x16", "16x16")
_CUBIC = (
    *("2x2x1", "2x2x2", "2x2x4", "2x4x4", "4x4x4"),
    *("4x4x8", "4x8x8", "8x8x8", "8x8x16", "8x16x16"),
)


@dataclasses.dataclass(frozen=True)
class Chip:
    name: str
    google_name: str
    device_kinds: tuple[str, ...]  # as JAX reports them
    memory_gib: int
    peak_flops: float  # per second, in bfloat16
    runtime_version: str  # the image of a TPU VM
    cores: int  # the number in a slice's name counts these
    topologies: tuple[str, ...]
    max_single_host_chips: int


CHIPS = (
    Chip("v4", "v4", ("TPU v4",), 32, 275e12, "tpu-ubuntu2204-base", 2, _CUBIC, 4),
    Chip(
        "v5e",
        "v5litepod",
        ("TPU v5 lite", "TPU v5e"),
        16,
        197e12,
        "v2-alpha-tpuv5-lite",
        1,
        _FLAT,
        8,
    ),
    Chip("v5p", "v5p", ("TPU v5", "TPU v5p"), 95, 459e12, "v2-alpha-tpuv5", 2, _CUBIC, 4),
    Chip("v6e", "v6e", ("TPU v6 lite", "TPU v6e"), 32, 918e12, "v2-alpha-tpuv6e", 1, _FLAT, 8),
)

# By the start of the device's name. The first that matches counts.
_GPU_PEAK_FLOPS = {
    "NVIDIA A100": 312e12,
    "NVIDIA H100 PCIe": 756e12,
    "NVIDIA H100 80GB HBM3": 989e12,
    "NVIDIA H200 NVL": 835e12,
    "NVIDIA H200": 989e12,
}


@dataclasses.dataclass(frozen=True)
class Accelerator:
    """A slice of a TPU pod. JAX sees one device per chip."""

    chip: Chip
    topology: str

    @property
    def chips(self) -> int:
        return math.prod(map(int, self.topology.split("x")))

    @property
    def hosts(self) -> int:
        return 1 if self.chips <= self.chip.max_single_host_chips else self.chips // _CHIPS_PER_HOST

    @property
    def name(self) -> str:
        return f"{self.chip.name}-{self.chips * self.chip.cores}"

    @property
    def google_name(self) -> str:
        """gcloud's `--accelerator-type`."""
        return f"{self.chip.google_name}-{self.chips * self.chip.cores}"


ACCELERATORS = tuple(Accelerator(chip, shape) for chip in CHIPS for shape in chip.topologies)


def find_accelerator(name: str) -> Accelerator:
    """The slice of that name, which may be Google's, such as v5litepod-8 for v5e-8."""
    known = {n: slice_ for slice_ in ACCELERATORS for n in (slice_.name, slice_.google_name)}
    if name.lower() in known:
        return known[name.lower()]
    family = [other for other in known if other.split("-")[0] == name.lower().split("-")[0]]
    choices = ", ".join(family or (f"{chip.name}-8" for chip in CHIPS))
    nearest = "" if family else did_you_mean(name, known)
    raise UserError(f"There is no accelerator {name!r}.{nearest} The choices include: {choices}.")


def peak_flops(device_kind: str) -> float | None:
    """One device's peak FLOP/s in bfloat16, if it is known."""
    peaks = [chip.peak_flops for chip in CHIPS if device_kind in chip.device_kinds]
    peaks += [peak for kind, peak in _GPU_PEAK_FLOPS.items() if device_kind.startswith(kind)]
    return peaks[0] if peaks else None


def keep_off_the_tpu(accelerator: Accelerator) -> None:
    """Makes this process use the CPU, even on a TPU VM. Call it before any computation."""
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
    # The compilation cache is off because only a TPU could load an entry.
    for option, value in {"jax_platforms": "cpu", "jax_enable_compilation_cache": False}.items():
        if jax := sys.modules.get("jax"):
            jax.config.update(option, value)
        else:  # JAX reads these when it is imported
            os.environ[option.upper()] = str(value)
