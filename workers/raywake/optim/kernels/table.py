"""What every kernel works on: rows of tensors, and the table of addresses that describes them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from raywake.optim.kernels.fingerprint import address, locate

Scalar = float | Tensor
"""A number on the host, or one that stays on an accelerator so that the host need not wait for it."""

DTYPE_CODES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
BYTES = 3  # integers and booleans: copied, never averaged
SIZE_COLUMN = 4
AVERAGES_COLUMN = 8
MAX_AVERAGES = 63  # the bits of `TensorEntry.copied`


class Algorithm(IntEnum):
    ADAM = 0
    SGD = 1


class Group(NamedTuple):
    """A parameter group's settings for one step."""

    lr: float
    beta1: float  # SGD's momentum
    beta2: float = 0.0
    eps: float = 0.0
    l2: float = 0.0  # weight decay added to the gradient
    decoupled: float = 0.0  # weight decay applied to the weight
    nesterov: float = 0.0


@dataclass
class TensorEntry:
    """A parameter or buffer with its optimizer state and its averages."""

    weight: Tensor
    group: int = 0
    first: Tensor | None = None  # Adam's first moment, or SGD's momentum
    second: Tensor | None = None
    step: Tensor | None = None
    averages: dict[int, Tensor] = field(default_factory=dict)  # by the average's number
    copied: int = 0  # bit k set: average k takes the value itself


class Gradients(NamedTuple):
    """One for each of the first rows, laid out like its weight, or None. The other rows have none."""

    tensors: list[Tensor | None]
    addresses: bytes  # int64

    @classmethod
    def of(cls, tensors: list[Tensor | None]) -> "Gradients":
        return cls(tensors, locate(tensors)[0])


class Kernel(Protocol):
    """One way to run the update over some rows."""

    name: str

    def take(self, grads: Gradients) -> None:
        """Use these gradients in the next two calls. The caller keeps them alive."""

    def sum_squares(self, factor: Scalar) -> Scalar:
        """The sum of (factor * gradient)^2."""

    def update(
        self, groups: Sequence[Group], factor: Scalar, lerp_weights: Sequence[Scalar], should_step: Scalar
    ) -> None:
        """Step with factor * gradient, then move average k `shares[k]` of the way; unless `should_step` is 0."""


KernelType = Callable[[Sequence[TensorEntry], int, Algorithm], Kernel]
"""From the rows, the number of averages and the optimizer."""


def is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def wide_dtype(tensor: Tensor) -> torch.dtype:
    """The type of a tensor's moments and averages: never fewer than 32 bits for a float."""
    return torch.float32 if tensor.is_floating_point() and tensor.itemsize < 4 else tensor.dtype


def is_dense(tensor: Tensor) -> bool:
    """Whether the elements fill one block of memory, in whatever order."""
    expected = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride != expected:
            return False
        expected *= size
    return True


def same_layout(a: Tensor, b: Tensor) -> bool:
    if a.shape != b.shape or a.device != b.device:
        return False
    return all(size < 2 or x == y for size, x, y in zip(a.shape, a.stride(), b.stride(), strict=True))


def match_layout(
    tensor: Tensor, weight: Tensor, dtype: torch.dtype, device: torch.device | None = None
) -> Tensor:
    """`tensor` with `weight`'s order in memory: itself if it has that already, else a copy."""
    device = device or weight.device
    fits = same_layout(tensor, weight) or device != weight.device or not is_dense(weight)
    if fits and tensor.dtype == dtype and tensor.device == device:
        return tensor
    return torch.empty_like(weight, dtype=dtype, device=device).copy_(tensor)


def address_table(rows: Sequence[TensorEntry], averages: int) -> np.ndarray:
    """[row, (weight, first, second, step, size, dtype, group, copied, *averages)], as int64."""
    table = np.zeros((len(rows), AVERAGES_COLUMN + averages), np.int64)
    for line, row in zip(table, rows, strict=True):
        dtype = DTYPE_CODES.get(row.weight.dtype, BYTES)
        size = row.weight.nbytes if dtype == BYTES else row.weight.numel()
        line[:SIZE_COLUMN] = [address(tensor) for tensor in (row.weight, row.first, row.second, row.step)]
        line[SIZE_COLUMN:AVERAGES_COLUMN] = size, dtype, row.group, row.copied
        line[AVERAGES_COLUMN:] = [address(row.averages.get(k)) for k in range(averages)]
    return table


def cut_chunks(table: np.ndarray, chunk: int) -> np.ndarray:
    """[chunk, (row, start, size)], as int64: every row in pieces of at most `chunk` elements."""
    sizes = table[:, SIZE_COLUMN]
    counts = -(-sizes // chunk)
    rows = np.repeat(np.arange(len(table)), counts)
    starts = (np.arange(len(rows)) - (np.cumsum(counts) - counts)[rows]) * chunk
    return np.stack([rows, starts, np.minimum(sizes[rows] - starts, chunk)], axis=1).astype(np.int64)
