"""Makes a batch of samples."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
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
