"""Moves a file's bytes in chunks: to and from an Arrow file system, and into place on a local disk."""

import os
import re
import uuid
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

from pyarrow import fs

from raywake.storage.retry import RetryPolicy

Bytes = bytes | memoryview
COPY_BYTES = 8 * 2**20
UNSENT_BYTES = 64 * 2**20  # the most that an upload holds in memory
RANGES_AT_ONCE = 8
UNFINISHED = re.compile(r"\..+\.[0-9a-f]{8}\.partial")


def unfinished_name(name: str) -> str:
    """What a file is called until it is whole."""
    return f".{name}.{uuid.uuid4().hex[:8]}.partial"


def read_chunks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from iter(partial(file.read, COPY_BYTES), b"")


def read_in_order(filesystem: fs.FileSystem, path: str) -> Iterator[bytes]:
    with filesystem.open_input_stream(path, compression=None) as stream:
        yield from iter(partial(stream.read, COPY_BYTES), b"")


def read_in_parallel(
    filesystem: fs.FileSystem, path: str, start: int, retry: RetryPolicy, what: str
) -> Iterator[bytes]:
    """The file from byte `start`, over several connections. Each range is retried by itself."""
    ahead: deque[Future[bytes]] = deque()
    file = retry.attempt(partial(filesystem.open_input_file, path), what)
    with file, ThreadPoolExecutor(RANGES_AT_ONCE) as pool:
        for offset in range(start, file.size(), COPY_BYTES):
            ahead.append(pool.submit(retry.attempt, partial(file.read_at, COPY_BYTES, offset), what))
            if len(ahead) == RANGES_AT_ONCE:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()


def send(filesystem: fs.FileSystem, path: str, chunks: Iterable[Bytes]) -> None:
    """Arrow uploads the parts in the background, over several connections."""
    with filesystem.open_output_stream(path, compression=None) as stream:
        flushed = 0
        for chunk in chunks:
            stream.write(chunk)
            if stream.tell() - flushed >= UNSENT_BYTES:
                stream.flush()
                flushed = stream.tell()


def replace_file(target: Path, chunks: Iterable[Bytes]) -> None:
    """Replace a local file atomically, and return once it would outlast a power cut."""
    made = [folder for folder in target.parents if not folder.is_dir()]
    target.parent.mkdir(parents=True, exist_ok=True)
    unfinished = target.with_name(unfinished_name(target.name))
    try:
        with unfinished.open("wb") as file:
            file.writelines(chunks)
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(target)
    finally:
        unfinished.unlink(missing_ok=True)
    for entry in (target, *made):
        with suppress(OSError):  # not every file system can
            descriptor = os.open(entry.parent, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
