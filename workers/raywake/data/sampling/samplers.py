"""Samplers, which change what an epoch's batches hold. A batch stays a pure function of the settings."""

import copy
import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np

from raywake.data.sampling.mixture import MixedOrder
from raywake.data.sampling.order import SampleOrder
from raywake.data.sampling.permutation import permute
from raywake.errors import InputError
from raywake.seeds import SeedDomain, derive

POOL_BATCHES = 256  # that are sorted by length together. Stored runs depend on it.


class Sampler(ABC):
    """Has a number for each sample of a dataset. Only the two below are public."""

    repeats = False  # whether a sample can come more than once in an epoch

    def __init__(self, values: Any, name: str) -> None:
        self._name = name
        try:
            self._values = np.array(values.tolist() if hasattr(values, "tolist") else list(values), "<f8")
        except (TypeError, ValueError):
            raise InputError(f"{name} must be numbers, one for each sample; got {values!r:.60}.") from None
        if self._values.ndim != 1:
            raise InputError(
                f"{name} must be one number for each sample; got the shape {self._values.shape}."
            )
        wrong = np.flatnonzero(~np.isfinite(self._values) | (self._values < 0))
        if len(wrong):
            raise InputError(
                f"{name}[{wrong[0]}] is {self._values[wrong[0]]}. Each must be finite, and 0 or more."
            )
        self.fingerprint = f"{name}:{hashlib.sha256(self._values.data).hexdigest()[:16]}"

    def applied_to(self, order: SampleOrder, samples: int) -> SampleOrder:
        """The order with this sampler, for a dataset of so many samples."""
        if len(self._values) != samples:
            raise InputError(
                f"There are {len(self._values)} {self._name}, and the dataset has {samples} samples."
            )
        return replace(order, sampler=self)

    @abstractmethod
    def batches(self, order: SampleOrder, epoch: int, start: int) -> Iterator[np.ndarray]:
        """What `SampleOrder.epoch` gives, made from the batches of the same order without a sampler."""


class WeightedSampler(Sampler):
    """Draws each sample in proportion to its weight.

    The weights, end to end, are cut into `epoch_size` equal parts, and an epoch draws once in each part. So
    a sample's count is within 2 of its share, where independent draws would miss a third of the data. The
    parts follow the stored order, which lets shards be shuffled in lanes and windows as usual.

    Args:
        weights: a number for each sample. A sample of weight 0 is never drawn.
        epoch_size: the draws in an epoch. By default, as many as there are samples.
    """

    repeats = True

    def __init__(self, weights: Any, epoch_size: int | None = None) -> None:
        super().__init__(weights, "weights")
        if not self._values.any():
            raise InputError("weights needs a number above 0.")
        if epoch_size is not None and not (isinstance(epoch_size, int | np.integer) and epoch_size > 0):
            raise InputError(f"epoch_size must be a whole number above 0; got {epoch_size!r}.")
        self._draws = int(epoch_size or len(self._values))
        totals = np.cumsum(self._values / self._values.max())
        self._ends = totals * (self._draws / totals[-1])  # of each sample, on a line as long as the epoch
        self._shard_ends = self._ends[-1:]
        self._last = int(np.flatnonzero(self._values)[-1])

    def applied_to(self, order: SampleOrder, samples: int) -> SampleOrder:
        if isinstance(order, MixedOrder):
            raise InputError(
                "A WeightedSampler replaces the dataset's weights and epoch_size. Leave those out."
            )
        sampler = copy.copy(self)
        sampled = Sampler.applied_to(sampler, order, samples)
        sampler._shard_ends = np.append(0, self._ends)[np.cumsum(order.shard_sizes, dtype=np.int64)]
        return replace(sampled, shard_sizes=(self._draws,))

    def batches(self, order: SampleOrder, epoch: int, start: int) -> Iterator[np.ndarray]:
        def draw(parts: np.ndarray) -> np.ndarray:
            bits = derive(order.seed, SeedDomain.SAMPLER, epoch, parts.astype(np.uint64))
            return parts + (bits >> 11) * 2.0**-53

        # A part that lies across a shard's end goes with the shard that its draw falls in.
        across = self._shard_ends[:-1].astype(np.int64)
        ends = np.minimum(across + (draw(across) < self._shard_ends[:-1]), self._draws)
        order = replace(order, shard_sizes=tuple(np.diff([0, *ends, self._draws]).tolist()))
        if order.window and self._draws < len(self._values):  # or it would reach over more shards
            order = replace(order, window=max(1, order.window * self._draws // len(self._values)))
        for parts in order.epoch(epoch, start):
            yield np.minimum(self._ends.searchsorted(draw(parts), side="right"), self._last)


class LengthSampler(Sampler):
    """Puts samples of similar length in a batch. Each still comes once in an epoch.

    The shuffled epoch is cut into pools of up to 256 batches. A pool is sorted by length and cut into
    batches again, and those are shuffled. Shards' lanes are sorted apart, so each rank keeps to its own.

    Args:
        lengths: a number for each sample.
    """

    def __init__(self, lengths: Any) -> None:
        super().__init__(lengths, "lengths")

    def batches(self, order: SampleOrder, epoch: int, start: int) -> Iterator[np.ndarray]:
        size = order.batch_size
        full = min(order.batches, order.samples // size)
        pools = -(-full // _most_in_pool(order))
        for number in range(pools):  # equal ones, or a small last pool would hardly be sorted
            first, stop = full * number // pools, full * (number + 1) // pools
            if stop <= start:
                continue
            batches = self._sorted(
                order, np.stack(list(islice(order.epoch(epoch, first), stop - first))), first
            )
            if order.shuffle:
                key = derive(order.seed, SeedDomain.SAMPLER, epoch, number)
                batches = batches[permute(np.arange(len(batches)), len(batches), key)]
            yield from batches[max(0, start - first) :]
        yield from order.epoch(epoch, max(full, start))  # a short last batch stays last

    def _sorted(self, order: SampleOrder, batches: np.ndarray, first: int) -> np.ndarray:
        """Sort each lane's samples over the places that the lane has in these [batches, batch size]."""
        positions = first * order.batch_size + np.arange(batches.size).reshape(batches.shape)
        lanes = np.sort(positions % order.lanes, axis=1).ravel()
        indices = batches.ravel()
        result = np.empty_like(indices)
        result[lanes.argsort(kind="stable")] = indices[np.lexsort((self._values[indices], lanes))]
        return result.reshape(batches.shape)


def _most_in_pool(order: SampleOrder) -> int:
    """A pool of shards is no longer than a window of each lane, so that the cache can hold it."""
    streams = order.streams if isinstance(order, MixedOrder) else [order]
    window = sum(stream.window or 0 for stream in streams)
    return min(POOL_BATCHES, max(1, window * order.lanes // order.batch_size)) if window else POOL_BATCHES


def with_sampler(order: SampleOrder, sampler: Any, samples: int) -> SampleOrder:
    if sampler is None:
        return order
    if not isinstance(sampler, Sampler):
        raise InputError(
            f"A sampler must be a WeightedSampler or a LengthSampler of raywake.data; got a "
            f"{type(sampler).__name__}, with which the order could not be resumed."
        )
    return sampler.applied_to(order, samples)
