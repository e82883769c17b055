"""Builds a run's optimizer from the task's groups and the config's name patterns."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn

from raywake.config import OptimConfig
from raywake.ema import EMA
from raywake.ema.binding import Binding
from raywake.errors import InputError, suggest
from raywake.optim import SGD, Adam, AdamW
from raywake.optim.fused import FusedOptimizer
from raywake.task import Task

FUSED: dict[str, Any] = {"adamw": AdamW, "adam": Adam, "sgd": SGD}


def trainable(model: nn.Module) -> dict[Tensor, list[str]]:
    """Each trainable parameter's names, without wrappers' prefixes. A tied one has several."""
    names: dict[Tensor, list[str]] = {}
    for name, tensor in Binding(model).tensors.items():
        if isinstance(tensor, nn.Parameter) and tensor.requires_grad:
            names.setdefault(tensor, []).append(name)
    return names


def build_optimizer(config: OptimConfig, task: Task, model: nn.Module, emas: Sequence[EMA]) -> FusedOptimizer:
    groups = parameter_groups(config, task, model)
    fused = {"max_grad_norm": config.max_grad_norm, "ema": emas, "skip_nonfinite": True}
    return FUSED[config.name](groups, **config.arguments(), **fused)


def parameter_groups(config: OptimConfig, task: Task, model: nn.Module) -> list[dict[str, Any]]:
    """The task's groups, each split by the first of the config's patterns that a parameter's name matches."""
    names = trainable(model)
    if not names:
        raise InputError("The task's model has no trainable parameter.")
    every_name = [name for aliases in names.values() for name in aliases]
    for number, rule in enumerate(config.groups):
        for pattern in rule.match:
            if not any(fnmatchcase(name, pattern) for name in every_name):
                hint = suggest(pattern, every_name[:40])
                raise InputError(
                    f"optim.groups.{number}.match: no trainable parameter matches {pattern}. {hint}"
                )

    groups: dict[tuple[int, int], dict[str, Any]] = {}
    left = dict(names)
    for index, group in enumerate(task.param_groups(model)):
        for param in [group["params"]] if isinstance(group["params"], Tensor) else group["params"]:
            if not param.requires_grad:
                continue
            if param not in left:
                what = f"{names[param][0]} twice" if param in names else "a tensor that is not in the model"
                raise InputError(f"The task's param_groups() holds {what}.")
            number = _first_match(config, left.pop(param))
            own = (
                config.groups[number].model_dump(exclude={"match"}, exclude_none=True) if number >= 0 else {}
            )
            groups.setdefault((index, number), group | own | {"params": []})["params"].append(param)
    if left:
        name = next(iter(left.values()))[0]
        raise InputError(f"The task's param_groups() leaves out {name}. Add it to a group, or freeze it.")
    # The first group's rate is the one that is logged: make it one that no pattern has changed.
    return [groups[key] for key in sorted(groups, key=lambda key: key[::-1])]


def _first_match(config: OptimConfig, names: Sequence[str]) -> int:
    for number, rule in enumerate(config.groups):
        if any(fnmatchcase(name, pattern) for name in names for pattern in rule.match):
            return number
    return -1


def state_by_name(optimizer: torch.optim.Optimizer, model: nn.Module) -> dict[str, Any]:
    """Without the groups' settings: on resume the config's apply, and the groups may have changed."""
    states = {names[0]: optimizer.state.get(param) for param, names in trainable(model).items()}
    return {name: state for name, state in states.items() if state}


def load_state_by_name(optimizer: torch.optim.Optimizer, model: nn.Module, states: dict[str, Any]) -> None:
    names = trainable(model)
    params = [param for group in optimizer.param_groups for param in group["params"]]
    state = {index: states[name] for index, param in enumerate(params) if (name := names[param][0]) in states}
    optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
