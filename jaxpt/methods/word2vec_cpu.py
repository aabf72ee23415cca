"""Negative sampling on one CPU device, as a kernel in C.

XLA cuts a step into some sixty small operations, which pass their arrays through memory and gain
nothing from a second core. word2vec_cpu.c takes the same step, with a tile in a core's cache and
the tiles shared among cores. The tests and `jaxpt bench` check it as they check `word2vec_kernels`.
"""

import ctypes
import functools
import itertools
import os
import pathlib
import platform
import shlex
import subprocess
import tempfile
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxpt.method import State
from jaxpt.methods import sparse
from jaxpt.methods.word2vec_batches import Tiles
from jaxpt.methods.word2vec_kernels import NegativeSampling, Predictor
from jaxpt.utils.console import notice
from jaxpt.utils.devices import core_count

_SOURCE = pathlib.Path(__file__).with_suffix(".c")
_BUILDS = itertools.count()
_MAX_THREADS = 16
_WORDS_PER_THREAD = 128  # in a step; with fewer, threads would mostly wait for each other

Loop = Callable[[State, Tiles, jax.Array, jax.Array, jax.Array], tuple[State, Any, Any]]


def compiled_loop(predictor: Predictor, state: State, batches: Tiles, words: int) -> Loop | None:
    """`BlockUpdate.take_steps` for arrays of these shapes, if the kernel can be had."""
    objective, mesh = predictor.objective, jax.sharding.get_abstract_mesh()
    is_on_one_cpu = jax.default_backend() == "cpu" and mesh.size <= 1
    if type(predictor) is not Predictor or type(objective) is not NegativeSampling:
        return None
    if not is_on_one_cpu or jax.enable_x64.value:
        return None
    _, tiles, width = batches.words.shape
    target = _target(
        CBOW=int(predictor.architecture == "cbow"),
        ADAGRAD=int(bool(state.optimizer)),
        EXPOSURE=int("exposure" in state.weights),
        WORDS=words,
        DIM=state.weights["inputs"].shape[1],
        TILES=tiles,
        WIDTH=width,
        SHARED=objective.shared,
        NEGATIVES=objective.negatives,
        MAX_USES=float(sparse.MAX_USES),
        COUNTERS=sparse.COUNTERS,
        THREADS=max(min(core_count(), _MAX_THREADS, tiles * width // _WORDS_PER_THREAD), 1),
    )
    return functools.partial(_take_steps, target, predictor.pair_weights(width)) if target else None


def _take_steps(
    target: str,
    pair_weights: np.ndarray,
    state: State,
    batches: Tiles,
    first: jax.Array,
    steps: jax.Array,
    learning_rates: jax.Array,
) -> tuple[State, Any, Any]:
    """Calls the kernel, which changes its first seven arguments in place."""
    weights, accumulators = dict(state.weights), dict(state.optimizer)
    places = [
        *((tree, name) for tree in (weights, accumulators) for name in ("inputs", "outputs")),
        (weights, "exposure"),  # fastText's
    ]
    unused, sums = jnp.zeros(1), jnp.zeros_like(learning_rates, jnp.float32)
    changed = [*(tree.get(name, unused) for tree, name in places), sums, sums]
    radii, noise = batches.draws
    read = (batches.words, batches.lines, unused if radii is None else radii, noise, pair_weights)
    *arrays, losses, counts = jax.ffi.ffi_call(
        target,
        [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in changed],
        input_output_aliases={n: n for n in range(len(changed))},
    )(*changed, *read, learning_rates, first, steps)
    for (tree, name), array in zip(places, arrays, strict=True):
        if name in tree:
            tree[name] = array
    return State(weights, accumulators), losses, counts


@functools.cache
def _target(**macros: float) -> str | None:
    """Builds the kernel for this processor, in less time than XLA would take, and names it."""
    native = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
    command = [*shlex.split(os.environ.get("CC") or "cc"), "-O3", native, "-ffp-contract=fast"]
    command += ["-shared", "-fPIC", "-pthread", f"-I{jax.ffi.include_dir()}", str(_SOURCE), "-lm"]
    command += [f"-D{name}={value}" for name, value in macros.items()]
    try:
        with tempfile.TemporaryDirectory() as folder:
            path = os.path.join(folder, "word2vec.so")
            subprocess.run([*command, "-o", path], check=True, capture_output=True, text=True)
            library = ctypes.CDLL(path)
    except (OSError, subprocess.CalledProcessError) as error:
        lines = getattr(error, "stderr", str(error)).splitlines() or [f"{command[0]} failed"]
        reason = next((line for line in lines if "error" in line), lines[0])
        notice(
            f"Training at under half speed, as the CPU kernel was not built ({reason}). "
            "It needs gcc or clang, as `cc` or in the variable CC."
        )
        return None
    # A cached XLA program holds only the name, and finds this process's kernel by it.
    name = f"jaxpt_word2vec_{next(_BUILDS)}"
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(library.take_steps), platform="cpu")
    return name
