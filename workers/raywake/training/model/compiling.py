"""Applies `torch.compile` to a task's loss, and so to the model, its head and the loss function."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from raywake.errors import InputError

LossHook = Callable[[nn.Module, Any], Any]
MOST_KINDS = 4  # T5 has as many: an encoder and a decoder, each with a first block that differs


def compiled_loss(
    loss: LossHook,
    model: nn.Module,
    blocks: Sequence[nn.Module],
    options: Mapping[str, Any],
    blocks_are_wrapped: bool,
) -> LossHook:
    """The hook as one graph, or with the blocks compiled apart where that is needed or better.

    It is needed where FSDP or activation checkpointing wraps the blocks. It is better for a backbone of
    equal blocks, such as a Hugging Face transformer: they are compiled once, and the code around them stays
    eager. Traced, that code would build a whole attention mask, which rules out flash attention.
    """
    backbones = _backbones(model, blocks)
    if blocks_are_wrapped or options.get("fullgraph") or (backbones and _are_alike(blocks)):
        for block in blocks or [model]:
            block.forward = partial(torch.compiler.disable(_call), _compile(block.forward, options))
        for backbone in backbones:
            backbone.forward = torch.compiler.disable(backbone.forward)
    compiled = _compile(loss, {**options, "fullgraph": False})  # a hook may log, and branch on its batch

    def new_pass(model: nn.Module, batch: Any) -> Any:
        torch.compiler.cudagraph_mark_step_begin()  # CUDA graphs may now reuse the last pass's outputs
        return compiled(model, batch)

    return new_pass


def _call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Given the compiled function itself, `torch.compiler.disable` would unwrap it."""
    return function(*args, **kwargs)


def _compile(function: Callable[..., Any], options: Mapping[str, Any]) -> Callable[..., Any]:
    try:
        return torch.compile(function, **options)
    except (TypeError, RuntimeError) as error:
        raise InputError(f"workers.compile: {str(error).splitlines()[0]}") from None


def _backbones(model: nn.Module, blocks: Sequence[nn.Module]) -> list[nn.Module]:
    """The model's children that run blocks."""
    chosen = set(blocks)
    return [
        child
        for child in model.children()
        if child not in chosen and not isinstance(child, nn.ModuleList | nn.ModuleDict)
        if not chosen.isdisjoint(child.modules())
    ]


def _are_alike(blocks: Sequence[nn.Module]) -> bool:
    """Whether the blocks are repeats of a few kinds, as a transformer's are and a convnet's are not."""
    kinds = {(type(block), *(param.shape for param in block.parameters())) for block in blocks}
    return len(kinds) <= MOST_KINDS
