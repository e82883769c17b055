"""Builds a saved model in this process, for a command that uses it."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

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
def model_session(saved: SavedModel, where: str) -> Iterator[LoadedModel]:
    workers = saved.job.config.workers
    with (
        task_session(where, plain_errors=workers.in_process) as display,
        loaded_model(saved, display.emit, use_gpu=workers.gpu is not False) as loaded,
    ):
        yield loaded
