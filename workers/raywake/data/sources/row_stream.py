"""Cuts rows that can only be read from first to last into global batches, and shuffles them in windows.

All ranks follow one stream. That gives each row once, the same batches at any worker count, and a position
that is a plain count.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from raywake.data.batch_layout import Collator
from raywake.data.collate import Collate
from raywake.data.sampling.order import SampleOrder, without_lanes
from raywake.data.sampling.partition import MicroBatch, Partitioner
from raywake.data.sampling.permutation import permute
from raywake.distributed import Ranks
from raywake.seeds import SeedDomain, derive, host_generators_kept, seed_host


class Window(NamedTuple):
    """Rows `first` to `stop` of a stream.

    Attributes:
        batches: the numbers of the global batches that are made of them.
        wanted: for each rank, the rows that it needs, in order, counted from `first`.
        ends_stream: whether no row may follow.
    """

    first: int
    stop: int
    batches: list[int]
    wanted: list[np.ndarray]
    ends_stream: bool


def windows_of(
    order: SampleOrder, partitioner: Partitioner, world_size: int, epoch: int, start: int
) -> Iterator[Window]:
    """The windows of an epoch that have batches from `start` on, other than skipped ones."""
    assert order.window is not None
    size, per_window = order.batch_size, order.window // order.batch_size
    used = min(order.samples, order.batches * size)
    for number in range(start // per_window, -(-order.batches // per_window)):
        end = (number + 1) * per_window
        stretches = order.skips.kept(epoch, order.batches, max(start, number * per_window))
        batches = [batch for stretch in stretches for batch in range(stretch.start, min(stretch.stop, end))]
        if not batches:
            continue
        first = number * order.window
        stop = min(first + order.window, order.samples if order.shuffle else used)
        places = np.arange(stop - first)
        if order.shuffle:
            places = permute(places, len(places), derive(order.seed, SeedDomain.WINDOW, epoch, 0, number))
        parts: list[list[np.ndarray]] = [[places[:0]] for _ in range(world_size)]
        for batch in batches:
            rows = places[batch * size - first :][: order.size_of(batch)]
            for rank, own in enumerate(parts):
                own += (batch_slice.of(rows) for batch_slice in partitioner(len(rows), rank))
        ends_stream = stop == order.samples and not order.is_open_ended
        yield Window(first, stop, batches, list(map(np.concatenate, parts)), ends_stream)


class StreamSource(ABC):
    """The `BatchSource` of a stream.

    Args:
        window: how many rows are shuffled together.

    Attributes:
        is_open_ended: whether the stream goes on beyond its first `samples` rows.
    """

    samples: int
    is_open_ended = False

    def __init__(self, collate: Collate, window: int, ranks: Ranks) -> None:
        self._window, self._ranks = window, ranks
        self._head: list[Any] = []  # the stream's first rows, which decide the layout of its batches
        self.collator = Collator(collate, self._head.copy)

    @abstractmethod
    def share_head(self) -> None:
        """Make `collator` usable before the stream is read. All ranks call this together."""

    @abstractmethod
    def _own_rows(self, windows: Iterator[Window], epoch: int) -> Iterator[tuple[Window, list[Any]]]:
        """Make one pass, and yield each window with this rank's rows. All ranks call this together."""

    def order(self, batch_size: int, **settings: Any) -> SampleOrder:
        window = whole_batches_of(self._window, batch_size)
        settings = without_lanes(settings) | {"is_open_ended": self.is_open_ended}
        return SampleOrder((self.samples,), batch_size, window=window, **settings)

    def stored_order(self, batch_size: int, seed: int) -> SampleOrder:
        return self.order(batch_size, seed=seed, shuffle=False)

    def prefetch_depth(self) -> None:
        return None

    def read(
        self, order: SampleOrder, partitioner: Partitioner, epochs: Iterable[int], start: int
    ) -> Iterator[list[MicroBatch]]:
        for epoch in epochs:
            windows = windows_of(order, partitioner, self._ranks.size, epoch, start)
            for window, own in self._own_rows(windows, epoch):
                rows = iter(own)
                for batch in window.batches:
                    yield self._micro_batches(rows, order, partitioner, epoch, batch)
            start = 0

    def _micro_batches(
        self, rows: Iterator[Any], order: SampleOrder, partitioner: Partitioner, epoch: int, batch: int
    ) -> list[MicroBatch]:
        micro_batches = []
        with host_generators_kept():
            for batch_slice in partitioner(order.size_of(batch), self._ranks.rank):
                position = batch * order.batch_size + batch_slice.start
                seed_host(derive(order.seed, SeedDomain.SAMPLE, epoch, position))
                samples = list(islice(rows, batch_slice.stop - batch_slice.start))
                micro_batches.append(MicroBatch(self.collator(samples), batch_slice))
        return micro_batches

    def _broadcast_head(self, rows: list[Any]) -> None:
        # A row's arrays may be views, which would keep whole blocks in memory.
        self._head += self._ranks.broadcast_from_rank0(lambda: copy.deepcopy(rows))


def whole_batches_of(rows: int, batch_size: int) -> int:
    """`rows`, rounded up to whole batches."""
    return -(-rows // batch_size) * batch_size
