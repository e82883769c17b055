"""Reads a Ray Data dataset as one ordered stream, which rank 0 cuts into global batches and scatters.

Ray's own split hands out blocks as they arrive, and drops rows to even out the ranks. One stream gives
each row once, the same batches at any worker count, and a position that is a plain count.
"""

import copy
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import numpy as np
import torch.distributed as dist

from raywake.data.batch_layout import PROBE_ROWS, Collator
from raywake.data.collate import Collate
from raywake.data.ingest.ray_blocks import block_columns
from raywake.data.sampling.order import SampleOrder, without_lanes
from raywake.data.sampling.partition import BatchSlice, MicroBatch, Partitioner
from raywake.data.sampling.permutation import permute
from raywake.errors import InputError
from raywake.seeds import SeedDomain, derive, host_generators_kept, seed_host

Sample = dict[str, Any]
RankBatch = list[tuple[BatchSlice, list[Sample]]]  # one rank's micro-batches of a global batch, uncollated
RankWindow = list[RankBatch]  # the same for each global batch of a window


def is_ray_dataset(dataset: Any) -> bool:
    module = sys.modules.get("ray.data")  # whoever made one has imported it
    return module is not None and isinstance(dataset, module.Dataset)


@dataclass(frozen=True)
class RowStream:
    """A `ray.data.DataIterator` that keeps its order, and the number of rows it gives."""

    iterator: Any
    rows: int

    @classmethod
    def of(cls, dataset: Any) -> "RowStream":
        dataset.context.execution_options.preserve_order = True
        return cls(dataset.iterator(), dataset.count())


class RayDataSource:
    """The `BatchSource` of a Ray dataset.

    Args:
        window: how many rows are shuffled together.
        keep: whether a stream that fits one window stays in memory, so that it is read only once.
    """

    def __init__(
        self, stream: RowStream, collate: Collate, window: int, group: dist.ProcessGroup | None, keep: bool
    ) -> None:
        self._stream = stream
        self._window = window
        self._group = group
        self._rank, self._world_size = (0, 1) if group is None else (group.rank(), group.size())
        self.samples = stream.rows
        self._keep = keep and stream.rows <= window
        self._kept: list[dict[str, Sequence[Any]]] | None = None
        self._head: list[Sample] = []  # the stream's first rows, which decide the layout of its batches
        self.collator = Collator(collate, self._head.copy)

    def order(self, batch_size: int, **settings: Any) -> SampleOrder:
        window = -(-self._window // batch_size) * batch_size  # whole batches
        return SampleOrder((self.samples,), batch_size, window=window, **without_lanes(settings))

    def stored_order(self, batch_size: int, seed: int) -> SampleOrder:
        return self.order(batch_size, seed=seed, shuffle=False)

    def prefetch_depth(self) -> None:
        return None

    def read(
        self, order: SampleOrder, partitioner: Partitioner, epochs: Iterable[int], start: int
    ) -> Iterator[list[MicroBatch]]:
        for epoch in epochs:
            windows = self._windows(self._with_head_shared(self._rows()), order, partitioner, epoch, start)
            while start < order.batches:
                for parts in self._scatter(next(windows) if self._rank == 0 else None):
                    micro_batches = []
                    with host_generators_kept():
                        for batch_slice, rows in parts:
                            position = start * order.batch_size + batch_slice.start
                            seed_host(derive(order.seed, SeedDomain.SAMPLE, epoch, position))
                            micro_batches.append(MicroBatch(self.collator(rows), batch_slice))
                    start += 1
                    yield micro_batches
            start = 0

    def share_head(self) -> None:
        """Make `collator` usable before the stream is read. All ranks call this together."""
        self._with_head_shared(self._rows())

    def _with_head_shared(self, rows: Iterator[Sample]) -> Iterator[Sample]:
        """Return the same rows. The first call also gives every rank a copy of rank 0's first rows."""
        if self._head:
            return rows
        head = list(islice(rows, PROBE_ROWS)) if self._rank == 0 else []
        box = [copy.deepcopy(head)]  # a row's arrays are views, which would keep whole blocks in memory
        if self._group is not None:
            dist.broadcast_object_list(box, src=0, group=self._group)
        self._head += box[0]
        return chain(head, rows)

    def _scatter(self, by_rank: list[RankWindow] | None) -> RankWindow:
        if self._group is None:
            assert by_rank is not None
            return by_rank[0]
        received: list[Any] = [None]
        dist.scatter_object_list(received, by_rank, src=0, group=self._group)
        return received[0]

    def _windows(
        self,
        stream: Iterator[Sample],
        order: SampleOrder,
        partitioner: Partitioner,
        epoch: int,
        start: int,
    ) -> Iterator[list[RankWindow]]:
        """Yield every rank's part of each window that has batches from `start` on."""
        assert order.window is not None
        size = order.batch_size
        stop = min(order.samples, order.batches * size)
        for number, first in enumerate(range(0, stop, order.window)):
            expected = min(order.window, (order.samples if order.shuffle else stop) - first)
            is_last = first + expected == order.samples
            rows = list(islice(stream, expected + 1 if is_last else expected))  # to see that no row follows
            if len(rows) != expected:
                raise InputError(
                    f"A Ray dataset had {order.samples} rows when counted, and another number when read. "
                    "Seed what is random in it, or call .materialize() on it."
                )
            if order.shuffle:
                key = derive(order.seed, SeedDomain.WINDOW, epoch, 0, number)
                rows = [rows[index] for index in permute(np.arange(expected), expected, key)]
            starts = range(max(0, start * size - first), min(expected, stop - first), size)
            if batches := [rows[at : at + size] for at in starts]:
                yield [
                    [_rank_batch(batch, partitioner, rank) for batch in batches]
                    for rank in range(self._world_size)
                ]

    def _rows(self) -> Iterator[Sample]:
        blocks = self._kept or map(
            block_columns, self._stream.iterator.iter_batches(batch_size=None, batch_format=None)
        )
        if self._keep:
            blocks = self._kept = list(blocks)
        for block in blocks:
            for values in zip(*block.values(), strict=True):
                yield dict(zip(block, values, strict=True))


def _rank_batch(batch: list[Sample], partitioner: Partitioner, rank: int) -> RankBatch:
    return [(part, batch[part.start : part.stop]) for part in partitioner(len(batch), rank)]
