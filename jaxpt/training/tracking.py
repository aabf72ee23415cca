"""Sends a run's config, log and status to the tracker that `log.tracker` names.

The client runs in a process of its own (`tracker_process.py`), where it can neither hold up
training nor reach its signals or console. Each start of a run offers the whole log, and the tracker
takes the steps that it lacks. So the run folder need not know what has arrived.
"""

import contextlib
import contextvars
import json
import os
import queue
import re
import subprocess
import sys
import threading
import time
import uuid
from collections.abc import Iterator, Mapping
from importlib.util import find_spec
from typing import Any

from jaxpt.config import Config, plain
from jaxpt.data.cache import digest_of
from jaxpt.storage.metrics import read_log
from jaxpt.storage.run_folder import RunFolder
from jaxpt.training import tracker_process
from jaxpt.training.loop import Track
from jaxpt.training.trainer_state import TrainerState
from jaxpt.utils import hosts
from jaxpt.utils.console import printable, progress, warn
from jaxpt.utils.errors import Diverged, Interrupted, UserError
from jaxpt.utils.files import read_versioned, write_json
from jaxpt.utils.installation import how_to_install

_FORMAT_VERSION = 1  # of tracking.json
_SECONDS_AFTER_SIGNAL = 10  # to wait for the tracker, when the machine may be about to go
_MAX_REASON_LENGTH = 300

_URI_USER = re.compile(r"(?<=://)[^/\s]*@")
# Elsewhere than on the web, a question mark without `=` is a glob's.
_URI_QUERY = re.compile(r"(https?://[^\s?#]*)[?#]\S*|(://[^\s?]*)\?\S*=\S*", re.IGNORECASE)
_SECRET_KEY = re.compile(
    r"(.*[_-])?(token|secrets?|passwords?|credentials?|authorization"
    r"|(api|access|secret|private).?keys?)",
    re.IGNORECASE,
)


def require_client(config: Config) -> None:
    if tracker := config.log.tracker:
        found = find_spec(tracker)
        if not (found and found.origin):  # a folder of results, such as ./wandb, is no package
            raise UserError(f"log.tracker={tracker} needs its client. {how_to_install(tracker)}")


def without_secrets(value: Any) -> Any:
    """JSON less the users, passwords and queries of URIs, and all text in keys like `api_key`."""
    if isinstance(value, dict):
        return {
            without_secrets(key): "(hidden)"
            if isinstance(one, str | list | dict) and _SECRET_KEY.fullmatch(key)
            else without_secrets(one)
            for key, one in value.items()
        }
    if isinstance(value, list):
        return [without_secrets(one) for one in value]
    return _URI_QUERY.sub(r"\1\2", _URI_USER.sub("", value)) if isinstance(value, str) else value


