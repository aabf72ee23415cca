"""A sweep from start to summary. The workers do all that needs JAX."""

import dataclasses

from jaxpt.studies.folder import SweepFolder
from jaxpt.studies.summary import Summary
from jaxpt.studies.workers import run_workers
from jaxpt.utils.errors import Interrupted
from jaxpt.utils.files import write_bytes


@dataclasses.dataclass(frozen=True)
class Request:
    """The arguments of `jaxpt sweep`. None is an option's default."""

    config: str
    workdir: str
    settings: tuple[str, ...] = ()
    trials: int | None = None
    search: str | None = None
    early_stopping: bool | None = None
    metric: str | None = None
    mode: str | None = None
    workers: int | None = None
    trust_code: bool = False
    retry_before: float = 0.0  # failures from before this time are tried again

    def command(self) -> list[str]:
        """The arguments that decide the results."""
        options = {name: getattr(self, name) for name in ("trials", "search", "metric", "mode")}
        flags = [f"--{name}={value}" for name, value in options.items() if value is not None]
        if self.early_stopping is not None:
            flags.append("--early-stopping" if self.early_stopping else "--no-early-stopping")
        return [self.config, *self.settings, *flags]


def sweep(request: Request) -> Summary:
    """Trains what is unfinished, and writes summary.csv, even when it is stopped on the way."""
    folder, workers = SweepFolder(request.workdir), request.workers
    if workers is None and any(s.startswith(("mesh.", "--config.mesh.")) for s in request.settings):
        workers = 1
    try:
        run_workers("jaxpt.studies.work:work", request, workers)
    except Interrupted:
        if folder.is_sweep():
            _summarise(folder)
        raise
    return _summarise(folder)


def _summarise(folder: SweepFolder) -> Summary:
    summary = Summary(folder)
    write_bytes(folder.summary_file, summary.csv().encode())
    return summary
