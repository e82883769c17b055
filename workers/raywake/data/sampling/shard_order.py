"""Chooses the lanes and the window for a dataset of shards, and works out the cache that they need.

A lane is a contiguous part of an epoch's shuffled shards: mosaicml-streaming's canonical node. The window
is how many samples of a lane are shuffled together: its shuffle block. `SampleOrder` defines both.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from raywake.data.sampling.mixture import MixedOrder, apportion
from raywake.data.sampling.order import SampleOrder
from raywake.data.sampling.partition import Partitioner
from raywake.errors import InputError
from raywake.seeds import SeedDomain, derive
from raywake.sizes import format_size
from raywake.streaming.shard_reader import ShardReader

# A run that names neither setting is resumed with these again, so they must stay as they are.
LANES = 16
WINDOW_BYTES = 2**28
WINDOW_SHARDS = 4, 16  # the fewest and the most
SAMPLES_AHEAD, BATCHES_AHEAD = 2**18, 64  # the most that is looked ahead: whichever is more
UNSHUFFLED_SHARDS_AHEAD = 4


def default_lanes(batch_size: int) -> int:
    """A divisor of the batch size if one is near, since each rank then keeps to the same lanes."""
    divisors = [count for count in range(LANES // 2, 2 * LANES + 1) if batch_size % count == 0]
    return min(divisors, key=lambda count: abs(count - LANES), default=min(batch_size, LANES))


@dataclass(frozen=True)
class _Stream:
    """The shards of one stream: for each, its samples, its bytes, and its bytes in the cache."""

    samples: np.ndarray
    sizes: np.ndarray
    cached: np.ndarray

    @property
    def usual_samples(self) -> int:
        """The median number of samples in a shard. Unlike the mean, a short last shard does not move it."""
        if not len(self.samples):
            return 1
        return max(1, int(np.sort(self.samples)[len(self.samples) // 2]))

    def default_window(self, fraction: float) -> int:
        shards = np.clip(WINDOW_BYTES * len(self.sizes) // max(1, self.sizes.sum()), *WINDOW_SHARDS)
        return self.usual_samples * max(1, round(int(shards) * fraction))

    def cache_needed(self, lanes: int, of_lanes: int, extent: float) -> int:
        """The bytes for `extent` samples in a row, in each of `lanes` of the order's `of_lanes` lanes."""
        total = int(self.cached.sum())
        samples = int(self.samples.sum())
        if not total or not samples:
            return 0
        largest = int(self.cached.max())
        usual = min(largest, self.usual_samples * total // samples)
        shards = math.ceil(min(extent, samples / of_lanes) / self.usual_samples)
        return min(total, lanes * (shards * usual + largest))  # one more, as a stretch may start mid-shard


class ShufflePlanner:
    """Makes the sample orders of one dataset of shards, and says how much look-ahead and cache they need."""

    def __init__(self, reader: ShardReader) -> None:
        self._limit = reader.cache_limit
        self._identity: dict[str, Any] = {"fingerprint": reader.fingerprint(), "stamps": reader.stamps()}
        self._is_mixture = reader.weights is not None or reader.epoch_size is not None
        arrays = reader.shard_samples(), reader.shard_bytes(), reader.cached_bytes()
        parts = reader.streams if self._is_mixture else [range(len(reader.open_shards.shards))]
        self._streams = [_Stream(*(array[part.start : part.stop] for array in arrays)) for part in parts]
        sizes = [int(stream.samples.sum()) for stream in self._streams]
        weights = sizes if reader.weights is None else reader.weights
        epoch_size = reader.epoch_size or reader.size
        self._counts = apportion(epoch_size, weights) if any(weights) else (0,) * len(sizes)
        for number, (weight, count) in enumerate(zip(weights, self._counts, strict=True), 1):
            if weight and not count and reader.size and reader.weights is not None:
                raise InputError(
                    f"weights: location {number} would never be read: its share is under one of an epoch's "
                    f"{sum(self._counts)} samples. Raise its weight or epoch_size, or give it the weight 0."
                )
        self._fractions = [count / max(1, sum(self._counts)) for count in self._counts]

    def order(
        self, batch_size: int, lanes: int | None = None, window: int | None = None, **settings: Any
    ) -> SampleOrder:
        # An empty order checks the settings, and fills in their defaults.
        plain = SampleOrder((), batch_size, lanes=1 if lanes is None else lanes, window=window, **settings)
        lanes = (lanes or default_lanes(batch_size)) if plain.shuffle else 1

        def order_of(stream: _Stream, fraction: float, **own: Any) -> SampleOrder:
            width = (window or stream.default_window(fraction)) if plain.shuffle else None
            return SampleOrder(
                tuple(stream.samples.tolist()), batch_size, lanes=lanes, window=width, **settings | own
            )

        if not self._is_mixture:
            return order_of(self._streams[0], 1, **self._identity)
        for number, (count, stream) in enumerate(zip(self._counts, self._streams, strict=True), 1):
            if count and not stream.samples.any():
                raise InputError(f"weights: location {number} has no samples. Give it the weight 0.")
        streams = tuple(
            order_of(*pair, seed=derive(plain.seed, SeedDomain.MIXTURE, number))
            for number, pair in enumerate(zip(self._streams, self._fractions, strict=True))
        )
        own: dict[str, Any] = {"lanes": lanes, "window": window} | self._identity | settings
        return MixedOrder((sum(self._counts),), batch_size, streams=streams, counts=self._counts, **own)

    def batches_ahead(self, order: SampleOrder) -> int:
        """How many batches to look ahead: as far as each lane's next window, or its next shard."""
        lanes = order.lanes if order.shuffle else max(order.lanes, UNSHUFFLED_SHARDS_AHEAD)
        reach = min(
            (
                max(window, stream.usual_samples) * lanes / fraction
                for stream, window, fraction in self._active_streams(order)
            ),
            default=0,
        )
        return min(math.ceil(reach / order.batch_size), max(SAMPLES_AHEAD // order.batch_size, BATCHES_AHEAD))

    def check_cache(
        self,
        order: SampleOrder,
        partitioner: Partitioner,
        ranks: Sequence[int],
        in_flight: int,
        prefix: str = "",
    ) -> None:
        """Refuse a cache in which these ranks would evict shards that they still need."""

        def needed(order: SampleOrder) -> int:
            lanes = lanes_taken(order, partitioner, ranks)
            moving = in_flight * order.batch_size / order.lanes  # samples of a lane that are being read
            return sum(
                stream.cache_needed(lanes, order.lanes, window + max(window, moving * fraction))
                for stream, window, fraction in self._active_streams(order)
            )

        if self._limit is None or not order.shuffle:
            return
        size = needed(order)
        if size <= self._limit:
            return
        widest = max(window for _, window, _ in self._active_streams(order))
        options = [
            (lanes * window, lanes, window)
            for lanes in range(1, order.lanes + 1)
            if order.batch_size % lanes == 0
            for window in {widest >> halvings for halvings in range(8)} - {0}
        ]
        fitting = (
            f"{prefix}lanes={lanes} and {prefix}window={window}"
            for _, lanes, window in sorted(options, reverse=True)
            if needed(self.order(order.batch_size, lanes, window)) <= self._limit
        )
        unshuffled = f"{prefix}shuffle=false" if prefix else "shuffle=False"
        raise InputError(
            f"{prefix}cache_limit is {format_size(self._limit)}, but shuffling with {order.lanes} lanes and "
            f"a window of {widest} samples needs {format_size(size)}. Raise it to that, or set "
            f"{next(fitting, unshuffled)}."
        )

    def _active_streams(self, order: SampleOrder) -> list[tuple[_Stream, int, float]]:
        """Each stream that the order draws on, with its window and its fraction of the samples."""
        orders = order.streams if isinstance(order, MixedOrder) else [order] * len(self._streams)
        triples = zip(self._streams, orders, self._fractions, strict=True)
        return [(stream, own.window or 1, fraction) for stream, own, fraction in triples if fraction]


def lanes_taken(order: SampleOrder, partitioner: Partitioner, ranks: Sequence[int]) -> int:
    """How many lanes these ranks draw on. Where lanes do not divide a batch, that varies between batches."""
    size = min(order.batch_size, max(order.samples, 1))
    taken = set[int]()
    batch_slices = [batch_slice for rank in ranks for batch_slice in partitioner(size, rank)]
    for first in range(0, order.lanes, math.gcd(size, order.lanes)):
        lanes = np.sort(np.arange(first, first + size) % order.lanes)
        taken.update(*(batch_slice.of(lanes).tolist() for batch_slice in batch_slices))
    return max(1, len(taken))