class _Connection:
    """The process of one tracker's client. Only `close` waits for it, and nothing raises."""

    def __init__(self, tracker: str, has_warned: bool) -> None:
        self._tracker, self._has_warned = tracker, has_warned
        self._messages = queue.SimpleQueue[Any]()
        try:
            self._process: Any = subprocess.Popen(
                [sys.executable, "-P", "-m", tracker_process.__name__, tracker],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # with no terminal to prompt on, or to get Ctrl-C from
            )
        except OSError as error:
            self._process = None
            self.warn_once(str(error))
            return
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()
        threading.Thread(target=self._write, daemon=True).start()

    def is_alive(self) -> bool:
        return self._process is not None and self._reader.is_alive()

    def send(self, **message: Any) -> None:
        self._messages.put(message)

    def _write(self) -> None:
        with contextlib.suppress(OSError), self._process.stdin as pipe:  # `_read` reports its end
            while message := self._messages.get():
                pipe.write(json.dumps(message, default=float).encode() + b"\n")
                pipe.flush()
            pipe.write(b"null\n")  # a forked process may be holding the pipe open

    def _read(self) -> None:
        with self._process.stdout as pipe:
            for line in pipe:
                self.warn_once(line.decode(errors="replace"))
        if status := self._process.wait():
            self.warn_once(f"its process ended with status {status}")

    def warn_once(self, reason: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            reason = printable(without_secrets(reason.strip().rstrip("."))[:_MAX_REASON_LENGTH])
            warn(
                f"The tracker {self._tracker} may lack part of the log ({reason}). Training is not "
                "affected, and metrics.jsonl has it all."
            )

    def close(self, seconds: float) -> None:
        if not self._process:
            return
        self._messages.put(None)
        with progress(f"Waiting for {self._tracker}"):  # after a signal, the process ends by itself
            self._reader.join(seconds)
        if self._reader.is_alive():
            self.warn_once(f"it had not finished after {seconds:g} s")
            self._process.kill()


class _Session:
    def __init__(self, group: str | None) -> None:
        self.group = group
        self.connections: dict[str, _Connection] = {}

    def connection(self, tracker: str) -> _Connection:
        """A process that has died is replaced for the next run, and its warning has been given."""
        earlier = self.connections.get(tracker)
        if not (earlier and earlier.is_alive()):
            self.connections[tracker] = _Connection(tracker, has_warned=earlier is not None)
        return self.connections[tracker]


_session = contextvars.ContextVar[_Session | None]("tracking session", default=None)


@contextlib.contextmanager
def _new_session(group: str | None) -> Iterator[_Session]:
    session, seconds = _Session(group), tracker_process.SECONDS_TO_FINISH
    try:
        yield session
    except Interrupted:
        seconds = _SECONDS_AFTER_SIGNAL
        raise
    finally:
        for connection in session.connections.values():
            connection.close(seconds)


@contextlib.contextmanager
def grouped(group: str) -> Iterator[None]:
    """The runs of this block form a group. They share a client, and only its end waits for that."""
    with _new_session(group) as session:
        token = _session.set(session)
        try:
            yield
        finally:
            _session.reset(token)


class _Rows:
    """Joins a step's training line and its validation, as W&B takes each step only once."""

    def __init__(self, connection: _Connection, run_id: str) -> None:
        self._connection, self._id = connection, run_id
        self._step, self._values = 0, dict[str, float]()

    def add(self, step: int, values: Mapping[str, float | None], is_whole: bool) -> None:
        if step != self._step:
            self.flush()
        self._step = step
        self._values |= {name: value for name, value in values.items() if value is not None}
        if is_whole:
            self.flush()

    def flush(self) -> None:
        if self._values:
            self._connection.send(id=self._id, row=[self._step, self._values])
        self._values = {}


def _ignore(step: int, values: Mapping[str, float | None], is_whole: bool) -> None: ...


@contextlib.contextmanager
def tracked(config: Config, run: RunFolder, trainer: TrainerState) -> Iterator[Track]:
    """Tracks the training in this block. How the block ends is the run's status."""
    if not (config.log.tracker and hosts.is_leader()):
        yield _ignore
        return
    with contextlib.ExitStack() as stack:
        session = _session.get() or stack.enter_context(_new_session(None))
        connection, rows = session.connection(config.log.tracker), None
        try:
            identity, log = _identity(config, run, session.group), read_log(run.path)
        except Interrupted:
            raise
        except Exception as error:
            connection.warn_once(str(error))
        else:
            rows = _Rows(connection, identity["id"])
        if not rows:
            yield _ignore
            return
        start = identity | {"config": without_secrets(plain(config))}
        connection.send(id=identity["id"], start=start, time=time.time())
        for line in log:
            if line["step"] <= trainer.step:  # later ones are about to be made again
                rows.add(line["step"], {k: v for k, v in line.items() if k != "step"}, False)
        if not trainer.scores_owed:
            rows.flush()
        status = "stopped"
        try:
            yield rows.add
            status = "finished" if trainer.step == trainer.total_steps else "stopped"
        except Interrupted:
            raise
        except Exception as error:
            status = "diverged" if isinstance(error, Diverged) else "failed"
            raise
        finally:
            if status == "diverged" or not trainer.scores_owed:  # or resuming completes the row
                rows.flush()
            connection.send(id=identity["id"], status=status)


def _identity(config: Config, run: RunFolder, group: str | None) -> dict[str, Any]:
    """The tracked run's id, name and group, which stay with the folder wherever it goes."""
    file = run.path / "tracking.json"
    digest = digest_of(plain(config))
    stored = read_versioned(file, _FORMAT_VERSION) if file.exists() else None
    # A folder that has logged nothing accepts another config, which is then another run.
    if stored and (stored.get("config") == digest or run.has_trained()):
        identity = {key: stored.get(key) for key in ("id", "name", "group")}
        if not re.fullmatch("[0-9a-f]{32}", str(identity["id"])):
            raise UserError(f"{file} is damaged. Delete it to start a new tracked run.")
    else:
        name = printable(f"{group}-{run.path.name}" if group else run.path.name)
        identity = {"id": uuid.uuid4().hex, "name": name, "group": group and printable(group)}
    write_json(file, {"format_version": _FORMAT_VERSION, **identity, "config": digest})
    return identity
