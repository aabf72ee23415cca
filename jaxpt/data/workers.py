"""Maps a function over items on datatrove's executors: local cores, a Slurm cluster or a Ray one.

Functions and results pass through a folder that all workers see. datatrove notes there which tasks
are complete, so a job that was killed does only the others.
"""

import concurrent.futures
import dataclasses
import functools
import io
import itertools
import math
import os
import pickle
import shutil
import subprocess
import threading
import traceback
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa
from etils import epath

from jaxpt.text.subwords import SubwordTokenizer
from jaxpt.utils.console import notice, progress
from jaxpt.utils.errors import JaxptError, UserError
from jaxpt.utils.files import PathLike, as_path, write_bytes
from jaxpt.utils.installation import how_to_install
from jaxpt.utils.user_code import without_main

try:
    import dill
    import multiprocess.util
    from datatrove import executor as executors
    from datatrove.utils.logging import logger
except ModuleNotFoundError:
    raise UserError(f"This needs datatrove. {how_to_install('prepare')}") from None

logger.disable("datatrove")  # it prints a dozen lines for each task

_SECONDS_BETWEEN_LOOKS = 2
_TASK_BYTES, _TASKS = 1 << 23, 512  # the smallest task, and a number that is enough
_GB_PER_WORKER = 2
_SLURM_JOBS_PER_WORKER = 4


def in_tasks(sizes: Sequence[int], largest: float = math.inf) -> list[range]:
    """Cuts some items into runs of about equal size."""
    target = min(max(sum(sizes) / _TASKS, _TASK_BYTES), largest)
    cuts, size = [0], 0
    for number, own in enumerate(sizes, 1):
        if (size := size + own) >= target or number == len(sizes):
            cuts.append(number)
            size = 0
    return [range(start, stop) for start, stop in itertools.pairwise(cuts)]


def dump(path: PathLike, value: Any) -> None:
    """Writes a file for another stage of the same job."""
    content = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    write_bytes(path, len(content).to_bytes(8) + pa.compress(content, "lz4", asbytes=True))


def load(path: PathLike) -> Any:
    try:
        content = memoryview(as_path(path).read_bytes())
        return pickle.loads(pa.decompress(content[8:], int.from_bytes(content[:8]), "lz4"))
    except (FileNotFoundError, ValueError, pickle.UnpicklingError, pa.ArrowException) as error:
        raise UserError(
            f"{path} is missing or damaged ({error}). Start again with a new --out, and delete "
            "the unfinished work."
        ) from None


@dataclasses.dataclass(frozen=True)
class Results:
    """Each task's result, which is read when it is asked for."""

    folder: str
    count: int

    def __getitem__(self, task: int) -> Any:
        return load(f"{self.folder}/results/{task:05}")

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(self.count))


@dataclasses.dataclass(frozen=True)
class Workers:
    count: int = 1
    executor: str = "local"
    slurm: Mapping[str, str] = dataclasses.field(default_factory=dict)  # options of sbatch

    def __post_init__(self) -> None:
        if self.slurm and self.executor != "slurm":
            raise UserError("--slurm needs --executor slurm.")
        if self.executor == "slurm":
            if not {"partition", "time"} <= self.slurm.keys():
                raise UserError("Slurm needs --slurm partition=NAME --slurm time=HH:MM:SS.")
            if not shutil.which("sbatch"):
                raise UserError("There is no sbatch here. Run this on the cluster's login node.")

    def map(
        self, title: str, folder: epath.Path, function: Callable[[Any], Any], items: Sequence[Any]
    ) -> Results:
        """Runs a task for each item. The name of `folder` must change when the results would."""
        if not items:
            return Results(str(folder), 0)
        call = f"{folder}/call-{uuid.uuid4().hex[:8]}"  # workers keep the last one that they read
        executor = self._executor([functools.partial(_task, str(folder), call)], len(items), folder)
        if left := len(executor.get_incomplete_ranks()):
            if left < len(items):
                notice(
                    f"{title}: resuming, with {len(items) - left:,} of {len(items):,} tasks done."
                )
            if (errors := folder / "errors").exists():
                errors.rmtree()
            _Pickler(content := io.BytesIO(), recurse=True).dump((function, items))
            write_bytes(call, content.getvalue())
            with without_main():
                _watch(title, executor, errors)
        return Results(str(folder), len(items))

    def _executor(self, pipeline: list[Any], tasks: int, folder: epath.Path) -> Any:
        workers = min(self.count, tasks)
        common = {"tasks": tasks, "workers": workers, "logging_dir": str(folder)}
        if self.executor == "ray":
            _join_ray()
            return executors.RayPipelineExecutor(pipeline, mem_per_cpu_gb=_GB_PER_WORKER, **common)
        if self.executor == "slurm":
            return _Slurm(
                pipeline,
                time=self.slurm["time"],
                partition=self.slurm["partition"],
                job_name=f"jaxpt-{folder.name}",
                qos=None,
                mem_per_cpu_gb=_GB_PER_WORKER,
                sbatch_args={**self.slurm, "wait": ""},
                tasks_per_job=math.ceil(tasks / min(_SLURM_JOBS_PER_WORKER * workers, 1000)),
                with_srun=False,
                **common,
            )
        # No process is forked from this one, whose threads may hold locks.
        multiprocess.set_start_method("forkserver", force=True)
        multiprocess.set_forkserver_preload(["jaxpt.data.preparation"])
        return executors.LocalPipelineExecutor(pipeline, **common)


