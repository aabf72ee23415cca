"""A batch size that grows at the start of training, as GPT-3's does."""

import dataclasses

_STAGES = 8  # every batch size is a program to compile


@dataclasses.dataclass(frozen=True)
class BatchRamp:
    """From `first` examples to `full` over `steps`, in stages that are multiples of `first`."""

    first: int
    full: int
    steps: int

    def _stages(self) -> list[tuple[range, int]]:
        first, stages = min(self.first, self.full), []
        for stage in range(_STAGES):
            steps = range(self.steps * stage // _STAGES, self.steps * (stage + 1) // _STAGES)
            size = first + (self.full - first) * stage // _STAGES
            stages.append((steps, size - size % first))
        return stages

    def size(self, step: int) -> int:
        return next((size for steps, size in self._stages() if step in steps), self.full)

    def examples_before(self, step: int) -> int:
        early = sum(len(steps[: max(step - steps.start, 0)]) * n for steps, n in self._stages())
        return early + max(step - self.steps, 0) * self.full

    def steps_for(self, examples: float) -> int:
        """The fewest steps that take so many examples."""
        for steps, size in self._stages():
            if examples <= len(steps) * size:
                return steps.start - int(-examples // size)
            examples -= len(steps) * size
        return self.steps - int(-examples // self.full)
