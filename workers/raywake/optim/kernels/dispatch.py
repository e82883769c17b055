"""Gives each tensor entry to the fastest kernel that can take it, and runs the kernels as one."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor, nn

from raywake.optim.kernels import cpu, selfcheck
from raywake.optim.kernels.reference import ReferenceKernel
from raywake.optim.kernels.table import (
    DTYPE_CODES,
    Algorithm,
    Gradients,
    Group,
    KernelType,
    Move,
    Scalar,
    TensorEntry,
    is_dense,
    is_inexact,
)


def fused_kernel(
    device: torch.device, averages: int, algorithm: Algorithm, is_plain: bool = True
) -> KernelType | None:
    """`is_plain` says that no entry will have a remainder or compact state."""
    if device.type == "cuda":
        return checked_triton(device, averages, algorithm, is_plain)
    return cpu.CpuKernel if device.type == "cpu" and cpu.library() is not None else None


@cache
def checked_triton(
    device: torch.device, averages: int, algorithm: Algorithm, is_plain: bool = True
) -> KernelType | None:
    """The Triton kernel, or None if it fails its self-check.

    Each variant is compiled apart, so each is compared with the reference on its first use.
    """
    try:
        from raywake.optim.kernels.triton import TritonKernel

        selfcheck.check(TritonKernel, device, averages, algorithm, is_plain)
    except Exception as error:
        reason = f"{type(error).__name__}: {error}"
        warnings.warn(
            f"The Triton kernel failed on {device} ({reason}). Using torch's operations.", stacklevel=1
        )
        return None
    return TritonKernel


def describe_kernel(device: torch.device, averages: int, algorithm: Algorithm) -> str:
    """What updates ordinary tensors on `device`, for a run's log."""
    if kernel := fused_kernel(device, averages, algorithm):
        return kernel.name  # type: ignore[attr-defined]
    reasons = {
        "cpu": "the C kernel is not built: install a C compiler, then Raywake again",
        "cuda": "the Triton kernel failed its check: the log says how",
    }
    return f"{ReferenceKernel.name} ({reasons.get(device.type, f'there is no kernel for {device.type}')})"


def _is_addressable(weight: Tensor) -> bool:
    """Whether a kernel can reach every element from the first one's address."""
    known_type = weight.dtype in DTYPE_CODES or not is_inexact(weight)
    return known_type and type(weight) in (Tensor, nn.Parameter) and is_dense(weight)


class Dispatcher:
    """The `Kernel` interface over any mix of entries. Their state must be laid out by `match_layout`."""

    def __init__(self, entries: Sequence[TensorEntry], averages: int, algorithm: Algorithm) -> None:
        self._alive = entries
        is_plain = all(entry.is_plain for entry in entries)
        uses = Counter(entry.weight.data_ptr() for entry in entries)
        fused: dict[torch.device, dict[int, TensorEntry]] = defaultdict(dict)
        plain: dict[int, TensorEntry] = {}
        for index, entry in enumerate(entries):
            if not entry.weight.numel():  # as a worker's slice of a small parameter may be
                continue
            # Aliases pin the memory, so that no address in a table can dangle or be used again.
            own = {name: item.detach() for name, item in vars(entry).items() if isinstance(item, Tensor)}
            entry = replace(entry, **own)  # type: ignore[arg-type]
            device = entry.weight.device
            # Two entries over one block of memory would be written by two threads at once.
            can_fuse = _is_addressable(entry.weight) and uses[entry.weight.data_ptr()] == 1
            if not (can_fuse and fused_kernel(device, averages, algorithm, is_plain)):
                plain[index] = entry
                continue
            near = {k: average for k, average in entry.averages.items() if average.device == device}
            rests = {k: rest for k, rest in entry.average_remainders.items() if k in near}
            fused[device][index] = replace(entry, averages=near, average_remainders=rests)
            if far := {k: average for k, average in entry.averages.items() if k not in near}:
                plain[len(entries) + index] = replace(entry, first=None, second=None, step=None, averages=far)
        # The reference comes last: it averages what the others have updated, for averages kept elsewhere.
        parts = [
            (fused_kernel(device, averages, algorithm, is_plain), part) for device, part in fused.items()
        ]
        parts.append((ReferenceKernel, plain))
        self._parts = [
            (kernel([part[index] for index in sorted(part)], averages, algorithm), sorted(part))
            for kernel, part in parts
            if kernel and part
        ]

    def take(self, grads: Gradients) -> None:
        for kernel, indices in self._parts:
            if len(indices) == indices[-1] + 1 == len(self._alive):  # it has all entries, as is usual
                kernel.take(grads)
            else:
                kernel.take(Gradients.of([grads.tensors[i] for i in indices if i < len(grads.tensors)]))

    def sum_squares(self, factor: Scalar) -> Scalar:
        total: Scalar = 0.0
        for kernel, _ in self._parts:
            part = kernel.sum_squares(factor)
            if isinstance(part, Tensor) and isinstance(total, Tensor):
                part = part.to(total.device)
            total = total + part
        return total

    def update(
        self, groups: Sequence[Group], factor: Scalar, moves: Sequence[Move], should_step: Scalar
    ) -> None:
        for kernel, _ in self._parts:
            kernel.update(groups, factor, moves, should_step)
