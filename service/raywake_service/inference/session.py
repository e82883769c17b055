"""Builds a saved model in this process, for a command that uses it."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from raywake.devices import describe_device, select_device
from raywake.errors import RaywakeError
from raywake.events import Emit, Message
from raywake.inference.loaded_model import LoadedModel, loaded_model
from raywake.inference.weights import SavedModel
from raywake.tracebacks import task_errors
from raywake_service.cluster.on_demand import ray_on_demand
from raywake_service.console.capture import prints_to_stderr
from raywake_service.console.progress import Display
from raywake_service.console.signals import StopSignals


@contextmanager
def task_session(where: str, plain_errors: bool = False) -> Iterator[Display]:
    """Around calls into a task. What it prints goes to standard error, where a debugger works too."""
    with ExitStack() as stack:
        signals = stack.enter_context(StopSignals())
        stack.enter_context(prints_to_stderr())
        stack.enter_context(ray_on_demand())
        stack.callback(signals.hold)
        with task_errors(where, plain_errors):
            yield Display(sys.stderr, live=False)


@contextmanager
def device_session(use_gpu: bool, for_cpu: str, emit: Emit) -> Iterator[torch.device]:
    """Chooses the device, and says which it is. `for_cpu` is the argument that keeps the command off GPUs."""
    device = select_device(use_gpu)
    if device.type == "cpu":
        emit(Message(f"Running on {describe_device(device)}."))
        yield device
        return
    try:
        emit(Message(f"Running on {describe_device(device)}. To use the CPU, add {for_cpu}."))
        yield device
    except (torch.OutOfMemoryError, torch.AcceleratorError) as error:
        # With too little memory even to start CUDA, it is the driver that fails, and not torch's allocator.
        if "out of memory" not in str(error):
            raise
        raise RaywakeError(
            f"GPU {device.index} ran out of memory. A run that is training may be using it. Add {for_cpu} to "
            f"use the CPU, or choose another GPU with CUDA_VISIBLE_DEVICES.\n{str(error).splitlines()[0]}"
        ) from None


@contextmanager
def model_session(saved: SavedModel, where: str) -> Iterator[LoadedModel]:
    workers = saved.job.config.workers
    with (
        task_session(where, plain_errors=workers.in_process) as display,
        device_session(workers.gpu is not False, "workers.gpu=false", display.emit) as device,
        loaded_model(saved, display.emit, device) as loaded,
    ):
        yield loaded
