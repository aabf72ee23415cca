"""What differs between a clone of jaxpt and an installed package, whose user may have no clone."""

import pathlib
import shlex

PACKAGE = pathlib.Path(__file__).parents[1]


def is_installed() -> bool:
    """A wheel has inside the package the folders that a clone has beside it."""
    return (PACKAGE / "configs").is_dir()


def requirements(extra: str = "") -> list[str]:
    """Those of an extra of the installed package, or its own."""
    import importlib.metadata  # which `--help` should not wait for

    parts = (line.partition(";") for line in importlib.metadata.requires("jaxpt") or ())
    wanted = f"extra == '{extra}'" if extra else ""
    return [name.strip() for name, _, mark in parts if mark.strip().replace('"', "'") == wanted]


def how_to_install(extra: str) -> str:
    """It names the packages, since an index may have a stranger's under jaxpt's name."""
    if is_installed():
        return f"To install it: pip install {shlex.join(requirements(extra))}"
    return f"In jaxpt's clone: pip install '.[{extra}]'"


def where_the_example_is(name: str) -> str:
    """A sentence for a missing file that the manual names, as in `examples/next_byte.py`."""
    path = pathlib.PurePath(name)
    folder = (PACKAGE if is_installed() else PACKAGE.parent) / "examples"
    if path.parent.name != "examples" or not (folder / path.name).is_file():
        return ""
    return f" To get jaxpt's examples: cp -r {shlex.quote(str(folder))} ."
