"""A shadow GPU, on which the code's `cuda` branches run in CPU memory.

Tensors stay plain CPU tensors. The shadow remembers which storages are "on the GPU" and reports `cuda:0`
for those. It records what CUDA would refuse (a fault), wait for (a sync), copy or launch. torch's own
Python, such as DDP, FSDP and the optimizers, is told the truth, and so runs on gloo.

It cannot see real concurrency, CUDA's autocast lists and generator, cuDNN, NCCL itself or compiled code.
"""

from contextlib import contextmanager
from importlib import import_module

import pytest
import torch

from raywake.training.in_process import InProcessRuntime
from shadow import collectives, cuda_api, kernels
from shadow.memory import GPU
from shadow.operations import Operations, follow_threads_and_backward
from shadow.state import Shadow

__all__ = ["GPU", "active", "on_shadow", "shadow_gpu"]
_active = []


def active():
    return _active[-1] if _active else None


@contextmanager
def shadow_gpu(interpreted=False):
    """Yields the `Log`, and fails at the end if that has a fault.

    The C kernel stands in for Triton's, unless `interpreted`: the interpreter takes seconds for a step.
    """
    import_module("torch._dynamo")  # its tables must hold torch's real functions
    shadow = Shadow()
    with pytest.MonkeyPatch.context() as patch, kernels.launches(shadow, patch, interpreted):
        cuda_api.install(shadow, patch)
        collectives.install(shadow, patch)
        follow_threads_and_backward(shadow, patch)
        _count_steps(shadow.log, patch)
        _active.append(shadow)
        try:
            with Operations(shadow):
                yield shadow.log
        finally:
            _active.pop()
    faults = set(map(str, shadow.log.of("fault")))
    assert not faults, "A GPU would fail:\n" + "\n".join(sorted(faults))


def on_shadow(function, *arguments):
    """For a rank of the harness: the result and the log. Its process group counts as NCCL's."""
    with shadow_gpu() as log:
        active().nccl_groups.append(torch.distributed.group.WORLD)
        return function(*arguments), log


def _count_steps(log, patch):
    """The loop asks once a step whether to stop. So does validation, for each batch."""
    ask = InProcessRuntime.stop_requested

    def counted(runtime):
        log.step += 1
        return ask(runtime)

    patch.setattr(InProcessRuntime, "stop_requested", counted)
