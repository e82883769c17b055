"""Keeps what was read of many folders, so that a request's time does not grow with the store."""

import math
import threading
import time
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, TypeVar

from raywake.storage.path import REQUESTS_AT_ONCE

T = TypeVar("T")
NEW_SECONDS = 1.0  # that a call spends on names that it has not read before
RENEW_SECONDS = 0.05  # and on reading others again
SLOW_SECONDS = 1.0  # a read that takes longer, as of a folder with a million files, is not repeated soon
REST_FACTOR = 30  # but only after so many times as long


class RollingCache(Generic[T]):
    """Each call reads the oldest values again. Few are therefore always fresh, and many take turns."""

    def __init__(self, read: Callable[[str], T], threads: int) -> None:
        self._read, self._threads = read, threads
        self._values: dict[str, T] = {}  # the oldest first
        self._rests_until: dict[str, float] = {}
        self._lock = threading.Lock()

    def get(self, names: Sequence[str], wait_for_all: bool = False) -> dict[str, T]:
        """The values by name. Those that there was no time to read are left out until a later call."""
        with self._lock:
            now = time.monotonic()
            wanted = {name for name in names if self._rests_until.get(name, now) <= now}
            oldest_first = [name for name in self._values if name in wanted]
            new = [name for name in names if name not in self._values]
            self._read_for(math.inf if wait_for_all else NEW_SECONDS, new)
            self._read_for(RENEW_SECONDS, oldest_first)
            return {name: self._values[name] for name in names if name in self._values}

    def keep_only(self, names: Collection[str]) -> None:
        with self._lock:
            self._values = {name: value for name, value in self._values.items() if name in names}

    def _read_for(self, seconds: float, names: list[str]) -> None:
        deadline = time.monotonic() + seconds
        with ThreadPoolExecutor(self._threads) as pool:
            for start in range(0, len(names), REQUESTS_AT_ONCE):
                some = names[start : start + REQUESTS_AT_ONCE]
                for name, value in zip(some, pool.map(self._timed_read, some), strict=True):
                    self._values.pop(name, None)
                    self._values[name] = value
                if time.monotonic() > deadline:
                    break

    def _timed_read(self, name: str) -> T:
        began = time.monotonic()
        value = self._read(name)
        if (seconds := time.monotonic() - began) > SLOW_SECONDS:
            self._rests_until[name] = began + REST_FACTOR * seconds
        return value
