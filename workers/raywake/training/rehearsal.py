"""For `raywake doctor --rehearse`: compares checkpoints, and the attributes that no checkpoint holds."""

import json
import random
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from raywake.checkpoint import save_load
from raywake.checkpoint.manifest import Checkpoint
from raywake.errors import InputError
from raywake.modules import plain_modules
from raywake.task import Task
from raywake.training.local_state import digest

DEPTH = 2  # of objects within objects that are looked into
_GIVEN = {"config", "context"}  # a task's attributes that the run sets
_OF_TORCH = {*vars(nn.Module()), "state", "param_groups", "defaults"}  # saved, or not state


def write_attributes(
    folder: Path, step: int, task: Task, model: nn.Module, optimizers: Sequence[object]
) -> None:
    """Write digests of the attributes, as they are when `step` steps have finished."""
    found = dict(_digests("the task's ", task, _GIVEN, DEPTH))
    for prefix, module in plain_modules(model).items():
        found.update(_digests(f"the model's {prefix}", module, _OF_TORCH, 1))
    for optimizer in optimizers:
        whose = "the optimizer's " if len(optimizers) == 1 else f"{type(optimizer).__name__}'s "
        found.update(_digests(whose, optimizer, _OF_TORCH, DEPTH))
    folder.mkdir(exist_ok=True)
    (folder / f"{step}-{task.context.rank}.json").write_text(json.dumps(found))


def changed_attributes(before: Path, after: Path, step: int) -> list[str]:
    """The names of the attributes that differ, on any worker, between two folders of `write_attributes`."""
    old, new = _read_attributes(before, step), _read_attributes(after, step)
    return list(dict.fromkeys(key[1] for key in old | new if old.get(key) != new.get(key)))


def _read_attributes(folder: Path, step: int) -> dict[tuple[str, str], str]:
    """The digests of all workers, by their file's name and the attribute's."""
    return {
        (path.name, name): value
        for path in sorted(folder.glob(f"{step}-*.json"))
        for name, value in json.loads(path.read_text()).items()
    }


def _digests(lead: str, owner: object, left_out: set[str], depth: int) -> Iterator[tuple[str, str]]:
    for name, value in getattr(owner, "__dict__", {}).items():
        if name in left_out:
            continue
        try:
            yield f"{lead}{name}", digest(_state_of(value))
        except InputError:  # it is no plain value
            if depth > 1:
                yield from _digests(f"{lead}{name}.", value, set(), depth - 1)


def _state_of(value: Any) -> Any:
    if isinstance(value, torch.Generator | np.random.RandomState):
        return value.get_state()
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    if isinstance(value, random.Random):
        return value.getstate()
    if isinstance(value, nn.Module | torch.optim.Optimizer):
        return value.state_dict()
    return value


def differences(expected: Checkpoint, found: Checkpoint) -> Iterator[str]:
    theirs, ours = _entries(expected), _entries(found)
    for name in theirs | ours:
        a, b = theirs.get(name), ours.get(name)
        if digest(a) == digest(b):
            continue
        if isinstance(a, Tensor) and isinstance(b, Tensor) and a.shape == b.shape and a.is_floating_point():
            yield f"{name} is off by {(a.double() - b.double()).to_dense().abs().max():.3g}"
        else:
            yield f"{name} is not the same"


def _entries(checkpoint: Checkpoint) -> dict[str, Any]:
    """The weights first, since they matter most."""
    contents = save_load.load(checkpoint)
    entries = {
        f"{key} of the {name} weights": item
        for name, state in contents.weights.items()
        for key, item in state.items()
    }
    return entries | dict(_leaves("the saved ", contents.components))


def _leaves(lead: str, state: Any) -> Iterator[tuple[str, Any]]:
    for key, item in state.items() if isinstance(state, Mapping) else enumerate(state):
        if isinstance(item, Mapping | list):
            yield from _leaves(f"{lead}{key}/", item)
        else:
            yield f"{lead}{key}", item