class _Slurm(executors.SlurmPipelineExecutor):
    def launch_merge_stats(self) -> None:
        """Our tasks keep no statistics, and the next stage would wait in the queue for this job."""


def _join_ray() -> None:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        import ray
    except ModuleNotFoundError:
        raise UserError(f"This needs Ray. {how_to_install('ray')}") from None
    try:
        if not ray.is_initialized():
            ray.init(os.environ.get("RAY_ADDRESS", "auto"), logging_level="ERROR")
    except ConnectionError:
        raise UserError(
            "There is no Ray cluster to join. Start one with `ray start`, or set RAY_ADDRESS."
        ) from None


def _watch(title: str, executor: Any, errors: epath.Path) -> None:
    """Runs an executor, shows its progress, and raises what stopped a task."""
    over = concurrent.futures.Future[None]()

    def run() -> None:
        try:
            (executor.launch_job if isinstance(executor, _Slurm) else executor.run)()
            over.set_result(None)
        except BaseException as error:
            over.set_exception(error)

    others, children = set(multiprocess.active_children()), set[Any]()
    threading.Thread(target=run, daemon=True).start()
    try:
        with progress(title, executor.tasks) as bar:
            while not concurrent.futures.wait([over], _SECONDS_BETWEEN_LOOKS).done:
                left = len(executor.get_incomplete_ranks())
                bar.advance(executor.tasks - left - bar.done)
                # A pool would wait for ever for the task of a process that the system killed.
                children |= set(multiprocess.active_children()) - others
                if any(child.exitcode not in (None, 0, -15) for child in children):
                    raise JaxptError(
                        f"{title}: a worker was killed, perhaps for lack of memory. Run the same "
                        "command again to resume, with fewer --workers."
                    )
    finally:
        for child in set(multiprocess.active_children()) - others if not over.done() else ():
            child.terminate()
    if failed := sorted(errors.glob("[0-9]*")) if errors.exists() else []:
        raise load(failed[0])
    if (error := over.exception()) and not isinstance(error, subprocess.CalledProcessError):
        raise error
    if left := len(executor.get_incomplete_ranks()):
        raise JaxptError(
            f"{title}: {left:,} of {executor.tasks:,} tasks did not finish. See the cluster's "
            f"logs, and those in {errors.parent}. The same command resumes."
        )


class _Pickler(dill.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, SubwordTokenizer):  # the library's own pickle loses settings
            return type(value).from_assets, (value.to_assets(),)
        return NotImplemented


@functools.lru_cache(1)
def _call(path: str) -> tuple[Callable[[Any], Any], Sequence[Any]]:
    return dill.loads(as_path(path).read_bytes())


def _task(folder: str, call: str, data: None, rank: int, world_size: int) -> None:
    """A step of a datatrove pipeline. Slurm and Ray hand no exception back, so a file does."""
    try:
        function, items = _call(call)
        dump(f"{folder}/results/{rank:05}", function(items[rank]))
    except Exception as error:
        if isinstance(error, JaxptError | OSError):
            reported = (UserError if isinstance(error, UserError) else JaxptError)(str(error))
        else:
            reported = JaxptError(f"A worker failed:\n{traceback.format_exc()}")
        dump(f"{folder}/errors/{rank:05}", reported)
        raise reported from None


def _in_new_process(_: Any) -> None:
    def end_with_parent() -> None:
        multiprocess.parent_process().join()
        os._exit(1)

    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # a worker is one core
    threading.Thread(target=end_with_parent, daemon=True).start()  # also after a `kill -9`


multiprocess.util.register_after_fork(Workers, _in_new_process)
