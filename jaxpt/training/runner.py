"""`train`: from a config and a workdir to a trained model, starting or resuming as needed."""

import copy
from collections.abc import Mapping
from typing import Any

import jax
from jax.sharding import Mesh
from ml_collections import ConfigDict

from jaxpt import loading
from jaxpt.core import hosts
from jaxpt.core.averaging import stored_weights
from jaxpt.core.checkpoints import write_arrays
from jaxpt.core.config import flatten, plain
from jaxpt.core.errors import UserError
from jaxpt.core.files import PathLike, as_path, write_bytes
from jaxpt.core.interfaces import Model
from jaxpt.core.method import BaseMethod, Method, SparseMethod, Update
from jaxpt.core.presets import load_config
from jaxpt.core.progress import notice, progress, warn
from jaxpt.core.run_folder import RunFolder
from jaxpt.core.signals import stop_requests
from jaxpt.core.user_code import split_reference
from jaxpt.core.weights import Blueprint, Weights
from jaxpt.data.corpus import fingerprints, warn_of_training_split
from jaxpt.evaluation.result import Result
from jaxpt.training import resuming
from jaxpt.training.evaluators import Evaluators
from jaxpt.training.gradient import GradientUpdate
from jaxpt.training.loop import Loop, Notes, Observer
from jaxpt.training.micro_batches import out_of_memory_explained
from jaxpt.training.resolving import check, check_mesh, load_pretrained, resolve_once
from jaxpt.training.state import StateLayout
from jaxpt.training.workdir import owned


def train(config: ConfigDict | PathLike, workdir: PathLike, *, trust_code: bool = False) -> Model:
    """Trains the config in the workdir, or resumes the run that is there, and returns the model.

    `trust_code` allows `init` to be the run of a method from outside the package.
    """
    return train_observed(config, workdir, trust_code, None)


def train_observed(
    config: ConfigDict | PathLike, workdir: PathLike, trust_code: bool, observe: Observer | None
) -> Model:
    hosts.join()
    config = copy.deepcopy(config) if isinstance(config, ConfigDict) else load_config(config)
    kind, mesh = check(config)
    evaluators = Evaluators(config.eval.tasks)
    run = RunFolder(workdir)
    if any(isinstance(s, str) and as_path(s) == run.path for s in kind.sources(config).values()):
        raise UserError(f"{workdir} is the folder of the data. Give the run a folder of its own.")

    with stop_requests() as stop, owned(run) as lease, out_of_memory_explained():
        data = {key: fingerprints(source) for key, source in kind.sources(config).items()}
        _require_agreement(flatten(plain(config)) | data)
        if valid := kind.sources(config).get("data.valid"):
            warn_of_training_split(valid)
        pretrained, step = None, None
        if hosts.on_leader(run.has_trained):
            config, requested = resuming.resumed_config(run, config, data, kind.newer_keys)
            assets = loading.stored_assets(run, trust_code)
            step = run.checkpoints.newest_sound(repair=True)
        else:
            pretrained = load_pretrained(config, trust_code)
            config, requested, assets = resolve_once(kind, config, pretrained)
        check_mesh(kind, config, mesh.size)

        method, scoring_method = kind(config, assets), loading.in_float32(kind, config, assets)
        scoring_blueprint = Blueprint(scoring_method.build)

        def publish(weights: Weights) -> Model:
            return scoring_method.publish(scoring_blueprint.merge(weights))

        given: Mapping[str, Any] = {}
        if step is None:
            given = method.first_weights(pretrained or load_pretrained(config, trust_code))
        del pretrained

        with jax.set_mesh(mesh):
            update = _update(method, scoring_method, mesh)
            notes = _notes(run, step, config.train.steps or update.steps_for(config.train.epochs))
            with progress("Making the model"):
                layout = StateLayout(Blueprint(method.build), update, mesh)
                state = (
                    layout.start(config.seed, given) if step is None else layout.restore(run, step)
                )
            del given
            if evaluators:
                evaluators.rehearse(publish(state.weights))

            hosts.on_leader(lambda: run.write(config, assets, requested, data))
            if outside := split_reference(config.method):
                hosts.on_leader(lambda: _store_code(run, outside[0], notes))
            if step is None and layout.frozen(state):
                write_arrays(run.frozen_folder, layout.frozen(state))

            def evaluate(weights: Weights) -> dict[str, Result]:
                return evaluators(publish(weights)) if evaluators else {}

            def score(weights: Weights) -> dict[str, float | None]:
                return scoring_method.score(scoring_blueprint.merge(weights))

            if notes.step < notes.total_steps:
                method.precompute(state.weights)
            loop = Loop(config, run, lease, update, layout, score, evaluate, notes, observe)
            state = loop.train(state, stop)
            weights, average = state.weights, config.checkpoint.average
            if average > 1:
                frozen = layout.frozen(state)
                wanted = {
                    name: jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=array.sharding)
                    for name, array in weights.items()
                    if name not in frozen
                }
                weights = frozen | stored_weights(run.checkpoints, notes.step, wanted, average)
    return publish(weights)


def _require_agreement(values: dict[str, Any]) -> None:
    """Hosts that differ in a setting would wait for each other for ever."""
    first, *others = hosts.gathered(values)
    if keys := sorted(
        {k for other in others for k in first | other if first.get(k) != other.get(k)}
    ):
        raise UserError(
            f"The hosts differ in {', '.join(keys)}. Give all the same command and the same files."
        )


def _store_code(run: RunFolder, file: str, notes: Notes) -> None:
    """Copies an outside method into the run, and keeps the code that trained earlier steps."""
    code = as_path(file).read_bytes()
    if notes.step and run.code_file.exists() and code != (before := run.code_file.read_bytes()):
        if notes.step == notes.total_steps:
            warn(f"{file} has changed. The run keeps the code that trained it.")
            return
        earlier = run.path / f"method-until-{notes.step}.py"
        if not earlier.exists():
            write_bytes(earlier, before)
        warn(f"{file} has changed. Training goes on with it; the earlier code is in {earlier}.")
    write_bytes(run.code_file, code)


def _update(method: BaseMethod, scoring_method: BaseMethod, mesh: Mesh) -> Update:
    if isinstance(method, SparseMethod):
        return method.update(mesh)
    assert isinstance(method, Method)
    assert isinstance(scoring_method, Method)
    return GradientUpdate(method, scoring_method, mesh)


def _notes(run: RunFolder, step: int | None, total_steps: int) -> Notes:
    if step is None:
        return Notes(total_steps=total_steps)
    notes = Notes(**run.checkpoints.notes(step))
    if total_steps < step:
        raise UserError(
            f"{run.path} is already at step {step:,}, past the {total_steps:,} steps asked for. "
            "Ask for more, or choose another --workdir."
        )
    if total_steps != notes.total_steps:
        notice(
            f"The run now has {total_steps:,} steps instead of {notes.total_steps:,}, and the "
            "learning-rate schedule stretches to match from here on."
        )
        notes.total_steps = total_steps
        hosts.on_leader(lambda: run.results_file.unlink(missing_ok=True))
    finished = step == total_steps
    notice(f"The run is complete, at step {step:,}." if finished else f"Resuming at step {step:,}.")
    return notes
