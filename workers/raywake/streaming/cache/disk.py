"""A directory of shards that are ready to map, which any number of processes share through file locks alone.

A shard is `ADDRESS-VERSION.mds` once it is complete and checked. Until then it is a `.part` of its expected
size, which reserves its space. Whoever writes or needs a file holds a shared lock on it, so a part
without one is from a process that died. Files are added and removed only under the directory's own lock.
"""

import errno
import fcntl
import hashlib
import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

from raywake.errors import InputError, StorageError
from raywake.sizes import format_size
from raywake.streaming.cache.eviction import COMPLETE, PART, Evictor
from raywake.streaming.cache.locks import Lock, delete_unless_locked, is_locked

FOLDER = "shards-v1"  # the version of this layout
POLL_SECONDS = 0.01
GROWTH = 1.25  # of a part that outgrows its expected size
Chunks = Iterable[bytes | memoryview]


class CacheTooSmallError(InputError):
    """One shard alone is over the cache's limit."""

    def __init__(self, message: str, needed: int = 0) -> None:
        super().__init__(message)
        self.needed = needed

    @classmethod
    def of(cls, limit: int | None, shard: str, needed: int) -> "CacheTooSmallError":
        problem = f"cache_limit is {limit} bytes, but {shard} alone takes {needed}"
        return cls(f"{problem}. Raise it to at least {format_size(needed)}.", needed)


def entry_name(address: str, version: str) -> str:
    first, second = (hashlib.sha256(os.fsencode(text)).hexdigest() for text in (address, version))
    return f"{first[:32]}-{second[:16]}"


class Cache:
    """The shards under `root`, kept within `limit` bytes by evicting the least recently used.

    Another process's download is taken over once it has made no progress for `stall_seconds`.
    """

    def __init__(self, root: str | os.PathLike[str], limit: int | None, stall_seconds: float) -> None:
        self.root = os.path.abspath(os.path.expanduser(root))
        self.directory = os.path.join(self.root, FOLDER)
        self.limit = limit
        self._is_downloading = partial(_is_downloading, stall_seconds)
        self._evictor = Evictor(self.directory, limit, self._is_downloading)
        self._outgrown: dict[str, int] = {}  # the least size of each entry that found no room to grow

    def prepare(self) -> None:
        """Check that the directory can be used, and bring it within the limit."""
        with disk_errors(self.directory), self._exclusive() as lock:
            self._evictor.reserve(lock, "", 0, blocking=False)

    def hold(
        self, name: str, size: int, chunks: Callable[[], Chunks], blocking: bool, is_estimate: bool = False
    ) -> Lock | None:
        """Lock the entry's file, and write it from `chunks` if it is missing. Locked files are evicted last.

        A blocking call waits for another process's download, and evicts locked files if it must. A call
        that does not block returns None instead: after a wait, the entry may no longer be needed.

        Args:
            is_estimate: whether the chunks may have more or fewer than `size` bytes.
        """
        while True:
            with disk_errors(self.directory):
                if held := self._find(self.path(name), None if is_estimate else size):
                    return held
                reserved = max(size, self._outgrown.get(name, 0))
                held = self._start(name, reserved, blocking)
            if held and self._fill(held, name, reserved, chunks, blocking):
                return held
            if not blocking:
                return None
            time.sleep(POLL_SECONDS)

    def path(self, name: str) -> str:
        return os.path.join(self.directory, name + COMPLETE)

    def discard(self, path: str) -> None:
        """Delete a bad copy. Its size cannot be trusted, so it is counted until the next listing."""
        with disk_errors(self.directory), self._exclusive(), suppress(FileNotFoundError):
            os.unlink(path)

    def _find(self, path: str, size: int | None) -> Lock | None:
        with suppress(FileNotFoundError):
            held = Lock(path)
            if held.is_there():
                if size in (None, os.fstat(held.descriptor).st_size):
                    held.touch()
                    return held
                self.discard(path)  # cut short by a loss of power
        return None

    def _start(self, name: str, size: int, blocking: bool) -> Lock | None:
        """Create and lock the entry's part. Returns None if another process has it, or there is no room."""
        if self.limit is not None and size > self.limit:
            raise CacheTooSmallError.of(self.limit, "a shard", size)
        part = os.path.join(self.directory, name + PART)
        if self._is_downloading(part):  # Waiting takes no lock, which a suspended process would keep.
            return None
        with self._exclusive() as lock:
            if self._is_downloading(part) or os.path.exists(self.path(name)):
                return None
            with suppress(FileNotFoundError):
                abandoned = os.stat(part).st_size
                os.unlink(part)
                self._evictor.release(lock, abandoned)
            if not self._evictor.reserve(lock, name, size, blocking):
                return None
            held = Lock(part, flags=os.O_RDWR | os.O_CREAT | os.O_EXCL)
            os.ftruncate(held.descriptor, size)
            return held

    def _fill(
        self, held: Lock, name: str, reserved: int, chunks: Callable[[], Chunks], blocking: bool
    ) -> bool:
        """Write the part, and rename it. Returns False if it found no room to grow, or was taken over."""
        complete = self.path(name)
        written = 0
        try:
            for chunk in chunks():
                held.touch()
                written += len(chunk)
                with disk_errors(self.directory):
                    if written > reserved:
                        larger = max(written, min(int(GROWTH * written), self.limit or 2**62))
                        # Parts that waited for room while they kept their own could block each other.
                        if not self._grow(held, name, reserved, larger, blocking):
                            self._outgrown[name] = larger
                            return False
                        reserved = larger
                    while len(chunk):
                        chunk = chunk[os.write(held.descriptor, chunk) :]
            with disk_errors(self.directory), self._exclusive() as lock:
                if held.is_there():
                    os.ftruncate(held.descriptor, written)
                    self._evictor.release(lock, reserved - written)
                    os.rename(held.path, complete)
                    held.path = complete
        finally:
            if held.path != complete:
                with disk_errors(self.directory), self._exclusive() as lock:
                    is_ours = held.is_there()
                    held.close()
                    if is_ours and delete_unless_locked(held.path):
                        self._evictor.release(lock, reserved)
        return held.path == complete

    def _grow(self, held: Lock, name: str, reserved: int, size: int, blocking: bool) -> bool:
        with self._exclusive() as lock:
            if not (held.is_there() and self._evictor.reserve(lock, name, size - reserved, blocking)):
                return False
            os.ftruncate(held.descriptor, size)
            return True

    def _exclusive(self) -> Lock:
        os.makedirs(self.directory, exist_ok=True)
        return Lock(os.path.join(self.directory, "lock"), fcntl.LOCK_EX, os.O_CREAT)


def _is_downloading(stall_seconds: float, part: str) -> bool:
    with suppress(FileNotFoundError):
        return is_locked(part) and time.time() - os.stat(part).st_mtime <= stall_seconds
    return False


@contextmanager
def disk_errors(directory: str) -> Iterator[None]:
    """Explain what goes wrong with a directory of the cache."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            fix = "Set a cache_limit that fits it, or choose another cache_dir"
            raise StorageError(f"The disk of the cache {directory} is full. {fix}.") from None
        problem = f"Cannot use the cache {directory}: {error.strerror}"
        raise InputError(f"{problem}. Choose another cache_dir, on a local disk.") from None
