"""One writer per folder.

On local disk the kernel's lock decides, and it ends with its process. A bucket has no locks, and
other hosts may not see one, so the owner also keeps a record fresh; a stale record binds nobody.
"""

import contextlib
import fcntl
import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from typing import Any

from etils import epath

from jaxpt.utils.console import notice
from jaxpt.utils.errors import JaxptError, UserError
from jaxpt.utils.files import is_local, write_json

RENEW_SECONDS = 15
EXPIRY_SECONDS = 90
SETTLING_SECONDS = 2  # for the slower of two claims made at the same moment to arrive


class InUse(UserError):
    """A folder that another process holds."""


class TakenOver(JaxptError):
    """A lease that ran out, and that another process has taken."""


class Lease:
    def __init__(self, folder: epath.Path, *, patient: bool = False) -> None:
        """A `patient` claim watches another host's lease, to see whether it is renewed or ends."""
        self._folder, self._patient = folder, patient
        self._record = folder / "lease.json"
        self._owner = {"host": socket.gethostname(), "pid": os.getpid(), "id": uuid.uuid4().hex}

    def check(self) -> None:
        """Raises if the lease ran out, on a suspended machine say, and somebody else took it."""
        if self._is_lost():
            raise TakenOver(f"Another process has taken over {self._folder}, so this one stops.")

    def is_visible(self) -> bool:
        """Whether somebody's record is there."""
        return self._read() is not None

    @contextlib.contextmanager
    def held(self) -> Iterator["Lease"]:
        with self._kernel_lock() as locked:
            self._refuse_foreign_record()
            holder = self._holder_once_sure() if self._patient else self._read()
            if holder and _is_alive(holder, unless_on_this_host=locked):
                raise self._in_use()
            self._renew()
            if not locked:
                time.sleep(SETTLING_SECONDS)
                if self._is_lost():
                    raise self._in_use()
            released = threading.Event()
            renewing = threading.Thread(target=self._keep_fresh, args=(released,), daemon=True)
            renewing.start()
            try:
                yield self
            finally:
                released.set()
                renewing.join()
                if not self._is_lost():
                    self._record.unlink(missing_ok=True)

    @contextlib.contextmanager
    def _kernel_lock(self) -> Iterator[bool]:
        if not is_local(self._folder):
            yield False
            return
        descriptor = os.open(self._folder, os.O_RDONLY)
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                locked = True
            except BlockingIOError:
                raise self._in_use() from None
            except OSError:  # a network file system without locks
                locked = False
            yield locked
        finally:
            os.close(descriptor)

    def _holder_once_sure(self) -> dict[str, Any] | None:
        """A job that restarts on new machines finds the fresh record of its dead self."""
        first = holder = self._read()
        if first and first["host"] != self._owner["host"] and _is_alive(first, False):
            notice(f"Waiting to see whether {first['host']} still uses {self._folder}.")
            while holder == first and _is_alive(first, False):
                time.sleep(RENEW_SECONDS / 15)
                holder = self._read()
        return holder

    def _in_use(self) -> InUse:
        holder = self._read()
        who = f"process {holder['pid']} on {holder['host']}" if holder else "another process"
        return InUse(
            f"{self._folder} is in use by {who}. Stop it, or choose another --workdir. "
            f"(The lease of a dead process on another host ends within {EXPIRY_SECONDS} s.)"
        )

    def _read(self) -> dict[str, Any] | None:
        try:
            record = json.loads(self._record.read_bytes())
            return {key: record[key] for key in (*self._owner, "renewed")}
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            return None

    def _refuse_foreign_record(self) -> None:
        """Sound JSON that is no lease is the user's own file of that name."""
        try:
            record = json.loads(self._record.read_bytes())
        except (FileNotFoundError, ValueError):
            return
        if not (isinstance(record, dict) and "renewed" in record and "pid" in record):
            raise UserError(f"{self._record} is not jaxpt's. Choose another --workdir.")

    def _is_lost(self) -> bool:
        holder = self._read()
        return holder is not None and holder["id"] != self._owner["id"]

    def _renew(self) -> None:
        write_json(self._record, {**self._owner, "renewed": time.time()})

    def _keep_fresh(self, released: threading.Event) -> None:
        while not released.wait(RENEW_SECONDS):
            # A failed renewal is tried again; training reports a disk that stays full.
            with contextlib.suppress(Exception):
                if not self._is_lost():
                    self._renew()


def _is_alive(holder: dict[str, Any], unless_on_this_host: bool) -> bool:
    if time.time() - holder["renewed"] > EXPIRY_SECONDS:
        return False
    if holder["host"] != socket.gethostname():
        return True
    if unless_on_this_host:
        return False
    try:
        os.kill(holder["pid"], 0)
    except ProcessLookupError:
        return False
    except PermissionError:
        pass  # another user's process
    return True
