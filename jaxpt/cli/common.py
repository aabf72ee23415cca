"""What several commands share: arguments, the hosts and the mesh, and printing."""

import argparse
import contextlib
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from jaxpt.utils import hosts
from jaxpt.utils.console import aligned
from jaxpt.utils.devices import name_devices
from jaxpt.utils.errors import UserError
from jaxpt.utils.signals import stop_requests

if TYPE_CHECKING:
    from jaxpt.models import Model
    from jaxpt.storage.outputs import Output


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="MODEL", help="a run folder, a Hugging Face id or folder, or a vector file"
    )
    loading = parser.add_argument_group("opening the model")
    loading.add_argument(
        "--trust-code",
        action="store_true",
        help="run the code stored in a run of a custom method",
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
    from jaxpt.models import WordVectors

    model = load(
        args.model, trust_code=args.trust_code, max_words=args.max_words, lenient=args.lenient
    )
    # Word vectors are searched and written by NumPy, for which no device need be started.
    if not (isinstance(model, WordVectors) and args.command in ("neighbors", "export")):
        name_devices()
    return model


@contextlib.contextmanager
def devices_for(args: argparse.Namespace) -> Iterator[None]:
    """`train`, and the commands that open a model, join the hosts that the environment names."""
    with contextlib.ExitStack() as stack:
        if args.command == "train" or "mesh" in args:
            with stop_requests():  # the wait for the others may be long
                stack.enter_context(hosts.together())
        if "mesh" in args and (args.mesh or hosts.count() > 1):
            sizes = _mesh_sizes(args.mesh or "data=1,fsdp=-1")

            import jax

            from jaxpt.sharding import make_mesh

            stack.enter_context(jax.set_mesh(make_mesh(**sizes)))
        yield


def _mesh_sizes(text: str) -> dict[str, Any]:
    sizes = {}
    for part in text.split(","):
        if not (found := re.fullmatch(r"\s*(?:mesh\.)?(data|fsdp|model)=(-1|\d+)\s*", part)):
            raise UserError(
                f"--mesh cannot be {text!r}. Give sizes of data, fsdp and model, as in "
                "fsdp=4,model=2. One may be -1, for the rest of the devices."
            )
        sizes[found[1]] = int(found[2])
    return ({"data": 1} if -1 in sizes.values() else {}) | sizes


def add_overwrite_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--overwrite",
        action="store_true",
        help="replace a file that this command did not write, or that was changed since",
    )


def output_of(
    args: argparse.Namespace, path: str, inputs: Iterable[Any] = (), *, is_folder: bool = False
) -> "Output":
    """Refuses, before any work, an output that cannot be written or that would lose something."""
    from jaxpt.storage.outputs import Output

    options = {"model": vars(args).get("model"), "overwrite": args.overwrite}
    return Output(path, args.command, inputs=inputs, is_folder=is_folder, **options)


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
