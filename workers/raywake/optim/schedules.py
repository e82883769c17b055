"""Learning-rate schedules, as pure functions of the step."""

import math
from dataclasses import dataclass
from typing import Literal

Shape = Literal["constant", "linear", "cosine", "piecewise", "wsd"]


@dataclass(frozen=True)
class Schedule:
    shape: Shape
    steps: int
    warmup: int = 0
    final_factor: float = 0.0  # where linear, cosine and wsd end
    milestones: tuple[int, ...] = ()
    factor: float = 0.1  # what each milestone multiplies by
    cooldown: int = 0  # the last steps of warm-up-stable-decay, over which the rate falls linearly

    def __call__(self, done: int) -> float:
        """The multiple of the peak rate for the step that follows `done` finished steps."""
        ramp = min(1.0, (done + 1) / max(self.warmup, 1))
        if self.shape == "constant":
            return ramp
        if self.shape == "piecewise":
            return ramp * self.factor ** sum(done >= milestone for milestone in self.milestones)
        start = max(self.warmup, self.steps - self.cooldown) if self.shape == "wsd" else self.warmup
        progress = min(1.0, max(0, done - start) / max(self.steps - start, 1))
        left = (1 + math.cos(math.pi * progress)) / 2 if self.shape == "cosine" else 1 - progress
        return ramp * (self.final_factor + (1 - self.final_factor) * left)
