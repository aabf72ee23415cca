"""Arguments and output that several commands share."""

import argparse
import os
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from jaxpt.utils.console import aligned
from jaxpt.utils.errors import UserError

if TYPE_CHECKING:
    from jaxpt.models import Model


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="MODEL", help="a run folder, a Hugging Face id or folder, or a vector file"
    )
    loading = parser.add_argument_group("opening the model")
    loading.add_argument(
        "--trust-code",
        action="store_true",
        help="run the code stored in a run of an outside method",
    )
    loading.add_argument(
        "--mesh", metavar="SIZES", help="shard the model and its batches, as in fsdp=4,model=2"
    )
    loading.add_argument(
        "--max-words", type=int, metavar="N", help="read only the first N words of a vector file"
    )
    loading.add_argument(
        "--lenient", action="store_true", help="accept words that are not UTF-8 in a vector file"
    )


def load_model(args: argparse.Namespace) -> "Model":
    from jaxpt.loading import load

    return load(
        args.model, trust_code=args.trust_code, max_words=args.max_words, lenient=args.lenient
    )


def check_output(flag: str, name: str, model: str, inputs: Iterable[str] = ()) -> None:
    """Refuses, before any work, a name that cannot be written or that would cost an input."""
    from jaxpt.storage.run_folder import RunFolder
    from jaxpt.utils.files import as_path, require_writable

    path, source = as_path(name), as_path(model)
    target = os.path.realpath(path)
    if target == os.path.realpath(source):
        raise UserError(f"{flag} {name} would replace the model itself. Give another name.")
    kept = [as_path(one) for one in inputs]
    is_checkpoint = source.name.isdecimal() and source.parent.name == "checkpoints"
    run = RunFolder(source.parent.parent if is_checkpoint else source)
    kept += [run.info_file, *run.contents()] if run.is_run() else []
    if path.exists() and any(f"{target}/".startswith(f"{os.path.realpath(k)}/") for k in kept):
        raise UserError(f"{flag} {name} is already read as an input. Give another name.")
    require_writable(name)


def join_flag_values(arguments: Sequence[str]) -> list[str]:
    """`--config.key value` as `--config.key=value`."""
    joined: list[str] = []
    for argument in arguments:
        if joined and joined[-1].startswith("--config.") and "=" not in joined[-1]:
            joined[-1] += f"={argument}"
        else:
            joined.append(argument)
    return joined


def print_table(rows: Iterable[Sequence[Any]], header: Sequence[str] = ()) -> None:
    """Prints aligned columns, never cut or wrapped."""
    for line in aligned([header, *rows] if header else rows):
        print(line)
