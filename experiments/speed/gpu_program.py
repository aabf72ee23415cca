"""Compiles a training step for H100s without having one, and lists the bytes that its kernels move.

    python -m experiments.speed.gpu_program gpt2:124m model.layers=2 train.batch_size=32

Apart from its matrix products a step is bound by memory, so a needless transpose or a float32 copy
shows here. A kernel counts all of its operands and results, even one that it only slices, times the
trips of its loop. Nothing is autotuned, and jaxpt's attention kernel stands in for cuDNN's:
both need the device. Needs the `cuda` extra, and no driver.
"""

import argparse
import collections
import math
import re
from collections.abc import Iterator
from typing import Any
from unittest import mock

import jax
import numpy as np
from jax.experimental import topologies

import jaxpt
from experiments.speed.measure import markdown_table
from jaxpt.layers import attention_kernels
from jaxpt.sharding import MESH_AXES
from jaxpt.training import plan
from jaxpt.training.memory import memory_of, tracing
from jaxpt.training.state import abstract_state
from jaxpt.training.step import GradientStep

_H100 = """
platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 15 } runtime_version { major: 13 }
gpu_device_info {
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472 l2_cache_size: 52428800
  device_memory_size: 84929347584 memory_bandwidth: 3352320000000
}
"""
_BYTES = {"f32": 4, "s32": 4, "u32": 4, "bf16": 2, "pred": 1}  # s8 is a product's workspace
_ARRAY = re.compile(r"(\w+)\[([\d,]*)\]")
_INSTRUCTION = re.compile(r"^ +(?:ROOT )?%(\S+) = (.*?) ([\w-]+)\((.*?)\)", re.MULTILINE)
_LOOP = re.compile(r'body=%([\w.-]+).*?"known_trip_count":\{"n":"(\d+)')


def compiled(config: str, overrides: list[str], shape: list[int]) -> jax.stages.Compiled:
    topology = f"1x1x{math.prod(shape)}"
    devices = topologies.get_topology_desc("", "cuda", target_config=_H100, topology=topology)
    mesh = jax.sharding.Mesh(np.reshape(devices.devices, shape), MESH_AXES)
    method: Any = plan._dummy_method(
        jaxpt.load_config(config, ["precision=bfloat16", *overrides]), False
    )
    step = GradientStep(method, method)
    with (
        jax.set_mesh(mesh),
        mock.patch.object(attention_kernels, "_compute_capability", return_value=9.0),
        mock.patch.object(attention_kernels, "_cudnn_can_run", return_value=False),
    ):
        state = abstract_state(method.abstract_model, step.init, mesh)
        batch = plan._described(dict(method.stand_in_batch()), mesh, ("batch",))
        rest = plan._described((np.uint32(0), np.float32(0), step.scalars), mesh)
        lowered = tracing(step.train, (state, batch, *rest), mesh, True)(1).lower()
    return lowered.compile({"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False})


def kernels(hlo: str) -> Iterator[tuple[str, int]]:
    """Each kernel's name and result, with the bytes that it moves in a step."""
    trips = {body: int(count) for body, count in _LOOP.findall(hlo)}
    for computation in re.split(r"\n(?=\S)", hlo):
        head = computation.split(" ", 1)[0].removeprefix("%")
        if head != "ENTRY" and head not in trips:
            continue
        results = {}
        for name, result, operation, operands in _INSTRUCTION.findall(computation):
            results[name] = result
            if operation in ("fusion", "custom-call", "copy"):
                arrays = result + "".join(results[n] for n in re.findall(r"%([\w.-]+)", operands))
                size = sum(
                    _BYTES.get(kind, 0) * math.prod(map(int, filter(None, sizes.split(","))))
                    for kind, sizes in _ARRAY.findall(arrays)
                )
                shapes = " ".join(found[0] for found in _ARRAY.finditer(result))
                yield f"{name.split('.')[0]} {shapes}", size * trips.get(head, 1)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("config")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--mesh", type=int, nargs=3, default=[1, 1, 1], metavar=MESH_AXES)
    parser.add_argument("--top", type=int, default=25)
    args = parser.parse_intermixed_args()
    jax.config.update("jax_platforms", "cpu")

    program = compiled(args.config, args.overrides, args.mesh)
    moved: collections.Counter[str] = collections.Counter()
    for name, size in kernels(program.as_text() or ""):
        moved[name] += size
    rows = [(name, f"{size / 1e9:.2f}") for name, size in moved.most_common(args.top)]
    print(markdown_table(("Kernel", "GB"), [*rows, ("all", f"{moved.total() / 1e9:.2f}")]))
    print(f"\nA device holds {sum(memory_of(program)) / 1e9:.1f} GB.")


if __name__ == "__main__":
    main()
