"""What every kernel works on: tensor entries, and a table of addresses with one row for each."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from raywake.optim.kernels.fingerprint import address, locate
from raywake.optim.kernels.formats import Packed, StateFormat

Scalar = float | Tensor
"""A number on the host, or one that stays on an accelerator so that the host need not wait for it."""

DTYPE_CODES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
BYTES = 3  # integers and booleans: copied, never averaged
SIZE_COLUMN = 5
AVERAGES_COLUMN = 10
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
    first: Tensor | Packed | None = None  # Adam's first moment, or SGD's momentum
    second: Tensor | Packed | None = None
    step: Tensor | None = None
    averages: dict[int, Tensor] = field(default_factory=dict)  # by the average's number
    copied: int = 0  # bit k set: average k takes the value itself
    remainder: Tensor | None = None  # of a 16-bit weight; formats.py describes it
    average_remainders: dict[int, Tensor] = field(default_factory=dict)  # of those averages that are compact

    @property
    def state_format(self) -> StateFormat:
        if isinstance(self.first, Packed) or (self.remainder is not None and self.remainder.itemsize == 1):
            return StateFormat.INT8
        is_bf16 = self.first is not None and self.first.dtype == torch.bfloat16
        return StateFormat.BF16 if is_bf16 else StateFormat.FP32

    @property
    def is_plain(self) -> bool:
        """Whether it has nothing of formats.py."""
        return self.remainder is None and not self.average_remainders and not self.state_format


class Move(NamedTuple):
    """What one step does to an average."""

    lerp_weight: Scalar  # the share of the way to the weight
    step: Scalar = 0  # of the average, for the noise with which a compact one is rounded


class Gradients(NamedTuple):
    """The gradients of the first entries, each None or laid out like its weight. Later entries have none."""

    tensors: list[Tensor | None]
    addresses: bytes  # int64

    @classmethod
    def of(cls, tensors: list[Tensor | None]) -> "Gradients":
        return cls(tensors, locate(tensors)[0])


class Kernel(Protocol):
    """One way to run the update over some entries."""

    name: str

    def take(self, grads: Gradients) -> None:
        """Use these gradients in the next two calls. The caller keeps them alive."""

    def sum_squares(self, factor: Scalar) -> Scalar:
        """The sum of (factor * gradient)^2."""

    def update(
        self, groups: Sequence[Group], factor: Scalar, moves: Sequence[Move], should_step: Scalar
    ) -> None:
        """Step with factor * gradient, then move each average toward the unrounded weight.

        Nothing changes if `should_step` is 0.
        """


KernelType = Callable[[Sequence[TensorEntry], int, Algorithm], Kernel]
"""Makes a kernel from the entries, the number of averages and the algorithm."""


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


def address_table(entries: Sequence[TensorEntry], averages: int) -> np.ndarray:
    """An int64 row for each entry.

    It has the addresses of the weight, the two moments, the step and the remainder; the size, dtype, group,
    `copied` and state format; and for each average its address and that of its remainder.
    """
    table = np.zeros((len(entries), AVERAGES_COLUMN + 2 * averages), np.int64)
    for row, entry in zip(table, entries, strict=True):
        dtype = DTYPE_CODES.get(entry.weight.dtype, BYTES)
        size = entry.weight.nbytes if dtype == BYTES else entry.weight.numel()
        moments = (item.data if isinstance(item, Packed) else item for item in (entry.first, entry.second))
        row[:SIZE_COLUMN] = list(map(address, (entry.weight, *moments, entry.step, entry.remainder)))
        row[SIZE_COLUMN:AVERAGES_COLUMN] = size, dtype, entry.group, entry.copied, entry.state_format
        row[AVERAGES_COLUMN::2] = [address(entry.averages.get(k)) for k in range(averages)]
        row[AVERAGES_COLUMN + 1 :: 2] = [address(entry.average_remainders.get(k)) for k in range(averages)]
    return table


def cut_chunks(table: np.ndarray, chunk: int) -> np.ndarray:
    """Cut every tensor into chunks of at most `chunk` elements, each an int64 (table row, start, size)."""
    sizes = table[:, SIZE_COLUMN]
    counts = -(-sizes // chunk)
    rows = np.repeat(np.arange(len(table)), counts)
    starts = (np.arange(len(rows)) - (np.cumsum(counts) - counts)[rows]) * chunk
    return np.stack([rows, starts, np.minimum(sizes[rows] - starts, chunk)], axis=1).astype(np.int64)
