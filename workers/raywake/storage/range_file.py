"""A file object over any storage that can read a range of bytes."""

import io
import os
from collections.abc import Callable
from functools import partial
from typing import Any

ReadAt = Callable[[int, int], bytes]  # from a number of bytes and their offset in a file, to those bytes
REQUEST_BYTES = 8 * 2**20


class RangeFile(io.RawIOBase):
    """Each read names its own offset, so `read_at` can safely repeat one that failed."""

    def __init__(self, size: int, read_at: ReadAt) -> None:
        self.size, self._read_at = size, read_at
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self.size}
        self._position = origins[whence] + offset
        return self._position

    def read(self, size: int = -1) -> bytes:
        left = self.size - self._position
        size = left if size < 0 else min(size, left)
        data = self._read_at(size, self._position) if size > 0 else b""
        self._position += len(data)
        return data

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def readall(self) -> bytes:
        """Read the rest in large requests: the inherited method would make one for each 8 kB."""
        return b"".join(iter(partial(self.read, REQUEST_BYTES), b""))

    def tail(self, size: int) -> bytes:
        self.seek(max(0, self.size - size))
        return self.read()
