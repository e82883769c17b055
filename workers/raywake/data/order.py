"""Which samples make global batch n of an epoch. No I/O, no history and no rank in it."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from raywake.data.permutation import permute
from raywake.errors import InputError
from raywake.seeds import Stream, derive

VERSION = 1  # of the order itself: a stored position means nothing under another
BLOCK = 8192  # positions worked out at once, which spreads numpy's overhead over many batches


@dataclass(frozen=True)
class SampleOrder:
    """Each epoch shuffles the shards, lays them end to end, and cuts that line into `lanes` equal parts.

    Each lane is shuffled within windows of at most `window` samples, and a batch takes from the lanes in
    turn. A batch lists its samples lane by lane, so a rank that takes a slice of each batch stays in the
    same few lanes and needs only their shards. A dataset without shards is one shard; with the default
    of one lane and no window it gets a full shuffle. Without `shuffle`, the order is the stored one.
    """

    shard_sizes: tuple[int, ...]
    batch_size: int
    seed: int = 0
    shuffle: bool = True
    drop_last: bool = False
    lanes: int = 1
    window: int | None = None
    limit: int | None = None  # batches in an epoch

    def __post_init__(self) -> None:
        for name in ("batch_size", "lanes", "window", "limit"):
            if (value := getattr(self, name)) is not None and not (isinstance(value, int) and value > 0):
                raise InputError(f"{name} must be a whole number above 0; got {value!r}.")

    @cached_property
    def samples(self) -> int:
        return sum(self.shard_sizes)

    @cached_property
    def batches(self) -> int:
        count = self.samples // self.batch_size if self.drop_last else -(-self.samples // self.batch_size)
        return min(count, self.limit or count)

    def size_of(self, batch: int) -> int:
        return min(self.batch_size, self.samples - batch * self.batch_size)

    def settings(self) -> dict[str, Any]:
        """What must be the same for a stored position to mean the same."""
        names = "samples", "batch_size", "seed", "shuffle", "drop_last", "lanes", "window", "limit"
        return {"version": VERSION} | {name: getattr(self, name) for name in names}

    def epoch(self, epoch: int, start: int = 0) -> Iterator[np.ndarray]:
        """The sample indices of each global batch, from batch `start` on."""
        sizes = np.asarray(self.shard_sizes, np.int64)
        shards = permute(np.arange(len(sizes)), len(sizes), derive(self.seed, Stream.SHARDS, epoch))
        ends = np.cumsum(sizes[shards])
        shifts = np.cumsum(sizes)[shards] - ends  # from a place on the line to a sample index
        stop = min(self.samples, self.batches * self.batch_size)
        block = max(1, BLOCK // self.batch_size) * self.batch_size
        for first in range(start * self.batch_size, stop, block):
            indices = np.arange(first, min(first + block, stop))
            if self.shuffle:
                places = self._places(epoch, indices)
                indices = places + shifts[np.searchsorted(ends, places, side="right")]
            yield from np.split(indices, range(self.batch_size, len(indices), self.batch_size))

    def _places(self, epoch: int, positions: np.ndarray) -> np.ndarray:
        """The places on the epoch's line for some whole batches' positions."""
        positions = positions[np.lexsort((positions % self.lanes, positions // self.batch_size))]
        depth, lane = np.divmod(positions, self.lanes)
        shortest, longer = divmod(self.samples, self.lanes)
        lane_size = shortest + (lane < longer)
        windows = -(-lane_size // (self.window or self.samples))
        width = -(-lane_size // windows)  # equal windows, or a short last one would hardly mix
        window, place = np.divmod(depth, width)
        keys = derive(self.seed, Stream.WINDOW, epoch, lane.astype(np.uint64), window.astype(np.uint64))
        place = permute(place, np.minimum(width, lane_size - window * width), keys)
        return lane * shortest + np.minimum(lane, longer) + window * width + place
