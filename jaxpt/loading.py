"""MODEL to model: a run folder, a Hugging Face id or folder, or another tool's file."""

import pkgutil
import re

from etils import epath
from ml_collections import ConfigDict

from jaxpt.config import changed
from jaxpt.formats import huggingface
from jaxpt.formats.elmo import is_elmo, read_elmo
from jaxpt.formats.torch_files import is_torch_file
from jaxpt.method import Assets, BaseMethod
from jaxpt.methods import METHODS
from jaxpt.models import Model
from jaxpt.sharding import AbstractModel, Frozen
from jaxpt.storage.checkpoints import find_damage, stored_weights
from jaxpt.storage.run_folder import RunFolder
from jaxpt.tasks import TASK_METHODS
from jaxpt.tasks.base import with_its_head
from jaxpt.utils.errors import UserError, require_choice
from jaxpt.utils.files import PathLike, as_path
from jaxpt.utils.user_code import ENCODER_CODE, import_file, split_reference

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_FILE_ENDING = re.compile(r".*\.(txt|vec|bin|ftz|gz|bz2|xz|zip|pt|pth|json|hdf5)")


def load(
    model: PathLike,
    *,
    trust_code: bool = False,
    max_words: int | None = None,
    lenient: bool = False,
) -> Model:
    """Opens a model, recognised by its content.

    A run folder gives its newest checkpoint, and `RUN/checkpoints/STEP` gives that one. The run of
    a method from outside the package holds code, which runs only with `trust_code`. `max_words`
    and `lenient` (accept words that are not UTF-8) apply to vector files. Weights are sharded over
    the current mesh, if there is one, and over all devices if one has no room for them.
    CoVe's state file is given with the word vectors that it reads, as `FILE+VECTORS`.
    """
    if joined := _file_and_vectors(model):
        from jaxpt.formats.torch_models import read_torch_model

        vectors = load(joined[1], trust_code=trust_code, max_words=max_words, lenient=lenient)
        return read_torch_model(joined[0], vectors)
    path = _locate(model, weights=True)
    if not (path.is_dir() or is_elmo(path) or is_torch_file(path)):
        from jaxpt.formats.vectors import read_vectors

        return read_vectors(path, max_words=max_words, lenient=lenient)
    if max_words is not None:
        raise UserError(f"A limit on words applies to vector files, and {model} is not one.")
    if not path.is_dir():
        from jaxpt.formats.torch_models import read_torch_model

        return read_elmo(path) if is_elmo(path) else read_torch_model(path)
    if RunFolder(path).is_run():
        return _load_run(RunFolder(path), None, trust_code)
    if path.name.isdecimal() and RunFolder(path.parent.parent).is_run():
        return _load_run(RunFolder(path.parent.parent), int(path.name), trust_code)
    if (path / "config.json").exists():
        return with_its_head(huggingface.read_model(path))
    if is_elmo(path):
        return read_elmo(path)
    if (path / "sweep.json").exists():
        raise UserError(
            f"{model} is a sweep, and a model is one of its runs, such as {path / 'trials/0001'}. "
            "Its summary.csv has the best one first."
        )
    raise UserError(
        f"{model} is not a model: it has neither a run's run.json, nor Hugging Face's config.json, "
        "nor ELMo's options.json."
    )


def require_model(model: PathLike) -> None:
    """Refuses a MODEL that is not there, without opening one that is."""
    for part in _file_and_vectors(model) or [model]:
        _locate(part, weights=True)


def _file_and_vectors(model: PathLike) -> tuple[str, str] | None:
    """The halves of `FILE+VECTORS`. Either may have a plus in its own name."""
    name = str(model)
    halves = ((name[: plus.start()], name[plus.end() :]) for plus in re.finditer(r"\+", name))
    found = next((pair for pair in halves if is_torch_file(pair[0])), None)
    return None if found is None or as_path(model).exists() else found


def tokenizer_folder(model: PathLike) -> epath.Path:
    """Where a model's tokenizer files are. No weights are downloaded."""
    path = _locate(model, weights=False)
    if not path.is_dir():
        if path.name not in ("tokenizer.json", "vocab.json", "merges.txt", "vocab.txt"):
            raise UserError(f"{model} is a file. Give a model, or a folder with tokenizer.json.")
        return path.parent
    return RunFolder(path).assets_folder if RunFolder(path).is_run() else path


def _locate(model: PathLike, weights: bool) -> epath.Path:
    if is_on_the_hub(model):
        return huggingface.download(str(model), weights=weights)
    return as_path(model)


def is_on_the_hub(model: PathLike) -> bool:
    """False for a MODEL on disk. One that is neither there nor like a hub's id is refused."""
    path, name = as_path(model), str(model)
    if (name and path.exists()) or _file_and_vectors(model):
        return False
    meant_a_path = _FILE_ENDING.fullmatch(name) or ("/" in name and path.parent.exists())
    if meant_a_path or not _HUB_ID.fullmatch(name):
        raise UserError(f"There is no model at {name!r}. Check the path.")
    return True


def method_class(name: str, code: PathLike | None = None) -> type[BaseMethod]:
    """The class that a config's `method` names. `code` stands in for an outside method's file."""
    outside = split_reference(name)
    if outside is None:
        built_in = METHODS | TASK_METHODS
        require_choice("method", name, built_in)
        return pkgutil.resolve_name(built_in[name])
    file, class_name = outside
    found = getattr(import_file(code or file), class_name, None)
    if not (isinstance(found, type) and issubclass(found, BaseMethod)):
        raise UserError(
            f"{file} defines no subclass of jaxpt.Method named {class_name!r}. "
            "Set method to FILE.py:CLASS."
        )
    return found


def in_float32(method: type[BaseMethod], config: ConfigDict, assets: Assets) -> BaseMethod:
    """The method as it is scored and published, whatever precision it trained in."""
    return method(changed(config, {"precision": "float32"}), assets)


def stored_method(run: RunFolder, trust_code: bool) -> type[BaseMethod]:
    name = run.config().method
    if split_reference(name) and not trust_code:
        raise _untrusted(run, "was trained by a method", run.code_file)
    return method_class(name, run.code_file)


def stored_assets(run: RunFolder, trust_code: bool) -> Assets:
    """Those of a task's run hold the code of its encoder, if that is from outside the package."""
    assets = run.assets()
    if not trust_code and (code := next((n for n in assets if n.endswith(ENCODER_CODE)), None)):
        raise _untrusted(run, "has an encoder", run.assets_folder / code)
    return assets


def _untrusted(run: RunFolder, what: str, code: PathLike) -> UserError:
    return UserError(
        f"{run.path} {what} from outside jaxpt, and opening it runs {code}. "
        "If you trust that code, pass --trust-code (trust_code=True)."
    )


def _load_run(run: RunFolder, step: int | None, trust_code: bool) -> Model:
    config, kind = run.config(), stored_method(run, trust_code)
    average = config.checkpoint.average if step is None else 1
    if step is None:
        step = run.checkpoints.newest_sound()
        if step is None:
            raise UserError(f"{run.path} has no sound checkpoint. Run its training command again.")
    elif damage := find_damage(run.checkpoints.path(step)):
        raise UserError(f"{run.checkpoints.path(step)} is damaged: {damage}. Use another step.")

    method = in_float32(kind, config, stored_assets(run, trust_code))
    abstract_model = AbstractModel(method.build)
    wanted = abstract_model.placed_for_use()
    weights = run.read_frozen({name: wanted.pop(name) for name in abstract_model.names(Frozen)})
    weights |= stored_weights(run.checkpoints, step, wanted, average)
    return method.publish(abstract_model.merge(weights))
