"""From the gradient of one loss to new weights: rates, loss scale and optimizers, of a run or of a phase."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from raywake.checkpoint.save_load import Component
from raywake.config.optimizers import MAIN, OptimConfig, PhaseConfig, UpdateConfig, section_of
from raywake.errors import InputError
from raywake.job import overrides
from raywake.optim.kernels.formats import HALF_TYPES
from raywake.task import Task
from raywake.training.cadence import Cadence
from raywake.training.optimization.combined import CombinedOptimizer, RunOptimizer, inner
from raywake.training.optimization.optimizer_state import OptimizerState
from raywake.training.optimization.scaler import LossScaler
from raywake.training.optimization.scheduler import TaskScheduler, task_scheduler
from raywake.training.optimization.torch_optimizer import TorchOptimizer
from raywake.training.parallel.model_state import ReplicatedState

DROPS_SMALL_UPDATES = (
    "{} has 16-bit weights of a subclass of Tensor. Unless it keeps fp32 copies of its own, updates below "
    "their last place are lost. Build the model in fp32, and set train.precision=bf16."
)


def component_name(kind: str, phase: str | None, key: str = MAIN) -> str:
    """As a checkpoint has it: "optimizer" in most runs, and else such as "optimizer/critic:muon"."""
    return kind + (f"/{phase}" if phase else "") + (f":{key}" if key else "")


def is_optimizer(component: str) -> bool:
    return component.startswith("optimizer")


def optimizer_components(config: OptimConfig) -> dict[str, str]:
    """The name of each optimizer that a run may have, by the name of its component."""
    return {
        component_name("optimizer", phase, key): spec.name
        for phase, update in config.updates.items()
        for key, spec in update.optimizers().items()
    }


def _rates(optimizer: RunOptimizer) -> list[Any]:
    return [group["lr"] for group in optimizer.param_groups]


class Update:
    """Results stay on the device.

    Attributes:
        phase: its name, or None in a run without phases.
        skipped: whether the last `apply` changed nothing.
        bad_streak: for a phase that rests in some steps, how often in a row it was not finite.
    """

    def __init__(
        self,
        phase: str | None,
        config: UpdateConfig,
        optimizer: CombinedOptimizer,
        task: Task,
        cadence: Cadence,
    ) -> None:
        self.phase, self.optimizer, self.schedule = phase, optimizer, cadence.schedule(config)
        self._every = config.every if isinstance(config, PhaseConfig) else 1
        context, train = task.context, cadence.config.train
        self.scaler = None
        if train.precision == "fp16":
            self.scaler = LossScaler(**train.loss_scale.model_dump(), device=context.device)
        self._warn: Callable[[str], None] | None = partial(context.note, warning=True)  # None once it has
        for wrapped in optimizer.torch_parts:
            wrapped.warn = self._warn
            if any(param.dtype in HALF_TYPES for group in wrapped.param_groups for param in group["params"]):
                context.note(DROPS_SMALL_UPDATES.format(type(wrapped.inner).__name__), warning=True)
        self.schedulers: dict[str, TaskScheduler] = {}
        self._peak_rates: dict[str, list[Any]] = {}  # of the optimizers that follow the config's schedule
        self._rates_set: dict[str, list[Any]] = {}
        self._task_has_optimizers = overrides(type(task), "build_scheduler")
        context.phase = phase
        for key, part in optimizer.parts.items():
            if (scheduler := task_scheduler(task, inner(part), cadence.config)) is None:
                self._peak_rates[key] = [group["lr"] for group in part.param_groups]
                continue
            self.schedulers[key] = scheduler
            if isinstance(part, TorchOptimizer):
                part.is_scheduled = True
        context.phase = None
        if config.has_schedule and not self._peak_rates:
            ignored = f"{section_of(phase)}.schedule and warmup are not used"
            context.note(f"The task's build_scheduler() sets the rate, so {ignored}.", warning=True)
        self.skipped = torch.tensor(False)
        self.bad_streak: Tensor | None = None
        self._last: dict[str, Any] = {}

    def is_due(self, done: int) -> bool:
        """Whether it runs in the step that follows `done` finished ones. All run in the first."""
        return done % self._every == 0

    def set_rates(self, done: int) -> None:
        for key, peaks in self._peak_rates.items():
            part = self.optimizer.parts[key]
            if isinstance(part, TorchOptimizer) and part.sets_own_rate:
                continue
            if self._task_has_optimizers and self._rates_set.get(key) not in (None, _rates(part)):
                raise InputError(
                    "The task has changed an optimizer's learning rate, which the config's schedule sets "
                    "before each step. Return a scheduler from build_scheduler(), and let that set the rate."
                )
            for group, peak in zip(part.param_groups, peaks, strict=True):
                if peak is not None:  # as with Adafactor, which can do without
                    group["lr"] = peak * self.schedule(done)
            self._rates_set[key] = _rates(part)

    def apply(self, total: Tensor, count: Tensor, scale: Tensor | float, workers: int) -> Tensor:
        """Step on the loss `total / count`. Returns whether it or its gradient was not finite.

        The ranks have averaged the gradients of scale * (each rank's sum). The fused pass divides once, and
        so gives the gradient of one large batch. All ranks see the same numbers, and skip together.
        """
        if self.phase is not None and self._warn is not None and not self.optimizer.has_gradients():
            self._warn(
                f"The loss of the phase {self.phase} gave none of its parameters a gradient. Unless it is "
                "meant to rest, check what loss() detaches, and the phase's `match`."
            )
            self._warn = None
        count_or_one = torch.where(count > 0, count, 1)
        loss = total / count_or_one
        is_finite = loss.isfinite()
        self.optimizer.step(scale * count_or_one / workers, ~is_finite | (count == 0))
        self.skipped, norm = self.optimizer.main.skipped, self.optimizer.main.grad_norm
        overflow = ~norm.isfinite().to(loss.device)
        if self.scaler is not None:
            expected = ~self.scaler.exhausted  # overflows are how the scale finds its level
            self.scaler.update(overflow)
            overflow = overflow & ~expected
        self._last = {"loss": loss, "lr": self.optimizer.rate(), "grad_norm": norm}
        is_bad = overflow | ~is_finite
        if self._every > 1:
            self.bad_streak = is_bad.long() if self.bad_streak is None else (self.bad_streak + 1) * is_bad
        return is_bad

    def metrics(self) -> dict[str, float]:
        """The loss, rate and gradient norm of the last step in which it ran."""
        prefix = "" if self.phase is None else f"{self.phase}/"
        values = self.state_dict() | {"loss_scale": 1.0 if self.scaler is None else float(self.scaler.scale)}
        return {prefix + name: value for name, value in values.items()}

    def state_dict(self) -> dict[str, float]:
        return {name: float(value) for name, value in self._last.items() if value is not None}

    def load_state_dict(self, state: Mapping[str, float]) -> None:
        self._last = dict(state)

    def components(self, model_state: ReplicatedState) -> dict[str, Component]:
        """Its parts of a checkpoint, in the order in which they are loaded."""
        found: dict[str, Component] = {
            component_name("optimizer", self.phase, key): OptimizerState(
                part, model_state, self.optimizer.specs[key].name
            )
            for key, part in self.optimizer.parts.items()
        }
        found |= {component_name("scheduler", self.phase, key): it for key, it in self.schedulers.items()}
        if self.scaler is not None:
            found[component_name("scaler", self.phase)] = self.scaler
        if self._every > 1:  # the next row of metrics may come before it runs again
            found[component_name("last_metrics", self.phase)] = self
        return found
