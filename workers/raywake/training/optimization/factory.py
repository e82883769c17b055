"""Builds a run's optimizer from the task's groups and the config's name patterns."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from raywake.config.optimizers import OptimConfig
from raywake.ema import EMA
from raywake.errors import InputError, suggest
from raywake.modules import named_parameters
from raywake.optim import SGD, Adam, AdamW
from raywake.optim.fused import FusedOptimizer
from raywake.task import Task
from raywake.training.optimization.torch_optimizer import TorchOptimizer

FUSED: dict[str, Any] = {"adamw": AdamW, "adam": Adam, "sgd": SGD}


def trainable(model: nn.Module) -> dict[Tensor, list[str]]:
    """Each trainable parameter's names, without wrappers' prefixes. A tied one has several."""
    names: dict[Tensor, list[str]] = {}
    for name, param in named_parameters(model).items():
        if param.requires_grad:
            names.setdefault(param, []).append(name)
    return names


def build_optimizer(
    config: OptimConfig,
    torch_class: type[Optimizer] | None,
    groups: list[dict[str, Any]],
    emas: Sequence[EMA],
) -> FusedOptimizer | TorchOptimizer:
    """`torch_class` is what `optim.name` names, or None for a fused optimizer."""
    if torch_class is None:
        fused = {"max_grad_norm": config.max_grad_norm, "ema": emas, "skip_nonfinite": True}
        return FUSED[config.name](groups, **config.arguments(), **fused)
    try:
        return TorchOptimizer(
            torch_class(groups, **config.arguments()), config.max_grad_norm, emas, config.has_schedule
        )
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
