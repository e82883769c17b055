"""Opens a file on any storage as a stream of bytes, and unpacks a compressed one."""

import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import pyarrow as pa

from raywake.errors import InputError
from raywake.storage.path import StoragePath
from raywake.storage.range_file import RangeFile

Location = str | os.PathLike[str] | StoragePath
CHUNK_BYTES = 2**20
# How a compressed file starts. Each group has the name of its codec in pyarrow.
_SIGNATURES = re.compile(
    rb"(?P<gzip>\x1f\x8b)"
    rb"|(?P<bz2>BZh[1-9](?:1AY&SY|\x17rE8P\x90))"
    rb"|(?P<zstd>\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18)"
)


def as_storage_path(location: Location) -> StoragePath:
    return location if isinstance(location, StoragePath) else StoragePath.at(location)


@contextmanager
def open_bytes(location: Location) -> Iterator[io.BufferedReader]:
    """Open a file to read its bytes as they are stored. Requests to an object store are retried.

    Raises:
        InputError: the file is missing or cannot be read.
    """
    path = as_storage_path(location)
    try:
        # pyarrow cannot open a pipe, such as /dev/stdin.
        raw = io.FileIO(path.path) if path.is_local else _open_remote(path)
        file: io.BufferedReader = io.BufferedReader(raw, CHUNK_BYTES)
        with file:
            yield file
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"Cannot read {location}: {error}") from None


def unpacked_chunks(file: io.BufferedReader) -> Iterator[bytes]:
    """The contents of a file that was just opened. Gzip, bzip2 and Zstandard are unpacked."""
    signature = _SIGNATURES.match(file.peek())
    stream = pa.CompressedInputStream(file, signature.lastgroup) if signature else file
    return iter(partial(stream.read, CHUNK_BYTES), b"")


def _open_remote(path: StoragePath) -> RangeFile:
    attempt: Any = partial(path.retry.attempt, what=f"read {path}")
    file = attempt(partial(path.filesystem.open_input_file, path.path))
    return RangeFile(file.size(), lambda size, offset: attempt(partial(file.read_at, size, offset)))
