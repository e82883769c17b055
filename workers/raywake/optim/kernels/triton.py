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

from raywake.optim.kernels import formats, table
from raywake.optim.kernels.table import Algorithm, Gradients, Group, Move, Scalar, TensorEntry
from raywake.optim.kernels.triton_formats import (
    BF16,
    BYTES,
    FP16,
    FP32,
    STATE_INT8,
    load,
    load_joined,
    load_moment,
    noise_of,
    pointers_to,
    store,
    store_moment,
    store_split,
)

# Four elements a thread are one 16-byte access, and keep the registers few enough for many warps.
BLOCK = 512  # elements that a program loads at once
WARPS = 4
BLOCKS_IN_CHUNK = 8  # blocks that one program works through

WEIGHT, FIRST, SECOND, STEP, REMAINDER, SIZE, DTYPE, GROUP, COPIED, FORMAT, AVERAGES = map(
    tl.constexpr, range(11)
)
LR, BETA1, BETA2, EPS, L2, DECOUPLED, NESTEROV, SETTINGS = map(tl.constexpr, range(8))
SHOULD_STEP, FACTOR, MOVES = map(tl.constexpr, range(3))  # `numbers`: these, then the groups' settings
ADAM = tl.constexpr(int(Algorithm.ADAM))
STEP_NUMBERS = tl.constexpr(11)  # what `begin_step_kernel` works out for each tensor
WEIGHT_PLACE, WEIGHT_STEP = map(tl.constexpr, formats.WEIGHT_NOISE)
AVERAGE_PLACE, AVERAGE_STEP = map(tl.constexpr, formats.AVERAGE_NOISE)
FIRST_PLACE, FIRST_STEP = map(tl.constexpr, formats.FIRST_NOISE)
SECOND_PLACE, SECOND_STEP = map(tl.constexpr, formats.SECOND_NOISE)


@triton.jit
def _squares(grad, at, left, factor, KIND: tl.constexpr, BLOCK: tl.constexpr):
    if (left >= BLOCK) & (grad % 16 == 0):
        values = load(grad, at, left, KIND, BLOCK, True)
    else:
        values = load(grad, at, left, KIND, BLOCK, False)
    return (values * factor) * (values * factor)


@triton.jit
def sum_squares_kernel(rows, grads, chunks, numbers, sums, COUNT: tl.constexpr, BLOCK: tl.constexpr):
    """One sum for each chunk. `COUNT` is the number of averages."""
    chunk = chunks + 3 * tl.program_id(0)
    index, at = tl.load(chunk), tl.load(chunk + 1)
    end, grad = at + tl.load(chunk + 2), tl.load(grads + index)
    kind = tl.load(rows + index * (AVERAGES + 2 * COUNT) + DTYPE)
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
        row = rows + index * (AVERAGES + 2 * COUNT)
        group = numbers + (MOVES + 2 * COUNT) + tl.load(row + GROUP) * SETTINGS
        lr, beta1, beta2 = tl.load(group + LR), tl.load(group + BETA1), tl.load(group + BETA2)
        step = steps + index * STEP_NUMBERS
        rate = lr
        counter, counts = tl.load(row + STEP).to(tl.pointer_type(tl.float32)), tl.load(row + STEP) != 0
        count = tl.load(counter, counts, other=-1.0) + 1
        tl.debug_barrier()  # every thread has read the counter before one writes it
        tl.store(counter, count, counts)
        tl.store(step + 10, count)
        if ALGORITHM == ADAM:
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
def _load_weights(
    row, at, left, KIND: tl.constexpr, BLOCK: tl.constexpr, WHOLE: tl.constexpr, PLAIN: tl.constexpr
):
    address, remainder = tl.load(row + WEIGHT), tl.load(row + REMAINDER)
    if PLAIN or KIND == FP32 or remainder == 0:
        w = load(address, at, left, KIND, BLOCK, WHOLE)
    elif tl.load(row + FORMAT) == STATE_INT8:
        w = load_joined(address, remainder, at, left, KIND, 8, BLOCK, WHOLE)
    else:
        w = load_joined(address, remainder, at, left, KIND, 16, BLOCK, WHOLE)
    return w


@triton.jit
def _store_weights(
    row, count, at, left, w, KIND: tl.constexpr, BLOCK: tl.constexpr, WHOLE: tl.constexpr, PLAIN: tl.constexpr
):
    """Returns what the averages are to take."""
    address, remainder = tl.load(row + WEIGHT), tl.load(row + REMAINDER)
    if PLAIN or KIND == FP32 or remainder == 0:
        w = store(address, at, left, w, KIND, BLOCK, WHOLE)
    else:
        noise = noise_of(WEIGHT_PLACE, WEIGHT_STEP, at, count, BLOCK)
        if tl.load(row + FORMAT) == STATE_INT8:
            store_split(address, remainder, at, left, w, noise, KIND, 8, BLOCK, WHOLE)
        else:
            store_split(address, remainder, at, left, w, noise, KIND, 16, BLOCK, WHOLE)
    return w


