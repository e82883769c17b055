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
        if type(first) in (bool, int, float) and len(set(map(type, samples))) > 1:
            exact = torch.tensor(samples, dtype=torch.float64)  # torch would go by the first one's type
            return exact if exact.tolist() == list(samples) else list(samples)
        return default_collate(list(samples))
    except (TypeError, ValueError, RuntimeError):
        return list(samples)


def collate_columns(columns: Mapping[str, Any]) -> dict[str, Any]:
    """The same for columns that were decoded together. A value that has parts, as JSON may, stays whole."""

    def stack(values: Any) -> Any:
        if isinstance(values, np.ndarray):
            return torch.from_numpy(values)
        return values if isinstance(values[0], str | bytes | list | tuple | dict) else collate(values)

    return {name: stack(values) for name, values in columns.items()}


def map_leaves(batch: Any, change: Callable[[Any], Any]) -> Any:
    """A batch of the same form, with whatever is no container changed."""
    if isinstance(batch, Mapping):
        changed = copy.copy(batch) if isinstance(batch, MutableMapping) else {}
        changed.update({key: map_leaves(value, change) for key, value in batch.items()})
        return changed
    if isinstance(batch, tuple | list):
        items = [map_leaves(item, change) for item in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        names = [field.name for field in dataclasses.fields(batch) if field.init]
        return dataclasses.replace(
            batch, **{name: map_leaves(getattr(batch, name), change) for name in names}
        )
    return change(batch)


def to_device(batch: Any, device: torch.device) -> Any:
    """A copy to a GPU goes through pinned memory, and so does not make the host wait."""

    def move(item: Any) -> Any:
        if not isinstance(item, Tensor):
            return item.to(device) if hasattr(item, "to") else item
        if device.type == "cuda" and item.is_cpu and item.layout == torch.strided:
            item = item.contiguous().pin_memory()
        return item.to(device, non_blocking=True)

    return batch if device.type == "cpu" else map_leaves(batch, move)
