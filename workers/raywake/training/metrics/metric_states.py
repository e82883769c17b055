"""The states inside torchmetrics objects: keeping them, putting them back, and merging the workers'.

torchmetrics' own sync is not used: it hangs or miscounts if a worker has had no batch.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import Metric, MetricCollection
from torchmetrics.metric import CompositionalMetric
from torchmetrics.utilities.data import dim_zero_cat, dim_zero_mean, dim_zero_sum
from torchmetrics.wrappers.abstract import WrapperMetric

from raywake.data.pytree import map_leaves

Snapshot = list[dict[str, Any]]  # each part's attributes


@dataclass
class Share:
    """What one worker has added to one `Metric`."""

    samples: int = 0
    updates: int = 0
    tensors: dict[str, Tensor] = field(default_factory=dict)
    lists: dict[str, dict[int, list[Any]]] = field(default_factory=dict)  # by state, then by batch number


class MetricStates:
    """Of one metric or collection, and all metrics within it. From here on, they make no collective."""

    def __init__(self, root: Any) -> None:
        for module in root.modules():
            if isinstance(module, MetricCollection):
                # It would share states that are equal after one batch, which they may be by chance.
                module._enable_compute_groups = module._groups_checked = False
                module._init_compute_groups()
        self._parts = _parts_of(root)
        for part in self._parts:
            part.distributed_available_fn = _never
            if isinstance(part, CompositionalMetric):
                part.update = partial(_update_each, list(dict.fromkeys(_operands(part))))
            if len(_parts_of(part)) > 1:
                part.forward = partial(_forward_nested, part)
        root.reset()
        self._start = _snapshot(self._parts)
        self.reset()

    def reset(self) -> None:
        """Also of what a metric's own `reset` keeps, which would carry over from base to EMA."""
        _restore(self._parts, self._start)
        self._shares = [Share() for _ in self._parts]
        self._lengths = list(map(_list_lengths, self._parts))
        self._counts = self.update_counts()

    def update_counts(self) -> list[int]:
        return [part.update_count for part in self._parts]

    def snapshot(self) -> Snapshot:
        return _snapshot(self._parts)

    def restore(self, snapshot: Snapshot) -> None:
        _restore(self._parts, snapshot)

    def end_batch(self, number: int, samples: int) -> None:
        counts = self.update_counts()
        for index, (part, share) in enumerate(zip(self._parts, self._shares, strict=True)):
            updates = counts[index] - self._counts[index]
            if updates or isinstance(part, WrapperMetric):  # a wrapper does not count its updates
                share.samples += samples
                share.updates += updates
                for name, length in self._lengths[index].items():
                    share.lists.setdefault(name, {})[number] = getattr(part, name)[length:]
                self._lengths[index] = _list_lengths(part)
        self._counts = counts

    def on_host(self) -> list[Share]:
        """This worker's shares, to be sent to rank 0."""
        return [
            Share(
                share.samples,
                share.updates,
                {name: item.cpu() for name, item in part.metric_state.items() if isinstance(item, Tensor)},
                _moved(share.lists, "cpu"),
            )
            for part, share in zip(self._parts, self._shares, strict=True)
        ]

    def merge(self, workers: Sequence[list[Share]]) -> None:
        """Hold the states of the whole split."""
        for part, start, *shares in zip(self._parts, self._start, *workers, strict=True):
            if not (shares := [share for share in shares if share.samples]):
                continue
            for name in start.keys() & part._defaults.keys():
                if isinstance(start[name], list):
                    items = _moved(_joined(name, shares), "cpu" if part.compute_on_cpu else part.device)
                    setattr(part, name, start[name] + items)
                else:
                    merged = _reduced(name, shares, part._reductions[name], start[name].cpu())
                    setattr(part, name, merged.to(part.device))
            part._update_count = start["_update_count"] + sum(share.updates for share in shares)
        for part in self._parts:
            part._computed = None


def _joined(name: str, shares: Sequence[Share]) -> list[Any]:
    """In the dataset's order."""
    batches = {number: items for share in shares for number, items in share.lists[name].items()}
    return [item for number in sorted(batches) for item in batches[number]]


def _reduced(name: str, shares: Sequence[Share], reduction: Any, start: Tensor) -> Tensor:
    first, *others = values = [share.tensors[name] for share in shares]
    if not others:
        return first
    if reduction is dim_zero_sum:
        return sum((value - start for value in others), first)
    if reduction is dim_zero_cat:
        return dim_zero_cat(values)
    if reduction is dim_zero_mean:
        total = sum(share.samples for share in shares)
        steps = ((share.tensors[name] - first) * (share.samples / total) for share in shares[1:])
        return sum(steps, first)
    stacked = torch.stack(values)  # without a reduction, `compute` expects a row from each worker
    return stacked if reduction is None else reduction(stacked)


def _forward_nested(metric: Any, *args: Any, **kwargs: Any) -> Any:
    """`Metric.forward` keeps only a metric's own states, so it loses or doubles those of metrics inside."""
    parts = _parts_of(metric)
    metric.update(*args, **kwargs)
    whole = _snapshot(parts)
    for part in parts:
        part.reset()
    metric.update(*args, **kwargs)
    of_batch = metric.compute()
    _restore(parts, whole)
    return of_batch


def _operands(metric: Any) -> list[Any]:
    if not isinstance(metric, CompositionalMetric):
        return [metric]
    return [operand for child in metric.children() for operand in _operands(child)]


def _update_each(operands: Iterable[Any], *args: Any, **kwargs: Any) -> None:
    """A composition such as `p * r / (p + r)` would update an operand each time that it names it."""
    for operand in operands:
        operand.update(*args, **operand._filter_kwargs(**kwargs))


def _parts_of(root: nn.Module) -> list[Any]:
    return [module for module in root.modules() if isinstance(module, Metric)]


def _list_lengths(part: Any) -> dict[str, int]:
    return {name: len(item) for name, item in part.metric_state.items() if isinstance(item, list)}


def _snapshot(parts: Iterable[Any]) -> Snapshot:
    return [_copied(vars(part)) for part in parts]


def _restore(parts: Iterable[Any], snapshot: Snapshot) -> None:
    for part, attributes in zip(parts, snapshot, strict=True):
        vars(part).update(_copied(attributes))


def _copied(attributes: dict[str, Any]) -> dict[str, Any]:
    """An update may change a tensor or a list in place."""
    return {
        name: item.clone() if isinstance(item, Tensor) else item.copy() if isinstance(item, list) else item
        for name, item in attributes.items()
    }


def _moved(tree: Any, device: torch.device | str) -> Any:
    return map_leaves(tree, lambda item: item.to(device) if isinstance(item, Tensor) else item)


def _never() -> bool:
    return False
