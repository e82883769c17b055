"""MDS shards as a sized, indexable dataset."""

import copy
import math
import operator
import os
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from numbers import Real
from typing import Any, Self

from raywake.errors import InputError
from raywake.files import cache_directory
from raywake.sizes import format_size, parse_size
from raywake.storage.path import StoragePath
from raywake.storage.retry import BRIEF_SECONDS, RetryPolicy
from raywake.streaming.cache.disk import Cache
from raywake.streaming.cache.download import Fetcher
from raywake.streaming.cache.open_shards import OpenShards
from raywake.streaming.cache.prefetch import Prefetcher
from raywake.streaming.defaults import current_defaults
from raywake.streaming.mds.columns import Columns
from raywake.streaming.mds.decoding import Decoder, Decoders
from raywake.streaming.mds.index import Shard, read_index
from raywake.streaming.remote import Location, open_remote
from raywake.streaming.selection import SampleSubset
from raywake.streaming.shard_reader import ShardReader

SHARDS_AHEAD = 4  # when iterating in stored order


class StreamingDataset:
    """The samples of MDS shards, as dicts. docs/data.md explains the arguments.

    Args:
        location: a directory, URI or URL that holds an index; or a list of them, laid end to end.
        cache_dir: where shards are fetched to. Without it, a local directory is read in place.
        cache_limit: the most that the cache may hold, in bytes or as text such as "20GB".
        weights: for a list of locations, each one's share of a loader's batches.
        epoch_size: how many samples a loader's epoch has. By default, as many as are stored.
        columns: the columns to read. By default, all.
        decoders: by column, a function of its bytes or an encoding's name, in place of its own encoding.
        transform: a function that each sample goes through.
        allow_pickle: whether to read pickled columns, which can run any code.
        verify: whether to check a shard against its hash in the index.
        retry_seconds: how long a failing download is tried again.
        timeout: how many seconds a connection may stay silent.

    Attributes:
        columns: the encoding of each stored column, by name.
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
        limit = None if cache_limit is None else parse_size(cache_limit, "cache_limit")
        cache = Cache(cache_dir or cache_directory(), limit, 2 * timeout)
        overrides = decoders or {}

        shards: list[Shard] = []
        fetchers: list[Fetcher] = []
        streams: list[range] = []
        by_layout: dict[Columns, Decoder] = {}
        self.metadata: dict[str, Any] = {}
        for item in locations:
            remote = open_remote(item, timeout)
            index = read_index(remote, RetryPolicy(min(retry_seconds, BRIEF_SECONDS)))
            filled = [shard for shard in index.shards if shard.samples]
            try:
                _add_decoders(by_layout, filled, columns, overrides, allow_pickle)
            except InputError as error:
                raise InputError(f"{remote.where(index.name)}: {error}") from None
            if not streams:
                self.metadata = index.metadata
            streams.append(range(len(shards), len(shards) + len(filled)))
            in_place = remote.directory is not None and not cache_dir
            fetchers += [Fetcher(remote, cache, in_place, verify, retry_seconds)] * len(filled)
            shards += filled

        self.nbytes = sum(shard.size for shard in shards)
        self.columns = {
            name: encoding
            for layout in by_layout
            for name, encoding in zip(layout.names, layout.encodings, strict=True)
        }
        unknown = overrides.keys() - self.columns.keys()
        if self.columns and unknown:
            known = ", ".join(self.columns)
            raise InputError(f"decoders: there is no column {min(unknown)}. There are: {known}.")
        runs_user_code = (
            transform is not None
            or any(map(callable, overrides.values()))
            or type(self).__getitem__ is not StreamingDataset.__getitem__
        )
        self._transform = transform
        self._shard_reader = ShardReader(
            OpenShards(shards, fetchers),
            by_layout,
            streams,
            cache_limit=limit,
            weights=weights,
            epoch_size=epoch_size,
            is_plain=not runs_user_code,
        )
        _prepare_cache(cache, self._shard_reader)

    def __len__(self) -> int:
        return self._shard_reader.size

    def __getitem__(self, index: int) -> Any:
        size = len(self)
        index = operator.index(index)
        if not -size <= index < size:
            raise IndexError(f"The dataset has {size} samples, and so no sample {index}.")
        sample = self._shard_reader.read_sample(index % size)
        return sample if self._transform is None else self._transform(sample)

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
        if not 0 < ratio < 1 or self._shard_reader.subset.held:
            raise InputError(f"A dataset splits once, by a fraction between 0 and 1; got {fraction}.")
        rest, held = copy.copy(self), copy.copy(self)
        for part in (rest, held):
            subset = SampleSubset(ratio.numerator, ratio.denominator, shows_held=part is held)
            part._shard_reader = self._shard_reader.restricted_to(subset)
        return rest, held


def reader_of(dataset: StreamingDataset) -> ShardReader:
    """The dataset's internals, for `raywake.data`, which orders and batches its samples."""
    return dataset._shard_reader


def _add_decoders(
    by_layout: dict[Columns, Decoder],
    shards: list[Shard],
    wanted: Sequence[str] | None,
    overrides: Decoders,
    allow_pickle: bool,
) -> None:
    """Equal layouts share one decoder, so that a batch from several locations is decoded together."""
    if isinstance(wanted, str):
        wanted = [wanted]
    for layout in dict.fromkeys(shard.columns for shard in shards):
        shared = next((decoder for other, decoder in by_layout.items() if layout.is_like(other)), None)
        by_layout[layout] = shared or Decoder(layout, wanted, overrides, allow_pickle)


def _prepare_cache(cache: Cache, reader: ShardReader) -> None:
    """If any shard goes through the cache, check that it is usable and can hold the largest one."""
    sizes = reader.cached_bytes()
    if not sizes.any():
        return
    needed = int(sizes.max())
    if cache.limit is not None and cache.limit < needed:
        largest = reader.open_shards.where(int(sizes.argmax()))
        raise InputError(
            f"cache_limit is {cache.limit} bytes, but {largest} alone takes {needed}. "
            f"Raise it to at least {format_size(needed)}."
        )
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
