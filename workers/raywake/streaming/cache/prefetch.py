"""Looks ahead through the batches to come, and has threads fetch their shards. It never alters the order."""

import atexit
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import suppress
from itertools import islice
from typing import TypeVar

from raywake.errors import RaywakeError
from raywake.streaming.cache.download import EXITING
from raywake.streaming.cache.locks import Lock
from raywake.streaming.cache.open_shards import OpenShards

T = TypeVar("T")
THREADS, THREAD_NAME = 4, "raywake-prefetch"
MOST_HELD = 512  # each takes a file descriptor
GROUPS = 8  # The look-ahead takes batches in this many groups, which spreads its cost.
LARGEST_GROUP = 64
PAUSE_SECONDS = 0.05
EXIT_SECONDS = 2.0


class Prefetcher:
    """Fetches the shards of one pass over the data in the background.

    It only saves time: a reader fetches what it finds missing, and it is the reader that reports errors.

    Args:
        ahead: how many batches to look ahead.
        behind: for how many batches to keep a shard after its last use.
        budget: the most bytes to keep from eviction.
    """

    def __init__(self, open_shards: OpenShards, ahead: int, behind: int, budget: int | None) -> None:
        self._open_shards = open_shards
        self._ahead, self._behind = ahead, behind
        self._budget = budget
        self._group = min(max(1, ahead // GROUPS), LARGEST_GROUP)
        self._lock = threading.RLock()  # the garbage collector may end a pass in any thread
        self._last_use: dict[int, int] = {}  # of each shard that is wanted, as a batch's number
        self._first_use: dict[int, int] = {}  # of each shard that is not ready yet, in order
        self._taken: set[int] = set()  # the shards that threads are working on
        self._held: dict[int, Lock] = {}
        self._seen = self._given = self._threads = 0

    @property
    def depth(self) -> int:
        """How many of the next batches have all their shards ready."""
        with self._lock:
            return max(0, min(self._first_use.values(), default=self._seen) - self._given)

    def follow(
        self, batches: Iterable[T], shards_of: Callable[[Sequence[T]], Iterable[int]]
    ) -> Generator[T, None, None]:
        """Yield the batches unchanged. `shards_of` names the shards that some of them need."""
        batches = iter(batches)
        coming = deque[list[T]]()
        try:
            while True:
                for _ in range(2):  # the look-ahead grows as it goes, and so does not hold up the start
                    if self._seen - self._given + self._group > self._ahead:
                        break
                    if group := list(islice(batches, self._group)):
                        self._want(shards_of(group), len(group))
                        coming.append(group)
                if not coming:
                    return
                self._release(self._given - self._behind)
                self._start_threads()
                for batch in coming.popleft():
                    self._given += 1
                    yield batch
        finally:
            self._release(self._seen)

    def _want(self, shards: Iterable[int], batches: int) -> None:
        with self._lock:
            for number in shards:
                if number not in self._last_use and self._open_shards.needs_work(number):
                    self._first_use[number] = self._seen
                self._last_use[number] = self._seen + batches - 1
            self._seen += batches

    def _release(self, before: int) -> None:
        with self._lock:
            for number in [number for number, last in self._last_use.items() if last < before]:
                del self._last_use[number]
                self._first_use.pop(number, None)
                self._open_shards.close(number)
            for number, held in list(self._held.items()):
                if number not in self._last_use or not held.is_there():
                    self._held.pop(number).close()

    def _start_threads(self) -> None:
        with self._lock:
            while self._threads < min(THREADS, len(self._first_use)) and self._next() is not None:
                self._threads += 1
                threading.Thread(target=self._work, name=THREAD_NAME, daemon=True).start()

    def _work(self) -> None:
        while (number := self._take()) is not None:
            done, held = True, None
            with suppress(RaywakeError):
                done, held = self._open_shards.prepare(number)
            if not done:
                time.sleep(PAUSE_SECONDS)  # for space in the cache, or for another process's download
            with self._lock:
                self._taken.remove(number)
                wanted = done and self._first_use.pop(number, None) is not None
                if held and wanted and len(self._held) < MOST_HELD:
                    self._held[number] = held
                elif held:
                    held.close()

    def _take(self) -> int | None:
        """Claim the next shard for this thread. Returns None if there is none, and the thread must end."""
        with self._lock:
            number = None if EXITING.is_set() else self._next()
            if number is None:
                self._threads -= 1
            else:
                self._taken.add(number)
            return number

    def _next(self) -> int | None:
        """The shard that is needed soonest, if it fits the budget."""
        number = next((number for number in self._first_use if number not in self._taken), None)
        if number is None or self._budget is None:
            return number
        needed = sum(map(self._open_shards.cached_bytes, {number, *self._taken, *self._held}))
        return number if needed <= self._budget else None


@atexit.register
def _end_threads() -> None:
    """Wait for the threads: one that is inside Arrow when Python exits could abort the process."""
    EXITING.set()
    give_up = time.monotonic() + EXIT_SECONDS
    for thread in threading.enumerate():
        if thread.name == THREAD_NAME:
            thread.join(max(0, give_up - time.monotonic()))
    EXITING.clear()  # a later exit handler may still read
