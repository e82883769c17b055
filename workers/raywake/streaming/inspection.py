"""Describes, reads and verifies stored shards, for `raywake shard`. Nothing is left in a cache."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from raywake.errors import InputError
from raywake.storage.retry import RetryPolicy
from raywake.streaming.cache.disk import Cache
from raywake.streaming.cache.download import Access
from raywake.streaming.dataset import StreamingDataset
from raywake.streaming.mds.decoding import RecordDecoder
from raywake.streaming.mds.encodings import PICKLE
from raywake.streaming.mds.fetcher import MdsFetcher
from raywake.streaming.mds.index import Index, Shard, read_index
from raywake.streaming.remote import Remote, open_remote
from raywake.streaming.values import Reading

TIMEOUT = 60.0
RETRY_SECONDS = 10.0
THREADS = 4


class Verification(NamedTuple):
    """What `verify` found. Shards without samples are not counted."""

    samples: int
    shards: int
    unhashed_shards: int  # in which an altered value would not show
    problems: list[str]  # one for each shard that is missing or corrupt


def describe(location: str) -> dict[str, Any]:
    """What the index says, as JSON values. No shard is read."""
    remote, (name, shards, metadata) = _open(location)
    columns: dict[str, dict[str, None]] = {}
    for layout in dict.fromkeys(shard.columns for shard in shards):
        for column, encoding in zip(layout.names, layout.encodings, strict=True):
            columns.setdefault(column, {})[encoding] = None
    stored = [(shard.compressed or shard.raw).size for shard in shards]
    return {
        "index": remote.where(name),
        "version": 2 if name.endswith(".json") else 1,
        "samples": sum(shard.samples for shard in shards),
        "shards": len(shards),
        "bytes": sum(shard.size for shard in shards),
        "stored_bytes": None if None in stored else sum(filter(None, stored)),
        "largest_shard_bytes": max((shard.size for shard in shards), default=0),
        "compression": sorted({shard.compression for shard in shards if shard.compression}),
        "hashed_shards": sum(map(_has_hash, shards)),
        "columns": {column: " or ".join(encodings) for column, encodings in columns.items()},
        "metadata": metadata,
    }


def read_samples(
    location: str, start: int, limit: int | None, columns: Sequence[str] | None, allow_pickle: bool
) -> Iterator[dict[str, Any]]:
    """Yield up to `limit` samples in stored order, from the index `start` on."""
    remote, index = _open(location)
    in_place = remote.directory and not any(shard.compressed for shard in index.shards)
    with _temporary_cache(index) as cache:
        cache_dir = None if in_place else cache.directory
        dataset = StreamingDataset(
            location, cache_dir, cache.limit, columns=columns, allow_pickle=allow_pickle
        )
        for number in range(len(dataset))[start:][:limit]:
            yield dataset[number]


def verify(location: str, progress: Callable[[int, float], None]) -> Verification:
    """Check each shard's size and hash, and decode each sample. Nothing is unpickled.

    After each shard, `progress` gets the number of samples so far, and the fraction of the shards done.
    """
    remote, index = _open(location)
    shards = [shard for shard in index.shards if shard.samples]
    problems = []
    samples = 0
    with _temporary_cache(index) as cache:
        in_place = remote.directory is not None
        fetcher = MdsFetcher(Access(remote, cache, in_place, verify=True, retry_seconds=RETRY_SECONDS))
        pool = ThreadPoolExecutor(THREADS)
        try:
            for number, problem in enumerate(pool.map(partial(_first_problem, fetcher), shards)):
                if problem:
                    problems.append(problem)
                samples += shards[number].samples
                progress(samples, (number + 1) / len(shards))
        finally:
            pool.shutdown(cancel_futures=True)
    return Verification(samples, len(shards), sum(not _has_hash(shard) for shard in shards), problems)


def _open(location: str) -> tuple[Remote, Index]:
    remote = open_remote(location, TIMEOUT)
    return remote, read_index(remote, RetryPolicy(), "This command reads only MDS shards.")


@contextmanager
def _temporary_cache(index: Index) -> Iterator[Cache]:
    """A cache that is just large enough for a shard in each thread."""
    limit = THREADS * max((shard.size for shard in index.shards), default=1)
    with TemporaryDirectory(prefix="raywake-") as directory:
        yield Cache(directory, max(1, limit), 2 * TIMEOUT)


def _has_hash(shard: Shard) -> bool:
    return bool(shard.raw.digest or (shard.compressed and shard.compressed.digest))


def _first_problem(fetcher: MdsFetcher, shard: Shard) -> str | None:
    columns = shard.columns
    safe = [name for name, how in zip(columns.names, columns.encodings, strict=True) if how != PICKLE]
    decoder = RecordDecoder(columns, Reading(safe))
    try:
        opened = fetcher.open(shard, fetcher.entry(shard))
    except InputError as error:
        return str(error)
    for row in range(shard.samples):
        try:
            decoder.sample(opened.record(row))
        except ValueError as error:
            return f"Sample {row} of {fetcher.where(shard)} is damaged: {error}."
    return None
