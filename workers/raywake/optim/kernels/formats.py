"""How weights, moments and averages are held in fewer bytes, in plain torch. The kernels do the same.

**Remainders.** A 16-bit weight has an integer beside it for what its rounding has dropped. Under a bf16 value
that is the next 16 or 8 bits of the fp32 number, with a sign. Under an fp16 value it counts parts of the
value's last place. A compact average is a bf16 value with an 8-bit remainder.

**Packed moments** are floats of 8 bits, 3 of them for the mantissa, in groups of 32 that share the largest
one's exponent. Their values lie on one grid whatever the group, so a new exponent rounds nothing again, and
bf16 holds each of them exactly.

**Rounding** to 24 bits or fewer is stochastic, or a small update would be dropped each time. The noise is a
function of the element's place and of the step. It advances by an irrational share of its range, so that the
errors of successive steps cancel sooner than independent ones would.
"""

from dataclasses import dataclass
from enum import IntEnum
from typing import Literal

import torch
from torch import Tensor

StateName = Literal["fp32", "bf16", "int8"]
GROUP = 32
HALF_TYPES = torch.bfloat16, torch.float16
_INFINITY, _NAN = 0x7F800000, 0x7FC00000


class StateFormat(IntEnum):
    FP32 = 0
    BF16 = 1
    INT8 = 2


# Each kind of tensor has its own noise: 2^32 times an irrational number for the place, and one for the step.
WEIGHT_NOISE, AVERAGE_NOISE = (0x510E527F, 0x9E3779B9), (0x9B05688D, 0x9E3779B9)
FIRST_NOISE, SECOND_NOISE = (0x1F83D9AB, 0xBB67AE85), (0x5BE0CD19, 0x6A09E667)
Noise = tuple[tuple[int, int], int] | None  # one of those and a step; None rounds to nearest


def in_memory_order(tensor: Tensor) -> Tensor:
    """A flat view of a tensor whose elements fill one block of memory."""
    return tensor.as_strided([tensor.numel()], [1])


def _noise(like: Tensor, noise: Noise, bits: int) -> Tensor | int:
    if noise is None:
        return 1 << (bits - 1)
    (per_place, per_step), step = noise
    result = torch.empty_like(like, dtype=torch.int64)
    places = torch.arange(like.numel(), device=like.device)
    in_memory_order(result).copy_((places * per_place + step * per_step % 2**32) % 2**32 >> (32 - bits))
    return result


def _rounded_magnitudes(values: Tensor, noise: Noise, dropped: int) -> Tensor:
    """The bits of fp32 values without their sign, and without the last `dropped`."""
    magnitudes = (values.view(torch.int32).long() & 0x7FFFFFFF).clamp(max=_NAN)
    return (magnitudes + _noise(values, noise, dropped)) >> dropped


def _fp16_unit(weight: Tensor, remainder: Tensor) -> Tensor:
    """What 1 in the remainder stands for."""
    exponents = (weight.float().view(torch.int32) >> 23 & 0xFF).clamp(113, 142)
    return ((exponents - (9 + 8 * remainder.itemsize)) << 23).view(torch.float32)


def joined(weight: Tensor, remainder: Tensor) -> Tensor:
    """The unrounded value, in fp32."""
    if weight.dtype == torch.float16:
        return weight.float() + remainder * _fp16_unit(weight, remainder)
    bits = weight.float().view(torch.int32)
    is_usual = (weight != 0) & weight.isfinite()  # the weight may have been set from outside
    return (bits + (remainder.int() << (16 - 8 * remainder.itemsize)) * is_usual).view(torch.float32)


def split_into(weight: Tensor, remainder: Tensor, values: Tensor, noise: Noise = None) -> None:
    """Store fp32 values. An 8-bit remainder needs noise, unless they have come from `joined`."""
    values, is_narrow = (
        torch.empty_like(remainder, dtype=torch.float32).copy_(values),
        remainder.itemsize == 1,
    )
    if weight.dtype == torch.float16:
        weight.copy_(values)
        parts = ((values - weight.float()) / _fp16_unit(weight, remainder)).nan_to_num(0, 0, 0)
        remainder.copy_((parts + _noise(values, noise if is_narrow else None, 8) / 256).floor())
        return
    width = 8 * remainder.itemsize
    if is_narrow:
        kept = _rounded_magnitudes(values, noise, 8)
    else:
        kept = (values.view(torch.int32).long() & 0x7FFFFFFF).clamp(max=_NAN)
    high = (kept + (1 << (width - 1))) >> width
    remainder.copy_(kept - (high << width))
    weight.copy_(_with_signs(high, values))


def rounded_to_bf16(values: Tensor, noise: Noise) -> Tensor:
    return _with_signs(_rounded_magnitudes(values, noise, 16), values)


def _with_signs(magnitudes: Tensor, values: Tensor) -> Tensor:
    return (magnitudes - 0x8000 * values.signbit()).to(torch.int16).view(torch.bfloat16)


@dataclass(eq=False)
class Packed:
    """A moment in one byte for each element, in its weight's order in memory, and then one for each group.

    A signed one spans 16 binades, below which it is 0. An unsigned one spans 32, and only 0 itself is 0:
    the second moment is a divisor.
    """

    data: Tensor
    shape: torch.Size
    strides: tuple[int, ...]
    is_signed: bool

    @classmethod
    def zeros_like(cls, weight: Tensor, is_signed: bool) -> "Packed":
        groups = -(-weight.numel() // GROUP)
        data = torch.zeros(groups * (GROUP + 1), dtype=torch.uint8, device=weight.device)
        return cls(data, weight.shape, _strides_like(weight), is_signed)

    def fits(self, weight: Tensor) -> bool:
        return (self.data.device, self.shape, self.strides) == (
            weight.device,
            weight.shape,
            _strides_like(weight),
        )

    def read(self) -> Tensor:
        """In fp32."""
        codes, exponents = (part.int() for part in self._parts())
        signs, codes = (codes >> 7, codes & 0x7F) if self.is_signed else (0, codes)
        bits = (codes + self._base(exponents)) * (codes != 0) << 20 | signs << 31
        return bits.view(torch.float32).as_strided(self.shape, self.strides)

    def write(self, values: Tensor, noise: Noise = None) -> None:
        codes, exponents = self._parts()
        padded = torch.zeros(codes.shape, dtype=torch.float32, device=codes.device)
        padded.as_strided(self.shape, self.strides).copy_(values)
        magnitudes = _rounded_magnitudes(padded, noise, 20)
        largest = magnitudes.amax(1, keepdim=True) >> 3
        steps = magnitudes - self._base(largest)
        if self.is_signed:
            codes.copy_((steps + 0x80 * padded.signbit()) * ((steps > 0) & (magnitudes != 0)))
        else:
            codes.copy_(steps.clamp(min=1) * (magnitudes != 0))
        exponents.copy_(largest)

    def _parts(self) -> tuple[Tensor, Tensor]:
        groups = len(self.data) // (GROUP + 1)
        return self.data[: groups * GROUP].view(groups, GROUP), self.data[groups * GROUP :].view(groups, 1)

    def _base(self, exponents: Tensor) -> Tensor:
        return 8 * (exponents + 1) - (128 if self.is_signed else 256)


def _strides_like(weight: Tensor) -> tuple[int, ...]:
    return torch.empty_like(weight, device="meta").stride()
