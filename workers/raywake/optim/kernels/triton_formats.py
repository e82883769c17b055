"""Loads and stores a block of a tensor as fp32, in Triton. formats.py describes the formats.

A block has the elements from `at` on, of which `left` exist. With `WHOLE` all do, and it is aligned.
"""

import triton
import triton.language as tl

from raywake.optim.kernels import formats

FP32, BF16, FP16, BYTES = map(tl.constexpr, range(4))
STATE_BF16, STATE_INT8 = (tl.constexpr(int(formats.StateFormat[name])) for name in ("BF16", "INT8"))
GROUP_SIZE = tl.constexpr(formats.GROUP)


@triton.jit
def pointers_to(address, at, kind: tl.constexpr, BLOCK: tl.constexpr, WHOLE: tl.constexpr):
    """Loads and stores are vectorised only with these hints and no mask: for a whole, aligned block."""
    start = address.to(tl.pointer_type(kind)) + at
    if WHOLE:
        start = tl.multiple_of(start, 16)
    return start + tl.arange(0, BLOCK)


@triton.jit
def load(address, at, left, KIND: tl.constexpr, BLOCK: tl.constexpr, WHOLE: tl.constexpr):
    kind: tl.constexpr = tl.float32 if KIND == FP32 else (tl.float16 if KIND == FP16 else tl.uint16)
    pointers = pointers_to(address, at, kind, BLOCK, WHOLE)
    values = tl.load(pointers) if WHOLE else tl.load(pointers, tl.arange(0, BLOCK) < left, other=0)
    if KIND == BF16:
        values = (values.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    return values.to(tl.float32)


@triton.jit
def store(address, at, left, values, KIND: tl.constexpr, BLOCK: tl.constexpr, WHOLE: tl.constexpr):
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
    pointers = pointers_to(address, at, stored.dtype, BLOCK, WHOLE)
    if WHOLE:
        tl.store(pointers, stored)
    else:
        tl.store(pointers, stored, tl.arange(0, BLOCK) < left)
    return values


@triton.jit
def noise_of(PER_PLACE: tl.constexpr, PER_STEP: tl.constexpr, at, step, BLOCK: tl.constexpr):
    """32 bits for each element, of which the top ones are used."""
    first = at.to(tl.int64) * PER_PLACE + step.to(tl.int64) * PER_STEP
    return first.to(tl.uint32) + tl.arange(0, BLOCK).to(tl.uint32) * tl.full([BLOCK], PER_PLACE, tl.uint32)


@triton.jit
def _load_integers(address, at, left, kind: tl.constexpr, BLOCK: tl.constexpr, WHOLE: tl.constexpr):
    pointers = pointers_to(address, at, kind, BLOCK, WHOLE)
    return (tl.load(pointers) if WHOLE else tl.load(pointers, tl.arange(0, BLOCK) < left, other=0)).to(
        tl.int32
    )


@triton.jit
def _store_integers(address, at, left, values, kind: tl.constexpr, BLOCK: tl.constexpr, WHOLE: tl.constexpr):
    pointers = pointers_to(address, at, kind, BLOCK, WHOLE)
    if WHOLE:
        tl.store(pointers, values.to(kind))
    else:
        tl.store(pointers, values.to(kind), tl.arange(0, BLOCK) < left)


@triton.jit
def _magnitudes(values):
    return tl.minimum(values.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 0x7FC00000)


@triton.jit
def _is_negative(values):
    return (values.to(tl.int32, bitcast=True) < 0).to(tl.int32)


@triton.jit
def _fp16_unit(weights, WIDTH: tl.constexpr):
    """The exponent of what 1 stands for, in a remainder of `WIDTH` bits."""
    return tl.minimum(tl.maximum((weights.to(tl.int32, bitcast=True) >> 23) & 0xFF, 113), 142) - (9 + WIDTH)


@triton.jit
def load_joined(
    address,
    remainder,
    at,
    left,
    KIND: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    WHOLE: tl.constexpr,
):
    weights = load(address, at, left, KIND, BLOCK, WHOLE)
    low = _load_integers(remainder, at, left, tl.int8 if WIDTH == 8 else tl.int16, BLOCK, WHOLE)
    if KIND == FP16:
        result = weights + low.to(tl.float32) * (_fp16_unit(weights, WIDTH) << 23).to(
            tl.float32, bitcast=True
        )
    else:
        is_usual = (_magnitudes(weights) != 0) & (_magnitudes(weights) < 0x7F800000)
        bits = weights.to(tl.int32, bitcast=True) + tl.where(is_usual, low << (16 - WIDTH), 0)
        result = bits.to(tl.float32, bitcast=True)
    return result


@triton.jit
def store_split(
    address,
    remainder,
    at,
    left,
    values,
    noise,
    KIND: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    WHOLE: tl.constexpr,
):
    top_byte = (noise >> 24).to(tl.int32)
    if KIND == FP16:
        rounded = store(address, at, left, values, FP16, BLOCK, WHOLE)
        parts = (values - rounded) * ((254 - _fp16_unit(rounded, WIDTH)) << 23).to(tl.float32, bitcast=True)
        parts = tl.where(tl.abs(parts) < float("inf"), parts, 0.0)
        low = tl.floor(parts + (top_byte.to(tl.float32) * (1 / 256) if WIDTH == 8 else 0.5)).to(tl.int32)
    else:
        kept = _magnitudes(values) + top_byte if WIDTH == 8 else _magnitudes(values)
        high, low = ((kept + 0x8000) >> 16) | (_is_negative(values) << 15), kept >> (16 - WIDTH)
        _store_integers(address, at, left, high, tl.uint16, BLOCK, WHOLE)
    _store_integers(remainder, at, left, low, tl.int8 if WIDTH == 8 else tl.int16, BLOCK, WHOLE)


@triton.jit
def _exponent_pointers(address, size, at, BLOCK: tl.constexpr):
    first = tl.cdiv(size, GROUP_SIZE) * GROUP_SIZE + at // GROUP_SIZE
    return address.to(tl.pointer_type(tl.uint8)) + first + tl.arange(0, BLOCK // GROUP_SIZE)


@triton.jit
def _bases(exponents, SIGNED: tl.constexpr, BLOCK: tl.constexpr):
    bases = 8 * (exponents + 1) - (128 if SIGNED else 256)
    return tl.reshape(tl.broadcast_to(bases[:, None], (BLOCK // GROUP_SIZE, GROUP_SIZE)), (BLOCK,))


@triton.jit
def load_moment(
    address, state, size, at, left, SIGNED: tl.constexpr, BLOCK: tl.constexpr, WHOLE: tl.constexpr
):
    if state == STATE_INT8:
        codes = _load_integers(address, at, left, tl.uint8, BLOCK, WHOLE)
        exists = tl.arange(0, BLOCK // GROUP_SIZE) * GROUP_SIZE < left
        exponents = tl.load(_exponent_pointers(address, size, at, BLOCK), exists, other=0).to(tl.int32)
        steps = codes & 0x7F if SIGNED else codes
        bits = tl.where(steps != 0, (steps + _bases(exponents, SIGNED, BLOCK)) << 20, 0)
        values = (bits | (codes >> 7 << 31) if SIGNED else bits).to(tl.float32, bitcast=True)
    elif state == STATE_BF16:
        values = load(address, at, left, BF16, BLOCK, WHOLE)
    else:
        values = load(address, at, left, FP32, BLOCK, WHOLE)
    return values


@triton.jit
def store_moment(
    address,
    state,
    size,
    at,
    left,
    values,
    noise,
    SIGNED: tl.constexpr,
    BLOCK: tl.constexpr,
    WHOLE: tl.constexpr,
):
    if state == STATE_INT8:
        tops = (_magnitudes(values) + (noise >> 12).to(tl.int32)) >> 20
        tops = tl.where(tl.arange(0, BLOCK) < left, tops, 0)
        exponents = tl.max(tl.reshape(tops, (BLOCK // GROUP_SIZE, GROUP_SIZE)), 1) >> 3
        steps = tops - _bases(exponents, SIGNED, BLOCK)
        codes = (
            tl.where(steps > 0, steps | (_is_negative(values) << 7), 0) if SIGNED else tl.maximum(steps, 1)
        )
        _store_integers(address, at, left, tl.where(tops != 0, codes, 0), tl.uint8, BLOCK, WHOLE)
        exists = tl.arange(0, BLOCK // GROUP_SIZE) * GROUP_SIZE < left
        tl.debug_barrier()  # every thread has read its group's exponent before one writes it
        tl.store(_exponent_pointers(address, size, at, BLOCK), exponents.to(tl.uint8), exists)
    elif state == STATE_BF16:
        high = ((_magnitudes(values) + (noise >> 16).to(tl.int32)) >> 16) | (_is_negative(values) << 15)
        _store_integers(address, at, left, high, tl.uint16, BLOCK, WHOLE)
    else:
        store(address, at, left, values, FP32, BLOCK, WHOLE)
