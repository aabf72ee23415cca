"""Sees a launch through: each round looks at the TPU and the job, and takes the next step."""

import dataclasses
import shlex
import sys
import time

from jaxpt.utils.console import notice, warn
from jaxpt.utils.errors import JaxptError, UserError

from . import COMMAND
from .gcloud import CallFailed, Gcloud
from .hosts import Hosts
from .provision import ExistingTpu, State, Tpu, tpu_of
from .record import Launch

MAX_FAILURES_IN_A_ROW = 20
_RESUMABLE = {"75", "lost", "new"}


def leaves_running(tpu: Tpu) -> None:
    name = tpu.launch.name
    if isinstance(tpu, ExistingTpu):
        notice(f"{name} is your own TPU, and is left running.")
    else:
        warn(
            f"{name} may still be running, and costing money. `{COMMAND} follow {name}` "
            f"goes on with it, and `{COMMAND} stop {name}` deletes it, as does:\n"
            f"  {shlex.join(tpu.gcloud.command(*tpu.deletion()))}"
        )


def _delete_patiently(tpu: Tpu, interval: float) -> None:
    """Google refuses to delete a request while it provisions it, however long that takes."""
    failures = 0
    while True:
        is_coming = False
        try:
            is_coming = tpu.state() is State.COMING
            return tpu.delete()
        except CallFailed as error:
            failures += not is_coming
            if failures >= MAX_FAILURES_IN_A_ROW:
                raise
            warn(f"{error} Trying again.")
        time.sleep(interval)


def clean_up(tpu: Tpu, interval: float) -> None:
    tpu.launch.forget()  # first, so that no follower takes the deletion for a preemption
    try:
        _delete_patiently(tpu, interval)
    except BaseException:
        tpu.launch.save()
        leaves_running(tpu)
        raise
    if isinstance(tpu, ExistingTpu):
        leaves_running(tpu)
    else:
        notice(f"Nothing that the launch {tpu.launch.name} created is left.")


@dataclasses.dataclass
class Follower:
    launch: Launch
    gcloud: Gcloud
    interval: float

    def __post_init__(self) -> None:
        self._tpu, self._hosts = tpu_of(self.launch, self.gcloud), Hosts(self.launch, self.gcloud)
        self._offset = self._restarts = self._failures = 0
        self._state: State | None = None
        self._is_started = False  # whether a job may be at work on the present TPU
        self._has_been_ready = self._has_failed = False

    def follow(self, is_new: bool) -> int:
        """The job's exit status. Only a job that may be at work keeps its TPU after a failure."""
        self._is_started = self._has_been_ready = not is_new
        try:
            status = self._rounds()
        except KeyboardInterrupt:
            leaves_running(self._tpu)
            raise
        except BaseException:
            if self._is_started:
                leaves_running(self._tpu)
            else:
                clean_up(self._tpu, self.interval)
            raise
        if self.launch.is_open():
            clean_up(self._tpu, self.interval)
        return status

    def _rounds(self) -> int:
        while self.launch.is_open():
            try:
                status = self._round()
                self._failures = 0
            except CallFailed as error:
                self._failures += 1
                # A first creation fails for a reason that waiting does not mend, such as a quota.
                is_refused = self._state is State.ABSENT and not self._has_been_ready
                if is_refused or self._state is None or self._failures >= MAX_FAILURES_IN_A_ROW:
                    raise
                warn(f"{error} Trying again.")
                status = None
            if status is not None:
                return status
            time.sleep(self.interval)
        notice(f"{self.launch.name} was stopped by another command.")
        return 75

    def _round(self) -> int | None:
        name, state = self.launch.name, self._tpu.state()
        if state is not self._state:
            notice(f"{name}: {state.value}.")
        self._state = state
        if state is State.READY:
            self._has_been_ready = True
            return self._tend_job()
        if state is State.COMING:
            return None
        was_started, self._is_started = self._is_started, False
        if state is State.FOREIGN:
            raise UserError(
                f"The TPU {name} is not this launch's. Use another name, or --existing."
            )
        if isinstance(self._tpu, ExistingTpu):
            raise UserError(f"The TPU {name} is {state.value}. Create it, and launch again.")
        if state is State.LOST and (failure := self._tpu.failure()):
            notice(f"{name}: {failure}")  # it goes with the request, which is deleted next
        if state is State.LOST and not self._has_been_ready:
            raise JaxptError(f"The request for {name} failed. Check the zone and your quota.")
        if was_started or state is State.LOST:
            self._count_restart()
            self._tpu.delete()
        self._offset, self._has_failed = 0, False
        if self.launch.is_open():
            self._tpu.create()
            if not self.launch.is_open():  # `stop` may have looked before there was a TPU
                clean_up(self._tpu, self.interval)
        return None

    def _tend_job(self) -> int | None:
        statuses = set(self._hosts.statuses())
        self._is_started = statuses != {"new"}
        if not self._is_started:
            self._offset = 0
            self._start()
            return None
        text = self._hosts.log(self._offset)
        self._offset += len(text)
        sys.stdout.buffer.write(text)
        sys.stdout.flush()
        if statuses == {"0"}:
            return 0
        if statuses & _RESUMABLE:
            self._hosts.stop()
            self._is_started = False
            self._count_restart()
            self._start()
        elif failed := statuses - {"0", "running"}:
            # Hosts also fail when another is preempted, which the TPU's state shows a little later.
            if self._has_failed:
                notice(self._hosts.last_words())
                return min(map(int, failed))
            self._has_failed = True
        return None

    def _start(self) -> None:
        notice("Installing the code, and starting the job.")
        self._hosts.install()
        if self.launch.is_open():
            self._is_started, self._has_failed = True, False
            self._hosts.start()

    def _count_restart(self) -> None:
        self._restarts += 1
        if self._restarts > self.launch.max_restarts:
            raise JaxptError(
                f"The job was interrupted {self._restarts} time(s), more than --max-restarts. "
                "Launch it again to resume."
            )
