"""What a host has besides the job: the user's files, packages, variables and the token."""

import datetime
import importlib.metadata
import os
import pathlib
import shutil
import subprocess
import sys
import tomllib
from collections.abc import Collection

from jaxpt.utils import installation as installed
from jaxpt.utils.errors import UserError

from . import wheel

# An installed launcher sends the user's own folder, and jaxpt beside it as a wheel.
IS_INSTALLED = __package__ == "jaxpt.launch"
CHECKOUT = pathlib.Path.cwd() if IS_INSTALLED else pathlib.Path(__file__).parents[1]
WHEELS = ".jaxpt-wheel"
EXTRAS = ("tpu", "gcs", "demo")

_SETTINGS = ("JAXPT_CACHE_DIR", "JAXPT_CACHE_GB", "JAXPT_STREAM_GB", "JAXPT_HOST_TIMEOUT")
DATA_FOLDERS = ("JAXPT_DATA_DIR", "TFDS_DATA_DIR")
INSTALL = (
    "Install jaxpt again, with its extra gcs."
    if IS_INSTALLED
    else "In the clone: pip install '.[gcs]'"
)


def travelling() -> list[str]:
    """The names, within the checkout, of the files that the hosts get."""
    if IS_INSTALLED and not shutil.which("git"):
        return []
    listing = subprocess.run(
        ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"],
        cwd=CHECKOUT,
        capture_output=True,
        text=True,
    )
    if listing.returncode and not IS_INSTALLED:  # a preset on a bucket needs no file of the user's
        raise UserError(f"{CHECKOUT} is not a git checkout. Launch from a clone of jaxpt.")
    return [name for name in listing.stdout.split("\0") if (CHECKOUT / name).is_file()]


def variables() -> dict[str, str]:
    """This shell's settings that the hosts get too."""
    folders = [name for name in DATA_FOLDERS if os.environ.get(name, "").startswith("gs://")]
    return {name: os.environ[name] for name in (*folders, *_SETTINGS) if os.environ.get(name)}


def credentials() -> dict[str, str]:
    """The hub's token, and the address that it is for, which may hold a password."""
    import huggingface_hub

    found = {"HF_TOKEN": huggingface_hub.get_token(), "HF_ENDPOINT": os.environ.get("HF_ENDPOINT")}
    return {name: value for name, value in found.items() if value}


def _requirements(extras: Collection[str]) -> list[str]:
    if IS_INSTALLED:
        return [one for extra in ("", *extras) for one in installed.requirements(extra)]
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
    optional = project["optional-dependencies"]
    return [*project["dependencies"], *(one for extra in extras for one in optional[extra])]


def packages(trackers: Collection[str] = ()) -> dict[str, str]:
    """The version that this machine has of each package that a host needs.

    The job was checked, and perhaps planned, with just these.
    """
    from packaging.requirements import Requirement
    from packaging.utils import canonicalize_name

    own = list(map(Requirement, _requirements([*EXTRAS, *trackers])))
    versions, seen, pending = dict[str, str](), set[tuple[str, str]](), list(own)
    while pending:
        wanted = pending.pop()
        name = canonicalize_name(wanted.name)
        try:
            package = importlib.metadata.distribution(name)
        except importlib.metadata.PackageNotFoundError:  # such as libtpu, on a laptop
            continue
        if wanted in own and not wanted.specifier.contains(package.version, prereleases=True):
            raise UserError(
                f"The hosts get this machine's versions, and jaxpt needs {wanted}, not "
                f"{package.version}. {INSTALL}"
            )
        versions[name] = package.version.partition("+")[0]  # an index has no local builds
        for extra in {"", *wanted.extras}:
            if (name, extra) not in seen:
                seen.add((name, extra))
                needs = map(Requirement, package.requires or ())
                pending += (r for r in needs if not r.marker or r.marker.evaluate({"extra": extra}))
    return dict(sorted(versions.items()))


def installation(trackers: Collection[str]) -> dict[str, str]:
    """The settings of `host.sh install`. The date pins the packages that this machine lacks."""
    return {
        "python": f"{sys.version_info.major}.{sys.version_info.minor}",
        "package": f"./code/{WHEELS}/{wheel.name()}" if IS_INSTALLED else "./code",
        "extras": ",".join([*EXTRAS, *sorted(trackers)]),
        "released_before": f"{datetime.datetime.now(datetime.UTC):%Y-%m-%dT%H:%M:%SZ}",
        "cache": variables().get("JAXPT_CACHE_DIR", ""),
    }
