"""Finds and decodes the samples of a `StreamingDataset`. This is the side of it that loaders use."""

import copy
import hashlib
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import accumulate
from typing import Any, Self

import numpy as np

from raywake.errors import BadSampleError
from raywake.streaming.cache.open_shards import OpenShards
from raywake.streaming.image_threads import map_in_threads
from raywake.streaming.interface import Decoder, Map
from raywake.streaming.selection import SampleSubset, Subset
from raywake.streaming.values import UNDECODABLE

PHOTO_BYTES = 2**14  # smaller images decode faster in one thread


class ShardReader:
    """Reads samples by index, without the dataset's transform. `dataset.reader_of` gives a dataset's reader.

    Attributes:
        open_shards: the shards of all locations, end to end.
        streams: for each location, the numbers of its shards.
        cache_limit: in bytes, or None.
        weights, epoch_size: as the dataset was given them.
        transform: the dataset's, which this reader does not apply.
        runs_user_code: whether the dataset has a decoder function or a `__getitem__` of the user's.
        size: the number of samples.
        subset: which of the stored samples those are.
        unpack: for shards that hold each whole sample in one value, makes the sample of its decoded record.
    """

    def __init__(
        self,
        open_shards: OpenShards,
        decoders: Sequence[Decoder],
        streams: Sequence[range],
        *,
        cache_limit: int | None,
        weights: Sequence[float] | None,
        epoch_size: int | None,
        transform: Callable[[dict[str, Any]], Any] | None,
        runs_user_code: bool,
    ) -> None:
        """There is a decoder for each shard."""
        self.open_shards = open_shards
        self.streams = streams
        self.cache_limit = cache_limit
        self.weights = weights
        self.epoch_size = epoch_size
        self.transform = transform
        self.runs_user_code = runs_user_code
        self.subset: Subset = SampleSubset()
        self.unpack: Callable[[dict[str, Any]], dict[str, Any]] | None = None
        # Equal layouts share one decoder, so that a batch from several locations is decoded together.
        by_layout = {decoder.layout: decoder for decoder in dict.fromkeys(decoders)}
        shared = {decoder: by_layout[decoder.layout] for decoder in dict.fromkeys(decoders)}
        self._decoders = [shared[decoder] for decoder in decoders]
        self._has_one_layout = len(by_layout) == 1
        self._starts = list(accumulate((shard.samples for shard in open_shards.shards), initial=0))
        self._start_array = np.array(self._starts)  # for many indices; the list is faster for one
        self.size = self._starts[-1]
        has_images = any(decoder.has_images for decoder in shared)
        has_photos = has_images and self.shard_bytes().sum() >= PHOTO_BYTES * self.size
        self._map_images: Map = map_in_threads if has_photos else map

    @property
    def has_columns(self) -> bool:
        """Whether a sample's keys are the stored columns, so that a batch can be decoded by column."""
        return self.unpack is None

    def restricted_to(self, subset: Subset) -> Self:
        """A reader of one side of a split. It shares this one's open shards."""
        reader = copy.copy(self)
        reader.subset = subset
        reader.size = int(subset.count(self._starts[-1]))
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
        facts = [(shard.samples, shard.size, shard.digest) for shard in self.open_shards.shards]
        return hashlib.sha256(repr((facts, self.subset.facts)).encode()).hexdigest()[:16]

    def stamps(self) -> str | None:
        """A hash of the times of change of the files whose digests leave out most of their contents."""
        found = [getattr(shard, "stamp_beyond_digest", None) for shard in self.open_shards.shards]
        return hashlib.sha256(repr(found).encode()).hexdigest()[:16] if any(found) else None

    def locate(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each sample's shard, and its row there."""
        stored = self.subset.stored(indices)
        numbers = self._start_array.searchsorted(stored, "right") - 1
        return numbers, stored - self._start_array[numbers]

    def read_sample(self, index: int) -> dict[str, Any]:
        """The sample at an index from 0 up to `size`."""
        stored = int(self.subset.stored(index))
        number = bisect_right(self._starts, stored) - 1
        row = stored - self._starts[number]
        opened = self.open_shards[number]
        try:
            sample = self._decoders[number].sample(opened.record(row))
        except ValueError as error:
            # Without a hash, the damage may be in the cached copy alone.
            if not self.open_shards.shards[number].digest:
                self.open_shards.discard_cached(number)
            problem = f"Cannot read sample {row} of {self.open_shards.where(number)}: {error}"
            raise BadSampleError(f"{problem}. Check that file, and any decoder that you gave.") from None
        return sample if self.unpack is None else self.unpack(sample)

    def iterate(self, indices: np.ndarray) -> Iterator[dict[str, Any]]:
        """Yield `read_sample` for each index. Photos are decoded in threads, only a few ahead."""
        return self._map_images(self.read_sample, indices.tolist())

    def read_samples(self, indices: np.ndarray) -> list[dict[str, Any]]:
        """The same as `read_sample` for each index, but faster."""
        if self.has_columns and (decoder := self._common_decoder(indices)):
            records = self._records(indices)
            with suppress(*UNDECODABLE):  # read one by one, the error names its sample
                return decoder.samples(records, self._map_images)
        return list(self.iterate(indices))

    def read_columns(self, indices: np.ndarray) -> dict[str, Any] | None:
        """The samples by column, or None if they do not all have the same columns."""
        if decoder := self._common_decoder(indices):
            records = self._records(indices)
            with suppress(*UNDECODABLE):
                return decoder.batch(records, self._map_images)
        samples = list(self.iterate(indices))
        if any(sample.keys() != samples[0].keys() for sample in samples):
            return None
        return {name: [sample[name] for sample in samples] for name in samples[0]}

    def _common_decoder(self, indices: np.ndarray) -> Decoder | None:
        """None if the samples' columns differ."""
        if self._has_one_layout:
            return self._decoders[0]
        decoders = {self._decoders[number] for number in self.locate(indices)[0].tolist()}
        return decoders.pop() if len(decoders) == 1 else None

    def _records(self, indices: np.ndarray) -> list[Any]:
        numbers, rows = (array.tolist() for array in self.locate(indices))
        opened = map(self.open_shards.__getitem__, numbers)
        return [shard.record(row) for shard, row in zip(opened, rows, strict=True)]
