"""Chooses the lanes and the window for a dataset of shards, and works out the cache that they need."""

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
from raywake.streaming import StreamingDataset

# A run that names neither setting is resumed with these again, so they must stay as they are.
LANES = 16
WINDOW_BYTES, WINDOW_SHARDS = 2**28, (4, 16)
SAMPLES_AHEAD, BATCHES_AHEAD = 2**18, 64  # the most that is looked ahead: whichever is more


def default_lanes(batch_size: int) -> int:
    """A divisor of the batch size if one is near, since each rank then keeps to the same lanes."""
    divisors = [count for count in range(LANES // 2, 2 * LANES + 1) if batch_size % count == 0]
    return min(divisors, key=lambda count: abs(count - LANES), default=min(batch_size, LANES))


@dataclass(frozen=True)
class _Shards:
    """Those of one stream: the samples in each, its bytes, and its bytes in the cache."""

    samples: np.ndarray
    sizes: np.ndarray
    cached: np.ndarray

    @property
    def usual_samples(self) -> int:
        """In a shard. Unlike the mean, a short last one does not move it."""
        return max(1, int(np.sort(self.samples)[len(self.samples) // 2])) if len(self.samples) else 1

    def default_window(self, share: float) -> int:
        shards = np.clip(WINDOW_BYTES * len(self.sizes) // max(1, self.sizes.sum()), *WINDOW_SHARDS)
        return self.usual_samples * max(1, round(int(shards) * share))

    def cache_needed(self, lanes: int, of_lanes: int, extent: float) -> int:
        """For so many samples in a row in each of some lanes. Such a stretch need not start with a shard."""
        if not (total := int(self.cached.sum())) or not (samples := int(self.samples.sum())):
            return 0
        largest, shards = (
            int(self.cached.max()),
            math.ceil(min(extent, samples / of_lanes) / self.usual_samples),
        )
        return min(total, lanes * (shards * min(largest, self.usual_samples * total // samples) + largest))


class Lanes:
    def __init__(self, dataset: StreamingDataset) -> None:
        self._limit, self._fingerprint = dataset._cache.limit, dataset._fingerprint()
        stored = np.array([shard.size for shard in dataset._open_shards.shards], np.int64)
        arrays = dataset._shard_sizes(), stored, dataset._cached_bytes()
        self._is_mixture = dataset._weights is not None or dataset._epoch_size is not None
        parts = dataset._streams if self._is_mixture else [range(len(stored))]
        self._streams = [_Shards(*(array[part.start : part.stop] for array in arrays)) for part in parts]
        sizes = [int(stream.samples.sum()) for stream in self._streams]
        weights = sizes if dataset._weights is None else dataset._weights
        self._counts = (
            apportion(dataset._epoch_size or len(dataset), weights) if any(weights) else (0,) * len(sizes)
        )
        for number, (weight, count) in enumerate(zip(weights, self._counts, strict=True), 1):
            if weight and not count and len(dataset) and dataset._weights is not None:
                raise InputError(
                    f"weights: location {number} would never be read: its share is under one of an epoch's "
                    f"{sum(self._counts)} samples. Raise its weight or epoch_size, or give it the weight 0."
                )
        self._shares = [count / max(1, sum(self._counts)) for count in self._counts]

    def order(
        self, batch_size: int, lanes: int | None = None, window: int | None = None, **settings: Any
    ) -> SampleOrder:
        plain = SampleOrder((), batch_size, lanes=1 if lanes is None else lanes, window=window, **settings)
        lanes = (lanes or default_lanes(batch_size)) if plain.shuffle else 1

        def order_of(stream: _Shards, share: float, **own: Any) -> SampleOrder:
            width = (window or stream.default_window(share)) if plain.shuffle else None
            return SampleOrder(
                tuple(stream.samples.tolist()), batch_size, lanes=lanes, window=width, **settings | own
            )

        if not self._is_mixture:
            return order_of(self._streams[0], 1, fingerprint=self._fingerprint)
        for number, (count, stream) in enumerate(zip(self._counts, self._streams, strict=True), 1):
            if count and not stream.samples.any():
                raise InputError(f"weights: location {number} has no samples. Give it the weight 0.")
        streams = tuple(
            order_of(*pair, seed=derive(plain.seed, SeedDomain.MIXTURE, number))
            for number, pair in enumerate(zip(self._streams, self._shares, strict=True))
        )
        own: dict[str, Any] = {"lanes": lanes, "window": window, "fingerprint": self._fingerprint} | settings
        return MixedOrder((sum(self._counts),), batch_size, streams=streams, counts=self._counts, **own)

    def batches_ahead(self, order: SampleOrder) -> int:
        """As far as the next window of each lane, or the next shard."""
        reach = min(
            (
                max(window, stream.usual_samples) * max(order.lanes, 4 * (not order.shuffle)) / share
                for stream, window, share in self._parts(order)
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
            lanes, moving = lanes_taken(order, partitioner, ranks), in_flight * order.batch_size / order.lanes
            return sum(
                stream.cache_needed(lanes, order.lanes, window + max(window, moving * share))
                for stream, window, share in self._parts(order)
            )

        if self._limit is None or not order.shuffle or (size := needed(order)) <= self._limit:
            return
        widest = max(window for _, window, _ in self._parts(order))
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

    def _parts(self, order: SampleOrder) -> list[tuple[_Shards, int, float]]:
        """Each stream that the order draws on, with its window and its share of the samples."""
        orders = order.streams if isinstance(order, MixedOrder) else [order] * len(self._streams)
        triples = zip(self._streams, orders, self._shares, strict=True)
        return [(stream, own.window or 1, share) for stream, own, share in triples if share]


def lanes_taken(order: SampleOrder, partitioner: Partitioner, ranks: Sequence[int]) -> int:
    """How many lanes these ranks draw on. Where lanes do not divide a batch, that varies between batches."""
    size, taken = min(order.batch_size, max(order.samples, 1)), set[int]()
    batch_slices = [batch_slice for rank in ranks for batch_slice in partitioner(size, rank)]
    for first in range(0, order.lanes, math.gcd(size, order.lanes)):
        lanes = np.sort(np.arange(first, first + size) % order.lanes)
        taken.update(*(batch_slice.of(lanes).tolist() for batch_slice in batch_slices))
    return max(1, len(taken))
