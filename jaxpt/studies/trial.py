"""Training one config in one folder, among other workers, to an outcome that is never an error."""

import contextlib
import gc
import traceback
from collections.abc import Callable

from etils import epath
from ml_collections import ConfigDict

from jaxpt.data.cache import withdraw
from jaxpt.storage.lease import InUse, TakenOver
from jaxpt.storage.run_folder import RunFolder
from jaxpt.studies.outcomes import (
    Outcome,
    Scores,
    Status,
    claim,
    conclude,
    outcome_file,
    read_log,
    read_outcome,
)
from jaxpt.training.train import train_observed
from jaxpt.utils.console import notice
from jaxpt.utils.errors import (
    Diverged,
    Interrupted,
    JaxptError,
    UserError,
    is_disk_full,
    is_storage_error,
)

_LONGEST_REASON = 300

# Given a run's log up to a validation, says whether to give up on the run.
StoppingRule = Callable[[list[Scores]], bool]


class _Hopeless(Exception):
    """Makes the runner save and stop."""


def attempt(
    config: ConfigDict,
    folder: epath.Path,
    *,
    trust_code: bool = False,
    retry_before: float = 0.0,
    is_hopeless: StoppingRule = lambda log: False,
    on_start: Callable[[], None] = lambda: None,
) -> Outcome | None:
    """The run's outcome, after training whatever is missing. None if another worker has the run."""

    def train() -> Status:
        return _train(config, RunFolder(folder), trust_code, is_hopeless)

    return settle(folder, train, retry_before, on_start)


def settle(
    folder: epath.Path,
    action: Callable[[], Status],
    retry_before: float,
    on_start: Callable[[], None],
) -> Outcome | None:
    """Does a folder's work, unless it has an outcome. None if another worker has the folder.

    A failure from before the time `retry_before` is tried again. What is no fault of the work,
    such as a signal or a full disk, is raised and leaves it unfinished.
    """

    def settled() -> Outcome | None:
        outcome = read_outcome(folder)
        is_retried = outcome and outcome.status == "failed" and outcome.ended < retry_before
        return None if is_retried else outcome

    if outcome := settled():
        return outcome
    with contextlib.suppress(InUse, TakenOver), claim(folder) as lease:
        if outcome := settled():  # another worker was just ending it
            return outcome
        outcome_file(folder).unlink(missing_ok=True)
        on_start()
        status: Status
        try:
            status, reason, is_mistake = action(), "", False
        except (Interrupted, InUse, TakenOver):
            raise
        except Exception as error:
            if is_storage_error(error) or is_disk_full(error):
                raise
            status, reason, is_mistake = "failed", _reason(error), isinstance(error, UserError)
            if not isinstance(error, JaxptError):
                notice(traceback.format_exc())
        lease.check()
        withdraw(RunFolder(folder).prepared_folder)  # the runner does so only for a finished run
        gc.collect()  # reference cycles would keep this run's arrays on the device
        return conclude(folder, status, reason, is_mistake=is_mistake)
    return None


def _train(
    config: ConfigDict, run: RunFolder, trust_code: bool, is_hopeless: StoppingRule
) -> Status:
    log = read_log(run.path)

    def observe(step: int, scores: Scores) -> None:
        log[:] = [*(line for line in log if line["step"] < step), {"step": step, **scores}]
        if is_hopeless(log):
            raise _Hopeless

    # A worker may have been killed between the decision to stop and its record.
    if log and (step := _step_short_of_the_end(run)):
        validated = any(line["step"] == step and "loss" not in line for line in log)
        if validated and log[-1]["step"] == step and is_hopeless(log):
            return "stopped early"
    try:
        train_observed(config, run.path, trust_code, observe)
    except _Hopeless:
        if _step_short_of_the_end(run):
            return "stopped early"
        train_observed(config, run.path, trust_code, None)  # only its results were left to write
    return "finished"


def _step_short_of_the_end(run: RunFolder) -> int | None:
    step = run.checkpoints.newest_sound()
    return step if step and step < run.checkpoints.notes(step)["total_steps"] else None


def _reason(error: Exception) -> str:
    if isinstance(error, Diverged):  # its advice is for a single run
        return ". ".join(str(error).split(". ")[:2]).rstrip(".") + "."
    if isinstance(error, JaxptError):
        return str(error)
    is_memory = isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error)
    return f"{'Out of memory' if is_memory else type(error).__name__}: {error}"[:_LONGEST_REASON]
