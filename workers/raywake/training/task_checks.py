"""Warns of parts of a task that look as if they took part in training, but do not."""

import difflib
import inspect
from collections.abc import Iterable, Iterator
from itertools import islice
from types import CodeType
from typing import Any

from torch import Tensor, nn

from raywake.events import Message
from raywake.job import overrides
from raywake.task import Task

# Methods of Lightning and the Hugging Face Trainer, each with the hook that does its work here.
FOREIGN_HOOKS = {
    "validation_step": "evaluate",
    "test_step": "evaluate",
    "compute_metrics": "summarize",
    "collate_fn": "collate",
    "prepare_data": "prepare",
    "configure_optimizers": "param_groups",
    "on_train_batch_end": "after_step",
    "on_validation_end": "after_validation",
    "on_validation_epoch_end": "after_validation",
}
HOOKS = [name for name, item in vars(Task).items() if inspect.isfunction(item) and name[0] != "_"]
MISSPELT = 0.88  # the likeness of "summarise" and "summarize", nearly
ITEMS_SEARCHED = 100  # of a list or dict on the task, which may be a whole dataset


def unused_hook_notes(kind: type[Task]) -> Iterator[Message]:
    """For each method that is named like a hook, and that neither the loop nor the task calls."""
    functions = [
        (name, item) for base in kind.__mro__ for name, item in vars(base).items() if inspect.isfunction(item)
    ]
    used = {name for _, function in functions for name in _names_in(function.__code__)}
    for name in dict.fromkeys(name for name, _ in functions if name not in used and name[0] != "_"):
        alike = difflib.get_close_matches(name, HOOKS, 1, MISSPELT)
        hook = FOREIGN_HOOKS.get(name) or next(iter(alike), name)
        if hook != name and not overrides(kind, hook):
            keys = "the optim keys, or " if name == "configure_optimizers" else ""
            yield Message(f"Raywake never calls the task's {name}(). Use {keys}{hook}().", warning=True)


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def untrained_parameter_notes(task: Task, model: nn.Module) -> Iterator[Message]:
    """After a step: for each attribute of the task that got a gradient, though it is not in the model."""
    trained = set(model.parameters())
    for name, value in vars(task).items():
        if any(item.is_leaf and item.grad is not None and item not in trained for item in _tensors_in(value)):
            problem = f"The task's self.{name} gets gradients, but is neither trained nor saved"
            fix = "Make it a part of the module that build_model() returns, or call its requires_grad_(False)"
            yield Message(f"{problem}. {fix}.", warning=True)


def _tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, dict):
        items: Iterable[Any] = value.values()
    else:
        items = value if isinstance(value, list | tuple) else [value]
    for item in islice(items, ITEMS_SEARCHED):
        if isinstance(item, nn.Module):
            yield from item.parameters()
        elif isinstance(item, Tensor):
            yield item
