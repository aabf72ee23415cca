"""From a config's `method` to its class. A built-in one is imported only when it is needed.

A method's name is one of `BUILT_IN`, `FILE.py:CLASS`, or `MODULE:CLASS` for a class that was
defined in a notebook, a script or an installed package.
"""

import importlib
import inspect
import pkgutil
import sys
from typing import Any

from jaxpt.config import Config
from jaxpt.utils.errors import UserError, require_choice
from jaxpt.utils.files import PathLike
from jaxpt.utils.user_code import import_file, import_source, split_reference

# The class, and its config's class.
BUILT_IN = {
    "word2vec": ("methods.word2vec:Word2Vec", "methods.configs:Word2VecConfig"),
    "glove": ("methods.glove:Glove", "methods.configs:GloveConfig"),
    "fasttext": ("methods.fasttext:FastText", "methods.configs:FastTextConfig"),
    "cove": ("methods.cove:Cove", "methods.configs:CoveConfig"),
    "elmo": ("methods.elmo:Elmo", "methods.configs:ElmoConfig"),
    "flair": ("methods.flair:Flair", "methods.configs:FlairConfig"),
    "transformer": ("methods.transformer:Transformer", "methods.configs:TransformerConfig"),
    "bert": ("methods.bert:Bert", "methods.configs:BertConfig"),
    "gpt": ("methods.gpt:Gpt", "methods.configs:GptConfig"),
    "modern": ("methods.modern:Modern", "methods.modern_configs:ModernConfig"),
    "classify": ("tasks.classify:Classify", "tasks.configs:ClassifyConfig"),
    "multiple_choice": (
        "tasks.multiple_choice:MultipleChoice",
        "tasks.configs:MultipleChoiceConfig",
    ),
    "tag": ("tasks.tag:Tag", "tasks.configs:TagConfig"),
    "span": ("tasks.span:Span", "tasks.configs:SpanConfig"),
}
# Encoders that are made of other models, and that no config trains by themselves.
_UNTRAINED = {
    "stack": "methods.stack:Stack",
    "vectors": "methods.embeddings:Vectors",
}
_CLASSES = {name: paths[0] for name, paths in BUILT_IN.items()} | _UNTRAINED

_defined: dict[str, type] = {}  # every method's class in this process, by MODULE:CLASS


def register(kind: type) -> None:
    _defined[f"{kind.__module__}:{kind.__qualname__}"] = kind


def method_name(method: str | type) -> str:
    """The name under which a run stores a method."""
    if isinstance(method, str):
        return method
    if getattr(method, "config_class", None) is None:
        raise UserError(f"method must be a name or a subclass of jaxpt.Method, not {method!r}.")
    path, module = f"{method.__module__}:{method.__qualname__}", sys.modules.get(method.__module__)
    if module and source_of(method):
        return f"{module.__file__}:{method.__name__}"
    register(method)  # it may share its name with a later one
    return next((name for name, own in _CLASSES.items() if f"jaxpt.{own}" == path), path)


def built_in_base(kind: type) -> str:
    """The name of the nearest built-in method among a class and its bases. Empty without one."""
    names = {f"jaxpt.{path}": name for name, path in _CLASSES.items()}
    paths = (f"{base.__module__}:{base.__qualname__}" for base in kind.__mro__)
    return next((names[path] for path in paths if path in names), "")


def source_of(kind: type) -> bytes | None:
    """The code of a class that stands at the top of a `FILE.py`, as it was when it was run."""
    module = sys.modules.get(kind.__module__)
    is_at_top = getattr(module, kind.__name__, None) is kind
    return getattr(module, "__source__", None) if is_at_top else None


def is_custom(name: str) -> bool:
    return ":" in name or name.endswith(".py")


def runs_code(name: str) -> bool:
    """Whether finding a method's class would run code that this process has not yet run."""
    return is_custom(name) and name not in _defined


def config_class(method: str | type) -> type[Config]:
    """The dataclass of a method's keys. For a built-in name, this imports no JAX."""
    if isinstance(method, str) and not is_custom(method):
        require_choice("method", method, BUILT_IN)
        return pkgutil.resolve_name(f"jaxpt.{BUILT_IN[method][1]}")
    return method_class(method_name(method)).config_class


def method_class(name: str, code: tuple[bytes, PathLike] | None = None) -> Any:
    """The class of a method. `code` is a stored copy of a custom one's file, and where it lies."""
    if not is_custom(name):
        if name not in _CLASSES:
            require_choice("method", name, BUILT_IN)
        return pkgutil.resolve_name(f"jaxpt.{_CLASSES[name]}")
    place, class_name = split_reference(name) or name.rsplit(":", 1)
    found = _defined.get(name)
    if found is None:
        module = import_source(code[0], str(code[1])) if code else _module(place, class_name)
        found = getattr(module, class_name.rpartition(".")[2], None)
    if not (isinstance(found, type) and hasattr(found, "config_class")):
        raise UserError(
            f"{code[1] if code else place} defines no subclass of jaxpt.Method named "
            f"{class_name!r}. Set method to FILE.py:CLASS."
        )
    if inspect.isabstract(found):
        missing = " and ".join(sorted(getattr(found, "__abstractmethods__")))  # noqa: B009
        raise UserError(f"{class_name} must define {missing}.")
    return found


def _module(place: str, class_name: str) -> Any:
    if place.endswith(".py"):
        return import_file(place)
    try:
        if place != "__main__":
            return importlib.import_module(place)
    except ModuleNotFoundError as error:
        if not f"{place}.".startswith(f"{error.name}."):
            raise
    raise UserError(missing_class(f"{place}:{class_name}"))


def missing_class(name: str, folder: PathLike = "RUN") -> str:
    """What is needed to open the run of a class that has no file of its own."""
    module, _, class_name = name.rpartition(":")
    where = "a notebook or a script" if module == "__main__" else f"the module {module}"
    return (
        f"The method {class_name} was defined in {where}, so its code is not in the run. Define "
        f"or import it before you open the run; or save it, with all that it needs, as "
        f"{folder}/method.py, and pass --trust-code (trust_code=True)."
    )
