"""The hosts and the mesh that a command runs on."""

import argparse
import contextlib
import re
from collections.abc import Iterator
from typing import Any

from jaxpt.utils import hosts
from jaxpt.utils.errors import UserError
from jaxpt.utils.signals import stop_requests


@contextlib.contextmanager
def devices_for(args: argparse.Namespace) -> Iterator[None]:
    """`train`, and the commands that open a model, join the hosts that the environment names."""
    with contextlib.ExitStack() as stack:
        if args.command == "train" or "mesh" in args:
            with stop_requests():  # the wait for the others may be long
                stack.enter_context(hosts.together())
        if "mesh" in args and (args.mesh or hosts.count() > 1):
            import jax

            from jaxpt.sharding import make_mesh

            stack.enter_context(jax.set_mesh(make_mesh(**_sizes(args.mesh or "data=1,fsdp=-1"))))
        yield


def _sizes(text: str) -> dict[str, Any]:
    sizes = {}
    for part in text.split(","):
        if not (found := re.fullmatch(r"\s*(?:mesh\.)?(data|fsdp|model)=(-1|\d+)\s*", part)):
            raise UserError(
                f"--mesh cannot be {text!r}. Give sizes of data, fsdp and model, as in "
                "fsdp=4,model=2. One may be -1, for the rest of the devices."
            )
        sizes[found[1]] = int(found[2])
    return ({"data": 1} if -1 in sizes.values() else {}) | sizes
