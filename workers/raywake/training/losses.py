"""Calls a task's loss, and brings what it returns into one form: a sum and a count."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from raywake.devices import has_fast_bf16
from raywake.errors import InputError
from raywake.task import Loss

HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def half_type(precision: str, device: torch.device) -> torch.dtype | None:
    """The type that autocast uses for `train.precision` on this device, or None for fp32."""
    if precision == "auto":
        return torch.bfloat16 if has_fast_bf16(device) else None
    return HALF_TYPES.get(precision)


def autocast(precision: str, device: torch.device) -> AbstractContextManager[Any]:
    dtype = half_type(precision, device)
    return nullcontext() if dtype is None else torch.autocast(device.type, dtype)


def summed(result: Any, samples: int) -> Loss:
    total, count = result if isinstance(result, Loss) else (result, samples)
    if not isinstance(total, Tensor) or total.numel() != 1:
        found = (
            f"a tensor of shape {tuple(total.shape)}" if isinstance(total, Tensor) else type(total).__name__
        )
        raise InputError(f"The task's loss() must return a one-number tensor or raywake.Loss; got {found}.")
    total = total.reshape(()).to(torch.promote_types(total.dtype, torch.float32))
    if isinstance(count, Tensor):
        count = count.detach().reshape(())
    return Loss(total if isinstance(result, Loss) else total * samples, count)
