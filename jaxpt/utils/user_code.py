"""Running a Python file that the user named: a config, or a custom method."""

import ast
import contextlib
import hashlib
import sys
import types
from collections.abc import Iterator

from jaxpt.utils.errors import UserError
from jaxpt.utils.files import PathLike, as_path
from jaxpt.utils.installation import where_the_example_is


def import_file(name: PathLike) -> types.ModuleType:
    path = as_path(name)
    if not path.exists() or path.is_dir():
        hint = where_the_example_is(str(name))
        raise UserError(f"There is no Python file at {name}. Check the path.{hint}")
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


@contextlib.contextmanager
def without_main() -> Iterator[None]:
    """A spawned process would otherwise run the user's script again, up to its call of us."""
    main, sys.modules["__main__"] = sys.modules["__main__"], types.ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main


def code_behind(source: bytes, name: str) -> list[str]:
    """The definitions in a file that a top-level name depends on, less comments and docstrings."""
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node):
            del node.body[0]

    def names(statement: ast.stmt, use: type) -> set[str]:
        found = (node for node in ast.walk(statement) if isinstance(node, ast.Name))
        return {node.id for node in found if isinstance(node.ctx, use)}

    def defined(statement: ast.stmt) -> set[str]:
        is_definition = isinstance(statement, ast.ClassDef | ast.FunctionDef)
        return {vars(statement)["name"]} if is_definition else names(statement, ast.Store)

    wanted, used = {name}, list[ast.stmt]()
    while len(used) < len(used := [one for one in tree.body if defined(one) & wanted]):
        wanted = wanted.union(*(names(one, ast.Load) for one in used))
    return [ast.dump(statement) for statement in used]


def split_reference(reference: str) -> tuple[str, str] | None:
    """The two parts of `FILE.py:NAME` or `FILE.py`. None if the reference names no file."""
    if reference.endswith(".py"):
        return reference, ""
    file, _, name = reference.rpartition(":")
    return (file, name) if file.endswith(".py") else None
