"""Keeps what was learned from reading a Parquet or tar file, so that each machine reads it once.

A file here is a hash, a length, a MessagePack header of that length, and a body. The header has a summary,
which is all that opening a dataset needs. Files are written in place under a lock, and one that is stale
or does not match its hashes is made again. They are never evicted, since that could mean fetching a whole
dataset at each start.
"""

import fcntl
import os
import struct
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import msgpack
import xxhash

from raywake.streaming.cache.disk import disk_errors, entry_name
from raywake.streaming.cache.locks import Lock

FOLDER = "indexes-v1"  # the version of this layout, and of the summaries and bodies in it
_START = struct.Struct("<QI")


class FileIndex(NamedTuple):
    summary: dict[str, Any]
    body: bytes = b""


def cached_index(
    root: str, address: str, stamp: str, build: Callable[[], FileIndex], with_body: bool = False
) -> FileIndex:
    """The index of the file at `address`, in the version `stamp`. One process calls `build`; others wait."""
    directory = os.path.join(root, FOLDER)
    path = os.path.join(directory, entry_name(address, ""))
    with disk_errors(directory):
        with suppress(FileNotFoundError), Lock(path) as shared:
            if index := _read(shared, stamp, with_body):
                return index
        os.makedirs(directory, exist_ok=True)
        exclusive = Lock(path, fcntl.LOCK_EX, os.O_CREAT)
    with exclusive:
        if index := _read(exclusive, stamp, with_body):
            return index
        index = build()
        header = msgpack.packb([stamp, index.summary, xxhash.xxh3_64_intdigest(index.body)])
        with disk_errors(directory), open(exclusive.descriptor, "wb", closefd=False) as file:
            file.seek(0)
            file.writelines([_START.pack(xxhash.xxh3_64_intdigest(header), len(header)), header, index.body])
            file.truncate()
        return index


def _read(lock: Lock, stamp: str, with_body: bool) -> FileIndex | None:
    size = os.fstat(lock.descriptor).st_size
    if size < _START.size:
        return None
    with open(lock.descriptor, "rb", closefd=False) as file:
        header_hash, length = _START.unpack(file.read(_START.size))
        header = file.read(min(length, size))
        if xxhash.xxh3_64_intdigest(header) != header_hash:
            return None
        stored_stamp, summary, body_hash = msgpack.unpackb(header)
        body = file.read() if with_body else b""
    if stored_stamp != stamp or (with_body and xxhash.xxh3_64_intdigest(body) != body_hash):
        return None
    return FileIndex(summary, body)
