"""The LSTM's speed, forward and backward, beside PyTorch's on the same device.

    python -m experiments.speed.recurrent [--sizes NAME ...] [--seconds S]

A CPU runs the small models' sizes, with a stack of layers per direction as in training, in float32
and, where `precision=auto` would choose it, also in bfloat16. A GPU runs the papers' sizes: ours in
bfloat16, and cuDNN in float32 and in bfloat16. Both programs take the gradient of every weight and
of the input. They take turns, and each is given its median pass. Needs the `peers` extra.
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from experiments.speed.measure import cores, markdown_table
from jaxpt.layers.lstm import LSTM
from jaxpt.training.precision import is_bfloat16_faster_on_cpu
from jaxpt.utils.process import keep_freed_blocks, share_one_heap

Pass = Callable[[], object]


class Size(NamedTuple):
    batch: int
    length: int
    input_dim: int
    cells: int
    projection: int = 0
    layers: int = 1
    directions: int = 2


SIZES = {
    "flair:small": Size(32, 64, 32, 384),
    "elmo:small": Size(64, 20, 128, 256, projection=128, layers=2),
    "tagger": Size(32, 32, 868, 256),
    "flair:1024": Size(32, 32, 100, 1024, directions=1),
    "flair:paper": Size(100, 250, 100, 2048, directions=1),
    "elmo:original": Size(128, 20, 512, 4096, projection=512, layers=2, directions=1),
}
_ON_GPU = ["flair:paper", "elmo:original"]
_TURNS = 3


def ours(size: Size, inputs: np.ndarray, dtype: str) -> Pass:
    input_dims = [size.input_dim] + [size.projection or size.cells] * (size.layers - 1)
    rngs = nnx.Rngs(0)
    stacks = [
        [LSTM(dim, size.cells, rngs, projection=size.projection) for dim in input_dims]
        for _ in range(size.directions)
    ]

    def loss(stacks: list[list[LSTM]], inputs: jax.Array) -> jax.Array:
        total = jnp.zeros(())
        for stack, x in zip(stacks, inputs, strict=True):
            for lstm in stack:
                x, _ = lstm(x)
            total += jnp.square(x).sum(dtype=jnp.float32)
        return total

    only_products = dtype == "bfloat16" and jax.default_backend() == "cpu"  # as in training
    x = jnp.asarray(inputs, "float32" if only_products else dtype)
    with jax.default_matmul_precision("bfloat16" if only_products else None):
        gradient = jax.jit(jax.grad(loss, (0, 1))).lower(stacks, x).compile()
    return lambda: jax.block_until_ready(gradient(stacks, x))


def theirs(size: Size, inputs: np.ndarray, dtype: str, device: str) -> Pass:
    import torch

    place: dict[str, Any] = {"device": device, "dtype": getattr(torch, dtype)}
    stacks = [
        torch.nn.LSTM(size.input_dim, size.cells, size.layers, proj_size=size.projection, **place)
        for _ in range(size.directions)
    ]
    # Time comes first in its own layout.
    texts = [torch.tensor(x.swapaxes(0, 1).copy(), requires_grad=True, **place) for x in inputs]

    def run() -> None:
        for stack, x in zip(stacks, texts, strict=True):
            loss = stack(x)[0].square().sum(dtype=torch.float32)
            torch.autograd.grad(loss, [x, *stack.parameters()])
        if device == "cuda":
            torch.cuda.synchronize()

    return run


def median_seconds(passes: list[Pass], seconds: float) -> list[float]:
    times: list[list[float]] = [[] for _ in passes]
    for _ in range(_TURNS):
        for run, taken in zip(passes, times, strict=True):
            run()  # compiles, and outlasts the other program's spinning threads
            deadline = time.perf_counter() + seconds / _TURNS
            while (started := time.perf_counter()) < deadline or not taken:
                run()
                taken.append(time.perf_counter() - started)
    return [statistics.median(taken) for taken in times]


def compare(name: str, device: str, seconds: float) -> list[list[str]]:
    """A row for each pair of our precision and PyTorch's."""
    size, both = SIZES[name], ["float32", "bfloat16"]
    if device == "cuda":
        mine, others = ["bfloat16"], both
    else:
        mine = others = (
            both if is_bfloat16_faster_on_cpu(size.projection or size.cells) else both[:1]
        )
    inputs = np.random.default_rng(0).standard_normal((size.directions, *size[:3]), np.float32)
    passes = [ours(size, inputs, dtype) for dtype in mine]
    passes += [theirs(size, inputs, dtype, device) for dtype in others]
    speeds = [size.batch * size.length / each for each in median_seconds(passes, seconds)]
    label = f"{name}, {size.batch} x {size.length}, {size.directions} direction(s)"
    return [
        [label, f"{speed:,.0f} ({dtype})", f"{peer:,.0f} ({peers_dtype})", f"{speed / peer:.2f}x"]
        for speed, dtype in zip(speeds[: len(mine)], mine, strict=True)
        for peer, peers_dtype in zip(speeds[len(mine) :], others, strict=True)
        if (dtype, peers_dtype) != ("float32", "bfloat16")
    ]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--sizes", nargs="+", choices=SIZES)
    parser.add_argument("--seconds", type=float, default=3, help="for each program and size")
    args = parser.parse_args(arguments)

    share_one_heap()  # as jaxpt's commands do; here it serves PyTorch too
    keep_freed_blocks(2**30)
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch needs room too
    import torch

    on_gpu = jax.default_backend() == "gpu"
    if on_gpu and not torch.cuda.is_available():
        parser.error("JAX sees a GPU and PyTorch does not; JAX_PLATFORMS=cpu compares on the CPU")
    torch.set_num_threads(cores())
    names = args.sizes or [name for name in SIZES if (name in _ON_GPU) == on_gpu]
    device = "cuda" if on_gpu else "cpu"
    rows = [row for name in names for row in compare(name, device, args.seconds)]
    where = jax.devices()[0].device_kind if on_gpu else f"{cores()} cores"
    print(f"Tokens/s on {where}; jax {jax.__version__}, torch {torch.__version__}\n")
    print(markdown_table(["LSTM", "jaxpt", "PyTorch", "Ratio"], rows))


if __name__ == "__main__":
    main()
