"""`train`: from a config and a workdir to a trained model, starting or resuming as needed."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from ml_collections import ConfigDict

from jaxpt import loading, registry
from jaxpt.config import Config, budget_of, flatten, plain
from jaxpt.data import hub
from jaxpt.data.cache import shared_through, withdraw
from jaxpt.data.prepared import mismatch_explained
from jaxpt.evaluation.registry import Evaluators
from jaxpt.method import BaseMethod, Method, SparseMethod, State, Update
from jaxpt.models import Model, Result
from jaxpt.presets import load_config
from jaxpt.sharding import Weights
from jaxpt.storage.checkpoints import stored_weights
from jaxpt.storage.frozen import write_frozen
from jaxpt.storage.lease import Lease
from jaxpt.storage.run_folder import RunFolder
from jaxpt.training import branching, inputs, resuming
from jaxpt.training.branch_loop import BranchLoop
from jaxpt.training.branching import Course, Parent, Sharing
from jaxpt.training.callbacks import Callback
from jaxpt.training.cost import steps_for_budget
from jaxpt.training.loop import Loop
from jaxpt.training.memory import out_of_memory_explained
from jaxpt.training.mixing import sparse_update
from jaxpt.training.resolving import (
    check,
    check_mesh,
    check_network,
    load_pretrained,
    resolve_on_leader,
)
from jaxpt.training.state import StateLayout
from jaxpt.training.tracking import tracked
from jaxpt.training.trainer_state import TrainerState
from jaxpt.training.turns import Turns, alone
from jaxpt.training.update import GradientUpdate
from jaxpt.utils import hosts
from jaxpt.utils.cache_entries import holding
from jaxpt.utils.console import notice, progress, warn
from jaxpt.utils.errors import UserError
from jaxpt.utils.files import (
    PathLike,
    as_path,
    is_local,
    make_folder,
    remove_if_empty,
    write_bytes,
    write_json,
)
from jaxpt.utils.signals import StopRequest, stop_requests
from jaxpt.utils.user_code import code_behind


def train(
    config: Config | ConfigDict | PathLike,
    workdir: PathLike,
    *,
    trust_code: bool = False,
    callback: Callback | None = None,
) -> Model:
    """Trains the config in the workdir, or resumes the run that is there, and returns the model.

    `trust_code` allows `init` to be the run of a custom method, whose code is then run.

    `callback(step, values)` gets each line of the log: a logged step's, or a validation's. If it
    returns True, the run saves that step and returns its model, and can be resumed.
    """
    if callback is not None and not callable(callback):
        raise UserError(f"callback must be a function of a step and its values, not {callback!r}.")
    hosts.join()
    with stop_requests() as stop:
        return alone(training(config, workdir, trust_code, callback, stop))


def training(
    requested: Config | ConfigDict | PathLike,
    workdir: PathLike,
    trust_code: bool,
    callback: Callback | None,
    stop: StopRequest,
    sharing: Sharing = Sharing(),  # noqa: B008 (it is immutable)
) -> Turns[Model]:
    """All that `train` does but for the steps themselves, which it asks for."""
    if not isinstance(requested, Config | ConfigDict):
        requested = load_config(requested)
    run = RunFolder(workdir)
    kind, config, mesh = check(requested := branching.completed(requested, run))
    if any(isinstance(s, str) and as_path(s) == run.path for s in kind.sources(config).values()):
        raise UserError(f"{workdir} is the folder of the data. Give the run a folder of its own.")

    with (
        holding(),
        owned(run) as lease,
        out_of_memory_explained(),
        mismatch_explained(flatten(plain(config))),
        hub.pinned() as commits,
    ):
        is_resumed = hosts.on_leader(run.has_trained)
        parent = Parent.named(config.branch) if config.branch and not is_resumed else None
        # The run whose config, assets and data this one goes on with.
        earlier = parent.run if parent else run if is_resumed else None
        if earlier:
            config = resuming.with_its_split(earlier, config, requested)
            commits.update(earlier.info()["hub"])
        config = inputs.with_validation_split(config)
        stored = earlier.info()["data"] if earlier else None
        data = inputs.data_digests(kind, config, stored)
        has_callback = {"whether they have a callback": callback is not None}
        _require_agreement(flatten(plain(config)) | data | has_callback)
        pretrained, step = None if earlier else load_pretrained(config, trust_code), None
        data |= hosts.on_leader(lambda: inputs.model_digests(config, stored))
        record = resuming.record_of(requested, data)
        record |= {"hub": commits, "branched": None}
        if earlier:
            if parent:
                config, record = branching.branched(parent, kind, config, record)
            else:
                config, record = resuming.resumed(run, config, record)
                step = run.checkpoints.newest_sound(repair=True)
            assets = loading.stored_assets(earlier, trust_code)
            init_history = earlier.data_history("init")
        else:
            assert pretrained
            config, record["requested"], assets = resolve_on_leader(kind, config, pretrained)
            init_history = pretrained.data_history
        check_mesh(kind, config, mesh.size)

        method = kind(config, assets)
        method.init_data_history = init_history
        if budget := budget_of(config):
            length = {"train.steps": steps_for_budget(method)}
            config, method = config.replace(length), method.with_keys(length)
            record["requested"] |= dict.fromkeys(length) | budget
        scoring_method = method.with_keys({"precision": "float32"})
        scoring_model, evaluators = (
            scoring_method.abstract_model,
            Evaluators(config.eval.tasks),
        )
        check_network(scoring_method, scoring_model)

        def publish(weights: Weights) -> Model:
            model = scoring_method.as_model(scoring_model.merge(weights), trainer.metrics)
            model.provenance = loading.progress_of(vars(trainer))
            return model

        def evaluate(weights: Weights) -> dict[str, Result]:
            return evaluators(publish(weights)) if evaluators else {}

        def scoring_network(weights: Weights) -> nnx.Module:
            network = scoring_model.merge(weights)
            network.eval()
            return network

        def score(weights: Weights) -> dict[str, float | None]:
            return scoring_method.score(scoring_network(weights))

        given: Mapping[str, Any] = {}
        if step is None and not config.branch:
            given = method.first_weights(pretrained or load_pretrained(config, trust_code))
        del pretrained

        with jax.set_mesh(mesh):
            update = _update(method, scoring_method, mesh)
            method.data_history = scoring_method.data_history = inputs.own_history(method, data)
            record["validation"] = method.validated_on()
            total_steps = config.train.steps or update.steps_for(method.config.train.epochs)
            course = Course(method, total_steps)
            trainer = _trainer_state(run, course, step)
            if parent := branching.parent_of(course, trainer.step, record, sharing):
                record["branched"] = {"run": str(parent.run.path), "step": parent.step}
            with progress("Making the model"):
                layout = StateLayout(method.abstract_model, update, mesh)
                if parent:
                    state = layout.restore(parent.run, parent.step)
                elif step is None:
                    state = layout.start(config.seed, given)
                else:
                    state = layout.restore(run, step)
            del given
            if step is None and not parent:
                scoring_method.check_outputs(scoring_network(state.weights))
            if evaluators:
                evaluators.dry_run(publish(state.weights))
            hosts.on_leader(lambda: run.write(config, assets, method.stored_history(), **record))
            if code := registry.source_of(kind):
                hosts.on_leader(lambda: _store_code(run, config.method, code, trainer))
                if parent:
                    hosts.on_leader(lambda: parent.keep_its_code(run, config.method, code))
            if step is None and layout.frozen(state):
                write_frozen(run.frozen_folder, layout.frozen(state))
            if trainer.step < trainer.total_steps:
                method.precompute(state.weights)

            def first_state() -> State:  # for a replay, if the run diverges
                given = method.first_weights(load_pretrained(config, trust_code))
                return layout.start(config.seed, given)

            starts = {} if config.branch else {0: first_state}
            own: dict[str, Any] = {"parent": parent, "course": course} if parent else {}
            own |= {"rates": course.rates, "starts": starts, "held_steps": sharing.held_steps}
            with tracked(config, run, trainer) as track:
                parts = (lease, update, layout, score, evaluate, trainer, callback, track)
                loop = (BranchLoop if parent else Loop)(config, run, *parts, **own)
                state = yield from loop.train(state, stop)

            weights, average = state.weights, config.checkpoint.average
            if average > 1:
                frozen = layout.frozen(state)
                wanted = {
                    name: jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=array.sharding)
                    for name, array in weights.items()
                    if name not in frozen
                }
                weights = frozen | stored_weights(run.checkpoints, trainer.step, wanted, average)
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


def _store_code(run: RunFolder, method: str, code: bytes, trainer: TrainerState) -> None:
    """Copies a custom method's file into the run, and keeps the code that trained earlier steps."""
    file, _, name = method.rpartition(":")
    if trainer.step and run.code_file.exists() and code != (before := run.code_file.read_bytes()):
        if trainer.step == trainer.total_steps:
            if code_behind(code, name) != code_behind(before, name):
                raise UserError(
                    f"{name} in {file} has changed since it trained {run.path}, whose scores are "
                    "of the earlier code. Choose another --workdir."
                )
            return
        earlier = run.path / f"method-until-{trainer.step}.py"
        if not earlier.exists():
            write_bytes(earlier, before)
        warn(f"{file} has changed. Training goes on with it; the earlier code is in {earlier}.")
    write_bytes(run.code_file, code)


