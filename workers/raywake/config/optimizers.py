"""The keys under `optim`."""

import itertools
import re
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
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
MUON = "muon"
MAIN = ""  # the key of the optimizer that takes what no other one does
# With this scaling Muon's updates have the size of AdamW's, so that one rate and one decay suit both.
MUON_DEFAULTS = {"adjust_lr_fn": "match_rms_adamw", "weight_decay": 0.01}
OWN_KEYS = "args", "betas", "eps", "momentum", "nesterov"  # these mean nothing to another optimizer


def _known(name: str) -> str:
    if name not in (*FUSED_OPTIMIZERS, MUON) and "." not in name and ":" not in name:
        raise ValueError(
            f"expected adamw, adam, sgd, muon or an import path such as torch.optim.RMSprop; got {name}"
        )
    return name


Beta = Annotated[float, Field(ge=0, lt=1)]
OptimizerName = Annotated[str, AfterValidator(_known)]


class OptimizerArguments(Section):
    args: dict[str, Any] = {}
    weight_decay: NonNegativeFloat | None = None
    betas: tuple[Beta, Beta] | None = None
    eps: NonNegativeFloat | None = None
    momentum: NonNegativeFloat | None = None
    nesterov: bool | None = None

    def _refuse(self, optimizer: str, keys: Iterable[str], lead: str = "") -> None:
        for key in keys:
            if getattr(self, key) not in (None, {}):
                raise ValueError(f"{optimizer} has no {key}; leave {lead}{key} out")

    def _check_for(self, optimizer: str, lead: str = "") -> None:
        if optimizer in FUSED_OPTIMIZERS:
            lacking = ("betas", "eps") if optimizer == "sgd" else ("momentum", "nesterov")
            self._refuse(optimizer, (*lacking, "args"), lead)
        if self.nesterov and not self.momentum and optimizer != MUON:
            raise ValueError(f"nesterov needs {lead}momentum above 0")

    def _given(self, *keys: str) -> dict[str, Any]:
        """The arguments among these keys that are set. The others keep the optimizer's defaults."""
        given = {key: value for key in keys if (value := getattr(self, key)) is not None}
        further = given.pop("args", {})
        return given | further


class GroupConfig(OptimizerArguments):
    match: Names
    lr: NonNegativeFloat | None = None
    name: OptimizerName | None = None

    def settings(self) -> dict[str, Any]:
        """What the rule puts in a parameter group."""
        return self._given("lr", "weight_decay")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.name is None:
            self._refuse("a group that names no optimizer", OWN_KEYS)
        elif self.name == MUON:
            self._refuse(MUON, ["betas"])
        else:
            self._check_for(self.name)
        return self


class OptimizerSpec(NamedTuple):
    name: str
    arguments: dict[str, Any]

    @property
    def is_fused(self) -> bool:
        return self.name in FUSED_OPTIMIZERS


class UpdateConfig(OptimizerArguments):
    """How the gradient of one loss changes the parameters: all of `optim`, or one of its phases."""

    name: OptimizerName = "adamw"
    lr: NonNegativeFloat = 3e-3
    max_grad_norm: PositiveFloat | None = 1.0
    state: Literal["fp32", "bf16", "int8"] = "fp32"
    groups: list[GroupConfig] = []
    schedule: Literal["constant", "linear", "cosine", "piecewise", "wsd"] = "constant"
    warmup: StepOrEpoch = 0
    schedule_steps: Interval | None = None
    cooldown: Interval | None = None
    final_factor: NonNegativeFloat = 0.0
    milestones: Annotated[list[StepOrEpoch], BeforeValidator(listed)] = []
    factor: NonNegativeFloat = 0.1

    @property
    def has_schedule(self) -> bool:
        return self.schedule != "constant" or in_steps(self.warmup, 1) > 0

    def optimizers(self) -> dict[str, OptimizerSpec]:
        """All that the keys name, by keys that checkpoints store. One may get no parameter."""
        shared = self._given("lr", "weight_decay")
        specs = {MAIN: OptimizerSpec(self.name, shared | self._given(*OWN_KEYS))}
        if self.name == MUON:
            specs[MAIN] = OptimizerSpec("adamw", shared | self._given("betas", "eps"))
            specs[MUON] = OptimizerSpec(
                MUON, MUON_DEFAULTS | shared | self._given("momentum", "nesterov", "args")
            )
        for rule, key in zip(self.groups, self.group_keys(), strict=True):
            if rule.name and key:
                defaults = MUON_DEFAULTS if rule.name == MUON else {}
                own = rule.settings() | rule._given(*OWN_KEYS)
                specs[key] = OptimizerSpec(rule.name, defaults | shared | own)
        return specs

    def group_keys(self) -> list[str | None]:
        """For each of `groups`, the key of the optimizer that it names, if it names one."""
        numbers = itertools.count()
        return [rule.name and f"group-{next(numbers)}" for rule in self.groups]

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        self._check_for(self.name, "optim.")
        if self.state != "fp32" and not any(spec.is_fused for spec in self.optimizers().values()):
            raise ValueError(f"optim.state is for adamw, adam and sgd; leave it out for {self.name}")
        if (self.schedule == "piecewise") != bool(self.milestones):
            raise ValueError(
                "optim.schedule=piecewise and optim.milestones, such as [24ep, 32ep], go together"
            )
        return self


class PhaseConfig(UpdateConfig):
    match: Names
    every: PositiveInt = 1


class OptimConfig(UpdateConfig):
    phases: dict[str, PhaseConfig] = {}

    @property
    def updates(self) -> Mapping[Any, UpdateConfig]:
        """Those of a step, in order, by their phase's name. Without phases there is one, named None."""
        return self.phases or {None: self}

    def optimizer_names(self) -> dict[str, str]:
        """Each optimizer that the run uses, by the dotted key that names it."""
        names = {}
        for phase, update in self.updates.items():
            names[f"{section_of(phase)}.name"] = update.name
            for number, rule in enumerate(update.groups):
                if rule.name:
                    names[f"{section_of(phase)}.groups.{number}.name"] = rule.name
        return names

    @model_validator(mode="before")
    @classmethod
    def _inherit(cls, keys: Any) -> Any:
        """A phase takes the keys that it does not set from `optim`."""
        if not (isinstance(keys, dict) and isinstance(keys.get("phases"), dict)):
            return keys
        phases = {}
        for name, own in keys["phases"].items():
            if isinstance(own, dict):
                inherited = {key: item for key, item in keys.items() if key in UpdateConfig.model_fields}
                for choice, dependent in (("name", OWN_KEYS), ("schedule", ("milestones", "cooldown"))):
                    default = inherited.get(choice, UpdateConfig.model_fields[choice].default)
                    if own.get(choice, default) != default:
                        inherited = {key: item for key, item in inherited.items() if key not in dependent}
                phases[name] = inherited | own
            elif own is not None:  # null takes out a phase that the config has inherited
                phases[name] = own
        return keys | {"phases": phases}

    @field_validator("phases")
    @classmethod
    def _usable(cls, phases: dict[str, PhaseConfig]) -> dict[str, PhaseConfig]:
        for name in phases:
            if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name):
                raise ValueError(f"{name!r} cannot name a phase; use letters, digits, _ and -")
        if phases and all(phase.every > 1 for phase in phases.values()):
            raise ValueError("some steps would train nothing; leave `every` out of at least one phase")
        return phases


def section_of(phase: str | None) -> str:
    """The dotted key under which a phase's settings stand."""
    return "optim" if phase is None else f"optim.phases.{phase}"
