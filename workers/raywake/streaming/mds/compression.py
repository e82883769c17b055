"""Compressing and decompressing whole shard files."""

import bz2
import gzip
from collections.abc import Iterator
from functools import partial

import pyarrow as pa

from raywake.errors import InputError, suggest

CHUNK_BYTES = 2 * 2**20
# By MDS name: Arrow's name, the levels, and the default level.
_CODECS = {
    "zstd": ("zstd", range(1, 23), 3),
    "gz": ("gzip", range(10), 9),
    "bz2": ("bz2", range(1, 10), 9),
    "br": ("brotli", range(12), 11),
    "snappy": ("snappy", range(0), None),
}


def parse_compression(compression: str) -> tuple[str, int | None]:
    """The name, which is also the file's suffix, and the level, from text such as zstd or zstd:12."""
    name, colon, level = compression.partition(":")
    if name not in _CODECS:
        raise InputError(f"there is no compression {name}. {suggest(name, _CODECS)}")
    _, levels, default = _CODECS[name]
    if colon and level not in map(str, levels):
        known = f"the levels {levels[0]} to {levels[-1]}" if levels else "no levels"
        raise InputError(f"the compression {name} has {known}; got {compression}.")
    return name, int(level) if colon else default


def compress(data: bytes, compression: str) -> bytes | memoryview:
    name, level = parse_compression(compression)
    if name in ("gz", "bz2"):  # Arrow lacks gzip's level 0, and bzip2 in one call
        assert level is not None
        return gzip.compress(data, level, mtime=0) if name == "gz" else bz2.compress(data, level)
    return memoryview(pa.Codec(_CODECS[name][0], level).compress(data)).cast("B")


def decompress(chunks: Iterator[bytes], compression: str, size: int) -> Iterator[memoryview]:
    """Yield decompressed chunks, each valid until the next. Raises ValueError unless they total `size`."""
    name, _ = parse_compression(compression)
    file = _ChunkFile(chunks)
    output = _snappy_block(file, size) if name == "snappy" else _stream(file, _CODECS[name][0], size)
    total = 0
    try:
        for chunk in output:
            total += len(chunk)
            if total > size:
                break
            yield chunk
    except (OSError, pa.ArrowException) as error:
        raise file.error or ValueError(f"it does not unpack ({error})") from None
    if file.error:
        raise file.error
    if total != size:
        raise ValueError(f"it does not unpack to the {size} bytes that the index gives")


class _ChunkFile:
    """Chunks as a file for Arrow to read.

    An error in getting a chunk ends the file and is kept in `error`. Arrow raises OSError for corrupt
    data too, and a failed download must be told from that, since it is tried again.
    """

    closed = False

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = chunks
        self._rest = memoryview(b"")
        self.error: Exception | None = None

    def read(self, size: int) -> memoryview:
        if not self._rest:
            try:
                self._rest = memoryview(next(self._chunks, b""))
            except Exception as error:
                self.error = error
        part, self._rest = self._rest[:size], self._rest[size:]
        return part

    def close(self) -> None:
        pass


def _stream(file: _ChunkFile, codec: str, size: int) -> Iterator[memoryview]:
    chunk = memoryview(bytearray(min(CHUNK_BYTES, size + 1)))
    # Buffered, or Arrow would come back to Python, and wait for its lock, for every 64 KB.
    buffered = pa.BufferedInputStream(pa.PythonFile(file, "r"), len(chunk))
    with pa.CompressedInputStream(buffered, codec) as stream:
        while count := stream.readinto(chunk):
            yield chunk[:count]


def _snappy_block(file: _ChunkFile, size: int) -> Iterator[memoryview]:
    """Yield the one block of a snappy file, which cannot be streamed; or nothing if its size is wrong."""
    data = b"".join(iter(partial(file.read, size + 1), b""))
    # Arrow returns `size` bytes even for a shorter block, with uninitialized memory as the rest.
    if _leading_varint(data) == size:
        yield memoryview(pa.decompress(data, size, "snappy")).cast("B")


def _leading_varint(data: bytes) -> int:
    """The decompressed size that a snappy block starts with, in groups of seven bits."""
    value = 0
    for place, byte in enumerate(data[:5]):
        value |= (byte & 127) << 7 * place
        if byte < 128:
            break
    return value
