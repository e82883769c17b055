"""How a global batch is dealt to ranks, and cut into the pieces that each passes through the model."""

from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from raywake.data.sampling.order import SampleOrder

if TYPE_CHECKING:
    from raywake.data.batch_layout import Collator


class BatchSlice(NamedTuple):
    """Samples [start, stop) of a global batch. A filler repeats some that are in another cut."""

    start: int
    stop: int
    is_padding: bool = False
    repeats: int = 0  # of its last sample, which follow it as padding

    @property
    def padding(self) -> int:
        return self.is_padding + self.repeats

    def of(self, indices: np.ndarray) -> np.ndarray:
        part = indices[self.start : self.stop]
        return np.pad(part, (0, self.repeats), "edge") if self.repeats else part


class MicroBatch(NamedTuple):
    """A cut with its collated samples."""

    batch: Any
    batch_slice: BatchSlice

    @property
    def samples(self) -> int:
        return 0 if self.batch_slice.is_padding else self.batch_slice.stop - self.batch_slice.start


Partitioner = Callable[[int, int], list[BatchSlice]]
"""From the size of a global batch and a rank to that rank's cuts."""


class BatchSource(Protocol):
    """A split's samples."""

    samples: int
    collator: "Collator"

    def order(self, batch_size: int, **settings: Any) -> SampleOrder:
        """The order to train in. Only shards have `lanes` and `window`."""

    def stored_order(self, batch_size: int, seed: int) -> SampleOrder:
        """Each sample once, as it is stored."""

    def prefetch_depth(self) -> int | None:
        """How many of the next batches are on this machine; None if they are not fetched ahead."""

    def read(
        self, order: SampleOrder, partitioner: Partitioner, epochs: Iterable[int], start: int
    ) -> Iterator[list[MicroBatch]]:
        """This rank's pieces of each global batch of `epochs`, the first of them from batch `start` on."""


def even_partition(world_size: int, micro_batch_size: int | None = None) -> Partitioner:
    """Shares that differ by at most one sample. Rank 0's is never empty; a rank with none gets a filler."""

    def partitioner(size: int, rank: int) -> list[BatchSlice]:
        start, stop = _part(size, world_size, rank)
        if start == stop:
            return [BatchSlice(0, 1, is_padding=True)]
        # Equal pieces: a remainder of one sample would upset BatchNorm.
        count = -(-(stop - start) // (micro_batch_size or size))
        parts = (_part(stop - start, count, index) for index in range(count))
        return [BatchSlice(start + first, start + last) for first, last in parts]

    return partitioner


def equal_partition(world_size: int) -> Partitioner:
    """The same shares, each padded to the size of the largest."""
    uneven = even_partition(world_size)

    def partitioner(size: int, rank: int) -> list[BatchSlice]:
        (batch_slice,) = uneven(size, rank)
        return [batch_slice._replace(repeats=-(-size // world_size) - (batch_slice.stop - batch_slice.start))]

    return partitioner


def whole_batches(batch_size: int) -> Partitioner:
    """`batch_size` samples to each rank while they last, so the pieces are the same at any world size."""

    def partitioner(size: int, rank: int) -> list[BatchSlice]:
        start = rank * batch_size
        return [BatchSlice(start, min(start + batch_size, size))] if start < size else []

    return partitioner


def with_padding(partitioner: Partitioner) -> Partitioner:
    """With fillers, so that every rank has as many pieces as rank 0, which has the most."""

    def with_fillers(size: int, rank: int) -> list[BatchSlice]:
        batch_slices, first = partitioner(size, rank), partitioner(size, 0)
        return batch_slices + [(batch_slices or first)[-1]._replace(is_padding=True)] * (
            len(first) - len(batch_slices)
        )

    return with_fillers


def _part(size: int, parts: int, index: int) -> tuple[int, int]:
    shortest, longer = divmod(size, parts)
    start = index * shortest + min(index, longer)
    return start, start + shortest + (index < longer)
