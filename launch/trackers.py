"""What a host needs to reach an experiment tracker: a place that outlives it, and the login."""

import os
import urllib.parse
from collections.abc import Iterable

from jaxpt.utils.errors import UserError

_SERVERS = {
    "wandb": "WANDB_BASE_URL",
    "mlflow": "MLFLOW_TRACKING_URI",
    "trackio": "TRACKIO_SERVER_URL",
}
_THIS_MACHINE = ("localhost", "127.0.0.1", "::1", "0.0.0.0")
_OF_A_PATH = ("_DIR", "_PATH", "_PATHS", "_FILE")


def variables(trackers: Iterable[str]) -> dict[str, str]:
    """This shell's settings of the trackers. Any may hold a secret."""
    prefixes = tuple(f"{tracker.upper()}_" for tracker in trackers)
    return {
        name: value
        for name, value in sorted(os.environ.items())
        if name.startswith(prefixes) and name.isidentifier() and not name.endswith(_OF_A_PATH)
    }


def require_destination(tracker: str) -> None:
    """A tracker's failure would only bring a warning, on a TPU that is already rented."""
    if remedy := _remedy(tracker, variables([tracker])):
        raise UserError(
            f"log.tracker={tracker} would get nothing from a TPU. {remedy} Or leave the key out, "
            "and give it to the same `jaxpt train` once the run has ended, which sends the log."
        )


def _remedy(tracker: str, found: dict[str, str]) -> str:
    server = found.get(name := _SERVERS[tracker], "")
    if server:
        try:
            address = urllib.parse.urlsplit(server)
        except ValueError:
            return f"{name} is no address."
        if address.scheme not in ("http", "https") or address.hostname in _THIS_MACHINE:
            return f"Set {name} to an http(s) server that the hosts can reach."
    if tracker == "wandb":
        if found.get("WANDB_MODE") in ("offline", "dryrun"):
            return "Unset WANDB_MODE: an offline run would be deleted with the TPU."
        return "" if found.get("WANDB_API_KEY") else "Set WANDB_API_KEY, which the hosts get."
    if server or found.get("TRACKIO_SPACE_ID"):
        return ""
    return f"Set {name}{' or TRACKIO_SPACE_ID' * (tracker == 'trackio')}."
