"""MDS shards as a sized, indexable dataset."""

import copy
import hashlib
import math
import operator
import os
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from fractions import Fraction
from itertools import accumulate
from numbers import Real
from typing import Any, Self, TypeVar

import numpy as np

from raywake.errors import DamageError, InputError
from raywake.sizes import format_size, parse_size
from raywake.storage.path import StoragePath
from raywake.storage.retry import BRIEF_SECONDS, RetryPolicy
from raywake.streaming.cache.disk import Cache, default_directory
from raywake.streaming.cache.download import Fetcher
from raywake.streaming.cache.open_shards import OpenShards
from raywake.streaming.cache.prefetch import Prefetcher
from raywake.streaming.defaults import current_defaults
from raywake.streaming.mds.columns import Columns
from raywake.streaming.mds.decoding import UNDECODABLE, Decoder, Decoders
from raywake.streaming.mds.index import Shard, read_index
from raywake.streaming.remote import Location, open_remote
from raywake.streaming.selection import Selection

T = TypeVar("T")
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
        self._cache = Cache(cache_dir or default_directory(), limit, 2 * timeout)
        self._weights, self._epoch_size, self._transform = weights, epoch_size, transform
        self._has_own_code = transform is not None or any(map(callable, (decoders or {}).values()))

        shards: list[Shard] = []
        fetchers: list[Fetcher] = []
        self._streams: list[range] = []  # the shards of each location
        self._decoders: dict[Columns, Decoder] = {}
        self.metadata: dict[str, Any] = {}
        for remote in (open_remote(item, timeout) for item in locations):
            index = read_index(remote, RetryPolicy(min(retry_seconds, BRIEF_SECONDS)))
            filled = [shard for shard in index.shards if shard.samples]
            self._add_decoders(filled, remote.where(index.name), columns, decoders or {}, allow_pickle)
            self.metadata = self.metadata if self._streams else index.metadata
            self._streams.append(range(len(shards), len(shards) + len(filled)))
            in_place = remote.directory is not None and not cache_dir
            fetchers += [Fetcher(remote, self._cache, in_place, verify, retry_seconds)] * len(filled)
            shards += filled
        self._open_shards, self.nbytes = OpenShards(shards, fetchers), sum(shard.size for shard in shards)
        stored = {
            name: encoding
            for layout in self._decoders
            for name, encoding in zip(layout.names, layout.encodings, strict=True)
        }
        if stored and (unknown := (decoders or {}).keys() - stored.keys()):
            raise InputError(f"decoders: there is no column {min(unknown)}. There are: {', '.join(stored)}.")
        self.columns = stored
        self._starts = list(accumulate((shard.samples for shard in shards), initial=0))
        self._start_array = np.array(self._starts)
        self._selection = Selection()
        self._check_cache()

    def __len__(self) -> int:
        return self._selection.count(self._starts[-1])

    def __getitem__(self, index: int) -> Any:
        if not -(size := len(self)) <= (index := operator.index(index)) < size:
            raise IndexError(f"The dataset has {size} samples, and so no sample {index}.")
        stored = self._selection.stored(index % size)
        number = bisect_right(self._starts, stored) - 1
        sample = self._sample(number, stored - self._starts[number])
        return sample if self._transform is None else self._transform(sample)

    def __iter__(self) -> Iterator[Any]:
        """In stored order."""
        bounds = self._selection.count(self._start_array).tolist()
        numbers = (number for number in range(len(bounds) - 1) if bounds[number] < bounds[number + 1])
        for number in Prefetcher(self._open_shards, SHARDS_AHEAD, 0, self._cache.limit).follow(numbers, list):
            yield from map(self.__getitem__, range(bounds[number], bounds[number + 1]))

    def split(self, fraction: float) -> tuple[Self, Self]:
        """Two datasets: the rest, and this share of the samples, taken at even distances."""
        share = Fraction(fraction).limit_denominator(10**6) if 0 < fraction < 1 else 0
        if not 0 < share < 1 or self._selection.held:
            raise InputError(f"A dataset splits once, by a fraction between 0 and 1; got {fraction}.")
        rest, held = copy.copy(self), copy.copy(self)
        held._weights = held._epoch_size = None  # each of its samples counts once
        for part in (rest, held):
            part._selection = Selection(share.numerator, share.denominator, part is held)
        return rest, held

    def _add_decoders(
        self, shards: list[Shard], where: str, wanted: Sequence[str] | None, own: Decoders, pickles: bool
    ) -> None:
        wanted = [wanted] if isinstance(wanted, str) else wanted
        try:
            for layout in dict.fromkeys(shard.columns for shard in shards):
                twins = (other for other in self._decoders if layout.is_like(other))
                twin = next(twins, None)
                self._decoders[layout] = (
                    self._decoders[twin] if twin else Decoder(layout, wanted, own, pickles)
                )
        except InputError as error:
            raise InputError(f"{where}: {error}") from None

    def _check_cache(self) -> None:
        if not (sizes := self._cached_bytes()).any():
            return
        if self._cache.limit is not None and self._cache.limit < (needed := int(sizes.max())):
            raise InputError(
                f"cache_limit is {self._cache.limit} bytes, but {self._open_shards.where(int(sizes.argmax()))} "
                f"alone takes {needed}. Raise it to at least {format_size(needed)}."
            )
        self._cache.prepare()

    def _sample(self, number: int, row: int) -> dict[str, Any]:
        data, offsets, _ = self._open_shards[number]
        decoder = self._decoders[self._open_shards.shards[number].columns]
        try:
            return decoder.sample(data[offsets[row] : offsets[row + 1]])
        except ValueError as error:
            if not self._open_shards.shards[number].raw.digest:  # only a hash could clear the cache of blame
                self._open_shards.distrust(number)
            problem = f"Cannot read sample {row} of {self._open_shards.where(number)}: {error}"
            raise DamageError(f"{problem}. Check that file, and any decoder that you gave.") from None

    # The rest is for raywake.data, which orders and batches the samples.

    _has_columns = True  # false where a whole sample is packed into one value

    @property
    def _is_plain(self) -> bool:
        """Whether a sample is what its record decodes to, so that no code of the user's runs on it."""
        return not self._has_own_code and type(self).__getitem__ is StreamingDataset.__getitem__

    def _shard_sizes(self) -> np.ndarray:
        return np.diff(self._selection.count(self._start_array))

    def _cached_bytes(self) -> np.ndarray:
        return np.fromiter(
            map(self._open_shards.cached_bytes, range(len(self._open_shards.shards))), np.int64
        )

    def _fingerprint(self) -> str:
        """Of the shards' sizes and contents, as far as the index knows them, and not of their place."""
        facts = [(shard.samples, shard.size, shard.raw.digest) for shard in self._open_shards.shards]
        return hashlib.sha256(repr((facts, tuple(self._selection))).encode()).hexdigest()[:16]

    def _locate(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each sample's shard, and its row there."""
        stored = self._selection.stored(indices)
        numbers = self._start_array.searchsorted(stored, "right") - 1
        return numbers, stored - self._start_array[numbers]

    def _batch(self, indices: np.ndarray) -> dict[str, Any] | None:
        """The samples by column. None if they do not all have the same columns."""
        if (columns := self._decode_together(indices, Decoder.batch)) is not None:
            return columns
        samples = list(map(self.__getitem__, indices.tolist()))
        if any(sample.keys() != samples[0].keys() for sample in samples):
            return None
        return {name: [sample[name] for sample in samples] for name in samples[0]}

    def _samples(self, indices: np.ndarray) -> list[Any]:
        """The samples of a plain dataset, faster than one by one."""
        samples = self._decode_together(indices, Decoder.samples) if self._has_columns else None
        return samples or list(map(self.__getitem__, indices.tolist()))

    def _decode_together(self, indices: np.ndarray, decode: Callable[[Decoder, Any], T]) -> T | None:
        """None where the records must be decoded one by one: they differ in columns, or one is damaged."""
        numbers, rows = (array.tolist() for array in self._locate(indices))
        shards, decoders = self._open_shards.shards, self._decoders
        decoder = decoders[shards[numbers[0]].columns]
        if len(decoders) == 1 or all(decoders[shards[number].columns] is decoder for number in numbers):
            records = [
                data[offsets[row] : offsets[row + 1]]
                for (data, offsets, _), row in zip(
                    map(self._open_shards.__getitem__, numbers), rows, strict=True
                )
            ]
            with suppress(*UNDECODABLE):  # one by one, the error names its sample
                return decode(decoder, records)
        return None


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
