"""The keys under `optim`."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    field_validator,
    model_validator,
)

from raywake.config.section import (
    Interval,
    Names,
    Section,
    StepOrEpoch,
    in_steps,
    listed,
)

FUSED_OPTIMIZERS = ("adamw", "adam", "sgd")
Beta = Annotated[float, Field(ge=0, lt=1)]


class GroupConfig(Section):
    match: Names
    lr: NonNegativeFloat | None = None
    weight_decay: NonNegativeFloat | None = None


class OptimConfig(Section):
    name: str = "adamw"
    args: dict[str, Any] = {}
    lr: NonNegativeFloat = 3e-3
    weight_decay: NonNegativeFloat | None = None
    betas: tuple[Beta, Beta] | None = None
    eps: NonNegativeFloat | None = None
    momentum: NonNegativeFloat | None = None
    nesterov: bool | None = None
    max_grad_norm: PositiveFloat | None = 1.0
    groups: list[GroupConfig] = []
    schedule: Literal["constant", "linear", "cosine", "piecewise"] = "constant"
    warmup: StepOrEpoch = 0
    schedule_steps: Interval | None = None
    final_factor: NonNegativeFloat = 0.0
    milestones: Annotated[list[StepOrEpoch], BeforeValidator(listed)] = []
    factor: NonNegativeFloat = 0.1

    def arguments(self) -> dict[str, Any]:
        """What the optimizer is called with. Keys that are not set keep its defaults."""
        names = "lr", "weight_decay", "betas", "eps", "momentum", "nesterov"
        return {name: value for name in names if (value := getattr(self, name)) is not None} | self.args

    @property
    def has_schedule(self) -> bool:
        return self.schedule != "constant" or in_steps(self.warmup, 1) > 0

    @property
    def is_fused(self) -> bool:
        return self.name in FUSED_OPTIMIZERS

    @field_validator("name")
    @classmethod
    def _known(cls, name: str) -> str:
        if name not in FUSED_OPTIMIZERS and "." not in name and ":" not in name:
            raise ValueError(
                f"expected adamw, adam, sgd or an import path such as torch.optim.RMSprop; got {name}"
            )
        return name

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for name in ("betas", "eps", "args") if self.name == "sgd" else ("momentum", "nesterov", "args"):
            if self.is_fused and getattr(self, name) not in (None, {}):
                raise ValueError(f"{self.name} has no {name}; leave optim.{name} out")
        if self.nesterov and not self.momentum:
            raise ValueError("nesterov needs optim.momentum above 0")
        if (self.schedule == "piecewise") != bool(self.milestones):
            raise ValueError(
                "optim.schedule=piecewise and optim.milestones, such as [24ep, 32ep], go together"
            )
        return self
