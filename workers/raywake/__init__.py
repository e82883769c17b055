"""Raywake's worker side, which is also a plain PyTorch library."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from raywake.errors import BadSampleError, InputError, RaywakeError

if TYPE_CHECKING:
    from raywake.config.input_path import InputPath, ModelName
    from raywake.ema import EMA
    from raywake.sink import Sink
    from raywake.task import Context, Loss, Sum, Task

__all__ = [
    "EMA",
    "BadSampleError",
    "Context",
    "InputError",
    "InputPath",
    "Loss",
    "ModelName",
    "RaywakeError",
    "Sink",
    "Sum",
    "Task",
]

# Imported on first use, so that importing one part of the package does not load torch or pydantic.
_HOMES = {
    "EMA": "ema",
    "InputPath": "config.input_path",
    "ModelName": "config.input_path",
    "Sink": "sink",
    "Context": "task",
    "Loss": "task",
    "Sum": "task",
    "Task": "task",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'raywake' has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(f"raywake.{_HOMES[name]}"), name)
    return value
