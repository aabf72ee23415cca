"""Running a Python file that the user named: a config, or a custom method."""

import hashlib
import sys
import types

from jaxpt.utils.errors import UserError
from jaxpt.utils.files import PathLike, as_path


def import_file(name: PathLike) -> types.ModuleType:
    path = as_path(name)
    if not path.exists() or path.is_dir():
        raise UserError(f"There is no Python file at {name}. Check the path.")
    return import_source(path.read_bytes(), str(path))


def import_source(source: bytes, name: str) -> types.ModuleType:
    """The module keeps its source, as `__source__`, since its file may change or go."""
    identity = "jaxpt_file_" + hashlib.sha256(name.encode() + source).hexdigest()[:16]
    if identity in sys.modules:
        return sys.modules[identity]
    try:
        code = compile(source, name, "exec", dont_inherit=True)
    except (SyntaxError, ValueError) as error:
        raise UserError(f"{name} is not valid Python: {error}.") from None
    module = sys.modules[identity] = types.ModuleType(identity)
    vars(module).update(__file__=name, __source__=source)
    try:
        exec(code, module.__dict__)
    except BaseException:
        del sys.modules[identity]
        raise
    return module


def split_reference(reference: str) -> tuple[str, str] | None:
    """The two parts of `FILE.py:NAME` or `FILE.py`. None if the reference names no file."""
    if reference.endswith(".py"):
        return reference, ""
    file, _, name = reference.rpartition(":")
    return (file, name) if file.endswith(".py") else None
