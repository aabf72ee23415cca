"""Whether a config fits a TPU: its real training step, compiled without data or hardware."""

import dataclasses
import importlib.util
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import AbstractMesh, Mesh
from ml_collections import ConfigDict

from jaxpt.config import LENGTH_KEYS, budget_of
from jaxpt.config import Mesh as MeshKeys
from jaxpt.data.corpus import dummy_text
from jaxpt.method import BaseMethod, Method, SparseMethod, State
from jaxpt.presets import validated
from jaxpt.sharding import (
    MESH_AXES,
    USABLE_FRACTION,
    Axes,
    Shape,
    Weights,
    as_settings,
    bytes_per_device,
    make_mesh,
    mesh_shapes,
    shard_count,
    sharding,
)
from jaxpt.training.cost import parameter_count
from jaxpt.training.flops import count_flops
from jaxpt.training.memory import (
    OutOfMemory,
    compile_to_fit,
    memory_of,
    out_of_memory_explained,
    tracing,
)
from jaxpt.training.resolving import (
    batch_size,
    check_keys,
    check_mesh,
    check_network,
    load_pretrained,
    planned_course,
)
from jaxpt.training.state import abstract_state
from jaxpt.training.step import GradientStep, examples_in
from jaxpt.utils.accelerators import Accelerator, keep_off_the_tpu
from jaxpt.utils.console import notice
from jaxpt.utils.errors import UserError
from jaxpt.utils.files import NetworkNeeded, offline
from jaxpt.utils.installation import how_to_install

_STATE_FRACTION = 0.25  # of a chip's memory: a chosen mesh leaves the rest to gradients and batches


@dataclasses.dataclass(frozen=True)
class Plan:
    """Memory is per chip. The step is the run's largest."""

    accelerator: str
    chips: int
    hosts: int
    parameters: int
    flops_per_step: float
    steps: int | None  # unknown if it follows from the data
    utilisation: float
    hours: float | None
    mesh: dict[str, int]
    batch_size: int
    state_bytes: int  # weights and the optimizer's state
    available_bytes: int
    fits: bool = False
    micro_batch_size: int | None = None
    memory_bytes: int | None = None  # of the whole step, if it compiled
    advice: str | None = None


class _Step(NamedTuple):
    """A step of either kind of method."""

    init: Callable[[Weights], Any]
    flops: Callable[[State], float]
    # (mesh, state, bytes available) to the program, and its micro-batch if it has one
    compile: Callable[[Mesh, State, int], tuple[jax.stages.Compiled, int | None]]


def plan(
    config: ConfigDict, accelerator: Accelerator, utilisation: float, trust_code: bool = False
) -> tuple[Plan, jax.stages.Compiled | None]:
    """The plan and its program. A mesh that the config leaves at its default is chosen here."""
    devices = described_devices(accelerator)
    requested, method = config, _dummy_method(config, trust_code)
    asked, config, abstract_model = budget_of(requested), method.config, method.abstract_model
    step = _sparse_step(method) if isinstance(method, SparseMethod) else _gradient_step(method)
    budget = _available_bytes(accelerator)

    def state_on(shape: Shape) -> State:
        return abstract_state(abstract_model, step.init, make_mesh(*shape, devices))

    sizes = {shape: bytes_per_device(state_on(shape)) for shape in _allowed(method, len(devices))}
    shapes = _worth_trying(sizes, budget)
    flops = step.flops(state_on(shapes[0]))
    hours, steps = None, _steps_within(asked, method, flops) if asked else config.train.steps
    if "train.tokens" in asked and not steps:
        steps = _steps_by_the_data(requested, trust_code)
    if steps and isinstance(method, Method):  # row updates are not bound by FLOPs
        rate = utilisation * accelerator.chip.peak_flops * accelerator.chips
        hours = steps * flops / rate / 3600

    for shape in shapes:
        outline = Plan(
            accelerator=accelerator.name,
            chips=accelerator.chips,
            hosts=accelerator.hosts,
            parameters=parameter_count(abstract_model),
            flops_per_step=flops,
            steps=steps,
            utilisation=utilisation,
            hours=hours,
            mesh=dict(zip(MESH_AXES, shape, strict=True)),
            batch_size=config.train.batch_size,
            state_bytes=sizes[shape],
            available_bytes=budget,
        )
        result, program = _tried(outline, step, make_mesh(*shape, devices), state_on(shape))
        if result.fits:
            break
    return result, program


