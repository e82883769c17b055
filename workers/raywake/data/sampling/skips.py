"""The global batches that a run leaves out after a rollback, and which batch each step then takes."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

Span = tuple[int, int]  # the first number and the last


@dataclass(frozen=True)
class Skips:
    """Batches are numbered from 1 through all epochs, so that without skips step n takes batch n.

    Attributes:
        spans: in order, and with a batch between each two.
    """

    spans: tuple[Span, ...] = ()

    @classmethod
    def of(cls, spans: Iterable[Sequence[int]]) -> Self:
        merged: list[Span] = []
        for first, last in sorted(map(tuple, spans)):
            if merged and first <= merged[-1][1] + 1:
                merged[-1] = merged[-1][0], max(last, merged[-1][1])
            else:
                merged.append((first, last))
        return cls(tuple(merged))

    def __len__(self) -> int:
        return sum(last - first + 1 for first, last in self.spans)

    def __str__(self) -> str:
        return ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in self.spans)

    def batch_of(self, step: int) -> int:
        """The batch that this step trains on."""
        batch = step
        for first, last in self.spans:
            if first <= batch:
                batch += last - first + 1
        return batch

    def kept(self, epoch: int, batches: int, start: int) -> Iterator[range]:
        """The stretches of an epoch that are read, from `start` on. Its `batches` are counted from 0."""
        before = epoch * batches
        for first, last in self.spans:
            if stretch := range(start, min(batches, first - 1 - before)):
                yield stretch
            start = max(start, last - before)
        if stretch := range(start, batches):
            yield stretch


NO_SKIPS = Skips()
