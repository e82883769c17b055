"""Makes room in the cache's directory, at a cost that does not grow with the number of its files.

All processes keep one count of the directory's bytes, in its lock file. The count goes up before a file
grows and down after one is deleted, so a crash can only leave it too high. Each process evicts from a
listing of its own, which it renews, with the count, once it has added an eighth as many files.
"""

import os
import re
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from raywake.streaming.cache.locks import Lock, delete_unless_locked

COMPLETE, PART = ".mds", ".part"  # whatever format the file has
LISTED_PER_USE = 8
ALWAYS_LISTED = 64  # a directory with so few files is listed each time
COUNT_BYTES = 8
_OURS = re.compile(r"[0-9a-f]{32}-[0-9a-f]{16}\.(mds|part)")


class Evictor:
    """Keeps a directory within `limit` bytes. Every method needs the directory's exclusive lock.

    Args:
        is_downloading: whether a part is still being written.
    """

    def __init__(self, directory: str, limit: int | None, is_downloading: Callable[[str], bool]) -> None:
        self._directory, self._limit, self._is_downloading = directory, limit, is_downloading
        self._by_age = deque[tuple[int, str]]()  # each complete file's time of last use, and its path
        self._versions = defaultdict[str, set[str]](set)  # the paths of each address
        self._uses_left = 0  # of the listing

    def __reduce__(self) -> tuple[Any, ...]:
        return Evictor, (self._directory, self._limit, self._is_downloading)

    def reserve(self, lock: Lock, name: str, size: int, blocking: bool) -> bool:
        """Count `size` more bytes for an entry if they can be made to fit, and return whether they can.

        Other versions of the entry go first, then the least recently used files. Only a blocking call
        evicts files that are locked.
        """
        self._uses_left -= 1
        used = _read_count(lock)
        if self._uses_left >= 0 and used is not None:
            used = self._evict(used, name, size, evicts_locked=False)
        if self._uses_left < 0 or used is None or not self._fits(used + size):
            used = self._evict(self._list(), name, size, evicts_locked=blocking)
        fits = self._fits(used + size)
        _write_count(lock, used + size if fits else used)
        if fits and name:
            self._versions[_address(name)].add(os.path.join(self._directory, name + COMPLETE))
        return fits

    def release(self, lock: Lock, size: int) -> None:
        """Stop counting bytes that have been freed."""
        if (used := _read_count(lock)) is not None:
            _write_count(lock, used - size)

    def _fits(self, size: int) -> bool:
        return self._limit is None or size <= self._limit

    def _list(self) -> int:
        """Renew the listing, and delete the parts of processes that died. Returns the bytes of the rest."""
        used = 0
        complete = []
        self._versions.clear()
        for entry in os.scandir(self._directory):
            if not _OURS.fullmatch(entry.name):
                continue
            if entry.name.endswith(PART) and not self._is_downloading(entry.path):
                os.unlink(entry.path)
                continue
            status = entry.stat()
            used += status.st_size
            if entry.name.endswith(COMPLETE):
                complete.append((status.st_mtime_ns, entry.path))
                self._versions[_address(entry.name)].add(entry.path)
        self._by_age = deque(sorted(complete))
        self._uses_left = len(complete) // LISTED_PER_USE if len(complete) > ALWAYS_LISTED else 0
        return used

    def _evict(self, used: int, name: str, size: int, evicts_locked: bool) -> int:
        """Delete listed files until `size` more bytes fit, if they can. Returns the bytes that are left."""
        for path in self._versions.get(_address(name), ()):
            with suppress(FileNotFoundError):
                older = os.stat(path)
                if delete_unless_locked(path):
                    used -= older.st_size
        locked = deque[tuple[str, int]]()
        while self._by_age and not self._fits(used + size):
            listed_use, path = self._by_age.popleft()
            with suppress(FileNotFoundError):
                status = os.stat(path)
                if status.st_mtime_ns != listed_use and not evicts_locked:
                    continue  # it has been used since
                if delete_unless_locked(path):
                    used -= status.st_size
                else:
                    locked.append((path, status.st_size))
        # Whoever has one of these mapped can still read it, and anyone else fetches it again.
        if evicts_locked and self._fits(used + size - sum(freed for _, freed in locked)):
            while not self._fits(used + size):
                path, freed = locked.popleft()
                os.unlink(path)
                used -= freed
        return used


def _address(name: str) -> str:
    return name.partition("-")[0]


def _read_count(lock: Lock) -> int | None:
    """None if no process has counted yet."""
    data = os.pread(lock.descriptor, COUNT_BYTES, 0)
    return int.from_bytes(data, "little") if len(data) == COUNT_BYTES else None


def _write_count(lock: Lock, used: int) -> None:
    os.pwrite(lock.descriptor, max(0, used).to_bytes(COUNT_BYTES, "little"), 0)
