"""A log in an object store, which cannot append: a series of parts, of which only the last is written again.

`NAME.log` is followed by `NAME.part-000001.log` and so on, and the log is their bytes in that order.
"""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from pyarrow import fs

from raywake.storage.path import StoragePath

PART_BYTES = 2**16  # a part that has reached this size is complete
LARGEST_PART = 2**23
_PART = re.compile(r"\.part-\d{6,}(?=\.log$)")


class LogUploader:
    """Follows a local file that grows."""

    def __init__(self, source: Path) -> None:
        self._source = source
        self._part = self._start = self._stored = 0  # its number; the offsets of its start and of its end

    def flush(self, folder: StoragePath) -> None:
        """Returns once all that the file holds now is stored."""
        with self._source.open("rb") as file:
            end = os.fstat(file.fileno()).st_size
            while self._stored < end:
                file.seek(self._start)
                data = file.read(LARGEST_PART)
                number = f".part-{self._part:06d}" if self._part else ""
                folder.write(f"{self._source.stem}{number}.log", data)
                self._stored = self._start + len(data)
                if len(data) >= PART_BYTES:
                    self._part, self._start = self._part + 1, self._stored


def logs_in(folder: StoragePath) -> dict[str, list[fs.FileInfo]]:
    """The parts of each log by its name, oldest first. On a disk a log is one file."""
    logs: dict[str, list[fs.FileInfo]] = {}
    for name, info in folder.entries().items():
        if info.is_file and not name.startswith("."):
            logs.setdefault(_PART.sub("", name), []).append(info)
    return logs


def read_end(folder: StoragePath, parts: Sequence[fs.FileInfo], size: int) -> bytes:
    """A log's last `size` bytes."""
    end = b""
    for part in reversed(parts):
        if (wanted := size - len(end)) <= 0:
            break
        if part.size <= wanted:
            end = folder.read(part.base_name) + end
        else:
            with folder.filesystem.open_input_file(part.path) as file:
                end = file.read_at(wanted, part.size - wanted) + end
    return end
