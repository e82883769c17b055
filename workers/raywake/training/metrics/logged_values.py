"""The means of what a task logs in training. Every rank has those of all ranks, so none dies with one."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from raywake.distributed import Ranks
from raywake.training.metrics.accumulator import MetricAccumulator, merge

COMPONENT = "logged_values"


class LoggedValues:
    """Values under a name that all ranks know travel with the loss's sum, and cost no message of their own.

    The list of those names is in checkpoints, since a message's length decides the order of its additions.

    Attributes:
        come_late: whether the task logs in backward passes, when the loss's sum has left already.
    """

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._names: list[str] = []
        self.come_late = self._has_shared = False
        self._own = MetricAccumulator()  # what the other ranks have not heard of
        self._pooled = MetricAccumulator()  # of the update in progress
        self._kept = MetricAccumulator()  # since the last row of metrics

    def add(self, values: Iterable[tuple[str, Any]], samples: int) -> None:
        for name, value in values if samples else ():
            self._own.add(name, value, samples)

    @property
    def room(self) -> int:
        """How many numbers `move_into` writes."""
        return 2 * len(self._names)

    @property
    def has_unshared(self) -> bool:
        """Also true if values may yet come in the backward pass, as they may in the first step."""
        return bool(self._own.sums or self._own.records) or self.come_late or not self._has_shared

    def move_into(self, tally: Tensor) -> None:
        """Put the sums and counts of the known names into zeros, which are then summed over the ranks."""
        own = self._own
        for number, name in enumerate(self._names):
            if name in own.counts:
                tally[2 * number] += own.sums.pop(name)
                tally[2 * number + 1] += own.counts.pop(name)

    def take_from(self, tally: Tensor) -> None:
        parts = tally.unbind()
        sums, counts = (dict(zip(self._names, parts[first::2], strict=True)) for first in (0, 1))
        self._pooled = MetricAccumulator(sums, counts)

    def share_the_rest(self) -> None:
        """A collective, for when some rank `has_unshared`. Those names are known from the next `keep` on."""
        own, self._own, self._has_shared = self._own, MetricAccumulator(), True
        for part in self._ranks.all_gather_object(own.on_host if self._ranks.size > 1 else lambda: own):
            self._pooled.absorb(part)

    def keep(self) -> None:
        """The update or the hook has ended, so its values count."""
        pooled = self._pooled
        if pooled.sums or pooled.records:
            self._kept.absorb(pooled)
            self._pooled = MetricAccumulator()
            if self._ranks.size > 1:
                self._names = list(dict.fromkeys([*self._names, *pooled.counts]))

    def read(self) -> dict[str, Any]:
        """The means since the last call. This waits for a GPU."""
        kept, self._kept = self._kept.on_host(), MetricAccumulator()
        return {name: mean for name, mean in merge([kept]).items() if kept.counts.get(name) != 0}

    def state_dict(self) -> dict[str, Any]:
        kept = self._kept.on_host()
        sums = {name: total.tolist() for name, total in kept.sums.items()}
        return {"names": self._names, "sums": sums, "counts": kept.counts}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._names = list(state["names"]) if self._ranks.size > 1 else []
        sums = {name: torch.tensor(total, dtype=torch.float64) for name, total in state["sums"].items()}
        self._kept = MetricAccumulator(sums, dict(state["counts"]))