def _update(method: BaseMethod, scoring_method: BaseMethod, mesh: Mesh) -> Update:
    if isinstance(method, SparseMethod):
        return sparse_update(method, mesh)
    assert isinstance(method, Method)
    assert isinstance(scoring_method, Method)
    return GradientUpdate(method, scoring_method, mesh)


def _trainer_state(run: RunFolder, course: Course, step: int | None) -> TrainerState:
    total_steps = course.total
    if step is None:
        return TrainerState(total_steps=total_steps)
    trainer = TrainerState(**run.checkpoints.trainer_state(step))
    trainer.periodic = hosts.on_leader(lambda: run.checkpoints.periodic(step))
    if total_steps < step:
        raise UserError(
            f"{run.path} is already at step {step:,}, past the {total_steps:,} steps asked for. "
            "Ask for more, or choose another --workdir."
        )
    if total_steps != trainer.total_steps:
        _change_length(run, course, trainer)
    finished = step == total_steps
    notice(f"The run is complete, at step {step:,}." if finished else f"Resuming at step {step:,}.")
    return trainer


def _change_length(run: RunFolder, course: Course, trainer: TrainerState) -> None:
    """Stretches the schedule. A finished run keeps its model, best checkpoint and scores."""
    step, earlier, total_steps = trainer.step, trainer.total_steps, course.total
    text = f"The run now has {total_steps:,} steps instead of {earlier:,}."
    if step < total_steps:
        old, new = (
            one.rates(np.array([at]))[0] * trainer.rate_share
            for at, one in ((step - 1, Course(course.method, earlier)), (step, course))
        )
        text += f" The schedule stretches: the learning rate was {old:.3g}, and is now {new:.3g}."
    if step == earlier:
        stored = hosts.on_leader(lambda: run.config().checkpoint.average)
        model = hosts.on_leader(lambda: run.checkpoints.averaged(step, stored))
        best = [trainer.best["step"]] if trainer.best else []
        trainer.kept = sorted({*trainer.kept, *model, *best})
        scores = run.path / f"results-{step}.json"
        hosts.on_leader(lambda: write_json(scores, trainer.results()))
        text += f" {run.checkpoints.path(step)} is kept, and its scores are in {scores.name}."
    trainer.total_steps = total_steps
    hosts.on_leader(lambda: run.results_file.unlink(missing_ok=True))
    notice(text)


@contextlib.contextmanager
def owned(run: RunFolder) -> Iterator[Lease]:
    """The leader holds the lease. A folder that this made, and that stayed empty, is removed."""
    spans_machines = hosts.count() > 1 or not is_local(run.path)
    lease = Lease(run.path, patient=spans_machines)
    with contextlib.ExitStack() as stack:

        def hold() -> None:
            stack.enter_context(_made(run))
            stack.enter_context(lease.held())
            run.require_usable()

        hosts.on_leader(hold)
        if not all(hosts.gathered(lease.is_visible())):
            raise UserError(
                f"Not every host sees the same {run.path}. Give a --workdir in a bucket "
                "(gs://BUCKET/NAME) or on a shared file system."
            )
        if spans_machines:
            stack.enter_context(shared_through(run.prepared_folder))
        yield lease
        hosts.on_leader(lambda: withdraw(run.prepared_folder))


@contextlib.contextmanager
def _made(run: RunFolder) -> Iterator[None]:
    existed = run.path.exists()
    make_folder(run.path, "choose another --workdir")
    try:
        yield
    except UserError:
        if not existed:
            remove_if_empty(run.path)
        raise