def require_room(config: ConfigDict, accelerator: Accelerator, chips: int) -> None:
    """Refuses a run that cannot start on so many chips, with its own mesh.

    It only traces the network, so it needs no TPU compiler, and counts no activations.
    """
    method = _dummy_method(config, trust_code=False)
    if not (method.config.train.steps or method.config.train.epochs):
        raise UserError(f"Say how long to train: set one of {', '.join(LENGTH_KEYS)}.")
    step = _sparse_step(method) if isinstance(method, SparseMethod) else _gradient_step(method)
    abstract_model, budget = method.abstract_model, _available_bytes(accelerator)

    def size_on(shape: Shape) -> int:
        mesh: Any = AbstractMesh(shape, MESH_AXES)
        return bytes_per_device(abstract_state(abstract_model, step.init, mesh))

    if (size := size_on(check_mesh(type(method), method.config, chips))) > budget:
        shapes = _shapes_for(method, chips)
        roomiest = min(shapes, key=size_on, default=None)
        remedy = "Take more chips, and shard over them (mesh.fsdp)."
        if roomiest and size_on(roomiest) <= budget:
            remedy = f"They fit with {as_settings(roomiest)}, and `jaxpt plan` checks the rest."
        raise OutOfMemory(
            f"The weights and the optimizer's state take {size / 2**30:,.1f} GiB on each chip, and "
            f"a {accelerator.chip.name} has {budget / 2**30:.1f} to use. {remedy}"
        )


def _available_bytes(accelerator: Accelerator) -> int:
    return int(USABLE_FRACTION * accelerator.chip.memory_gib * 2**30)


def _dummy_method(requested: ConfigDict, trust_code: bool) -> BaseMethod:
    frozen = validated(requested)
    precision = "bfloat16" if frozen.precision == "auto" else frozen.precision
    keys = {"data.train": frozen.data.train or dummy_text(), "precision": precision}
    if budget_of(frozen):  # a method needs some length, and the steps are counted later
        keys["train.epochs"] = 1.0
    kind, config = check_keys(frozen.replace(keys))
    editable = config.editable()
    assets = kind.stand_in_assets(editable, load_pretrained(config, trust_code))
    batch_size(kind, config := kind.config_class.of(editable))
    method = kind(config, assets)
    check_network(method, method.abstract_model)
    return method


def _steps_within(budget: dict[str, float], method: BaseMethod, flops: float) -> int | None:
    """How many of the largest steps `train.flops` or `train.tokens` pays for."""
    [(key, total)] = budget.items()
    if key == "train.flops":
        each: float | None = flops
    else:
        each = method.stand_in_tokens() if isinstance(method, Method) else None
    return max(int(total / each), 1) if each else None


def _steps_by_the_data(requested: ConfigDict, trust_code: bool) -> int | None:
    """The steps of `train.tokens` as the run would count them, if its data is on this machine."""
    try:
        if requested.data.train:
            kind, config = check_keys(requested)
            pretrained = load_pretrained(config, trust_code)
            with offline():
                return planned_course(kind, config, pretrained).total
        obstacle = "Give data.train."
    except NetworkNeeded as error:
        obstacle = f"A plan does not fetch {error}."
    except UserError as error:
        obstacle = str(error)
    notice(f"The steps of train.tokens follow from the data. {obstacle}")
    return None


def _allowed(method: BaseMethod, devices: int) -> Sequence[Shape]:
    shapes = _shapes_for(method, devices) if MeshKeys.of(method.config.mesh) == MeshKeys() else []
    return shapes or [check_mesh(type(method), method.config, devices)]


def _shapes_for(method: BaseMethod, devices: int) -> list[Shape]:
    heads = method.config.model.get("heads") or 1
    return mesh_shapes(devices, heads, batch_size(type(method), method.config))


