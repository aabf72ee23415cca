"""Worker processes, one for each device, under a parent that opens no device itself.

The parent outlives a worker that the system kills for its memory, and starts another.
"""

import collections
import contextlib
import dataclasses
import functools
import json
import multiprocessing
import multiprocessing.connection
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from jaxpt.data import hub
from jaxpt.storage.lease import InUse
from jaxpt.studies.jobs import SEVERAL, Study, Summary, claim, conclude, read_outcome
from jaxpt.utils import hosts
from jaxpt.utils.console import notice, warn
from jaxpt.utils.devices import name_devices
from jaxpt.utils.errors import Interrupted, JaxptError, UserError, is_storage_error
from jaxpt.utils.files import as_path
from jaxpt.utils.process import keep_compiled_programs, share_one_heap
from jaxpt.utils.signals import outlast_callbacks, stop_requests
from jaxpt.utils.user_code import without_main

_MAX_DEATHS = 3  # of workers on one job, before the job is taken to be the cause
_SECONDS_BETWEEN_SIGNALS = 2

# The cores of one TPU chip cannot go to different processes.
_COUNT_DEVICES = """
import json, jax
chips = {str(getattr(device, "coords", device.id)) for device in jax.local_devices()}
print(json.dumps([jax.default_backend(), len(chips)]))
"""

Environment = Mapping[str, str]
# A worker's whole task. It tells its argument the folder of each job that it starts, and then "".
# One that may tell it `SEVERAL` also takes `one_at_a_time`.
Work = Callable[..., None]


def require_one_host() -> None:
    if hosts.are_named():
        raise UserError(
            "Each trial of a sweep runs on one host. Unset JAXPT_COORDINATOR and "
            "JAXPT_DISTRIBUTED, and run the same command on each machine: they share the trials."
        )


def run_study(
    study: Study[Summary], workers: int | None, retry_failed: bool, trust_code: bool
) -> Summary:
    """Does a study's unfinished jobs, and summarises it, even if it is stopped on the way."""
    try:
        run_workers(functools.partial(_work, study, time.time(), retry_failed, trust_code), workers)
    except Interrupted:
        if hosts.is_leader() and study.folder.has_record():
            study.summarise()
        raise
    if hosts.is_leader() and (saving := study.paid().sentence()):
        notice(saving)
    return study.summarise()


def _work(study: Study[Any], *arguments: Any, one_at_a_time: bool = False) -> None:
    from jaxpt.studies.work import Worker  # only a worker needs JAX
    from jaxpt.training.tracking import grouped

    name_devices()
    if one_at_a_time:
        study.vectorise = 1
    with (
        hub.pinned(is_inherited=True),
        hub.pinned_in(study.commits_folder),
        grouped(study.folder.path.name),
    ):
        Worker(study, *arguments).run()


def run_workers(work: Work, count: int | None) -> None:
    """Calls `work` in each of `count` processes: None is one for each device, and 0 is this one."""
    if count == 0:
        with stop_requests():
            work(lambda folder: None)
        return
    with stop_requests() as stop, tempfile.TemporaryDirectory(prefix="jaxpt-") as scratch:
        # Runs share their programs even where no cache is kept.
        compiled = {
            "JAX_COMPILATION_CACHE_DIR": scratch,
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        }
        compiled = {name: os.environ.get(name) or value for name, value in compiled.items()}
        devices = [{}] if count == 1 else share_devices(*_devices(), count)
        stop.deferred = True
        pool = _Pool(work, scratch)
        try:
            for device in devices:
                pool.start({**compiled, **device})
            while pool.workers:
                pool.poll(is_stopping=bool(stop.received))
        finally:
            pool.kill()
    if stop.received:
        raise stop.error("Stopped and saved. The same command carries on.")
    if pool.error:
        raise pool.error


def _devices() -> tuple[str, int]:
    done = subprocess.run([sys.executable, "-P", "-c", _COUNT_DEVICES], capture_output=True)
    if done.returncode:
        raise JaxptError(f"JAX cannot start: {done.stderr.decode(errors='replace')[-1000:]}")
    platform, count = json.loads(done.stdout.splitlines()[-1])
    return platform, count


