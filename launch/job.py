"""Mistakes in a job that would otherwise show only on a TPU that is already paid for."""

import argparse
import contextlib
import os
import re
from collections.abc import Iterator, Sequence

from jaxpt.cli.common import join_flag_values
from jaxpt.utils.errors import UserError
from launch import hosts

_PATH_KEYS = ("data.train", "data.valid", "init")


def doubts(job: Sequence[str]) -> Iterator[str]:
    """Only doubts, because a host may have files that this machine lacks."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--workdir")
    rest = join_flag_values(parser.parse_known_args(job[1:])[1])
    name, *others = [one for one in rest if not re.match("--(?!config[.])", one)] or [""]
    settings = [one.removeprefix("--config.") for one in others]
    for key, _, path in (setting.partition("=") for setting in settings):
        if key in _PATH_KEYS and os.path.exists(path) and not _travels(path):
            yield f"{key}={path} is on this machine, and is not sent to the TPU. Use a bucket."
    if job[0] == "train":
        yield from _of_the_config(name, settings)


def _travels(path: str) -> bool:
    inside = os.path.normpath(path)
    return any(f"{name}/".startswith(f"{inside}/") for name in hosts.travelling())


def _of_the_config(name: str, settings: Sequence[str]) -> Iterator[str]:
    try:
        from jaxpt.presets import load_config

        with contextlib.chdir(hosts.CHECKOUT):
            config = load_config(name, settings)
    except ImportError:  # the launcher itself needs none of jaxpt's libraries
        return
    except UserError as error:
        yield f"The job would fail here. {error}"
        return
    if not config.data.train:
        yield "The job has no data.train."
