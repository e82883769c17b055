"""How long a run is and when things fall due, once the length of an epoch is known."""

import math
from dataclasses import dataclass
from typing import Any

from raywake.config.averages import AverageConfig
from raywake.config.optimizers import UpdateConfig
from raywake.config.schema import Config
from raywake.config.section import in_steps, whole_steps
from raywake.ema.decay import Decay
from raywake.optim.schedules import Schedule

SAVE_EVERY = 100  # steps, unless checkpoint.every says otherwise
SNAPSHOTS = 32  # in a run, unless ema.posthoc.every says otherwise
COOLDOWN = 0.2  # of the schedule, unless optim.cooldown says otherwise


@dataclass
class Cadence:
    config: Config
    epoch_steps: int
    stopped_at: int | None = None  # the step at which patience or the task has ended the run

    @property
    def steps(self) -> int:
        return self.config.train.total_steps(self.epoch_steps)

    def is_last(self, step: int) -> bool:
        return step >= self.steps or step == self.stopped_at

    def due(self, interval: int | str | None, step: int) -> bool:
        """Whether a multiple of the interval falls in this step, so that `0.5ep` meets each epoch's end."""
        if interval is None:
            return False
        length = in_steps(interval, self.epoch_steps)
        return math.floor(round(step / length, 9)) > math.floor(round((step - 1) / length, 9))

    def validates(self, step: int) -> bool:
        every = self.config.eval.every
        return every is not None and (self.is_last(step) or self.due(every, step))

    def saves(self, step: int) -> bool:
        every = self.config.checkpoint.every
        return self.is_last(step) or self.due(SAVE_EVERY if every == "auto" else every, step)

    def ranks_by_scores(self, step: int) -> bool:
        """Whether a checkpoint of this step gets its validation's scores.

        One that only a failure or the clock has caused gets none, so that neither decides which is the best.
        """
        return self.config.checkpoint.every in ("auto", None) or self.saves(step)

    def share_of_validations_saved(self) -> float:
        """Of the first thousand before the last step, which is always both validated and saved."""
        length = in_steps(self.config.eval.every or self.steps, self.epoch_steps)
        steps = {step for count in range(1, 1001) if (step := whole_steps(count * length)) < self.steps}
        return sum(map(self.saves, steps)) / len(steps) if steps else 1.0

    def snapshots(self, step: int) -> bool:
        posthoc = self.config.posthoc
        return posthoc is not None and self.due(posthoc.every or math.ceil(self.steps / SNAPSHOTS), step)

    def logs(self, step: int) -> bool:
        return self.is_last(step) or self.due(self.config.log.every, step)

    def schedule(self, optim: UpdateConfig) -> Schedule:
        steps, warmup, *milestones = map(
            self._in_steps, (optim.schedule_steps or self.steps, optim.warmup, *optim.milestones)
        )
        cooldown = self._in_steps(optim.cooldown or whole_steps(COOLDOWN * steps))
        return Schedule(
            optim.schedule, steps, warmup, optim.final_factor, tuple(milestones), optim.factor, cooldown
        )

    def decay_arguments(self, average: AverageConfig) -> dict[str, Any]:
        return average.decay_arguments(self.config.train.batch_size, self.steps, self.epoch_steps)

    def decay(self, average: AverageConfig) -> Decay:
        return Decay(**self.decay_arguments(average))

    def _in_steps(self, moment: int | str) -> int:
        return whole_steps(in_steps(moment, self.epoch_steps))
