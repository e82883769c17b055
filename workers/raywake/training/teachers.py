"""The modules that `context.average` gives a task."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import nn

from raywake.ema import EMA
from raywake.ema.average import averaged_tensors
from raywake.ema.averaged_module import AveragedModule
from raywake.ema.blueprint import Blueprint
from raywake.errors import InputError, suggest
from raywake.modules import named_parameters, plain_modules
from raywake.task import Task

AverageLookup = Callable[[str], EMA]


class Teachers:
    """Each is made when it is first asked for. A checkpoint holds their modes, and so which are in use."""

    def __init__(
        self,
        blueprint: Blueprint,
        task: Task,
        names: Sequence[str],
        lookup: AverageLookup,
        prepare: Callable[[nn.Module], None] = lambda _: None,
    ) -> None:
        self._blueprint, self._names, self._lookup, self._prepare = blueprint, list(names), lookup, prepare
        self._shared = task, task.context, task.config  # a model's hook may be a method of the task
        self._parameters = named_parameters(blueprint.model)
        self._built: dict[str, tuple[AveragedModule, EMA]] = {}

    def get(self, name: str) -> nn.Module:
        if name not in self._built:
            if name not in self._names:
                hint = suggest(name, self._names) if self._names else "The config's `ema` turns them off."
                raise InputError(f"context.average(): this run has no average named {name}. {hint}")
            self._first_use(name)
        return self._built[name][0].module

    def catch_up(self) -> None:
        """Before the task's code runs, if the weights may have changed. A collective."""
        for name in self._built:
            self._update(name)

    def reset_buffers(self) -> None:
        """Before each batch, so that none depends on those that this rank has had before it."""
        for teacher, _ in self._built.values():
            teacher.reset_buffers()

    def weights_changed(self) -> None:
        """The averages, or the live weights, are not what they were at the last `catch_up`."""
        for teacher, _ in self._built.values():
            # Such a write would reach the average, or the live model, only where their memory is shared.
            if name := teacher.written_parameter():
                raise InputError(
                    f"The task has changed {name} in the module from context.average(), which is read-only. "
                    "Change the model's own parameter in after_step(), and the average will follow it."
                )

    def serve_others(self) -> None:
        """All ranks call this after code that only some of them may have run."""

    def use(self, lookup: AverageLookup) -> None:
        """From now on the averages come from there. A collective."""
        self._lookup = lookup
        self._built = {name: (teacher, lookup(name)) for name, (teacher, _) in self._built.items()}
        self.weights_changed()
        self.catch_up()

    def state_dict(self) -> dict[str, list[str]]:
        """The prefixes of each one's parts that are in train mode."""
        return {
            name: [prefix for prefix, part in plain_modules(teacher.module).items() if part.training]
            for name, (teacher, _) in self._built.items()
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name in filter(state.__contains__, self._names):
            if name not in self._built:
                self._build(name)
            training = set(state[name])
            for prefix, part in plain_modules(self._built[name][0].module).items():
                part.training = prefix in training

    def _first_use(self, name: str) -> None:
        self._build(name)

    def _build(self, name: str) -> None:
        average = self._lookup(name)
        teacher = AveragedModule(self._blueprint, self._parameters, self._shared)
        self._prepare(teacher.module)
        self._built[name] = teacher, average
        self._update(name)

    def _update(self, name: str) -> None:
        teacher, average = self._built[name]
        token, averages = averaged_tensors(average)
        if teacher.linked_to is token:
            teacher.refresh()
        else:
            teacher.link(token, averages)
