"""CONFIG to config: a preset such as `gpt2:124m`, or `file.py[:variant]`."""

import inspect
import pathlib
import re
import traceback
from collections.abc import Callable, Iterable

from ml_collections import ConfigDict

from jaxpt.core.errors import UserError, require_choice
from jaxpt.core.files import PathLike, as_path
from jaxpt.core.overrides import apply_overrides
from jaxpt.core.user_code import import_file, split_reference


def preset_files(kind: str = "configs") -> dict[str, pathlib.Path]:
    """The files of a folder that lies at the top of a checkout, and inside an installed package."""
    package = pathlib.Path(__file__).parents[1]
    folder = package / kind if (package / kind).is_dir() else package.parent / kind
    return {file.stem: file for file in sorted(folder.glob("[!_]*.py"))}


def config_file(name: str) -> tuple[str, str]:
    """The file that CONFIG means, and the variant if it names one."""
    if reference := split_reference(name):
        return reference
    preset, _, variant = name.partition(":")
    halves = re.split("[-_/]", preset, maxsplit=1)
    if preset not in preset_files() and halves[0] in preset_files():
        raise UserError(
            f"There is no preset {preset!r}. A variant follows a colon: {':'.join(halves)}"
        )
    require_choice("The preset", preset, preset_files())
    return str(preset_files()[preset]), variant


def load_config(name: PathLike, overrides: Iterable[str] = ()) -> ConfigDict:
    """A config with `key=value` overrides applied. It is locked, so a misspelt key raises."""
    file, variant = config_file(str(name))
    module = import_file(file)
    if not hasattr(module, "get_config"):
        raise UserError(f"{file} is not a config: it must define get_config(variant).")
    variants = list(getattr(module, "VARIANTS", ()))
    if variants:
        variant = variant or variants[0]
        require_choice(f"The variant of {as_path(file).stem}", variant, variants)
    config = _call(module.get_config, variant, file)
    if not isinstance(config, ConfigDict) or "method" not in config:
        raise UserError(f"get_config in {file} must return a config made by jaxpt.base_config.")

    if outside := split_reference(config.method):  # a method's file is relative to its config
        config.method = f"{as_path(file).parent / outside[0]}:{outside[1]}"
    apply_overrides(config, overrides)
    return config.lock()


def _call(get_config: Callable[..., object], variant: str, file: str) -> object:
    """Calls `get_config`, which may take a variant, have a default for it, or take none."""
    parameters = list(inspect.signature(get_config).parameters.values())
    if variant and not parameters:
        raise UserError(f"{file} has no variants. Leave out ':{variant}'.")
    required = parameters and parameters[0].default is inspect.Parameter.empty
    try:
        return get_config(variant) if variant or required else get_config()
    except (AttributeError, KeyError, TypeError) as error:
        frames = traceback.extract_tb(error.__traceback__)
        if "ml_collections" not in frames[-1].filename:
            raise  # a fault in the user's own code, which the traceback helps to find
        lines = [frame.lineno for frame in frames if frame.filename == str(as_path(file))]
        cause = str(error)
        if locked := re.search(r"Key \W*([\w.]+)\W* does not exist .* is locked", cause):
            cause = f"there is no key {locked[1]!r}. Add a new one under `with config.unlocked():`."
        raise UserError(f"{file}, line {lines[-1] if lines else '?'}: {cause}") from None
