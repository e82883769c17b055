"""Makes a shard's file readable on this machine, in place or through the cache, and checks it."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from raywake.errors import DamageError, InputError, RaywakeError
from raywake.storage.retry import RetryPolicy
from raywake.streaming.cache.disk import Cache, entry_name
from raywake.streaming.cache.locks import Lock
from raywake.streaming.mds.compression import CHUNK_BYTES, decompress
from raywake.streaming.mds.hashes import checked
from raywake.streaming.mds.index import Shard, ShardFile
from raywake.streaming.mds.mapped_shard import MappedShard, map_shard
from raywake.streaming.remote import Remote

T = TypeVar("T")
EXITING = threading.Event()  # ends the downloads that are under way
REQUEST_BYTES = 8 * 2**20
HASH_BYTES = 2**19  # a chunk that stays in the processor's cache


@dataclass(frozen=True)
class Fetcher:
    """Fetches the shards of one remote. With `in_place`, only compressed ones go through the cache."""

    remote: Remote
    cache: Cache
    in_place: bool
    verify: bool
    retry_seconds: float

    def uses_cache(self, shard: Shard) -> bool:
        return not self.in_place or shard.compressed is not None

    def where(self, shard: Shard) -> str:
        return self.remote.where(self._stored(shard).name)

    def entry(self, shard: Shard) -> str:
        """The shard's name in the cache. A shard that is read in place is checked, and has an empty name."""
        if not self.uses_cache(shard):
            with self._errors(shard):
                self._check(self.where(shard), shard)
            return ""
        stored = self._stored(shard)
        with self._errors(shard):
            version = shard.raw.digest or stored.digest
            # Without a hash in the index, the remote is asked which version it has.
            version = version or self._with_retries(partial(self.remote.stamp, stored.name), shard)
        entry = entry_name(self.remote.where(shard.raw.name), f"{version} {shard.size} {self.verify}")
        try:
            self._check(self.cache.path(entry), shard)  # a loss of power can leave holes in an earlier copy
        except ValueError:
            self.cache.discard(self.cache.path(entry))
        except OSError:
            pass  # there is none yet, or `hold` will say what is wrong with the cache
        return entry

    def hold(self, shard: Shard, entry: str, blocking: bool) -> Lock | None:
        """Download the shard unless it is cached, and lock it, as `Cache.hold` does."""
        attempt = partial(self.cache.hold, entry, shard.size, partial(self._chunks, shard), blocking)
        with self._errors(shard):
            try:
                return self._with_retries(attempt, shard)
            except ValueError as error:
                if self.remote.directory or isinstance(error, InputError):
                    raise
                return self._with_retries(attempt, shard)  # it may have been corrupted on the way

    def map(self, shard: Shard, entry: str) -> MappedShard:
        if not entry:
            with self._errors(shard):
                return map_shard(self.where(shard), shard)
        while True:
            held = self.hold(shard, entry, blocking=True)
            assert held is not None
            with held, self._errors(shard):
                try:
                    return map_shard(held.path, shard)
                except FileNotFoundError:
                    continue  # another process has just evicted it
                except ValueError:
                    self.cache.discard(held.path)
                    raise

    def _check(self, path: str, shard: Shard) -> None:
        if self.verify and shard.raw.digest:
            chunk = memoryview(bytearray(HASH_BYTES))
            with open(path, "rb", buffering=0) as file:
                chunks = (chunk[:count] for count in iter(partial(file.readinto, chunk), 0))
                for _ in checked(chunks, shard.size, shard.raw.digest):
                    pass

    def _stored(self, shard: Shard) -> ShardFile:
        """The file to read. mosaicml-streaming replaces a local directory's compressed shards by raw ones."""
        if shard.compressed is None:
            return shard.raw
        if self.remote.directory:
            has_compressed = os.path.exists(self.remote.where(shard.compressed.name))
            if not has_compressed and os.path.exists(self.remote.where(shard.raw.name)):
                return shard.raw
        return shard.compressed

    def _chunks(self, shard: Shard) -> Iterator[bytes | memoryview]:
        """The shard's uncompressed bytes, checked against the index."""
        stored = self._stored(shard)
        digest = shard.raw.digest if self.verify else None
        with self.remote.open(stored.name) as file:
            size = CHUNK_BYTES if self.remote.directory else REQUEST_BYTES
            chunks: Iterator[Any] = iter(partial(file.read, size), b"")
            if stored is not shard.raw and shard.compression:
                if stored.size is not None:
                    stored_digest = (
                        stored.digest if self.verify and not digest else None
                    )  # one hash is enough
                    chunks = checked(chunks, stored.size, stored_digest)
                chunks = decompress(chunks, shard.compression, shard.size)
            for chunk in checked(chunks, shard.size, digest):
                if EXITING.is_set():
                    raise RaywakeError("Python is exiting.")
                yield chunk

    def _with_retries(self, operation: Callable[[], T], shard: Shard) -> T:
        return RetryPolicy(self.retry_seconds).attempt(operation, f"read {self.where(shard)}")

    @contextmanager
    def _errors(self, shard: Shard) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except (FileNotFoundError, NotADirectoryError):
            raise DamageError(f"{self.where(shard)} is in the index, but missing. Restore it.") from None
        except OSError as error:
            raise InputError(f"Cannot read {self.where(shard)}: {error.strerror or error}.") from None
        except ValueError as error:
            fix = "Restore it, or write the shards again"
            raise DamageError(f"{self.where(shard)} is damaged: {error}. {fix}.") from None
