"""The sample order as an iterable for any PyTorch loop."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch.distributed as dist

from raywake.data.batches import Collate, collate
from raywake.data.indexed import IndexedSource
from raywake.data.shares import even_shares
from raywake.errors import InputError


class Loader:
    """This rank's share of each global batch of an indexable dataset.

    `batch_size` is global. Each `for` goes on from the loader's position to the end of that epoch.
    `rank` and `world_size` default to those of torch's process group, if there is one.

    Attributes:
        padding: how many samples at the end of the last batch yielded are fillers, which belong in
            neither loss nor metrics. A rank gets one only where it would otherwise get no sample.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        shuffle: bool = True,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        num_workers: int = 0,
        drop_last: bool = False,
        *,
        collate_fn: Collate = collate,
    ) -> None:
        in_group = dist.is_available() and dist.is_initialized()
        if rank is None:
            rank = dist.get_rank() if in_group else 0
        if world_size is None:
            world_size = dist.get_world_size() if in_group else 1
        if not 0 <= rank < world_size:
            raise InputError(f"rank must be at least 0 and below world_size ({world_size}); got {rank}.")
        self._source = IndexedSource(dataset, collate_fn, rank, num_workers)
        self._order = self._source.order(batch_size, seed=seed, shuffle=shuffle, drop_last=drop_last)
        self._deal = even_shares(world_size)
        self._epoch = self._batch = 0
        self.padding = 0

    def __len__(self) -> int:
        return self._order.batches

    def __iter__(self) -> Iterator[Any]:
        for (piece,) in self._source.read(self._order, self._deal, [self._epoch], self._batch):
            finished, self._batch = divmod(self._batch + 1, len(self))
            self._epoch += finished
            self.padding = int(piece.cut.filler)
            yield piece.batch

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch yielded, as JSON values. It loads at any world size."""
        return self._order.settings() | {"epoch": self._epoch, "batch": self._batch}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, value in self._order.settings().items():
            if state.get(name) != value:
                raise InputError(f"This position was saved with {name}={state.get(name)}, not {value}.")
        self._epoch, self._batch = state["epoch"], state["batch"]
