"""`train`: from a config and a workdir to a trained model, starting or resuming as needed."""

import contextlib
import copy
from collections.abc import Iterator

import jax
from jax.sharding import Mesh
from ml_collections import ConfigDict

from jaxpt import loading
from jaxpt.core.averaging import stored_weights
from jaxpt.core.checkpoints import write_arrays
from jaxpt.core.config import check_common_keys, flatten
from jaxpt.core.errors import UserError, require_choice
from jaxpt.core.files import PathLike, as_path, write_bytes
from jaxpt.core.interfaces import Model
from jaxpt.core.lease import Lease
from jaxpt.core.mesh import make_mesh
from jaxpt.core.method import Assets, BaseMethod, Method, Pretrained, SparseMethod, Update
from jaxpt.core.presets import load_config
from jaxpt.core.progress import notice, warn
from jaxpt.core.run_folder import RunFolder
from jaxpt.core.schedules import SCHEDULES
from jaxpt.core.signals import stop_requests
from jaxpt.core.user_code import split_reference
from jaxpt.core.weights import Blueprint, Weights
from jaxpt.data.corpus import fingerprints
from jaxpt.evaluation.result import Result
from jaxpt.training import resuming
from jaxpt.training.evaluators import Evaluators
from jaxpt.training.gradient import GradientUpdate, check_settings
from jaxpt.training.loop import Loop, Notes, Observer
from jaxpt.training.state import StateLayout


def train(config: ConfigDict | PathLike, workdir: PathLike, *, trust_code: bool = False) -> Model:
    """Trains the config in the workdir, or resumes the run that is there, and returns the model.

    `trust_code` allows `init` to be the run of a method from outside the package.
    """
    return train_observed(config, workdir, trust_code, None)


def train_observed(
    config: ConfigDict | PathLike, workdir: PathLike, trust_code: bool, observe: Observer | None
) -> Model:
    config = copy.deepcopy(config) if isinstance(config, ConfigDict) else load_config(config)
    kind, mesh = check(config)
    evaluators = Evaluators(config.eval.tasks)
    run = RunFolder(workdir)
    if any(isinstance(s, str) and as_path(s) == run.path for s in kind.sources(config).values()):
        raise UserError(f"{workdir} is the folder of the data. Give the run a folder of its own.")

    with stop_requests() as stop, _owned(run) as lease:
        data = {key: fingerprints(source) for key, source in kind.sources(config).items()}
        pretrained, step = None, None
        if run.has_trained():
            config, requested = resuming.resumed_config(run, config, data)
            assets, step = run.assets(), run.checkpoints.newest_sound(repair=True)
        else:
            pretrained = _load_pretrained(config, trust_code)
            config, requested, assets = _resolve(kind, config, pretrained)

        method, scoring_method = kind(config, assets), loading.in_float32(kind, config, assets)
        scoring_blueprint = Blueprint(scoring_method.build)

        def publish(weights: Weights) -> Model:
            return scoring_method.publish(scoring_blueprint.merge(weights))

        with jax.set_mesh(mesh):
            update = _update(method, scoring_method, mesh)
            layout = StateLayout(Blueprint(method.build), update, mesh)
            notes = _notes(run, step, config.train.steps or update.steps_for(config.train.epochs))
            if step is None:
                pretrained = pretrained or _load_pretrained(config, trust_code)
                state = layout.start(config.seed, method.first_weights(pretrained))
                del pretrained
            else:
                state = layout.restore(run, step)
            if evaluators:
                evaluators.rehearse(publish(state.weights))

            run.write(config, assets, requested, data)
            if outside := split_reference(config.method):
                _store_code(run, outside[0], notes)
            if step is None and layout.frozen(state):
                write_arrays(run.frozen_folder, layout.frozen(state))

            def evaluate(weights: Weights) -> dict[str, Result]:
                return evaluators(publish(weights)) if evaluators else {}

            def score(weights: Weights) -> dict[str, float | None]:
                return scoring_method.score(scoring_blueprint.merge(weights))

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


def check(config: ConfigDict) -> tuple[type[BaseMethod], Mesh]:
    """Finds mistakes before any data is read. A key that is unset is for `prepare` to fill in."""
    check_common_keys(config)
    kind, mesh = loading.method_class(config.method), make_mesh(**config.mesh)
    if config.schedule.name is not None:
        require_choice("schedule.name", config.schedule.name, SCHEDULES)
    if issubclass(kind, Method):
        check_settings(config, mesh)
    kind.check(config)
    return kind, mesh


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


@contextlib.contextmanager
def _owned(run: RunFolder) -> Iterator[Lease]:
    """Holds the workdir. One that this made, and that stayed empty, is removed again."""
    existed = run.path.exists()
    try:
        run.path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(
            f"Cannot make the folder {run.path}: {error.strerror}. Choose another --workdir."
        ) from None
    try:
        with Lease(run.path).held() as lease:
            run.require_usable()
            yield lease
    except UserError:
        if not existed:
            with contextlib.suppress(OSError):
                run.path.rmdir()
        raise


def _load_pretrained(config: ConfigDict, trust_code: bool) -> Pretrained:
    tokenizer = flatten(config).get("tokenizer.source")
    names = config.init if isinstance(config.init, list | tuple) else [config.init]
    return Pretrained(
        inits=tuple(
            loading.load(str(name), trust_code=trust_code, lenient=True) for name in names if name
        ),
        tokenizer=loading.tokenizer_folder(tokenizer) if tokenizer else None,
    )


def _resolve(
    kind: type[BaseMethod], config: ConfigDict, pretrained: Pretrained
) -> tuple[ConfigDict, dict[str, object], Assets]:
    """A new run's full config, the requested values of the keys that changed, and its assets."""
    resolved = copy.deepcopy(config)
    if resolved.precision == "auto":
        resolved.precision = "float32" if jax.default_backend() == "cpu" else "bfloat16"
    assets = kind.prepare(resolved, pretrained)
    if resolved.train.steps is None and resolved.train.epochs is None:
        raise UserError("Say how long to train: set train.steps or train.epochs.")
    requested = resuming.filled_in(config, resolved)
    replaced = [key for key, value in requested.items() if value not in (None, "auto")]
    if replaced:
        values = " ".join(f"{key}={resolved[key]}" for key in replaced)
        notice(f"To match the data or the starting model, this run uses {values}")
    return resolved, requested, assets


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
        run.results_file.unlink(missing_ok=True)
    finished = step == total_steps
    notice(f"The run is complete, at step {step:,}." if finished else f"Resuming at step {step:,}.")
    return notes
