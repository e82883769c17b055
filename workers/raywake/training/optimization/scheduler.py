"""A scheduler from the task's `build_scheduler`, as the loop steps it and as a checkpoint's component."""

import inspect
import warnings
from collections.abc import Mapping
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from raywake.checkpoint.state_tree import host_copy
from raywake.config.schema import Config
from raywake.errors import InputError
from raywake.task import Task
from raywake.training.local_state import digest

USUAL_KEYS = {"lr", "betas", "momentum"}  # of a group, which schedulers change after they were built


def task_scheduler(task: Task, optimizer: Optimizer, config: Config) -> "TaskScheduler | None":
    before = [dict(group) for group in optimizer.param_groups]
    scheduler = task.build_scheduler(optimizer)
    if scheduler is None:
        return None
    if not isinstance(scheduler, LRScheduler):
        raise InputError(
            "The task's build_scheduler() must return one of torch.optim.lr_scheduler's, a subclass of its "
            f"LRScheduler, or None; got {type(scheduler).__name__}."
        )
    if scheduler.optimizer is not optimizer:
        raise InputError("The task's build_scheduler() must schedule the optimizer that it is given.")
    pairs = zip(optimizer.param_groups, before, strict=True)
    keys = {key for now, old in pairs for key in now if key not in old or now[key] is not old[key]}
    return TaskScheduler(scheduler, keys | USUAL_KEYS, config, task.context.total_steps)


class TaskScheduler:
    """A resume loads its state, unless it is now built otherwise, as for another rate or a longer run. Then
    it is stepped from the start to where the run is, so that the new settings apply, as the config's do.

    Attributes:
        takes_score: whether it steps on a metric, as `ReduceLROnPlateau` does.
    """

    def __init__(self, scheduler: LRScheduler, keys: set[str], config: Config, steps: int | None) -> None:
        self._scheduler, self._keys = scheduler, keys
        arguments = inspect.signature(scheduler.step).parameters.values()
        self.takes_score = any(
            item.default is item.empty and item.kind not in (item.VAR_POSITIONAL, item.VAR_KEYWORD)
            for item in arguments
        )
        if self.takes_score:
            _check_monitor(scheduler, config)
        self._steps, self._scores = 0, list[float]()
        self._first_settings = host_copy(self._settings(), "the optimizer's groups")
        self._built = digest([self._own_state(), self._first_settings, steps])

    def after_step(self) -> None:
        self._steps += 1
        if not self.takes_score:
            self._scheduler.step()

    def after_validation(self, score: float) -> None:
        if self.takes_score:
            self._scores.append(score)
            self._scheduler.step(score)  # type: ignore[arg-type]

    def state_dict(self) -> dict[str, Any]:
        own = {"built": self._built, "state": self._own_state(), "settings": self._settings()}
        return {"steps": self._steps, "scores": self._scores, **own}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Call this after the optimizer has loaded its own. `{"steps": N}` is enough."""
        if state.get("built") == self._built:
            self._scheduler.load_state_dict(state["state"])
            self._put_settings(state["settings"])
            self._steps, self._scores = state["steps"], list(state["scores"])
            return
        self._put_settings(self._first_settings)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*lr_scheduler.step")  # that the optimizer has not stepped
            for _ in range(state["steps"]):
                self.after_step()
            for score in state.get("scores", ()):
                self.after_validation(score)

    def _own_state(self) -> dict[str, Any]:
        """Functions are left out: `build_scheduler` gives them again."""
        state = {key: item for key, item in self._scheduler.state_dict().items() if not callable(item)}
        return host_copy(state, "the scheduler's state")

    def _settings(self) -> list[dict[str, Any]]:
        groups = self._scheduler.optimizer.param_groups
        return [{key: item for key, item in group.items() if key in self._keys} for group in groups]

    def _put_settings(self, settings: list[dict[str, Any]]) -> None:
        for group, own in zip(self._scheduler.optimizer.param_groups, settings, strict=True):
            group.update(own)


def _check_monitor(scheduler: LRScheduler, config: Config) -> None:
    lead = f"The task's build_scheduler() gives a {type(scheduler).__name__}"
    if config.monitor is None:
        raise InputError(f"{lead}, which steps on a score. Set eval.every and checkpoint.monitor.")
    if isinstance(scheduler, ReduceLROnPlateau) and scheduler.mode != config.mode:
        better = "higher" if config.mode == "max" else "lower"
        raise InputError(
            f"{lead} with mode={scheduler.mode!r}, but it gets {config.monitor}, where {better} is better. "
            f"Give it mode={config.mode!r}, or set checkpoint.monitor."
        )
