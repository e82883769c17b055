"""The keys under `ema`."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from raywake.config.section import (
    Interval,
    Names,
    Section,
    in_steps,
    listed,
    whole_steps,
)

POSTHOC_PREFIX = "posthoc-"  # starts the name of an average that is tracked for post-hoc ones
SigmaRel = Annotated[float, Field(gt=0, le=0.2886)]


class AverageConfig(Section):
    decay: float | None = None
    half_life: PositiveFloat | None = None
    sigma_rel: SigmaRel | None = None
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    final_decay: Annotated[float, Field(ge=0, le=1)] | None = None
    schedule_steps: Interval | None = None
    match: Names | None = None
    warmup: Literal["ratio", "power"] | None = None
    warmup_steps: PositiveFloat = 1.0
    warmup_power: PositiveFloat = 2 / 3
    start_step: NonNegativeInt = 0
    every: PositiveInt = 1
    buffers: Literal["average", "copy"] = "average"
    copy_buffers: Annotated[list[str], BeforeValidator(listed)] = []
    device: Literal["cpu"] | None = None

    @property
    def is_on(self) -> bool:
        return any(value is not None for value in (self.decay, self.half_life, self.sigma_rel))

    def tensor_arguments(self) -> dict[str, Any]:
        """The arguments of `EMA` that say which tensors it averages, and where."""
        return {name: getattr(self, name) for name in ("match", "buffers", "copy_buffers", "device")}

    def decay_arguments(self, batch_size: int, steps: int, epoch_steps: int) -> dict[str, Any]:
        """Those that say how far it moves at each step, in a run of this many steps."""
        names = AverageConfig.model_fields.keys() - self.tensor_arguments().keys()
        span = whole_steps(in_steps(self.schedule_steps or max(steps, 1), epoch_steps))
        return {name: getattr(self, name) for name in names} | {
            "batch_size": batch_size,
            "schedule_steps": span,
        }

    @field_validator("decay")
    @classmethod
    def _a_fraction(cls, value: float | None) -> float | None:
        if value is not None and not 0 <= value <= 1:
            raise ValueError(f"must be between 0 and 1; got {value}")
        return value

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        given = [name for name in ("decay", "half_life", "sigma_rel") if getattr(self, name) is not None]
        if len(given) > 1:
            raise ValueError(f"{' and '.join(given)} each set the average's length; set {given[0]} to null")
        if self.sigma_rel is not None and self.warmup is not None:
            raise ValueError("an average with sigma_rel warms up by itself; set warmup to null")
        if self.sigma_rel is not None and self.schedule != "constant":
            raise ValueError("an average with sigma_rel has a schedule of its own; leave schedule out")
        if self.final_decay is not None and self.schedule == "constant":
            raise ValueError("final_decay needs a way to get there; set schedule to linear or cosine")
        return self


class PosthocConfig(Section):
    sigma_rels: Annotated[list[SigmaRel], Field(min_length=1)] = [0.05, 0.1]
    every: Interval | None = None


class EmaConfig(AverageConfig):
    averages: dict[str, AverageConfig] = {}
    posthoc: PosthocConfig | None = None
    restart_if_missing: bool = False

    @model_validator(mode="before")
    @classmethod
    def _defaults(cls, keys: Any) -> Any:
        if isinstance(keys, dict) and isinstance(keys.get("posthoc"), bool):
            keys = keys | {"posthoc": {} if keys["posthoc"] else None}
        if isinstance(keys, dict) and keys.get("half_life") is None and keys.get("sigma_rel") is None:
            return {"decay": 0.99, **keys}
        return keys

    @field_validator("averages")
    @classmethod
    def _usable(cls, averages: dict[str, AverageConfig]) -> dict[str, AverageConfig]:
        for name, average in averages.items():
            if name in ("base", "ema", "both") or name.startswith(POSTHOC_PREFIX):
                raise ValueError(f"the name {name} is taken; choose another")
            if not re.fullmatch(r"[a-z0-9_][a-z0-9_.-]{0,63}", name):
                raise ValueError(f"{name!r} cannot name an average; use a-z, 0-9, _ and -")
            if not average.is_on:
                raise ValueError(f"{name} needs one of decay, half_life and sigma_rel")
        return averages
