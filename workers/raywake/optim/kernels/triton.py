"""The update on a GPU, in Triton. It reads the same table as cpu.c, and does the same arithmetic.

Numbers that depend on the gradients (the clip factor, whether to skip, an average's lerp weight) reach
the kernels in device memory, so the host never waits. `rows` is the table: one row for each tensor entry.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import chain
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from raywake.optim.kernels import table
from raywake.optim.kernels.table import Algorithm, Gradients, Group, Scalar, TensorEntry

# Four elements a thread are one 16-byte access, and keep the registers few enough for many warps.
BLOCK = 512  # elements that a program loads at once
WARPS = 4
BLOCKS_IN_CHUNK = 8  # blocks that one program works through

WEIGHT, FIRST, SECOND, STEP, SIZE, DTYPE, GROUP, COPIED, AVERAGES = map(tl.constexpr, range(9))
FP32, BF16, FP16, BYTES = map(tl.constexpr, range(4))
LR, BETA1, BETA2, EPS, L2, DECOUPLED, NESTEROV, SETTINGS = map(tl.constexpr, range(8))
SHOULD_STEP, FACTOR, LERP_WEIGHTS = map(tl.constexpr, range(3))  # `numbers`: these, then the groups' settings
ADAM = tl.constexpr(int(Algorithm.ADAM))


@triton.jit
def _pointers(address, at, kind: tl.constexpr, BLOCK: tl.constexpr, WHOLE: tl.constexpr):
    """Loads and stores are vectorised only with these hints and no mask: for a whole, aligned block."""
    start = address.to(tl.pointer_type(kind)) + at
    if WHOLE:
        start = tl.multiple_of(start, 16)
    return start + tl.arange(0, BLOCK)


@triton.jit
def _load(address, at, left, KIND: tl.constexpr, BLOCK: tl.constexpr, WHOLE: tl.constexpr):
    kind: tl.constexpr = tl.float32 if KIND == FP32 else (tl.float16 if KIND == FP16 else tl.uint16)
    pointers = _pointers(address, at, kind, BLOCK, WHOLE)
    values = tl.load(pointers) if WHOLE else tl.load(pointers, tl.arange(0, BLOCK) < left, other=0)
    if KIND == BF16:
        values = (values.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    return values.to(tl.float32)


@triton.jit
def _store(address, at, left, values, KIND: tl.constexpr, BLOCK: tl.constexpr, WHOLE: tl.constexpr):
    """Store the values, and return them as they were rounded for that."""
    if KIND == BF16:  # by hand, since Triton's interpreter does not round as a GPU does
        bits = values.to(tl.uint32, bitcast=True)
        bits = tl.where(values != values, 0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)
        stored, values = bits.to(tl.uint16), (bits << 16).to(tl.float32, bitcast=True)
    elif KIND == FP16:
        stored = values.to(tl.float16)
        values = stored.to(tl.float32)
    else:
        stored = values
    pointers = _pointers(address, at, stored.dtype, BLOCK, WHOLE)
    if WHOLE:
        tl.store(pointers, stored)
    else:
        tl.store(pointers, stored, tl.arange(0, BLOCK) < left)
    return values


@triton.jit
def _squares(grad, at, left, factor, KIND: tl.constexpr, BLOCK: tl.constexpr):
    if (left >= BLOCK) & (grad % 16 == 0):
        values = _load(grad, at, left, KIND, BLOCK, True)
    else:
        values = _load(grad, at, left, KIND, BLOCK, False)
    return (values * factor) * (values * factor)


@triton.jit
def sum_squares_kernel(rows, grads, chunks, numbers, sums, COUNT: tl.constexpr, BLOCK: tl.constexpr):
    """One sum for each chunk. `COUNT` is the number of averages."""
    chunk = chunks + 3 * tl.program_id(0)
    index, at = tl.load(chunk), tl.load(chunk + 1)
    end, grad = at + tl.load(chunk + 2), tl.load(grads + index)
    kind = tl.load(rows + index * (AVERAGES + COUNT) + DTYPE)
    factor = tl.load(numbers + FACTOR).to(tl.float32)
    total = tl.zeros([BLOCK], tl.float32)
    while (at < end) & (grad != 0):
        if kind == FP32:
            total += _squares(grad, at, end - at, factor, FP32, BLOCK)
        elif kind == BF16:
            total += _squares(grad, at, end - at, factor, BF16, BLOCK)
        else:
            total += _squares(grad, at, end - at, factor, FP16, BLOCK)
        at += BLOCK
    tl.store(sums + tl.program_id(0), tl.sum(total, 0).to(tl.float64))


@triton.jit
def begin_step_kernel(rows, grads, numbers, steps, COUNT: tl.constexpr, ALGORITHM: tl.constexpr):
    """Count this step for one tensor, and work out its coefficients in double precision."""
    index = tl.program_id(0)
    if (tl.load(grads + index) != 0) & (tl.load(numbers + SHOULD_STEP) != 0):
        row = rows + index * (AVERAGES + COUNT)
        group = numbers + (LERP_WEIGHTS + COUNT) + tl.load(row + GROUP) * SETTINGS
        lr, beta1, beta2 = tl.load(group + LR), tl.load(group + BETA1), tl.load(group + BETA2)
        step = steps + index * 10
        rate = lr
        if ALGORITHM == ADAM:
            counter = tl.load(row + STEP).to(tl.pointer_type(tl.float32))
            count = tl.load(counter) + 1
            tl.debug_barrier()  # every thread has read the counter before one writes it
            tl.store(counter, count)
            rate = lr / (1 - tl.exp(tl.log(beta1) * count.to(tl.float64)))
            tl.store(step + 9, 1 / tl.sqrt(1 - tl.exp(tl.log(beta2) * count.to(tl.float64))))
        tl.store(step + 0, rate)
        tl.store(step + 1, tl.load(group + L2))
        tl.store(step + 2, beta1)
        tl.store(step + 3, tl.load(group + NESTEROV))
        tl.store(step + 4, 1 - beta1)
        tl.store(step + 5, beta2)
        tl.store(step + 6, 1 - beta2)
        tl.store(step + 7, tl.load(group + EPS))
        tl.store(step + 8, 1 - lr * tl.load(group + DECOUPLED))


@triton.jit
def _update_block(
    row,
    grad,
    step,
    numbers,
    at,
    left,
    KIND: tl.constexpr,
    WHOLE: tl.constexpr,
    COUNT: tl.constexpr,
    ALGORITHM: tl.constexpr,
    BLOCK: tl.constexpr,
):
    w = _load(tl.load(row + WEIGHT), at, left, KIND, BLOCK, WHOLE)
    if grad != 0:
        first, second = tl.load(row + FIRST), tl.load(row + SECOND)
        rate, l2 = tl.load(step + 0), tl.load(step + 1)
        g = _load(grad, at, left, KIND, BLOCK, WHOLE) * tl.load(numbers + FACTOR).to(tl.float32) + l2 * w
        if ALGORITHM == ADAM:
            gain1, beta2, gain2 = tl.load(step + 4), tl.load(step + 5), tl.load(step + 6)
            eps, shrink, correction = tl.load(step + 7), tl.load(step + 8), tl.load(step + 9)
            m, v = _load(first, at, left, FP32, BLOCK, WHOLE), _load(second, at, left, FP32, BLOCK, WHOLE)
            m = _store(first, at, left, m + gain1 * (g - m), FP32, BLOCK, WHOLE)
            v = _store(second, at, left, v * beta2 + gain2 * g * g, FP32, BLOCK, WHOLE)
            # `tl.sqrt` and `/` would compile to approximate instructions.
            w = w * shrink - tl.div_rn(rate * m, tl.sqrt_rn(v) * correction + eps)
        else:
            beta1, nesterov = tl.load(step + 2), tl.load(step + 3)
            if (first != 0) & (beta1 != 0):
                m = _load(first, at, left, FP32, BLOCK, WHOLE) * beta1 + g
                _store(first, at, left, m, FP32, BLOCK, WHOLE)
                g = tl.where(nesterov != 0, g + beta1 * m, m)
            w = w - rate * g
        w = _store(tl.load(row + WEIGHT), at, left, w, KIND, BLOCK, WHOLE)
    for k in tl.static_range(COUNT):
        address, lerp_weight = tl.load(row + AVERAGES + k), tl.load(numbers + LERP_WEIGHTS + k).to(tl.float32)
        if (address != 0) & (lerp_weight != 0):
            average = w
            if (lerp_weight != 1) & ((tl.load(row + COPIED) >> k) & 1 == 0):
                old = _load(address, at, left, FP32, BLOCK, WHOLE)
                gap = w - old
                moved = tl.where(lerp_weight < 0.5, old + lerp_weight * gap, w + (lerp_weight - 1) * gap)
                average = tl.where(tl.abs(gap) < float("inf"), moved, w)
            _store(address, at, left, average, FP32, BLOCK, WHOLE)


@triton.jit
def _copy_bytes(row, numbers, at, left, COUNT: tl.constexpr, BLOCK: tl.constexpr):
    inside = tl.arange(0, BLOCK) < left
    values = tl.load(_pointers(tl.load(row + WEIGHT), at, tl.uint8, BLOCK, False), inside)
    for k in tl.static_range(COUNT):
        address = tl.load(row + AVERAGES + k)
        if (address != 0) & (tl.load(numbers + LERP_WEIGHTS + k) != 0):
            tl.store(_pointers(address, at, tl.uint8, BLOCK, False), values, inside)


@triton.jit
def update_kernel(
    rows, grads, chunks, numbers, steps, COUNT: tl.constexpr, ALGORITHM: tl.constexpr, BLOCK: tl.constexpr
):
    chunk = chunks + 3 * tl.program_id(0)
    index, at = tl.load(chunk), tl.load(chunk + 1)
    end, grad = at + tl.load(chunk + 2), tl.load(grads + index)
    row, step = rows + index * (AVERAGES + COUNT), steps + index * 10
    kind, should_step = tl.load(row + DTYPE), tl.load(numbers + SHOULD_STEP) != 0
    addresses = grad | tl.load(row + WEIGHT) | tl.load(row + FIRST) | tl.load(row + SECOND)
    for k in tl.static_range(COUNT):
        addresses |= tl.load(row + AVERAGES + k)
    # Masked blocks are narrower. At one width, Triton would give their loads the layout of the vectorised
    # ones, and send each store through shared memory to undo that.
    NARROW: tl.constexpr = BLOCK // 4
    for KIND in tl.static_range(BYTES):
        if should_step & (kind == KIND):
            while (at + BLOCK <= end) & (addresses % 16 == 0):
                _update_block(row, grad, step, numbers, at, BLOCK, KIND, True, COUNT, ALGORITHM, BLOCK)
                at += BLOCK
            while at < end:
                _update_block(row, grad, step, numbers, at, end - at, KIND, False, COUNT, ALGORITHM, NARROW)
                at += NARROW
    while should_step & (kind == BYTES) & (at < end):
        _copy_bytes(row, numbers, at, end - at, COUNT, NARROW)
        at += NARROW


class TritonKernel:
    name = "the fused Triton kernel"

    def __init__(self, entries: Sequence[TensorEntry], averages: int, algorithm: Algorithm) -> None:
        self._alive = entries  # what the addresses point at
        self._device = entries[0].weight.device
        self._count = averages
        self._algorithm = int(algorithm)
        addresses = table.address_table(entries, averages)
        self._table = self._upload(torch.from_numpy(addresses))
        self._chunks = self._upload(torch.from_numpy(table.cut_chunks(addresses, BLOCK * BLOCKS_IN_CHUNK)))
        self._sums = torch.empty(len(self._chunks), dtype=torch.float64, device=self._device)
        self._steps = torch.empty(len(entries), 10, dtype=torch.float32, device=self._device)
        self._grad_addresses: bytes | None = None
        self.take(Gradients.of([]))

    def take(self, grads: Gradients) -> None:
        if grads.addresses != self._grad_addresses:
            self._grad_addresses = grads.addresses
            padded = bytearray(grads.addresses.ljust(8 * len(self._table), b"\0"))
            self._grads = self._upload(torch.frombuffer(padded, dtype=torch.int64))

    def sum_squares(self, factor: Scalar) -> Tensor:
        arguments = self._table, self._grads, self._chunks, self._numbers(1.0, factor), self._sums
        with self._current():
            sum_squares_kernel[(len(self._chunks),)](*arguments, self._count, BLOCK, num_warps=WARPS)
        return self._sums.sum()

    def update(
        self, groups: Sequence[Group], factor: Scalar, lerp_weights: Sequence[Scalar], should_step: Scalar
    ) -> None:
        numbers = self._numbers(should_step, factor, *lerp_weights, *chain.from_iterable(groups))
        rest = numbers, self._steps, self._count, self._algorithm
        with self._current():
            if groups:
                begin_step_kernel[(len(self._table),)](self._table, self._grads, *rest, num_warps=1)
            tables = self._table, self._grads, self._chunks
            update_kernel[(len(self._chunks),)](*tables, *rest, BLOCK, num_warps=WARPS)

    def _numbers(self, *values: Scalar) -> Tensor:
        known = [0.0 if isinstance(value, Tensor) else value for value in values]
        numbers = self._upload(torch.tensor(known, dtype=torch.float64, device="cpu"))
        for index, value in enumerate(values):
            if isinstance(value, Tensor):
                numbers[index].copy_(value)
        return numbers

    def _upload(self, tensor: Tensor) -> Tensor:
        """Copy to the device through pinned memory, since a copy from ordinary memory waits for the GPU."""
        if self._device.type != "cuda":
            return tensor
        return tensor.pin_memory().to(self._device, non_blocking=True)

    def _current(self) -> AbstractContextManager[Any]:
        return torch.cuda.device(self._device) if self._device.type == "cuda" else nullcontext()
