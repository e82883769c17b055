"""Finds and decodes the samples of a `StreamingDataset`. This is the side of it that loaders use."""

import copy
import hashlib
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import accumulate
from typing import Any, Self, TypeVar

import numpy as np

from raywake.errors import DamageError
from raywake.streaming.cache.open_shards import OpenShards
from raywake.streaming.mds.columns import Columns
from raywake.streaming.mds.decoding import UNDECODABLE, Decoder
from raywake.streaming.selection import SampleSubset

T = TypeVar("T")


class ShardReader:
    """Reads samples by index, without the dataset's transform. `dataset.reader_of` gives a dataset's reader.

    Attributes:
        open_shards: the shards of all locations, end to end.
        streams: for each location, the numbers of its shards.
        cache_limit: in bytes, or None.
        weights, epoch_size: as the dataset was given them.
        is_plain: whether the dataset gives the same samples as this reader: no transform, decoder
            function or `__getitem__` of the user's runs on them.
        size: the number of samples.
        subset: which of the stored samples those are.
        unpack: for shards that hold each whole sample in one value, makes the sample of its decoded record.
    """

    def __init__(
        self,
        open_shards: OpenShards,
        decoders: Mapping[Columns, Decoder],
        streams: Sequence[range],
        *,
        cache_limit: int | None,
        weights: Sequence[float] | None,
        epoch_size: int | None,
        is_plain: bool,
    ) -> None:
        self.open_shards = open_shards
        self.streams = streams
        self.cache_limit = cache_limit
        self.weights = weights
        self.epoch_size = epoch_size
        self.is_plain = is_plain
        self.subset = SampleSubset()
        self.unpack: Callable[[dict[str, Any]], dict[str, Any]] | None = None
        self._decoders = decoders
        self._starts = list(accumulate((shard.samples for shard in open_shards.shards), initial=0))
        self._start_array = np.array(self._starts)  # for many indices; the list is faster for one
        self.size = self._starts[-1]

    @property
    def has_columns(self) -> bool:
        """Whether a sample's keys are the stored columns, so that a batch can be decoded by column."""
        return self.unpack is None

    def restricted_to(self, subset: SampleSubset) -> Self:
        """A reader of one side of a split. It shares this one's open shards."""
        reader = copy.copy(self)
        reader.subset = subset
        reader.size = subset.count(self._starts[-1])
        if subset.shows_held:  # each held-out sample counts once
            reader.weights = reader.epoch_size = None
        return reader

    def shard_bounds(self) -> np.ndarray:
        """Shard n has the samples from `bounds[n]` up to `bounds[n + 1]`."""
        return self.subset.count(self._start_array)

    def shard_samples(self) -> np.ndarray:
        """The number of samples in each shard."""
        return np.diff(self.shard_bounds())

    def shard_bytes(self) -> np.ndarray:
        """The uncompressed size of each shard."""
        return np.array([shard.size for shard in self.open_shards.shards], np.int64)

    def cached_bytes(self) -> np.ndarray:
        """The bytes that each shard takes in the cache: 0 for one that is read in place."""
        numbers = range(len(self.open_shards.shards))
        return np.fromiter(map(self.open_shards.cached_bytes, numbers), np.int64)

    def fingerprint(self) -> str:
        """A hash of the shards' sizes and contents, as far as the index knows them, but not of their place.

        Checkpoints store it, so it must stay as it is.
        """
        facts = [(shard.samples, shard.size, shard.raw.digest) for shard in self.open_shards.shards]
        return hashlib.sha256(repr((facts, tuple(self.subset))).encode()).hexdigest()[:16]

    def locate(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each sample's shard, and its row there."""
        stored = self.subset.stored(indices)
        numbers = self._start_array.searchsorted(stored, "right") - 1
        return numbers, stored - self._start_array[numbers]

    def read_sample(self, index: int) -> dict[str, Any]:
        """The sample at an index from 0 up to `size`."""
        stored = self.subset.stored(index)
        number = bisect_right(self._starts, stored) - 1
        row = stored - self._starts[number]
        data, offsets, _ = self.open_shards[number]
        shard = self.open_shards.shards[number]
        try:
            sample = self._decoders[shard.columns].sample(data[offsets[row] : offsets[row + 1]])
        except ValueError as error:
            if not shard.raw.digest:  # without a hash, the damage may be in the cached copy alone
                self.open_shards.discard_cached(number)
            problem = f"Cannot read sample {row} of {self.open_shards.where(number)}: {error}"
            raise DamageError(f"{problem}. Check that file, and any decoder that you gave.") from None
        return sample if self.unpack is None else self.unpack(sample)

    def read_samples(self, indices: np.ndarray) -> list[dict[str, Any]]:
        """The same as `read_sample` for each index, but faster."""
        samples = self._decode_together(indices, Decoder.samples) if self.has_columns else None
        return samples or list(map(self.read_sample, indices.tolist()))

    def read_columns(self, indices: np.ndarray) -> dict[str, Any] | None:
        """The samples by column, or None if they do not all have the same columns."""
        if (columns := self._decode_together(indices, Decoder.batch)) is not None:
            return columns
        samples = list(map(self.read_sample, indices.tolist()))
        if any(sample.keys() != samples[0].keys() for sample in samples):
            return None
        return {name: [sample[name] for sample in samples] for name in samples[0]}

    def _decode_together(self, indices: np.ndarray, decode: Callable[[Decoder, Any], T]) -> T | None:
        """Returns None if the records must be decoded one by one: their columns differ, or one is damaged."""
        numbers, rows = (array.tolist() for array in self.locate(indices))
        shards, decoders = self.open_shards.shards, self._decoders
        decoder = decoders[shards[numbers[0]].columns]
        if len(decoders) > 1 and any(decoders[shards[number].columns] is not decoder for number in numbers):
            return None
        mapped = map(self.open_shards.__getitem__, numbers)
        records = [
            data[offsets[row] : offsets[row + 1]]
            for (data, offsets, _), row in zip(mapped, rows, strict=True)
        ]
        with suppress(*UNDECODABLE):  # read one by one, the error names its sample
            return decode(decoder, records)
        return None
