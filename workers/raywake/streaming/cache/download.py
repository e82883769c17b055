"""Makes a shard readable on this machine, in place or through the cache. Each format has a subclass."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Generic, TypeVar

import pyarrow as pa

from raywake.errors import DamageError, InputError, RaywakeError
from raywake.storage.path import REQUESTS_AT_ONCE
from raywake.storage.retry import RetryPolicy
from raywake.streaming.cache.disk import Cache, CacheTooSmallError, Chunks
from raywake.streaming.cache.locks import Lock
from raywake.streaming.interface import OpenShard, Shard
from raywake.streaming.remote import Remote

T = TypeVar("T")
S = TypeVar("S", bound=Shard)
EXITING = threading.Event()  # ends the downloads that are under way
REQUEST_BYTES = 8 * 2**20
HASH_BYTES = 2**19  # a chunk that stays in the processor's cache


@dataclass(frozen=True)
class Access:
    """How the files of one location are reached.

    Attributes:
        in_place: whether a file that can be mapped as it is stays out of the cache.
    """

    remote: Remote
    cache: Cache
    in_place: bool
    verify: bool
    retry_seconds: float

    def retried(self, operation: Callable[[], T], name: str) -> T:
        # The index has been read with these credentials, so a refusal may be a passing one.
        retry = RetryPolicy(self.retry_seconds, was_let_in=True)
        return retry.attempt(operation, f"read {self.remote.where(name)}")

    def stamp(self, name: str) -> str:
        return self.retried(partial(self.remote.stamp, name), name)

    def for_each(self, function: Callable[[str], T], names: list[str]) -> Iterator[T]:
        """Map `function` over some files, in threads. An error names its file."""

        def call(name: str) -> T:
            with self.errors(name):
                return function(name)

        pool = ThreadPoolExecutor(REQUESTS_AT_ONCE if self.remote.directory is None else 2)
        try:
            yield from pool.map(call, names)
        finally:
            pool.shutdown(cancel_futures=True)

    @contextmanager
    def errors(self, name: str, missing: str = "is missing") -> Iterator[None]:
        """Turn what goes wrong with a file into an error that names it."""
        try:
            yield
        except CacheTooSmallError as error:
            raise CacheTooSmallError.of(self.cache.limit, self.remote.where(name), error.needed) from None
        except InputError:
            raise
        except (FileNotFoundError, NotADirectoryError):
            raise DamageError(f"{self.remote.where(name)} {missing}. Restore it.") from None
        except OSError as error:
            raise InputError(f"Cannot read {self.remote.where(name)}: {error.strerror or error}.") from None
        except ValueError as error:
            problem = f"{self.remote.where(name)} is damaged: {str(error).rstrip('.')}"
            raise DamageError(f"{problem}. Restore it, or write the shards again.") from None

    def changed(self, name: str) -> DamageError:
        return DamageError(
            f"{self.remote.where(name)} has changed since the dataset was opened. Restore it, or open the "
            "dataset again; a saved position does not carry over to other data."
        )


class Fetcher(ABC, Generic[S]):
    """Fetches the shards of one location. A subclass raises ValueError for bytes that are not sound."""

    missing = "is missing"
    estimates_size = False  # whether `cached_bytes` is only an estimate

    def __init__(self, access: Access) -> None:
        self.access = access
        self.remote, self.cache = access.remote, access.cache

    @abstractmethod
    def file_name(self, shard: S) -> str:
        """The stored file that holds the shard."""

    @abstractmethod
    def cached_bytes(self, shard: S) -> int:
        """What the shard takes in the cache: 0 if it is read in place."""

    @abstractmethod
    def entry_name(self, shard: S) -> str:
        """The shard's name in the cache, which changes when its contents do."""

    @abstractmethod
    def chunks(self, shard: S) -> Chunks:
        """The bytes to keep in the cache."""

    @abstractmethod
    def check(self, path: str, shard: S) -> None:
        """Check a local file against the shard's hash."""

    @abstractmethod
    def open_file(self, path: str, shard: S) -> OpenShard:
        """Map the stored file, or the one in the cache."""

    def needs_check(self, shard: S) -> bool:
        """Whether a shard that is read in place is checked against its hash first."""
        return False

    def opens_quickly(self, shard: S) -> bool:
        """Whether records are bytes, and it costs little to open the shard again for each of them."""
        return False

    def where(self, shard: S) -> str:
        return self.remote.where(self.file_name(shard))

    def entry(self, shard: S) -> str:
        """The shard's name in the cache. A shard that is read in place is checked, and has an empty name."""
        with self.access.errors(self.file_name(shard), self.missing):
            if not self.cached_bytes(shard):
                if self.needs_check(shard):
                    self.check(self.where(shard), shard)
                return ""
            entry = self.entry_name(shard)
        try:
            if self.access.verify:  # a loss of power can leave holes in an earlier copy
                self.check(self.cache.path(entry), shard)
        except ValueError:
            self.cache.discard(self.cache.path(entry))
        except OSError:
            pass  # there is none yet, or `hold` will say what is wrong with the cache
        return entry

    def hold(self, shard: S, entry: str, blocking: bool) -> Lock | None:
        """Download the shard unless it is cached, and lock it, as `Cache.hold` does."""
        name = self.file_name(shard)
        chunks = partial(self._until_exit, shard)
        attempt = partial(
            self.cache.hold, entry, self.cached_bytes(shard), chunks, blocking, self.estimates_size
        )
        with self.access.errors(name, self.missing):
            try:
                return self.access.retried(attempt, name)
            except ValueError as error:
                if self.remote.directory or isinstance(error, InputError):
                    raise
                return self.access.retried(attempt, name)  # it may have been corrupted on the way

    def open(self, shard: S, entry: str) -> OpenShard:
        if not entry:
            with self.access.errors(self.file_name(shard), self.missing):
                return self.open_file(self.where(shard), shard)
        while True:
            held = self.hold(shard, entry, blocking=True)
            assert held is not None
            with held, self.access.errors(self.file_name(shard), self.missing):
                try:
                    return self.open_file(held.path, shard)
                except FileNotFoundError:
                    continue  # another process has just evicted it
                except ValueError:
                    self.cache.discard(held.path)
                    raise

    def _until_exit(self, shard: S) -> Chunks:
        for chunk in self.chunks(shard):
            if EXITING.is_set():
                raise RaywakeError("Python is exiting.")
            yield chunk


def map_file(path: str) -> memoryview:
    with pa.memory_map(path) as file:  # unlike Python's mmap, this keeps no descriptor open
        return memoryview(file.read_buffer()).cast("B")


def file_chunks(path: str) -> Iterator[memoryview]:
    """A local file's bytes, for hashing. Each chunk is valid only until the next is read."""
    chunk = memoryview(bytearray(HASH_BYTES))
    with open(path, "rb", buffering=0) as file:
        for count in iter(partial(file.readinto, chunk), 0):
            yield chunk[:count]
