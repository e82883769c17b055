"""Dynamic loss scaling for fp16."""

from typing import Any

import torch
from torch import Tensor

MIN_SCALE = 2.0**-14  # gradients that overflow even here are not finite for another reason


class LossScaler:
    """`torch.amp.GradScaler`'s rule, without its pass over the gradients: their norm shows an overflow."""

    def __init__(
        self, initial: float, growth: float, backoff: float, growth_interval: int, device: torch.device
    ) -> None:
        self._initial, self._growth, self._backoff, self._interval = initial, growth, backoff, growth_interval
        self.scale = torch.tensor(initial, dtype=torch.float32, device=device)
        self._good_steps = torch.zeros((), dtype=torch.int64, device=device)

    @property
    def exhausted(self) -> Tensor:
        return self.scale <= MIN_SCALE

    def update(self, overflow: Tensor) -> None:
        good_steps = torch.where(overflow, 0, self._good_steps + 1)
        due, grown = good_steps >= self._interval, self.scale * self._growth
        kept = torch.where(due & grown.isfinite(), grown, self.scale)
        self.scale = torch.where(overflow, (self.scale * self._backoff).clamp(min=MIN_SCALE), kept)
        self._good_steps = torch.where(due, 0, good_steps)

    def state_dict(self) -> dict[str, Any]:
        return {"scale": float(self.scale), "good_steps": int(self._good_steps), "initial": self._initial}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state.get("initial", self._initial) == self._initial:  # a new setting starts the search again
            self.scale.fill_(state["scale"])
            self._good_steps.fill_(state["good_steps"])
