"""Builds a run's optimizer from the task's groups and the config's name patterns."""

import re
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn

from raywake.config import OptimConfig
from raywake.ema import EMA
from raywake.errors import InputError, suggest
from raywake.job import Job
from raywake.modules import walk
from raywake.optim import SGD, Adam, AdamW
from raywake.optim.fused import FusedOptimizer
from raywake.task import Task
from raywake.training.unfused import Unfused, optimizer_class

FUSED: dict[str, Any] = {"adamw": AdamW, "adam": Adam, "sgd": SGD}


def trainable(model: nn.Module) -> dict[Tensor, list[str]]:
    """Each trainable parameter's names, without wrappers' prefixes. A tied one has several."""
    names: dict[Tensor, list[str]] = {}
    for module, _, prefix in walk(model):
        for name, param in module._parameters.items():
            if param is not None and param.requires_grad:
                names.setdefault(param, []).append(prefix + name)
    return names


def build_optimizer(
    job: Job, task: Task, model: nn.Module, own: Callable[[Tensor], Tensor], emas: Sequence[EMA]
) -> FusedOptimizer | Unfused:
    """`own` gives the tensor that this worker updates for one of the model's parameters."""
    config = job.config.optim
    groups = parameter_groups(config, task, model)
    for group in groups:
        group["params"] = list(map(own, group["params"]))
    if config.is_fused:
        fused = {"max_grad_norm": config.max_grad_norm, "ema": emas, "skip_nonfinite": True}
        return FUSED[config.name](groups, **config.arguments(), **fused)
    kind = optimizer_class(job)
    try:
        return Unfused(kind(groups, **config.arguments()), config.max_grad_norm, emas)
    except ValueError as error:
        raise InputError(f"optim: {config.name} refuses its arguments: {error}") from None


def _stem(name: str) -> str:
    return re.sub(r"^([^.]*\.[^.]*\.).*", r"\1*", name)


def parameter_groups(config: OptimConfig, task: Task, model: nn.Module) -> list[dict[str, Any]]:
    """The task's groups, each split by the first of the config's patterns that a parameter's name matches."""
    names = trainable(model)
    if not names:
        raise InputError("The task's model has no trainable parameter.")
    every_name = [name for aliases in names.values() for name in aliases]
    for number, rule in enumerate(config.groups):
        for pattern in rule.match:
            if not any(fnmatchcase(name, pattern) for name in every_name):
                hint = suggest(pattern, dict.fromkeys(_stem(name) for name in every_name))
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


def optimizer_state(optimizer: FusedOptimizer | Unfused, model: nn.Module) -> dict[str, Any]:
    """By parameter name, and without the groups' settings: on resume the config's groups apply."""
    inner = optimizer.inner if isinstance(optimizer, Unfused) else optimizer
    states = {names[0]: inner.state.get(param) for param, names in trainable(model).items()}
    groups = optimizer.group_state() if isinstance(optimizer, Unfused) else []
    return {"parameters": {name: state for name, state in states.items() if state}, "groups": groups}


def load_optimizer_state(
    optimizer: FusedOptimizer | Unfused, model: nn.Module, saved: dict[str, Any]
) -> None:
    inner = optimizer.inner if isinstance(optimizer, Unfused) else optimizer
    names, states = trainable(model), saved["parameters"]
    params = [param for group in inner.param_groups for param in group["params"]]
    state = {index: states[name] for index, param in enumerate(params) if (name := names[param][0]) in states}
    inner.load_state_dict(inner.state_dict() | {"state": state})
    if isinstance(optimizer, Unfused):
        optimizer.load_group_state(saved["groups"])
