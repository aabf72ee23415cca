"""The job on a TPU's hosts. Each has a folder with the code, its settings and host.sh."""

import base64
import io
import pathlib
import re
import shlex
import shutil
import tarfile
import time
from collections.abc import Collection, Mapping

from jaxpt.utils.accelerators import find_accelerator

from . import environment, wheel
from .gcloud import CallFailed, Gcloud
from .record import CREDENTIALS, Launch

_FILES = ("code.tar.gz", "job.sh", "host.sh", "install.env", "versions.txt", CREDENTIALS)


def _assignments(values: Mapping[str, str], prefix: str = "export ") -> str:
    return "".join(f"{prefix}{name}={shlex.quote(value)}\n" for name, value in values.items())


def scripts(launch: Launch, trackers: Collection[str]) -> dict[str, str]:
    """The files that say what the hosts install and run. None holds a secret.

    The arguments travel in a file, so no shell on the way reads them.
    """
    variables = environment.variables()
    if find_accelerator(launch.accelerator).hosts > 1:
        variables["JAXPT_DISTRIBUTED"] = "1"
    return {
        "versions.txt": "".join(f"{n}=={v}\n" for n, v in environment.packages(trackers).items()),
        "install.env": _assignments(environment.installation(trackers), prefix=""),
        "job.sh": f"{_assignments(variables)}exec jaxpt {shlex.join(launch.arguments)}\n",
    }


def contents() -> str:
    """What the hosts get of this machine's files."""
    names = environment.travelling()
    size = sum((environment.CHECKOUT / name).stat().st_size for name in names)
    files = f"{len(names):,} file(s) of {environment.CHECKOUT}, {size / 1e6:,.1f} MB"
    return files + f", and the installed jaxpt as {wheel.name()}" * environment.IS_INSTALLED


def pack(launch: Launch, trackers: Collection[str], credentials: Mapping[str, str]) -> None:
    """Freezes the checkout and the versions, so that a preempted job goes on as it began."""
    names, folder = environment.travelling(), launch.folder
    folder.mkdir(parents=True, exist_ok=True)
    with tarfile.open(folder / "code.tar.gz", "w:gz", compresslevel=1, dereference=True) as archive:
        for name in names:
            archive.add(environment.CHECKOUT / name, name)
        if environment.IS_INSTALLED:
            entry = tarfile.TarInfo(f"{environment.WHEELS}/{wheel.name()}")
            entry.size, entry.mtime = len(content := wheel.content()), int(time.time())
            archive.addfile(entry, io.BytesIO(content))
    for name, text in scripts(launch, trackers).items():
        (folder / name).write_text(text)
    shutil.copy(pathlib.Path(__file__).with_name("host.sh"), folder)
    (folder / CREDENTIALS).unlink(missing_ok=True)
    (folder / CREDENTIALS).touch(0o600)
    (folder / CREDENTIALS).write_text(_assignments(credentials))


class Hosts:
    def __init__(self, launch: Launch, gcloud: Gcloud) -> None:
        self._launch, self._gcloud = launch, gcloud
        self._folder = f"jaxpt-{launch.name}-{launch.token}"

    def _ssh(self, command: str, timeout: float = 600) -> str:
        flags = ("--worker=all", f"--command={command}")
        return self._gcloud("tpu-vm", "ssh", self._launch.name, *flags, timeout=timeout)

    def _script(self, verb: str, timeout: float = 600) -> str:
        return self._ssh(f"bash {self._folder}/host.sh {verb}", timeout=timeout)

    def install(self) -> None:
        self._ssh(f"mkdir -p -m 700 {self._folder}")
        paths = [self._launch.folder / name for name in _FILES]
        files = [str(path) for path in paths if path.exists() or self._gcloud.dry_run]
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
        """The output of JAX's process 0, from a byte on. Base64 keeps it apart from that of ssh."""
        command = f"bash {self._folder}/host.sh log {offset}"
        if find_accelerator(self._launch.accelerator).hosts > 1:  # any worker may be that process
            command = f"if bash {self._folder}/host.sh leads; then {command}; fi"
        # When a connection breaks, gcloud runs the command again, so only the last answer is whole.
        answers = self._ssh(command)
        found = re.findall(r"^log=(\S*)", answers, re.MULTILINE)
        return base64.b64decode(found[-1]) if found else b""

    def last_words(self) -> str:
        """The end of the output of each host that failed."""
        return self._script("last-words")
