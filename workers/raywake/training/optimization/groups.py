"""Shares a model's parameters out among optimizers and their groups, by the task's groups and by name."""

from collections.abc import Collection, Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn

from raywake.config.optimizers import MAIN, MUON, UpdateConfig
from raywake.errors import InputError, suggest
from raywake.modules import name_patterns, named_parameters, own_parameters
from raywake.task import Task

Group = dict[str, Any]  # as torch's optimizers take it
Names = dict[Tensor, list[str]]  # each parameter's, without wrappers' prefixes. A tied one has several.


def trainable(model: nn.Module) -> Names:
    names: Names = {}
    for name, param in named_parameters(model).items():
        if param.requires_grad:
            names.setdefault(param, []).append(name)
    if not names:
        raise InputError("The task's model has no trainable parameter.")
    return names


def matches(names: Iterable[str], patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(name, pattern) for name in names for pattern in patterns)


def check_patterns(patterns: Sequence[str], names: Names, key: str) -> None:
    every_name = [name for aliases in names.values() for name in aliases]
    for pattern in patterns:
        if not matches(every_name, [pattern]):
            hint = suggest(pattern, name_patterns(every_name))
            raise InputError(f"{key}: no trainable parameter matches {pattern}. {hint}")


def task_groups(task: Task, model: nn.Module) -> list[Group]:
    """The task's groups, which hold each trainable parameter once, and no other."""
    names = trainable(model)
    groups, left = [], dict(names)
    for group in task.param_groups(model):
        given = [group["params"]] if isinstance(group["params"], Tensor) else group["params"]
        params = [param for param in given if param.requires_grad]
        for param in params:
            if left.pop(param, None) is None:
                what = f"{names[param][0]} twice" if param in names else "a tensor that is not in the model"
                raise InputError(f"The task's param_groups() holds {what}.")
        groups.append(group | {"params": params})
    if left:
        name = next(iter(left.values()))[0]
        raise InputError(f"The task's param_groups() leaves out {name}. Add it to a group, or freeze it.")
    return groups


def parameter_groups(
    config: UpdateConfig,
    given: Sequence[Group],
    model: nn.Module,
    only: Collection[Tensor] | None = None,
    section: str = "optim",
) -> dict[str, list[Group]]:
    """The `given` groups, each split by the first of the config's rules that a parameter matches.

    They come by the keys of `config.optimizers()`, in its order. `only` is a phase's parameters.
    """
    names = trainable(model)
    for number, rule in enumerate(config.groups):
        check_patterns(rule.match, names, f"{section}.groups.{number}.match")
        if rule.name == MUON and not any(it.ndim == 2 and matches(names[it], rule.match) for it in names):
            raise InputError(f"{section}.groups.{number}: muon takes matrices, and `match` finds none.")
    hidden = hidden_matrices(model, only) if config.name == MUON else set()
    keys = config.group_keys()
    groups: dict[tuple[int, int, str], Group] = {}
    for index, group in enumerate(given):
        for param in group["params"]:
            if only is not None and param not in only:
                continue
            number = _first_match(config, param, names[param])
            key = (keys[number] if number >= 0 else None) or (MUON if param in hidden else MAIN)
            own = config.groups[number].settings() if number >= 0 else {}
            groups.setdefault((number, index, key), group | own | {"params": []})["params"].append(param)
    # The first group's rate is the one that is logged: make it one that no pattern has changed.
    ordered = sorted(groups)
    shared_out = {key: [groups[it] for it in ordered if it[2] == key] for key in config.optimizers()}
    if config.name == MUON and not hidden:
        raise InputError(
            f"{section}.name: muon finds no hidden matrix, only embeddings, a last layer and tensors that "
            f"are not matrices. Use adamw, or name its matrices under {section}.groups."
        )
    return {key: own_groups for key, own_groups in shared_out.items() if own_groups}


def _first_match(config: UpdateConfig, param: Tensor, names: Sequence[str]) -> int:
    for number, rule in enumerate(config.groups):
        if matches(names, rule.match) and (rule.name != MUON or param.ndim == 2):
            return number
    return -1


def hidden_matrices(model: nn.Module, only: Collection[Tensor] | None) -> set[Tensor]:
    """The layers' trainable matrices, other than embeddings and the output layer, which Muon does not suit.

    The output layer is the one that a Hugging Face model names, or else the last that was registered.
    """
    matrices, embeddings = list[Tensor](), set[Tensor]()
    for module in model.modules():
        for name, param in own_parameters(module).items():
            if isinstance(module, nn.Embedding | nn.EmbeddingBag):
                embeddings.add(param)
            elif param.ndim == 2 and "weight" in name and not isinstance(module, nn.LayerNorm):
                matrices.append(param)
    matrices = [param for param in matrices if only is None or param in only]
    head = getattr(model, "get_output_embeddings", lambda: None)()
    output = set(matrices[-1:] if head is None else head.parameters())
    return {param for param in matrices if param.requires_grad} - embeddings - output
