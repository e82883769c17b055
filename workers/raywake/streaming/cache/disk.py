"""A directory of decompressed shards, which any number of processes share through file locks alone.

A shard is `ADDRESS-VERSION.mds` once it is complete and checked. Until then it is a `.part` of its full
size, which reserves its space. Whoever writes or needs a file holds a shared lock on it, so a part
without one is from a process that died. Files are added and removed only under the directory's own lock.
"""

import errno
import fcntl
import hashlib
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress

from raywake.errors import InputError, StorageError
from raywake.streaming.cache.locks import Lock, delete_unless_locked, is_locked

FOLDER = "shards-v1"  # the version of this layout
POLL_SECONDS = 0.01
_OURS = re.compile(r"[0-9a-f]{32}-[0-9a-f]{16}\.(mds|part)")
Chunks = Iterable[bytes | memoryview]


def entry_name(address: str, version: str) -> str:
    first, second = (hashlib.sha256(os.fsencode(text)).hexdigest() for text in (address, version))
    return f"{first[:32]}-{second[:16]}"


class Cache:
    """The shards in `directory`, kept within `limit` bytes by evicting the least recently used.

    Another process's download is taken over once it has made no progress for `stall_seconds`.
    """

    def __init__(self, directory: str | os.PathLike[str], limit: int | None, stall_seconds: float) -> None:
        self.directory = os.path.join(os.path.abspath(os.path.expanduser(directory)), FOLDER)
        self.limit = limit
        self._stall_seconds = stall_seconds

    def prepare(self) -> None:
        """Check that the directory can be used, and bring it within the limit."""
        with self._disk_errors(), self._exclusive():
            self._make_room("", 0, blocking=False)

    def hold(self, name: str, size: int, chunks: Callable[[], Chunks], blocking: bool) -> Lock | None:
        """Lock the entry's file, and write it from `chunks` if it is missing. Locked files are evicted last.

        A blocking call waits for another process's download, and evicts locked files if it must. A call
        that does not block returns None instead: after a wait, the entry may no longer be needed.
        """
        complete, part = self.path(name), os.path.join(self.directory, f"{name}.part")
        while True:
            with self._disk_errors():
                if held := self._find(complete, size):
                    return held
                # Waiting takes no lock, which a process that is then suspended would keep.
                if not self._is_downloading(part):
                    with self._exclusive():
                        taken = self._is_downloading(part) or os.path.exists(complete)
                        # Another waiter's look at a dead part can make it seem alive for a moment.
                        if not taken and self._make_room(name, size, blocking) and not os.path.exists(part):
                            held = Lock(part, flags=os.O_RDWR | os.O_CREAT | os.O_EXCL)
                            os.ftruncate(held.descriptor, size)
            if held and self._fill(held, chunks, complete):
                return held
            if not blocking:
                return None
            time.sleep(POLL_SECONDS)

    def path(self, name: str) -> str:
        return os.path.join(self.directory, f"{name}.mds")

    def discard(self, path: str) -> None:
        with self._disk_errors(), self._exclusive(), suppress(FileNotFoundError):
            os.unlink(path)

    def _find(self, path: str, size: int) -> Lock | None:
        with suppress(FileNotFoundError):
            held = Lock(path)
            if held.is_there():
                if os.fstat(held.descriptor).st_size == size:
                    held.touch()
                    return held
                self.discard(path)  # cut short by a loss of power
        return None

    def _is_downloading(self, part: str) -> bool:
        with suppress(FileNotFoundError):
            return is_locked(part) and time.time() - os.stat(part).st_mtime <= self._stall_seconds
        return False

    def _fill(self, held: Lock, chunks: Callable[[], Chunks], complete: str) -> bool:
        """Write the part, and rename it. Returns False if another process has taken the download over."""
        try:
            for chunk in chunks():
                held.touch()
                with self._disk_errors():
                    while len(chunk):
                        chunk = chunk[os.write(held.descriptor, chunk) :]
            with self._disk_errors(), self._exclusive():
                if held.is_there():
                    os.rename(held.path, complete)
                    held.path = complete
        finally:
            if held.path != complete:
                held.close()
                with self._disk_errors(), self._exclusive():
                    delete_unless_locked(held.path)
        return held.path == complete

    def _make_room(self, name: str, size: int, blocking: bool) -> bool:
        """Delete stale files, then the least recently used ones. Returns whether `size` more bytes fit."""
        same_address = f"{name.partition('-')[0]}-"
        kept = []
        for entry in os.scandir(self.directory):
            if not _OURS.fullmatch(entry.name):
                continue
            if entry.name.endswith(".part") and not self._is_downloading(entry.path):
                os.unlink(entry.path)
                continue
            is_older_version = entry.name.startswith(same_address)
            if not (is_older_version and delete_unless_locked(entry.path)):
                kept.append(entry)
        if self.limit is None:
            return True
        excess = size + sum(entry.stat().st_size for entry in kept) - self.limit
        finished = (entry for entry in kept if entry.name.endswith(".mds"))
        locked = []
        for entry in sorted(finished, key=lambda entry: entry.stat().st_mtime_ns):
            if excess <= 0:
                break
            if delete_unless_locked(entry.path):
                excess -= entry.stat().st_size
            else:
                locked.append(entry)
        # Whoever has one of these mapped can still read it, and anyone else fetches it again.
        if blocking and excess <= sum(entry.stat().st_size for entry in locked):
            while excess > 0:
                entry = locked.pop(0)
                os.unlink(entry.path)
                excess -= entry.stat().st_size
        return excess <= 0

    def _exclusive(self) -> Lock:
        os.makedirs(self.directory, exist_ok=True)
        return Lock(os.path.join(self.directory, "lock"), fcntl.LOCK_EX, os.O_RDWR | os.O_CREAT)

    @contextmanager
    def _disk_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                fix = "Set a cache_limit that fits it, or choose another cache_dir"
                raise StorageError(f"The disk of the cache {self.directory} is full. {fix}.") from None
            problem = f"Cannot use the cache {self.directory}: {error.strerror}"
            raise InputError(f"{problem}. Choose another cache_dir, on a local disk.") from None
