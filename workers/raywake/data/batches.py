"""Making a batch of samples, and moving it to a device."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from raywake.errors import InputError

Collate = Callable[[list[Any]], Any]


def collate(samples: Sequence[Any]) -> Any:
    """Torch's default batching, except that a column that does not stack becomes a list."""
    first = samples[0]
    if isinstance(first, Mapping):
        if other := next((sample for sample in samples if sample.keys() != first.keys()), None):
            raise InputError(f"Samples must have the same keys; got {list(first)} and {list(other)}.")
        return {key: collate([sample[key] for sample in samples]) for key in first}
    if isinstance(first, tuple | list):
        if not all(isinstance(sample, tuple | list) and len(sample) == len(first) for sample in samples):
            return list(samples)
        columns = [collate(column) for column in zip(*samples, strict=True)]
        return type(first)(*columns) if hasattr(first, "_fields") else columns
    try:
        if isinstance(first, np.ndarray):
            return torch.from_numpy(np.stack(samples))  # one copy, and no warning about read-only arrays
        return default_collate(list(samples))
    except (TypeError, ValueError, RuntimeError):
        return list(samples)


def to_device(batch: Any, device: torch.device) -> Any:
    if device.type == "cpu":
        return batch
    if isinstance(batch, Tensor):
        return batch.to(device, non_blocking=True)
    if isinstance(batch, Mapping):
        moved = copy.copy(batch) if isinstance(batch, MutableMapping) else {}
        moved.update({key: to_device(value, device) for key, value in batch.items()})
        return moved
    if isinstance(batch, tuple | list):
        items = [to_device(item, device) for item in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        names = [field.name for field in dataclasses.fields(batch) if field.init]
        return dataclasses.replace(batch, **{name: to_device(getattr(batch, name), device) for name in names})
    return batch.to(device) if hasattr(batch, "to") else batch
