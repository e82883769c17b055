"""How far an average moves at each step. Pure functions of the step, with no tensor code."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

from raywake.errors import InputError

Warmup = Literal["ratio", "power"]
DecayShape = Literal["constant", "linear", "cosine"]
MAX_SIGMA_REL = 12**-0.5  # the plain mean of all steps


def sigma_rel_of(gamma: float) -> float:
    """The width of the profile t^gamma, as a fraction of the run (Karras et al. 2024, arXiv:2312.02696)."""
    return ((gamma + 1) / ((gamma + 2) ** 2 * (gamma + 3))) ** 0.5


def gamma_of(sigma_rel: float) -> float:
    """The inverse of `sigma_rel_of`, by bisection."""
    if not 0 < sigma_rel <= MAX_SIGMA_REL:
        raise InputError(
            f"sigma_rel must be above 0 and at most {MAX_SIGMA_REL - 5e-5:.4f}; got {sigma_rel}."
        )
    low, high = 0.0, 1 / sigma_rel
    for _ in range(100):
        middle = (low + high) / 2
        if sigma_rel_of(middle) > sigma_rel:
            low = middle
        else:
            high = middle
    return low


def _at_least(value: Any, bound: Any) -> Any:
    return value.clip(min=bound) if hasattr(value, "clip") else max(value, bound)


def _cos(angle: Any) -> Any:
    if isinstance(angle, float):
        return math.cos(angle)
    return np.cos(angle) if isinstance(angle, np.ndarray) else angle.cos()


@dataclass(frozen=True)
class Decay:
    """The decay schedule of an average. See `EMA` for the fields."""

    decay: float | None = None
    half_life: float | None = None
    batch_size: int | None = None
    sigma_rel: float | None = None
    warmup: Warmup | None = None
    warmup_steps: float = 1.0
    warmup_power: float = 2 / 3
    start_step: int = 0
    every: int = 1
    schedule: DecayShape = "constant"
    final_decay: float | None = None
    schedule_steps: int | None = None

    def __post_init__(self) -> None:
        given = [name for name in ("decay", "half_life", "sigma_rel") if getattr(self, name) is not None]
        if len(given) != 1:
            raise InputError(
                f"Set one of decay, half_life and sigma_rel; got {' and '.join(given) or 'none'}."
            )
        if self.decay is not None and not 0 <= self.decay <= 1:
            raise InputError(f"decay must be between 0 and 1; got {self.decay}.")
        if self.half_life is not None and not (self.half_life > 0 and (self.batch_size or 0) > 0):
            raise InputError("half_life counts samples: it must be above 0, and needs the global batch_size.")
        if self.sigma_rel is not None:
            gamma_of(self.sigma_rel)
            if self.warmup is not None:
                raise InputError("An average with sigma_rel warms up by itself: leave warmup out.")
        if self.warmup not in (None, "ratio", "power"):
            raise InputError(f"warmup must be 'ratio', 'power' or None; got {self.warmup!r}.")
        if not (self.warmup_steps > 0 and self.warmup_power > 0):
            raise InputError("warmup_steps and warmup_power must be above 0.")
        if self.start_step < 0 or self.every < 1 or self.start_step % 1 or self.every % 1:
            raise InputError("start_step must be a whole number from 0 up, and every one from 1 up.")
        self._check_schedule()

    def _check_schedule(self) -> None:
        if self.schedule not in ("constant", "linear", "cosine"):
            raise InputError(f"schedule must be 'constant', 'linear' or 'cosine'; got {self.schedule!r}.")
        if self.schedule == "constant":
            if self.final_decay is not None:
                raise InputError("final_decay needs schedule='linear' or schedule='cosine'.")
            return
        if self.sigma_rel is not None:
            raise InputError("An average with sigma_rel has a schedule of its own: leave schedule out.")
        if not (self.schedule_steps or 0) > 0:
            raise InputError(f"A {self.schedule} schedule needs schedule_steps, the number that it spans.")
        if self.final_decay is not None and not 0 <= self.final_decay <= 1:
            raise InputError(f"final_decay must be between 0 and 1; got {self.final_decay}.")

    @cached_property
    def _gamma(self) -> float | None:
        return None if self.sigma_rel is None else gamma_of(self.sigma_rel)

    @cached_property
    def _first_decay(self) -> float:
        if self.half_life and self.batch_size:
            return 0.5 ** (self.batch_size / self.half_life)
        return self.decay or 0.0

    def _scheduled(self, step: Any) -> Any:
        """The decay of this step, were there no warm-up."""
        if self.schedule == "constant":
            return self._first_decay
        final = 1.0 if self.final_decay is None else self.final_decay
        left = _at_least(1 - (step - 1) / self.schedule_steps, 0.0)
        if self.schedule == "cosine":
            left = (1 - _cos(math.pi * left)) / 2
        return final + (self._first_decay - final) * left

    def lerp_weight(self, step: Any) -> Any:
        """1 - decay for optimizer step 1, 2, ...: 0 leaves the average as it is, 1 copies the weights.

        `step` is a number, or a float64 tensor where the count of skipped steps is known on a GPU only.
        Hence the arithmetic in place of branches.
        """
        if self._gamma is None and self.warmup is None and not self.start_step and self.every == 1:
            return 1 - self._scheduled(step)
        age = _at_least(step - self.start_step, 1)
        if self._gamma is not None:
            kept = _at_least(1 - self.every / age, 0) ** (self._gamma + 1)
        elif self.warmup is None:
            kept = self._scheduled(step) ** self.every
        else:
            ratio = self.warmup == "ratio"
            ramp = 9 / (9 + age) if ratio else (1 + (age - 1) / self.warmup_steps) ** -self.warmup_power
            kept = (1 - _at_least(ramp, 1 - self._scheduled(step))) ** self.every
        due = (step > self.start_step) * (age % self.every == 0)
        return (step <= self.start_step) + (age * 0 + 1 - kept) * due

    def start_left(self, steps: int) -> float:
        """The fraction of the average that is still the weights of `start_step`, after `steps` steps."""
        left = 1.0
        first = self.start_step + 1
        while first <= steps and left > 1e-9:
            block = np.arange(first, min(first + 2**20, steps + 1), dtype=np.float64)
            left *= float(np.prod(1 - np.broadcast_to(self.lerp_weight(block), block.shape)))
            first += len(block)
        return left
