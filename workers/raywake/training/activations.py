"""Activation checkpointing: a block keeps no activations, and runs again in the backward pass."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from raywake.errors import InputError


def checkpoint_activations(blocks: Sequence[nn.Module], device: torch.device) -> None:
    if not blocks:
        raise InputError("workers.activation_checkpointing needs the task's blocks(), which gives none.")
    # For the second pass, torch restores a GPU's generator and autocast only if a positional tensor is on
    # that GPU. Without this one, a block that is called with keywords would draw other dropout masks.
    marker = torch.empty(0, device=device)
    run = torch.compiler.disable(_checkpointed)
    for block in blocks:
        block.forward = partial(run, block, block.forward, marker)


def _checkpointed(
    block: nn.Module, forward: Callable[..., Any], marker: Tensor, /, *args: Any, **kwargs: Any
) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    before = {
        module: {name: None if item is None else item.clone() for name, item in module._buffers.items()}
        for module in block.modules()
        if module._buffers
    }
    return checkpoint(
        lambda _, *inputs: forward(*inputs, **kwargs),
        marker,
        *args,
        use_reentrant=False,
        context_fn=lambda: (nullcontext(), _with_buffers(before)),
    )


@contextmanager
def _with_buffers(copies: dict[nn.Module, dict[str, Tensor | None]]) -> Iterator[None]:
    """The second forward pass sees the buffers as the first did, and does not move BatchNorm's again."""
    live = {module: dict(module._buffers) for module in copies}
    try:
        for module, buffers in copies.items():
            module._buffers.update(buffers)
        yield
    finally:
        for module, buffers in live.items():
            module._buffers.update(buffers)
