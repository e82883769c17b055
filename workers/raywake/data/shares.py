"""How a global batch is dealt to ranks, and cut into the pieces that each passes through the model."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, Protocol

from raywake.data.order import SampleOrder


class Cut(NamedTuple):
    """Samples [start, stop) of a global batch. A filler repeats one that another rank has."""

    start: int
    stop: int
    filler: bool = False


class Piece(NamedTuple):
    """A cut with its collated samples."""

    batch: Any
    cut: Cut

    @property
    def samples(self) -> int:
        return 0 if self.cut.filler else self.cut.stop - self.cut.start


Deal = Callable[[int, int], list[Cut]]
"""From the size of a global batch and a rank to that rank's cuts."""


class Source(Protocol):
    """A split's samples."""

    def order(self, batch_size: int, **settings: Any) -> SampleOrder: ...

    def read(
        self, order: SampleOrder, deal: Deal, epochs: Iterable[int], start: int
    ) -> Iterator[list[Piece]]:
        """This rank's pieces of each global batch of `epochs`, the first of them from batch `start` on."""


def even_shares(world_size: int, micro_batch_size: int | None = None) -> Deal:
    """Shares that differ by at most one sample. Rank 0's is never empty; a rank with none gets a filler."""

    def deal(size: int, rank: int) -> list[Cut]:
        start, stop = _part(size, world_size, rank)
        if start == stop:
            return [Cut(0, 1, filler=True)]
        # Equal pieces: a remainder of one sample would upset BatchNorm.
        count = -(-(stop - start) // (micro_batch_size or size))
        parts = (_part(stop - start, count, index) for index in range(count))
        return [Cut(start + first, start + last) for first, last in parts]

    return deal


def whole_batches(batch_size: int) -> Deal:
    """`batch_size` samples to each rank while they last, so the pieces are the same at any world size."""

    def deal(size: int, rank: int) -> list[Cut]:
        start = rank * batch_size
        return [Cut(start, min(start + batch_size, size))] if start < size else []

    return deal


def _part(size: int, parts: int, index: int) -> tuple[int, int]:
    shortest, longer = divmod(size, parts)
    start = index * shortest + min(index, longer)
    return start, start + shortest + (index < longer)
