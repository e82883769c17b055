"""Which device a process uses, what that can do, and torch's process-wide settings for it."""

import ctypes
import gc
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from typing import Literal

import torch
from torch import Tensor

AMPERE = 8  # the first compute capability with bf16 and TF32
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # glibc's options


def gpu_count() -> int:
    """The GPUs that this process sees. Counting them does not start CUDA, so it can still fork."""
    return torch.cuda.device_count()


def select_device(use_gpu: bool, find_gpu: Callable[[], torch.device] | None = None) -> torch.device:
    """A GPU if one is wanted and torch can use one, or else the CPU.

    The GPU is torch's current one. `find_gpu` names another, which then becomes the current one.
    """
    if not (use_gpu and torch.cuda.is_available()):
        return torch.device("cpu")
    if find_gpu is not None:
        torch.cuda.set_device(find_gpu())
    return torch.device("cuda", torch.cuda.current_device())


def describe_device(device: torch.device) -> str:
    return (
        f"GPU {device.index} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else "the CPU"
    )


@cache
def has_fast_bf16(device: torch.device) -> bool:
    """Older GPUs only emulate bf16, and on most CPUs it is slower than fp32."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= AMPERE


@contextmanager
def backend_settings(
    device: torch.device, tf32: bool | None, cudnn_benchmark: bool, deterministic: Literal["warn"] | bool
) -> Iterator[None]:
    """Torch's settings as the keys of these names ask, and afterwards as they were. None changes nothing."""
    with ExitStack() as undo:

        def change(backend: object, name: str, value: bool) -> None:
            undo.callback(setattr, backend, name, getattr(backend, name))
            setattr(backend, name, value)

        if device.type == "cuda" and tf32 is not None:
            change(torch.backends.cuda.matmul, "allow_tf32", tf32)
            change(torch.backends.cudnn, "allow_tf32", tf32)
        if cudnn_benchmark:
            change(torch.backends.cudnn, "benchmark", True)
        if deterministic or device.type == "cpu":
            # TorchScript optimises a module after its first calls, so a resumed run would round differently.
            undo.enter_context(torch.jit.optimized_execution(False))
        if deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            undo.callback(
                torch.use_deterministic_algorithms,
                torch.are_deterministic_algorithms_enabled(),
                warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
            )
            torch.use_deterministic_algorithms(True, warn_only=deterministic == "warn")
        yield


def peak_memory(gpu: torch.device) -> int:
    """The most bytes that tensors have held on the GPU since the last call."""
    peak = torch.cuda.max_memory_allocated(gpu)
    torch.cuda.reset_peak_memory_stats(gpu)
    return peak


def pin_in_place(pages: Tensor, gpu: torch.device) -> bool:
    """Page-lock host memory, if CUDA agrees. Torch's pinned allocator would round up to a power of two."""
    with torch.cuda.device(gpu):
        return int(torch.cuda.cudart().cudaHostRegister(pages.data_ptr(), pages.nbytes, 0)) == 0


def unpin(pages: Tensor) -> None:
    torch.cuda.cudart().cudaHostUnregister(pages.data_ptr())


def release_memory() -> None:
    """Between two runs of the loop in one process: free the first one's model, which is in cycles."""
    gc.collect()
    with suppress(RuntimeError):  # a GPU that has failed fails here too, and its worker is about to be ended
        torch.cuda.empty_cache()  # does nothing if CUDA was never used


def keep_freed_memory() -> None:
    """Stop glibc from returning each step's activations to the system, for the next to fault in again."""
    with suppress(AttributeError):  # another C library
        set_option = ctypes.CDLL(None).mallopt
        set_option(_M_MMAP_THRESHOLD, 32 * 2**20)
        set_option(_M_TRIM_THRESHOLD, 256 * 2**20)
