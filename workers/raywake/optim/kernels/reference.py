"""The update in plain torch operations, for any device, type and layout. The other kernels must match it."""

import math
from collections.abc import Sequence
from itertools import zip_longest

import torch
from torch import Tensor

from raywake.optim.kernels.table import (
    Algorithm,
    Gradients,
    Group,
    Scalar,
    TensorEntry,
    is_inexact,
    wide_dtype,
)


class ReferenceKernel:
    name = "torch's operations"

    def __init__(self, entries: Sequence[TensorEntry], averages: int, algorithm: Algorithm) -> None:
        self._entries = entries
        self._optimise = _adam if algorithm == Algorithm.ADAM else _sgd
        self._grads: Sequence[Tensor | None] = []
        self._averages = {number for entry in entries for number in entry.averages}

    def take(self, grads: Gradients) -> None:
        self._grads = grads.tensors

    @torch.no_grad()
    def sum_squares(self, factor: Scalar) -> float:
        if not self._has_gradients():
            return 0.0
        factor = float(factor)
        squares = ((_wide(grad) * factor).square_() for grad in self._grads if grad is not None)
        # On a CPU, torch's order of adding depends on the thread count, and numpy's does not.
        return sum(
            float(item.numpy().sum(dtype="float64") if item.is_cpu else item.sum()) for item in squares
        )

    @torch.no_grad()
    def update(
        self, groups: Sequence[Group], factor: Scalar, lerp_weights: Sequence[Scalar], should_step: Scalar
    ) -> None:
        # Reading a number that is on a GPU waits for it, so only those that matter are read.
        lerps = {number: float(lerp_weights[number]) for number in self._averages}
        has_work = self._has_gradients() or any(lerps.values())
        grads = self._grads
        self._grads = []
        if not (has_work and should_step):
            return
        factor = float(factor)
        for entry, grad in zip_longest(self._entries, grads):
            if grad is not None:
                group = groups[entry.group]
                weight = _wide(entry.weight)
                self._optimise(entry, weight, (_wide(grad) * factor).add_(weight, alpha=group.l2), group)
                if wide_dtype(entry.weight) != entry.weight.dtype:
                    entry.weight.copy_(weight)
            for k, average in entry.averages.items():
                if lerps[k]:
                    _blend(average, entry.weight, 1.0 if entry.copied >> k & 1 else lerps[k])

    def _has_gradients(self) -> bool:
        return any(grad is not None for grad in self._grads)


def _wide(tensor: Tensor) -> Tensor:
    """The tensor as real numbers of at least 32 bits, in its own memory if it needs no cast."""
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor.to(wide_dtype(tensor))


def _adam(entry: TensorEntry, weight: Tensor, grad: Tensor, group: Group) -> None:
    assert entry.step is not None
    assert entry.first is not None
    assert entry.second is not None
    count = float(entry.step.add_(1))
    first = _wide(entry.first).lerp_(grad, 1 - group.beta1)
    second = _wide(entry.second).mul_(group.beta2).addcmul_(grad, grad, value=1 - group.beta2)
    spread = second.sqrt().div_(math.sqrt(1 - group.beta2**count)).add_(group.eps)
    weight.mul_(1 - group.lr * group.decoupled)
    weight.addcdiv_(first, spread, value=-group.lr / (1 - group.beta1**count))


def _sgd(entry: TensorEntry, weight: Tensor, grad: Tensor, group: Group) -> None:
    if entry.first is not None and group.beta1:
        momentum = _wide(entry.first).mul_(group.beta1).add_(grad)
        grad = grad.add_(momentum, alpha=group.beta1) if group.nesterov else momentum
    weight.add_(grad, alpha=-group.lr)


def _blend(average: Tensor, weight: Tensor, lerp_weight: float) -> None:
    if lerp_weight == 1 or not is_inexact(average):
        average.copy_(weight)
    else:
        weight = weight.to(average.device, average.dtype)
        # Where either is not finite, as in a mask, the average takes the weight.
        torch.where((weight - average).isfinite(), average.lerp(weight, lerp_weight), weight, out=average)