def share_devices(platform: str, devices: int, count: int | None) -> list[Environment]:
    """For each worker, the variables that show it one device alone."""
    count = count or devices
    if count == 1:
        return [{}]
    if platform == "cpu":
        return [{"JAX_NUM_CPU_DEVICES": "1"}] * count
    if count > devices:
        raise UserError(f"This machine has {devices} device(s). Give --workers {devices} or fewer.")
    if platform == "tpu":
        variable = "TPU_VISIBLE_CHIPS"
        alone = {"TPU_CHIPS_PER_PROCESS_BOUNDS": "1,1,1", "TPU_PROCESS_BOUNDS": "1,1,1"}
    else:
        variable, alone = "CUDA_VISIBLE_DEVICES", {}
    visible = os.environ[variable].split(",") if os.environ.get(variable) else range(devices)
    return [{variable: str(device), **alone} for device in visible[:count]]


@dataclasses.dataclass
class _Worker:
    environment: Environment
    process: Any
    job: str = ""  # the folder that it is working in
    has_reported: bool = False  # that its work is over


class _Pool:
    def __init__(self, work: Work, scratch: str) -> None:
        self._work, self._scratch = work, scratch
        self.workers: dict[Any, _Worker] = {}  # by the pipe that each writes to
        self.error: Exception | None = None  # the first, which ends the others' work too
        self._deaths = collections.Counter[str]()
        self._signalled = -float("inf")

    def start(self, environment: Environment) -> None:
        context = multiprocessing.get_context("spawn")
        reader, writer = context.Pipe(duplex=False)
        process = context.Process(target=_serve, args=(self._work, self._scratch, writer))
        with environment_of(environment), without_main(), writer:
            process.start()
        self.workers[reader] = _Worker(environment, process)

    def poll(self, is_stopping: bool) -> None:
        """Waits a moment for messages from the workers."""
        is_stopping = is_stopping or self.error is not None
        # Again and again, because a run that is in its last step finishes instead of stopping.
        if is_stopping and time.monotonic() - self._signalled > _SECONDS_BETWEEN_SIGNALS:
            self._signalled = time.monotonic()
            for worker in self.workers.values():
                worker.process.terminate()
        pipe: Any
        for pipe in multiprocessing.connection.wait(list(self.workers), timeout=0.2):
            worker = self.workers[pipe]
            try:
                message = pipe.recv()
            except EOFError:
                self.workers.pop(pipe).process.join()
                pipe.close()
                if not (worker.has_reported or is_stopping):
                    self._replace(worker)
                continue
            if isinstance(message, str):
                worker.job = message
            else:
                worker.has_reported, self.error = True, self.error or message

    def kill(self) -> None:
        for worker in self.workers.values():
            worker.process.kill()
            worker.process.join()

    def _replace(self, worker: _Worker) -> None:
        status = worker.process.exitcode
        how = f"by signal {-status}" if status < 0 else f"with status {status}"
        if worker.job == SEVERAL:  # the only way to learn which job is the cause
            self._work = functools.partial(self._work, one_at_a_time=True)
        else:
            self._deaths[worker.job] += 1
        if self._deaths[worker.job] >= _MAX_DEATHS:
            reason = f"Workers ended {_MAX_DEATHS} times, last {how}."
            if status == -signal.SIGKILL:
                reason += " They probably ran out of memory."
            if not worker.job:
                self.error = JaxptError(reason)
                return
            folder = as_path(worker.job)
            with contextlib.suppress(InUse), claim(folder):
                if not read_outcome(folder):
                    conclude(folder, "failed", reason)
        warn(f"A worker has ended {how}. Another takes its place.")
        self.start(worker.environment)


@contextlib.contextmanager
def environment_of(values: Environment) -> Iterator[None]:
    """JAX reads its variables when it is imported, so a process must start with them."""
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            del os.environ[name]
        os.environ.update(before)


def _serve(work: Work, scratch: str, pipe: Any) -> None:
    """A worker's main function. Its last message is None, or the error that ended it."""

    def end_with_parent() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        shutil.rmtree(scratch, ignore_errors=True)
        os._exit(1)

    share_one_heap()
    outlast_callbacks()
    keep_compiled_programs()
    threading.Thread(target=end_with_parent, daemon=True).start()
    try:
        with stop_requests():
            work(pipe.send)
    except (Interrupted, OSError) as error:
        pipe.send(error)
    except JaxptError as error:  # a subclass might not survive the pipe
        pipe.send((UserError if isinstance(error, UserError) else JaxptError)(str(error)))
    except Exception as error:
        if not is_storage_error(error):
            notice(traceback.format_exc())
        pipe.send(JaxptError(f"A worker failed: {error!r}"))
    else:
        pipe.send(None)
