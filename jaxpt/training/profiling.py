"""A trace of `profile.steps` steps, for TensorBoard's profile tab."""

import jax
from etils import epath

from jaxpt.core.files import LocalCopy
from jaxpt.core.method import State
from jaxpt.core.progress import notice


class Profiler:
    """Begins after a process's first call of the update, which is mostly compilation."""

    def __init__(self, folder: epath.Path, steps: int | None) -> None:
        self._folder, self._steps = folder, steps
        self._trace: LocalCopy | None = None
        self._end = 0

    def after_call(self, step: int, state: State) -> None:
        if self._steps:
            jax.block_until_ready(state)
            self._trace, self._end, self._steps = LocalCopy(self._folder), step + self._steps, None
            jax.profiler.start_trace(self._trace.path)
        elif self._trace and step >= self._end:
            jax.block_until_ready(state)
            self.close()

    def close(self) -> None:
        trace, self._trace = self._trace, None
        if trace:
            jax.profiler.stop_trace()
            trace.close()
            notice(f"Wrote a trace to {self._folder / 'plugins' / 'profile'}.")