@triton.jit
def _load_moment(
    row, at, left, IS_FIRST: tl.constexpr, BLOCK: tl.constexpr, WHOLE: tl.constexpr, PLAIN: tl.constexpr
):
    address = tl.load(row + (FIRST if IS_FIRST else SECOND))
    if PLAIN:
        values = load(address, at, left, FP32, BLOCK, WHOLE)
    else:
        values = load_moment(
            address, tl.load(row + FORMAT), tl.load(row + SIZE), at, left, IS_FIRST, BLOCK, WHOLE
        )
    return values


@triton.jit
def _store_moment(
    row,
    count,
    at,
    left,
    values,
    IS_FIRST: tl.constexpr,
    BLOCK: tl.constexpr,
    WHOLE: tl.constexpr,
    PLAIN: tl.constexpr,
):
    address = tl.load(row + (FIRST if IS_FIRST else SECOND))
    if PLAIN:
        store(address, at, left, values, FP32, BLOCK, WHOLE)
    else:
        if IS_FIRST:
            noise = noise_of(FIRST_PLACE, FIRST_STEP, at, count, BLOCK)
        else:
            noise = noise_of(SECOND_PLACE, SECOND_STEP, at, count, BLOCK)
        state, size = tl.load(row + FORMAT), tl.load(row + SIZE)
        store_moment(address, state, size, at, left, values, noise, IS_FIRST, BLOCK, WHOLE)


@triton.jit
def _blend(old, w, lerp_weight):
    gap = w - old
    moved = tl.where(lerp_weight < 0.5, old + lerp_weight * gap, w + (lerp_weight - 1) * gap)
    return tl.where(tl.abs(gap) < float("inf"), moved, w)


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
    PLAIN: tl.constexpr,
):
    w = _load_weights(row, at, left, KIND, BLOCK, WHOLE, PLAIN)
    if grad != 0:
        rate, l2, count = tl.load(step + 0), tl.load(step + 1), tl.load(step + 10)
        g = load(grad, at, left, KIND, BLOCK, WHOLE) * tl.load(numbers + FACTOR).to(tl.float32) + l2 * w
        if ALGORITHM == ADAM:
            gain1, beta2, gain2 = tl.load(step + 4), tl.load(step + 5), tl.load(step + 6)
            eps, shrink, correction = tl.load(step + 7), tl.load(step + 8), tl.load(step + 9)
            m = _load_moment(row, at, left, True, BLOCK, WHOLE, PLAIN)
            v = _load_moment(row, at, left, False, BLOCK, WHOLE, PLAIN)
            m, v = m + gain1 * (g - m), v * beta2 + gain2 * g * g
            _store_moment(row, count, at, left, m, True, BLOCK, WHOLE, PLAIN)
            _store_moment(row, count, at, left, v, False, BLOCK, WHOLE, PLAIN)
            # `tl.sqrt` and `/` would compile to approximate instructions.
            w = w * shrink - tl.div_rn(rate * m, tl.sqrt_rn(v) * correction + eps)
        else:
            beta1, nesterov = tl.load(step + 2), tl.load(step + 3)
            if (tl.load(row + FIRST) != 0) & (beta1 != 0):
                m = _load_moment(row, at, left, True, BLOCK, WHOLE, PLAIN) * beta1 + g
                _store_moment(row, count, at, left, m, True, BLOCK, WHOLE, PLAIN)
                g = tl.where(nesterov != 0, g + beta1 * m, m)
            w = w - rate * g
        w = _store_weights(row, count, at, left, w, KIND, BLOCK, WHOLE, PLAIN)
    for k in tl.static_range(COUNT):
        address, lerp_weight = (
            tl.load(row + AVERAGES + 2 * k),
            tl.load(numbers + MOVES + 2 * k).to(tl.float32),
        )
        is_due = (address != 0) & (lerp_weight != 0)
        blends = (lerp_weight != 1) & ((tl.load(row + COPIED) >> k) & 1 == 0)
        if not PLAIN:
            remainder = tl.load(row + AVERAGES + 2 * k + 1)
            if is_due & (remainder != 0):
                old = load_joined(address, remainder, at, left, BF16, 8, BLOCK, WHOLE)
                noise = noise_of(AVERAGE_PLACE, AVERAGE_STEP, at, tl.load(numbers + MOVES + 2 * k + 1), BLOCK)
                compact = tl.where(blends, _blend(old, w, lerp_weight), w)
                store_split(address, remainder, at, left, compact, noise, BF16, 8, BLOCK, WHOLE)
            is_due &= remainder == 0
        if is_due:
            average = w
            if blends:
                average = _blend(load(address, at, left, FP32, BLOCK, WHOLE), w, lerp_weight)
            store(address, at, left, average, FP32, BLOCK, WHOLE)


