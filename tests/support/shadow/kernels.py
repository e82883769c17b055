"""Counts and checks the launches of the update's Triton kernels."""

import ctypes
from contextlib import contextmanager

import numpy as np
import torch

from raywake.optim.kernels import cpu, dispatch, table
from shadow.memory import tensors_in


def _plan(rows, grads, chunks, averages, algorithm=0, sums=None):
    """The C kernel reads the same tables as Triton's. Returns its plan, and what that must keep alive."""
    steps = torch.empty(len(rows), cpu.STEP_FLOATS, dtype=torch.float32)
    addresses = map(table.address, (rows, grads, chunks, sums, steps))
    return ctypes.pointer(cpu._Plan(*addresses, len(rows), averages, len(chunks), algorithm)), steps


def _sum_squares(rows, grads, chunks, numbers, sums, averages, block, num_warps):
    plan, _steps = _plan(rows, grads, chunks, averages, sums=sums)
    cpu.library().raywake_sum_squares(plan, float(numbers[1]), 1)


def _begin_step(*arguments, num_warps):
    """The C kernel's update does this too."""


def _update(rows, grads, chunks, numbers, steps, averages, algorithm, block, is_plain, num_warps):
    should_step, factor, moves, groups = numbers[0], numbers[1], numbers[2:], numbers[2 + 2 * averages :]
    if should_step:
        plan, _steps = _plan(rows, grads, chunks, averages, algorithm)
        cpu.library().raywake_update(plan, groups.data_ptr(), float(factor), moves.data_ptr(), 1)


STAND_INS = {"sum_squares_kernel": _sum_squares, "begin_step_kernel": _begin_step, "update_kernel": _update}


class Launcher:
    def __init__(self, shadow, name, kernel):
        self._shadow, self._name, self._kernel = shadow, name, kernel

    def __getitem__(self, grid):
        def launch(*arguments, **keywords):
            self._shadow.note("launch", self._name)
            with torch._C.DisableTorchFunction(), torch.profiler.record_function(self._name):
                self._check(arguments)
                (self._kernel[grid] if self._kernel else STAND_INS[self._name])(*arguments, **keywords)

        return launch

    def _check(self, arguments):
        shadow, (rows, grads) = self._shadow, (item.numpy() for item in arguments[:2])
        if not all(shadow.memory(tensor).on_gpu for tensor in tensors_in(arguments)):
            shadow.note("fault", "a host tensor given to Triton")
        addresses = np.r_[rows[:, : table.SIZE_COLUMN].flat, rows[:, table.AVERAGES_COLUMN :].flat, grads]
        starts, sizes = np.array(shadow.memories.gpu_spans(), np.int64).reshape(-1, 2).T
        offsets = addresses[addresses != 0, None] - starts
        if not ((offsets >= 0) & (offsets < sizes)).any(1).all():
            shadow.note("fault", "an address in Triton's table is not of live GPU memory")


@contextmanager
def launches(shadow, patch, interpreted):
    from raywake.optim.kernels import triton

    for name in STAND_INS:
        kernel = getattr(triton, name) if interpreted or not cpu.library() else None
        patch.setattr(triton, name, Launcher(shadow, name, kernel))
    if interpreted:  # the interpreter's time goes by the number of blocks
        patch.setattr(triton, "BLOCK", 2**15)
        patch.setattr(triton, "BLOCKS_IN_CHUNK", 2)
    dispatch.checked_triton.cache_clear()
    try:
        yield
    finally:
        dispatch.checked_triton.cache_clear()
