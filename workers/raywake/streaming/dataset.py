"""MDS shards, Parquet files or WebDataset tars as a sized, indexable dataset."""

import copy
import math
import operator
import os
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from functools import partial
from numbers import Real
from typing import Any, Self

import numpy as np

from raywake.errors import InputError
from raywake.files import cache_directory
from raywake.files.class_labels import shared_classes
from raywake.sizes import parse_size
from raywake.storage.path import StoragePath
from raywake.streaming.cache.disk import Cache, CacheTooSmallError
from raywake.streaming.cache.download import Fetcher
from raywake.streaming.cache.open_shards import OpenShards
from raywake.streaming.cache.prefetch import Prefetcher
from raywake.streaming.defaults import current_defaults
from raywake.streaming.formats import open_catalog
from raywake.streaming.interface import Decoder, Shard
from raywake.streaming.remote import Location
from raywake.streaming.selection import ListedSubset, SampleSubset, Subset
from raywake.streaming.shard_reader import ShardReader
from raywake.streaming.stored_files import StoredFile, stored_files
from raywake.streaming.values import Decoders, Reading

SHARDS_AHEAD = 4  # when iterating in stored order


class StreamingDataset:
    """The samples of MDS shards, Parquet files or WebDataset tars, as dicts. See docs/data.md.

    Args:
        location: a directory, a file or a glob, as a path, URI or URL; or a list of them, laid end to end.
        cache_dir: where shards are fetched to. Without it, local MDS and tar files are read in place.
        cache_limit: the most that the cache may hold, in bytes or as text such as "20GB".
        weights: for a list of locations, each one's share of a loader's batches.
        epoch_size: how many samples a loader's epoch has. By default, as many as are stored.
        columns: the columns to read. By default, all.
        decoders: by column, a function of its bytes or an encoding's name, in place of its own encoding.
        transform: a function that each sample goes through.
        min_image_size: images may be decoded smaller, down to this shorter side, where that is faster.
        allow_pickle: whether to read pickled columns, which can run any code.
        verify: whether to check a shard against its hash in the index.
        retry_seconds: how long a failing download is tried again.
        timeout: how many seconds a connection may stay silent.

    Attributes:
        columns: the encoding or type of each stored column, by name.
        nbytes: the size of all the shards, uncompressed.
        metadata: what the writer was given as `metadata`; for a list of locations, the first one's.
    """

    def __init__(
        self,
        location: Location | Sequence[Location],
        cache_dir: str | os.PathLike[str] | None = None,
        cache_limit: int | str | None = None,
        *,
        weights: Sequence[float] | None = None,
        epoch_size: int | None = None,
        columns: Sequence[str] | None = None,
        decoders: Decoders | None = None,
        transform: Callable[[dict[str, Any]], Any] | None = None,
        min_image_size: int | None = None,
        allow_pickle: bool = False,
        verify: bool = True,
        retry_seconds: float | None = None,
        timeout: float = 60.0,
    ) -> None:
        locations = [location] if isinstance(location, str | os.PathLike | StoragePath) else list(location)
        _check_mixing(len(locations), weights, epoch_size)
        defaults = current_defaults()
        cache_dir = defaults.cache_dir if cache_dir is None else cache_dir
        cache_limit = defaults.cache_limit if cache_limit is None else cache_limit
        retry_seconds = defaults.retry_seconds if retry_seconds is None else retry_seconds
        if not (timeout > 0 and retry_seconds >= 0):
            raise InputError("timeout must be above 0, and retry_seconds at least 0.")
        if min_image_size is not None and not (isinstance(min_image_size, int) and min_image_size > 0):
            raise InputError(f"min_image_size must be a whole number above 0; got {min_image_size!r}.")
        limit = None if cache_limit is None else parse_size(cache_limit, "cache_limit")
        cache = Cache(cache_dir or cache_directory(), limit, 2 * timeout)
        overrides = decoders or {}
        wanted = [columns] if isinstance(columns, str) else columns
        reading = Reading(wanted, overrides, allow_pickle, min_image_size)

        shards: list[Shard] = []
        fetchers: list[Fetcher[Any]] = []
        shard_decoders: list[Decoder] = []
        streams: list[range] = []
        self.columns: dict[str, str] = {}
        self.metadata: dict[str, Any] = {}
        classes: dict[str, list[str]] = {}
        for item in locations:
            catalog = open_catalog(item, reading, cache, not cache_dir, verify, retry_seconds, timeout)
            if not streams:
                self.metadata = catalog.metadata
            names = catalog.metadata.get("classes")
            if isinstance(names, list) and "label" in (catalog.columns if wanted is None else wanted):
                classes[str(item)] = names
            streams.append(range(len(shards), len(shards) + len(catalog.shards)))
            shards += catalog.shards
            fetchers += [catalog.fetcher] * len(catalog.shards)
            shard_decoders += catalog.decoders
            self.columns.update(catalog.columns)

        if len(classes) > 1:
            self.metadata = self.metadata | {"classes": shared_classes("label", classes)}
        self.nbytes = sum(shard.size for shard in shards)
        unknown = overrides.keys() - self.columns.keys()
        if self.columns and unknown:
            known = ", ".join(self.columns)
            raise InputError(f"decoders: there is no column {min(unknown)}. There are: {known}.")
        has_own_getitem = type(self).__getitem__ is not StreamingDataset.__getitem__
        self._shard_reader = ShardReader(
            OpenShards(shards, fetchers),
            shard_decoders,
            streams,
            cache_limit=limit,
            weights=weights,
            epoch_size=epoch_size,
            transform=transform,
            runs_user_code=has_own_getitem or any(map(callable, overrides.values())),
        )
        _prepare_cache(cache, self._shard_reader)

    def __len__(self) -> int:
        return self._shard_reader.size

    def __getitem__(self, index: int) -> Any:
        size = len(self)
        index = operator.index(index)
        if not -size <= index < size:
            raise IndexError(f"The dataset has {size} samples, and so no sample {index}.")
        reader = self._shard_reader
        sample = reader.read_sample(index % size)
        return sample if reader.transform is None else reader.transform(sample)

    def __iter__(self) -> Iterator[Any]:
        """Yield the samples in stored order, while the next shards are fetched."""
        reader = self._shard_reader
        bounds = reader.shard_bounds().tolist()
        numbers = (number for number in range(len(bounds) - 1) if bounds[number] < bounds[number + 1])
        prefetcher = Prefetcher(reader.open_shards, SHARDS_AHEAD, 0, reader.cache_limit)
        for number in prefetcher.follow(numbers, list):
            yield from map(self.__getitem__, range(bounds[number], bounds[number + 1]))

    def split(self, fraction: float) -> tuple[Self, Self]:
        """Two datasets: the rest, and this fraction of the samples, taken at even distances."""
        ratio = Fraction(fraction).limit_denominator(10**6) if 0 < fraction < 1 else 0
        if not 0 < ratio < 1 or self._is_split:
            raise InputError(f"A dataset splits once, by a fraction between 0 and 1; got {fraction}.")
        return self._sides(partial(SampleSubset, ratio.numerator, ratio.denominator))

    def set_apart(self, indices: Sequence[int] | np.ndarray) -> tuple[Self, Self]:
        """Two datasets: the rest, and the samples at these indices. Both keep the stored order."""
        given = np.asarray(indices)
        are_indices = given.dtype.kind in "iu" and ((given >= 0) & (given < len(self))).all()
        if self._is_split or given.ndim != 1 or (given.size and not are_indices):
            raise InputError(f"A dataset splits once, by whole numbers from 0 to {len(self) - 1}.")
        return self._sides(partial(ListedSubset, np.unique(given)))

    def files(self) -> Iterator[StoredFile]:
        """The files that hold samples, in stored order, whatever a split shows of them."""
        return stored_files(self._shard_reader)

    @property
    def _is_split(self) -> bool:
        return self._shard_reader.subset != SampleSubset()

    def _sides(self, subset_of: Callable[[bool], Subset]) -> tuple[Self, Self]:
        rest, held = copy.copy(self), copy.copy(self)
        for part in (rest, held):
            part._shard_reader = self._shard_reader.restricted_to(subset_of(part is held))
        return rest, held


