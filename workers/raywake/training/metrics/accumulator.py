"""Adds up per-batch statistics, within a worker and then across workers. Division comes last."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from raywake.data.pytree import leaves, map_leaves
from raywake.errors import InputError
from raywake.task import Loss, Sum


@dataclass
class MetricAccumulator:
    sums: dict[str, Any] = field(default_factory=dict)  # float64 tensors, left on their device
    counts: dict[str, Any] = field(default_factory=dict)  # for the sums that are divided
    records: dict[str, list[tuple[int, list[Any]]]] = field(default_factory=dict)  # by batch number

    def add(self, name: str, value: Any, samples: int, batch: int = 0) -> None:
        """`Task.evaluate` describes the types of `value`."""
        if isinstance(value, list):
            items = [map_leaves(item, _on_host) if _has_gpu_tensor(item) else item for item in value]
            self.records.setdefault(name, []).append((batch, items))
        elif isinstance(value, Sum):
            self._add(name, _float64(name, value.value), None)
        elif isinstance(value, Loss):
            self._add(name, _float64(name, value.total).sum(), _float64(name, value.count).sum())
        elif (values := _float64(name, value)).numel() == 1:
            self._add(name, values.sum() * samples, samples)
        elif values.numel() == len(values) == samples:
            self._add(name, values.sum(), samples)
        else:
            raise InputError(
                f"The task's {name!r} has shape {tuple(values.shape)} for {samples} samples. Give one "
                "value for each sample, their mean, raywake.Loss(total, count), raywake.Sum(value) or a list."
            )

    def _add(self, name: str, total: Tensor, count: Any) -> None:
        self.sums[name] = self.sums.get(name, 0) + total
        if count is not None:
            self.counts[name] = self.counts.get(name, 0) + count

    def absorb(self, other: "MetricAccumulator") -> None:
        for name, total in other.sums.items():
            self._add(name, total, other.counts.get(name))
        for name, batches in other.records.items():
            self.records.setdefault(name, []).extend(batches)

    def on_host(self) -> "MetricAccumulator":
        sums = {name: total.cpu() for name, total in self.sums.items()}
        return MetricAccumulator(
            sums, {name: float(count) for name, count in self.counts.items()}, self.records
        )


def merge(parts: Iterable[MetricAccumulator]) -> dict[str, Any]:
    """A float for each mean or single sum, a numpy array for a sum of arrays, and a list for records."""
    whole = MetricAccumulator()
    for part in parts:
        whole.absorb(part)
    merged: dict[str, Any] = {}
    for name, total in whole.sums.items():
        value = total / whole.counts.get(name, 1)
        merged[name] = value.numpy() if value.ndim else float(value)
    for name, batches in whole.records.items():
        merged[name] = [item for _, items in sorted(batches, key=lambda pair: pair[0]) for item in items]
    return merged


def _has_gpu_tensor(record: Any) -> bool:
    return any(isinstance(item, Tensor) and not item.is_cpu for item in leaves(record))


def _on_host(item: Any) -> Any:
    return item.cpu() if isinstance(item, Tensor) else item


def _float64(name: str, value: Any) -> Tensor:
    try:
        return value.detach().double() if isinstance(value, Tensor) else torch.tensor(np.float64(value))
    except (TypeError, ValueError):
        raise InputError(f"The task's {name!r} must be a number or an array, not {value!r}.") from None