def _worth_trying(sizes: dict[Shape, int], budget: int) -> list[Shape]:
    """The least sharded mesh that leaves ample room, then the one that leaves the most."""
    smallest = min(sizes.values())
    roomiest = next(shape for shape, size in sizes.items() if size <= 1.1 * smallest)
    ample = next((s for s, size in sizes.items() if size <= _STATE_FRACTION * budget), roomiest)
    return list(dict.fromkeys([ample, roomiest]))


def _tried(
    outline: Plan, step: _Step, mesh: Mesh, state: State
) -> tuple[Plan, jax.stages.Compiled | None]:
    budget = outline.available_bytes
    if outline.state_bytes > budget:
        advice = "The weights and the optimizer's state alone are too large. Take more chips"
        more = ", and shard over them (mesh.fsdp)." if mesh.shape["data"] > 1 else "."
        return dataclasses.replace(outline, advice=advice + more), None
    notice(f"Compiling for {outline.accelerator}, with {as_settings(mesh.axis_sizes)}.")
    try:
        with jax.set_mesh(mesh), out_of_memory_explained():
            program, size = step.compile(mesh, state, budget)
    except OutOfMemory as error:
        return dataclasses.replace(outline, advice=str(error)), None
    # The compiler has itself refused whatever the chip cannot hold.
    memory = sum(memory_of(program))
    fitted = dataclasses.replace(outline, fits=True, micro_batch_size=size, memory_bytes=memory)
    return fitted, program


def _described(tree: Any, mesh: Mesh, axes: Axes = ()) -> Any:
    def describe(array: Any) -> jax.ShapeDtypeStruct:
        dtype = jax.dtypes.canonicalize_dtype(array.dtype)
        return jax.ShapeDtypeStruct(array.shape, dtype, sharding=sharding(mesh, array.shape, axes))

    return jax.tree.map(describe, tree)


def _gradient_step(method: BaseMethod) -> _Step:
    assert isinstance(method, Method)
    scoring_method = method.with_keys({"precision": "float32"})
    assert isinstance(scoring_method, Method)
    step, batch = GradientStep(method, scoring_method), dict(method.stand_in_batch())

    def compile(mesh: Mesh, state: State, budget: int) -> tuple[jax.stages.Compiled, int]:
        scalars = _described((np.uint32(0), np.float32(0), step.scalars), mesh)
        rows = examples_in(batch) + -examples_in(batch) % shard_count(mesh, "batch")  # some spare
        padded = jax.tree.map(lambda x: jax.ShapeDtypeStruct((rows, *x.shape[1:]), x.dtype), batch)
        arguments = (state, _described(padded, mesh, ("batch",)), *scalars)
        return compile_to_fit(
            tracing(step.train, arguments, mesh, donate=True),
            rows,
            shard_count(mesh, "batch"),
            method.config.train.micro_batch_size,
            budget,
        )

    return _Step(step.init, lambda state: step.flops(state.weights, batch), compile)


def _sparse_step(method: SparseMethod) -> _Step:
    update = method.update(make_mesh(devices=jax.local_devices()[:1]))
    step, data = update.dummy_step()

    def compile(mesh: Mesh, state: State, budget: int) -> tuple[jax.stages.Compiled, None]:
        placement = jax.tree.map(lambda array: array.sharding, state)
        jitted = jax.jit(step, donate_argnums=0, out_shardings=placement)
        return jitted.lower(state, _described(data, mesh)).compile(), None

    return _Step(update.init, lambda state: count_flops(step, state, data), compile)


def described_devices(accelerator: Accelerator) -> list[Any]:
    if not importlib.util.find_spec("libtpu"):
        raise UserError(
            "Planning needs the TPU compiler, which exists for Linux on x86-64. "
            + how_to_install("tpu")
        )
    keep_off_the_tpu(accelerator)
    chip = accelerator.chip
    return topologies.get_topology_desc(
        f"{chip.name}:{accelerator.topology}",
        "tpu",
        chip_config_name="megacore" if chip.cores == 2 else "default",
        chips_per_host_bounds=(1, 1, 1) if accelerator.chips == 1 else (2, 2, 1),
    ).devices