def reader_of(dataset: StreamingDataset) -> ShardReader:
    """The dataset's internals, for `raywake.data`, which orders and batches its samples."""
    return dataset._shard_reader


def _prepare_cache(cache: Cache, reader: ShardReader) -> None:
    """If any shard goes through the cache, check that it is usable and can hold the largest one."""
    sizes = reader.cached_bytes()
    if not sizes.any():
        return
    needed = int(sizes.max())
    if cache.limit is not None and cache.limit < needed:
        largest = reader.open_shards.where(int(sizes.argmax()))
        raise CacheTooSmallError.of(cache.limit, largest, needed)
    cache.prepare()


def _check_mixing(streams: int, weights: Sequence[float] | None, epoch_size: int | None) -> None:
    if not streams:
        raise InputError("A StreamingDataset needs a location; got an empty list.")
    if weights is not None and not (
        len(weights) == streams
        and all(isinstance(weight, Real) and 0 <= weight < math.inf for weight in weights)
        and any(weights)
    ):
        raise InputError(
            f"weights must be a number for each of the {streams} locations, none below 0 and not all 0; "
            f"got {weights}."
        )
    if epoch_size is not None and not (isinstance(epoch_size, int) and epoch_size > 0):
        raise InputError(f"epoch_size must be a whole number above 0; got {epoch_size!r}.")
