"""Calls the C kernel in cpu.c, which the install builds if it finds a compiler."""

import ctypes
from array import array
from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from itertools import chain

import numpy as np
import torch

from raywake.optim.kernels.table import (
    Algorithm,
    Gradients,
    Group,
    Move,
    Scalar,
    TensorEntry,
    address_table,
    cut_chunks,
)

CHUNK = 16_384  # part of the result: it fixes the order in which the norm is summed
STEP_FLOATS = 12  # the size of `Step` in cpu.c
MIN_THREADED = 65_536  # elements below which waking a thread costs more than it saves


class _Plan(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("table", "grads", "chunks", "sums", "steps")),
        *((name, ctypes.c_int64) for name in ("rows", "averages", "chunk_count", "algorithm")),
    )


@cache
def library() -> ctypes.CDLL | None:
    """The built kernel, or None. Its OpenMP calls bind to the thread pool that torch has loaded."""
    spec = find_spec("raywake.optim.kernels._native")
    if spec is None:
        return None
    try:
        native = ctypes.CDLL(spec.origin)
    except OSError:
        return None
    pointer, double, threads = ctypes.c_void_p, ctypes.c_double, ctypes.c_int
    native.raywake_sum_squares.argtypes = pointer, double, threads
    native.raywake_sum_squares.restype = double
    native.raywake_update.argtypes = pointer, pointer, double, pointer, threads
    native.raywake_update.restype = None
    return native


class CpuKernel:
    name = "the fused C kernel"

    def __init__(self, entries: Sequence[TensorEntry], averages: int, algorithm: Algorithm) -> None:
        native = library()
        assert native is not None
        self._native = native
        table = address_table(entries, averages)
        chunks = cut_chunks(table, CHUNK)
        self._grads = bytearray(8 * len(entries))
        sums = np.empty(len(chunks))
        steps = np.empty((len(entries), STEP_FLOATS), np.float32)
        arrays = table, np.frombuffer(self._grads, np.int64), chunks, sums, steps
        self._alive = entries, arrays  # what the addresses point at
        plan = _Plan(*(item.ctypes.data for item in arrays), len(entries), averages, len(chunks), algorithm)
        self._plan = ctypes.pointer(plan)
        self._small = int(chunks[:, 2].sum()) < MIN_THREADED

    def take(self, grads: Gradients) -> None:
        self._grads[:] = grads.addresses.ljust(len(self._grads), b"\0")

    def sum_squares(self, factor: Scalar) -> float:
        return self._native.raywake_sum_squares(self._plan, float(factor), self._threads())

    def update(
        self, groups: Sequence[Group], factor: Scalar, moves: Sequence[Move], should_step: Scalar
    ) -> None:
        if should_step:
            settings = array("d", chain.from_iterable(groups))
            lerps = array("d", map(float, chain.from_iterable(moves)))
            self._native.raywake_update(
                self._plan, settings.buffer_info()[0], float(factor), lerps.buffer_info()[0], self._threads()
            )

    def _threads(self) -> int:
        # All of torch's threads or one: a team of another size would make OpenMP rebuild its pool.
        return 1 if self._small else torch.get_num_threads()
