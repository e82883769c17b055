"""A dataset's shards, and those of them that this process has open."""

import os
import threading
import weakref
from collections import Counter
from collections.abc import Sequence
from typing import Any

from raywake.streaming.cache.download import Fetcher
from raywake.streaming.cache.locks import Lock
from raywake.streaming.interface import OpenShard, Shard

MOST_OPEN = 4096
# Linux may map megabytes around each byte that is read. So a shard stays mapped only after this many
# reads, and a look at a few samples of many shards leaves little resident.
READS_BEFORE_MMAP = 8
_instances: "weakref.WeakSet[OpenShards]" = weakref.WeakSet()


class _Copies:
    """An open shard whose records are bytes. It gives copies of them, which do not keep its mapping alive."""

    def __init__(self, shard: OpenShard) -> None:
        self._shard = shard
        self.path = shard.path

    def record(self, row: int) -> memoryview:
        return memoryview(self._shard.record(row).tobytes())


class OpenShards(dict[int, OpenShard]):
    """`open_shards[number]` maps a shard when it is first asked for. Threads may share one."""

    __hash__ = object.__hash__  # type: ignore[assignment]
    __eq__ = object.__eq__

    def __init__(self, shards: Sequence[Shard], fetchers: Sequence[Fetcher[Any]]) -> None:
        """There is a fetcher for each shard."""
        self.shards, self.fetchers = shards, fetchers
        self._entries: dict[int, str] = {}
        self._entry_locks: dict[int, threading.Lock] = {}
        self._reads = Counter[int]()
        _instances.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return OpenShards, (self.shards, self.fetchers)

    def __missing__(self, number: int) -> OpenShard:
        shard, fetcher = self.shards[number], self.fetchers[number]
        mapped = fetcher.open(shard, self._entry(number))
        self._reads[number] += 1
        is_glance = self._reads[number] <= READS_BEFORE_MMAP and fetcher.cache.limit is None
        if is_glance and fetcher.opens_quickly(shard):
            return _Copies(mapped)
        to_prune = len(self) + 1 - MOST_OPEN
        if to_prune > 0 or fetcher.cache.limit is not None:
            for age, (other, earlier) in enumerate(self.copy().items()):
                # An evicted file keeps its space on the disk for as long as it is mapped.
                if age < to_prune or not os.path.exists(earlier.path):
                    self.close(other)
        self[number] = mapped
        return mapped

    def cached_bytes(self, number: int) -> int:
        return self.fetchers[number].cached_bytes(self.shards[number])

    def needs_work(self, number: int) -> bool:
        """Whether a shard must be fetched or checked before it can be mapped."""
        shard, fetcher = self.shards[number], self.fetchers[number]
        return fetcher.cached_bytes(shard) > 0 or (fetcher.needs_check(shard) and number not in self._entries)

    def prepare(self, number: int) -> tuple[bool, Lock | None]:
        """Fetch or check a shard, unless that means waiting for another process.

        Returns whether it is ready and, if the cache has a limit, a lock that keeps it from eviction.
        """
        fetcher = self.fetchers[number]
        if not (entry := self._entry(number)):
            return True, None
        held = fetcher.hold(self.shards[number], entry, blocking=False)
        if held is None:
            return False, None
        return True, (None if fetcher.cache.limit is None else held)

    def close(self, number: int) -> None:
        self.pop(number, None)

    def discard_cached(self, number: int) -> None:
        """Drop any cached copy, so that the next reader fetches the shard again."""
        self.close(number)
        if entry := self._entries.get(number):
            cache = self.fetchers[number].cache
            cache.discard(cache.path(entry))

    def where(self, number: int) -> str:
        return self.fetchers[number].where(self.shards[number])

    def reset_locks(self) -> None:
        """Call this in a forked child, which lacks the threads that may hold the locks."""
        self._entry_locks = {}

    def _entry(self, number: int) -> str:
        with self._entry_locks.setdefault(number, threading.Lock()):
            if number not in self._entries:
                self._entries[number] = self.fetchers[number].entry(self.shards[number])
        return self._entries[number]


def _after_fork() -> None:
    for open_shards in _instances:
        open_shards.reset_locks()


os.register_at_fork(after_in_child=_after_fork)
