"""From the task's `build_model` to a model on its device."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from raywake.errors import InputError
from raywake.modules import own_buffers, own_parameters, start_training
from raywake.seeds import SeedDomain, derive, seed_all
from raywake.task import Task

BLANK_BYTE = 0xA5  # marks whole numbers and truth values that are not set, as NaN marks floats


def new_model(task: Task, seed: int) -> nn.Module:
    seed_all(derive(seed, SeedDomain.MODEL), task.context.device)
    model = task.build_model()
    if not isinstance(model, nn.Module):
        raise InputError(
            f"The task's build_model() must return a torch.nn.Module; got {type(model).__name__}."
        )
    if any(nn.parameter.is_lazy(param) for param in model.parameters()):
        raise InputError(
            "The task's model has lazy layers. Run it once in build_model(), to give them sizes."
        )
    start_training(model)
    return model


def blocks_of(task: Task, model: nn.Module) -> list[nn.Module]:
    """The task's blocks, each before any block that contains it."""
    named, inside = set(task.blocks(model)), _inner_first(model)
    if not named <= set(inside):
        raise InputError("The task's blocks() must give submodules of the model.")
    return [module for module in inside if module in named and module is not model]


def materialize(
    task: Task,
    model: nn.Module,
    seed: int,
    channels_last: bool,
    shard: Callable[[nn.Module], None] | None = None,
) -> None:
    """Move the model to the device, and give what is on the meta device its values.

    With `shard`, this goes a block at a time, so that the whole model is never there.
    """
    names = {module: name for name, module in model.named_modules()}
    numbers = {module: number for number, module in enumerate(names)}
    on_meta = any(tensor.is_meta for module in names for tensor in _own_tensors(module).values())
    blocks = blocks_of(task, model) if shard or on_meta else []
    for unit in [*blocks, model]:
        if on_meta:
            for module in _inner_first(unit):
                # A seed for each module gives the same weights under any strategy.
                seed_all(derive(seed, SeedDomain.MODEL, numbers[module]), task.context.device)
                _initialize(task, model, module, names[module])
        unit.to(task.context.device)
        if channels_last:
            _convolutions_to_channels_last(unit)
        if shard and unit is not model:
            shard(unit)


def _convolutions_to_channels_last(unit: nn.Module) -> None:
    """`unit.to(memory_format=...)` would refuse a model that also has a Conv3d, or shards."""
    for module in unit.modules():
        if isinstance(module, nn.Conv2d | nn.ConvTranspose2d):
            for param in module.parameters():
                if type(param) is nn.Parameter and param.ndim == 4:
                    param.data = param.data.contiguous(memory_format=torch.channels_last)


@torch.no_grad()
def _initialize(task: Task, model: nn.Module, module: nn.Module, name: str) -> None:
    empty = {key: tensor for key, tensor in _own_tensors(module).items() if tensor.is_meta}
    for tensor in empty.values():
        blank = _blank(tensor, task.context.device)
        if isinstance(tensor, nn.Parameter):
            blank = nn.Parameter(blank, tensor.requires_grad)
        torch.utils.swap_tensors(tensor, blank)  # weights that are tied stay so
    if empty:
        task.initialize(model, module)
    for key in empty:
        if _has_blanks(_own_tensors(module)[key]):
            full_name = f"{name}.{key}" if name else key
            raise InputError(
                f"{full_name} was built on the meta device, and nothing gave it values. "
                f"Set it in the task's initialize(), or in a reset_parameters() of {type(module).__name__}."
            )


def _blank(like: Tensor, device: torch.device) -> Tensor:
    blank = torch.empty(like.shape, dtype=like.dtype, device=device)
    if blank.is_floating_point() or blank.is_complex():
        return blank.fill_(torch.nan)
    blank.view(-1).view(torch.uint8).fill_(BLANK_BYTE)
    return blank


def _has_blanks(tensor: Tensor) -> bool:
    if tensor.is_floating_point() or tensor.is_complex() or not tensor.numel():
        return bool(tensor.isnan().any())
    blank = (tensor.reshape(-1).view(torch.uint8).view(-1, tensor.itemsize) == BLANK_BYTE).all(1)
    by_chance = tensor.itemsize <= 2 and tensor.dtype != torch.bool  # a short number may well be that one
    return bool(blank.all() if by_chance else blank.any())


def _own_tensors(module: nn.Module) -> dict[str, Tensor]:
    return own_parameters(module) | own_buffers(module)


def _inner_first(module: nn.Module) -> list[nn.Module]:
    return list(
        dict.fromkeys([*(item for child in module.children() for item in _inner_first(child)), module])
    )
