"""How a global batch is partitioned among the ranks, and each rank's part into micro-batches."""

from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from raywake.data.sampling.order import SampleOrder

if TYPE_CHECKING:
    from raywake.data.batch_layout import Collator


class BatchSlice(NamedTuple):
    """Samples [start, stop) of a global batch, which make one micro-batch.

    With `is_padding` they are padding samples: another slice has them too, and only there do they count.
    """

    start: int
    stop: int
    is_padding: bool = False
    repeats: int = 0  # of its last sample, which follow it as padding

    @property
    def padding(self) -> int:
        return int(self.is_padding) + self.repeats

    def of(self, indices: np.ndarray) -> np.ndarray:
        part = indices[self.start : self.stop]
        return np.pad(part, (0, self.repeats), "edge") if self.repeats else part


class MicroBatch(NamedTuple):
    """A `BatchSlice` with its collated samples.

    Attributes:
        bad: the index and the error of each of its samples that could not be read, and is not in the batch.
    """

    batch: Any
    batch_slice: BatchSlice
    bad: tuple[tuple[int, str], ...] = ()

    @property
    def samples(self) -> int:
        """How many of its samples count."""
        return 0 if self.batch_slice.is_padding else self.size

    @property
    def size(self) -> int:
        return self.batch_slice.stop - self.batch_slice.start - len(self.bad)


Partitioner = Callable[[int, int], list[BatchSlice]]
"""From the size of a global batch and a rank to that rank's slices, one for each micro-batch."""


class BatchSource(Protocol):
    """Orders and reads the samples of one split."""

    samples: int
    collator: "Collator"

    def order(self, batch_size: int, **settings: Any) -> SampleOrder:
        """The order to train in. Only shards have `lanes` and `window`."""

    def stored_order(self, batch_size: int, seed: int) -> SampleOrder:
        """The order that gives each sample once, unshuffled."""

    def prefetch_depth(self) -> int | None:
        """How many of the next batches are on this machine; None if they are not fetched ahead."""

    def read(
        self, order: SampleOrder, partitioner: Partitioner, epochs: Iterable[int], start: int
    ) -> Iterator[list[MicroBatch]]:
        """Yield this rank's micro-batches of each global batch. The first epoch begins at batch `start`."""


def even_partition(world_size: int, micro_batch_size: int | None = None) -> Partitioner:
    """Gives the ranks parts that differ by at most one sample.

    Rank 0's part is never empty. A rank whose part would be empty gets one padding sample.
    """

    def partitioner(size: int, rank: int) -> list[BatchSlice]:
        start, stop = _part(size, world_size, rank)
        if start == stop:
            return [BatchSlice(0, 1, is_padding=True)]
        # Equal micro-batches: a remainder of one sample would upset BatchNorm.
        count = -(-(stop - start) // (micro_batch_size or size))
        parts = (_part(stop - start, count, index) for index in range(count))
        return [BatchSlice(start + first, start + last) for first, last in parts]

    return partitioner


def equal_partition(world_size: int) -> Partitioner:
    """As `even_partition`, with each rank's part padded to the size of the largest."""
    uneven = even_partition(world_size)

    def partitioner(size: int, rank: int) -> list[BatchSlice]:
        (batch_slice,) = uneven(size, rank)
        largest = -(-size // world_size)
        return [batch_slice._replace(repeats=largest - (batch_slice.stop - batch_slice.start))]

    return partitioner


def whole_batches(batch_size: int) -> Partitioner:
    """Gives each rank `batch_size` samples while they last: the same micro-batches at any world size."""

    def partitioner(size: int, rank: int) -> list[BatchSlice]:
        start = rank * batch_size
        return [BatchSlice(start, min(start + batch_size, size))] if start < size else []

    return partitioner


def with_padding(partitioner: Partitioner) -> Partitioner:
    """Adds micro-batches of padding, so that every rank has as many as rank 0, which has the most."""

    def padded(size: int, rank: int) -> list[BatchSlice]:
        own, longest = partitioner(size, rank), partitioner(size, 0)
        padding = (own or longest)[-1]._replace(is_padding=True)
        return own + [padding] * (len(longest) - len(own))

    return padded


def _part(size: int, parts: int, index: int) -> tuple[int, int]:
    """The start and stop of one of `parts` near-equal parts of `size` samples. The longer ones come first."""
    shortest, longer = divmod(size, parts)
    start = index * shortest + min(index, longer)
    length = shortest + 1 if index < longer else shortest
    return start, start + length
