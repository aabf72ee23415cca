"""The job on a TPU's hosts. Each has a folder with the code, job.sh and host.sh."""

import base64
import os
import pathlib
import re
import shlex
import shutil
import subprocess
import tarfile

from jaxpt.utils.accelerators import find_accelerator
from jaxpt.utils.errors import UserError
from launch.gcloud import CallFailed, Gcloud
from launch.record import Launch

CHECKOUT = pathlib.Path(__file__).parents[1]
_FILES = ("code.tar.gz", "job.sh", "host.sh")


def job_script(launch: Launch) -> str:
    """The arguments travel in a file, so no shell on the way reads them."""
    folders = {name: os.environ.get(name, "") for name in ("JAXPT_DATA_DIR", "TFDS_DATA_DIR")}
    variables = {name: path for name, path in folders.items() if path.startswith("gs://")}
    if find_accelerator(launch.accelerator).hosts > 1:
        variables["JAXPT_DISTRIBUTED"] = "1"
    exports = "".join(f"export {name}={shlex.quote(value)}\n" for name, value in variables.items())
    return f"{exports}exec jaxpt {shlex.join(launch.arguments)}\n"


def travelling() -> list[str]:
    """The names, within the checkout, of the files that the hosts get."""
    listing = subprocess.run(
        ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"],
        cwd=CHECKOUT,
        capture_output=True,
        text=True,
    )
    if listing.returncode:
        raise UserError(f"{CHECKOUT} is not a git checkout. Launch from a clone of jaxpt.")
    return [name for name in listing.stdout.split("\0") if (CHECKOUT / name).is_file()]


def pack(launch: Launch) -> None:
    """Freezes the checkout, so that a preempted job goes on with the code it began with."""
    names = travelling()
    launch.folder.mkdir(parents=True, exist_ok=True)
    with tarfile.open(launch.folder / "code.tar.gz", "w:gz", compresslevel=1) as archive:
        for name in names:
            archive.add(CHECKOUT / name, name)
    (launch.folder / "job.sh").write_text(job_script(launch))
    shutil.copy(CHECKOUT / "launch" / "host.sh", launch.folder)


class Hosts:
    def __init__(self, launch: Launch, gcloud: Gcloud) -> None:
        self._launch, self._gcloud = launch, gcloud
        self._folder = f"jaxpt-{launch.name}-{launch.token}"

    def _ssh(self, command: str, worker: str = "all", timeout: float = 600) -> str:
        flags = (f"--worker={worker}", f"--command={command}")
        return self._gcloud("tpu-vm", "ssh", self._launch.name, *flags, timeout=timeout)

    def _script(self, verb: str, timeout: float = 600) -> str:
        return self._ssh(f"bash {self._folder}/host.sh {verb}", timeout=timeout)

    def install(self) -> None:
        self._ssh(f"mkdir -p {self._folder}")
        files = [str(self._launch.folder / name) for name in _FILES]
        self._gcloud("tpu-vm", "scp", *files, f"{self._launch.name}:{self._folder}", "--worker=all")
        self._script("install", timeout=3600)

    def start(self) -> None:
        """A host whose job is running leaves it so."""
        self._script("start")

    def stop(self) -> None:
        """Waits for the job to save."""
        self._ssh(f"[ ! -e {self._folder}/pid ] || bash {self._folder}/host.sh stop")

    def statuses(self) -> list[str]:
        """Per host: new, running, lost (as by a reboot), or the job's exit status."""
        script = f"{self._folder}/host.sh"
        answer = self._ssh(f"if [ -e {script} ]; then bash {script} status; else echo job=new; fi")
        found = re.findall(r"^job=(\w+)\s*$", answer, re.MULTILINE)
        hosts = find_accelerator(self._launch.accelerator).hosts
        if len(found) != hosts and not self._gcloud.dry_run:
            raise CallFailed(
                f"{len(found)} hosts answered; {self._launch.accelerator} has {hosts}."
            )
        return found

    def log(self, offset: int) -> bytes:
        """The first host's output from a byte on. Base64 keeps it apart from that of ssh."""
        # When a connection breaks, gcloud runs the command again, so only the last answer is whole.
        answers = self._ssh(f"echo; bash {self._folder}/host.sh log {offset}", worker="0")
        found = re.findall(r"^log=(\S*)", answers, re.MULTILINE)
        return base64.b64decode(found[-1]) if found else b""

    def last_words(self) -> str:
        """The end of the output of each host that failed."""
        return self._script("last-words")
