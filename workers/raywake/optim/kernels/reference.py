"""The update in plain torch operations, for any device, type and layout. The other kernels must match it."""

import math
from collections.abc import Sequence
from itertools import zip_longest

import torch
from torch import Tensor

from raywake.optim.kernels import formats
from raywake.optim.kernels.formats import Packed
from raywake.optim.kernels.table import (
    Algorithm,
    Gradients,
    Group,
    Move,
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
        self, groups: Sequence[Group], factor: Scalar, moves: Sequence[Move], should_step: Scalar
    ) -> None:
        # Reading a number that is on a GPU waits for it, so only those that matter are read.
        lerps = {number: float(moves[number].lerp_weight) for number in self._averages}
        has_work = self._has_gradients() or any(lerps.values())
        grads = self._grads
        self._grads = []
        if not (has_work and should_step):
            return
        factor = float(factor)
        for entry, grad in zip_longest(self._entries, grads):
            due = [k for k in entry.averages if lerps[k]]
            if grad is not None:
                weight = self._step(entry, _wide(grad) * factor, groups[entry.group])
            elif due:
                weight = _unrounded(entry)
            for k in due:
                lerp_weight = 1.0 if entry.copied >> k & 1 else lerps[k]
                if (rest := entry.average_remainders.get(k)) is None:
                    _blend(entry.averages[k], weight, lerp_weight)
                else:
                    _blend(average := formats.joined(entry.averages[k], rest), weight, lerp_weight)
                    noise = formats.AVERAGE_NOISE, int(moves[k].step)
                    formats.split_into(entry.averages[k], rest, average, noise)

    def _step(self, entry: TensorEntry, grad: Tensor, group: Group) -> Tensor:
        """Returns what the averages are to take."""
        count = 0 if entry.step is None else int(entry.step.add_(1))
        stored = [item for item in (entry.first, entry.second) if item is not None]
        weight = _wide(_unrounded(entry))
        moments = [item.read() if isinstance(item, Packed) else _wide(item) for item in stored]
        self._optimise(weight, grad.add_(weight, alpha=group.l2), moments, group, count)
        noises = formats.FIRST_NOISE, formats.SECOND_NOISE
        for item, moment, noise in zip(stored, moments, noises, strict=False):
            if isinstance(item, Packed):
                item.write(moment, (noise, count))
            elif item.dtype == torch.bfloat16:
                item.copy_(formats.rounded_to_bf16(moment, (noise, count)))
        if entry.remainder is not None:
            formats.split_into(entry.weight, entry.remainder, weight, (formats.WEIGHT_NOISE, count))
            return weight
        if wide_dtype(entry.weight) != entry.weight.dtype:
            entry.weight.copy_(weight)
        return entry.weight

    def _has_gradients(self) -> bool:
        return any(grad is not None for grad in self._grads)


def _wide(tensor: Tensor) -> Tensor:
    """The tensor as real numbers of at least 32 bits, in its own memory if it needs no cast."""
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor.to(wide_dtype(tensor))


def _unrounded(entry: TensorEntry) -> Tensor:
    return entry.weight if entry.remainder is None else formats.joined(entry.weight, entry.remainder)


def _adam(weight: Tensor, grad: Tensor, moments: list[Tensor], group: Group, count: int) -> None:
    first, second = moments
    first.lerp_(grad, 1 - group.beta1)
    second.mul_(group.beta2).addcmul_(grad, grad, value=1 - group.beta2)
    spread = second.sqrt().div_(math.sqrt(1 - group.beta2**count)).add_(group.eps)
    weight.mul_(1 - group.lr * group.decoupled)
    weight.addcdiv_(first, spread, value=-group.lr / (1 - group.beta1**count))


def _sgd(weight: Tensor, grad: Tensor, moments: list[Tensor], group: Group, count: int) -> None:
    if moments and group.beta1:
        momentum = moments[0].mul_(group.beta1).add_(grad)
        grad = grad.add_(momentum, alpha=group.beta1) if group.nesterov else momentum
    weight.add_(grad, alpha=-group.lr)


def _blend(average: Tensor, weight: Tensor, lerp_weight: float) -> None:
    if lerp_weight == 1 or not is_inexact(average):
        average.copy_(weight)
    else:
        weight = weight.to(average.device, average.dtype)
        # Where either is not finite, as in a mask, the average takes the weight.
        torch.where((weight - average).isfinite(), average.lerp(weight, lerp_weight), weight, out=average)