@triton.jit
def _copy_bytes(row, numbers, at, left, COUNT: tl.constexpr, BLOCK: tl.constexpr):
    inside = tl.arange(0, BLOCK) < left
    values = tl.load(pointers_to(tl.load(row + WEIGHT), at, tl.uint8, BLOCK, False), inside)
    for k in tl.static_range(COUNT):
        address = tl.load(row + AVERAGES + 2 * k)
        if (address != 0) & (tl.load(numbers + MOVES + 2 * k) != 0):
            tl.store(pointers_to(address, at, tl.uint8, BLOCK, False), values, inside)


@triton.jit
def update_kernel(
    rows,
    grads,
    chunks,
    numbers,
    steps,
    COUNT: tl.constexpr,
    ALGORITHM: tl.constexpr,
    BLOCK: tl.constexpr,
    PLAIN: tl.constexpr,
):
    """With `PLAIN`, no tensor has a remainder or compact state, and the code for them is left out."""
    chunk = chunks + 3 * tl.program_id(0)
    index, at = tl.load(chunk), tl.load(chunk + 1)
    end, grad = at + tl.load(chunk + 2), tl.load(grads + index)
    row, step = rows + index * (AVERAGES + 2 * COUNT), steps + index * STEP_NUMBERS
    kind, should_step = tl.load(row + DTYPE), tl.load(numbers + SHOULD_STEP) != 0
    addresses = grad | tl.load(row + WEIGHT) | tl.load(row + FIRST) | tl.load(row + SECOND)
    addresses |= tl.load(row + REMAINDER)
    for k in tl.static_range(2 * COUNT):
        addresses |= tl.load(row + AVERAGES + k)
    # Masked blocks are narrower. At one width, Triton would give their loads the layout of the vectorised
    # ones, and send each store through shared memory to undo that.
    NARROW: tl.constexpr = BLOCK // 4
    for KIND in tl.static_range(BYTES):
        if should_step & (kind == KIND):
            while (at + BLOCK <= end) & (addresses % 16 == 0):
                _update_block(row, grad, step, numbers, at, BLOCK, KIND, True, COUNT, ALGORITHM, BLOCK, PLAIN)
                at += BLOCK
            while at < end:
                _update_block(
                    row, grad, step, numbers, at, end - at, KIND, False, COUNT, ALGORITHM, NARROW, PLAIN
                )
                at += NARROW
    while should_step & (kind == BYTES) & (at < end):
        _copy_bytes(row, numbers, at, end - at, COUNT, NARROW)
        at += NARROW


class TritonKernel:
    name = "the fused Triton kernel"

    def __init__(self, entries: Sequence[TensorEntry], averages: int, algorithm: Algorithm) -> None:
        self._alive = entries  # what the addresses point at
        self._device = entries[0].weight.device
        self._count, self._is_plain = averages, all(entry.is_plain for entry in entries)
        self._algorithm = int(algorithm)
        addresses = table.address_table(entries, averages)
        self._table = self._upload(torch.from_numpy(addresses))
        self._chunks = self._upload(torch.from_numpy(table.cut_chunks(addresses, BLOCK * BLOCKS_IN_CHUNK)))
        self._sums = torch.empty(len(self._chunks), dtype=torch.float64, device=self._device)
        self._steps = torch.empty(len(entries), STEP_NUMBERS.value, dtype=torch.float32, device=self._device)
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
        self, groups: Sequence[Group], factor: Scalar, moves: Sequence[Move], should_step: Scalar
    ) -> None:
        numbers = self._numbers(
            should_step, factor, *chain.from_iterable(moves), *chain.from_iterable(groups)
        )
        rest = numbers, self._steps, self._count, self._algorithm
        with self._current():
            if groups:
                begin_step_kernel[(len(self._table),)](self._table, self._grads, *rest, num_warps=1)
            tables = self._table, self._grads, self._chunks
            update_kernel[(len(self._chunks),)](*tables, *rest, BLOCK, self._is_plain, num_warps=WARPS)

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
