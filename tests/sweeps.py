"""Helpers for tests of sweeps. They import no JAX, so a worker that runs `job` starts at once."""

import csv
import os
import pathlib
import signal
import time

from jaxpt.studies.jobs import claim, conclude, read_outcome
from jaxpt.utils.errors import UserError
from jaxpt.utils.files import as_path

RATE = "optimizer.learning_rate"
SHORT = ("train.steps=4", "checkpoint.every_steps=4")


def summary_of(workdir):
    with open(workdir / "summary.csv", newline="") as file:
        return list(csv.DictReader(file))


def job(folders, announce):
    """Stands in for training. A folder's name says what goes wrong in it."""
    for folder in map(as_path, folders):
        if read_outcome(folder):
            continue
        with claim(folder):
            announce(str(folder))
            starts = pathlib.Path(folder) / "starts"
            with starts.open("a") as file:
                file.write("x")
            if folder.name == "fatal" or (folder.name, starts.read_text()) == ("unlucky", "x"):
                os.kill(os.getpid(), signal.SIGKILL)
            if folder.name == "mistake":
                raise UserError("A mistake.")
            if folder.name == "long":
                os.kill(os.getppid(), signal.SIGTERM)
                time.sleep(60)
            conclude(folder, "finished")
