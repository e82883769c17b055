"""Activation checkpointing: a block keeps no activations, and runs again in the backward pass."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import CheckpointFunction, checkpoint, set_checkpoint_early_stop

from raywake.errors import InputError
from raywake.modules import own_buffers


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
        (module, name): buffer.clone()
        for module in block.modules()
        for name, buffer in own_buffers(module).items()
    }
    return checkpoint(
        lambda _, *inputs: forward(*inputs, **kwargs),
        marker,
        *args,
        use_reentrant=False,
        context_fn=lambda: (nullcontext(), _with_buffers(before)),
    )


@contextmanager
def _with_buffers(copies: dict[tuple[nn.Module, str], Tensor]) -> Iterator[None]:
    """The second forward pass sees the buffers as the first did, and does not move BatchNorm's again."""
    live = {(module, name): module._buffers[name] for module, name in copies}
    try:
        for (module, name), copy in copies.items():
            module._buffers[name] = copy
        yield
    finally:
        for (module, name), buffer in live.items():
            module._buffers[name] = buffer


@contextmanager
def without_reentrance() -> Iterator[None]:
    """A model's own `checkpoint(..., use_reentrant=True)` runs in the other form, with the same gradients.

    The reentrant form hides its parameters from the autograd graph. DDP would take them for unused, and
    then fail when their gradients came.
    """

    def apply(function: Callable[..., Any], preserve_rng_state: bool, *args: Any) -> Any:
        if not any(isinstance(item, Tensor) and item.requires_grad for item in args):
            with torch.no_grad():  # as in the reentrant form, nothing inside then gets a gradient
                return function(*args)
        with set_checkpoint_early_stop(False):  # or the second pass would not move all that it does there
            return checkpoint(function, *args, use_reentrant=False, preserve_rng_state=preserve_rng_state)

    if "apply" in vars(CheckpointFunction):  # within another such block
        yield
        return
    CheckpointFunction.apply = apply  # type: ignore[method-assign]
    try:
        yield
    finally:
        del CheckpointFunction.apply  # it is inherited
