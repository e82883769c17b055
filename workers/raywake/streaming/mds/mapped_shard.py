"""An uncompressed shard file, mapped into memory, and where its records lie."""

import struct
from array import array
from collections.abc import Sequence
from typing import NamedTuple

import pyarrow as pa

from raywake.streaming.mds.index import Shard


class MappedShard(NamedTuple):
    """Record i is `data[offsets[i] : offsets[i + 1]]`."""

    data: memoryview
    offsets: Sequence[int]
    path: str


def map_shard(path: str, shard: Shard) -> MappedShard:
    """Raises ValueError if it is not the index's. Each record's own sizes are checked when it is read."""
    with pa.memory_map(path) as file:  # unlike Python's mmap, this keeps no descriptor open
        data = memoryview(file.read_buffer()).cast("B")
    if len(data) != shard.size:
        raise ValueError(f"it has {len(data)} bytes, and the index gives {shard.size}")
    offsets = _walk(data, shard) if shard.columns.version == 1 else _table(data, shard.samples)
    if offsets[-1] != len(data):
        raise ValueError("its samples do not end where it does")
    return MappedShard(data, offsets, path)


def _table(data: memoryview, samples: int) -> Sequence[int]:
    if len(data) < 8 + 4 * samples or (words := data[: 8 + 4 * samples].cast("I"))[0] != samples:
        raise ValueError(f"it does not hold the {samples} samples that the index gives")
    return words[1:]


def _walk(data: memoryview, shard: Shard) -> Sequence[int]:
    header, offsets = shard.columns.header, array("Q", [end := 0])
    try:
        for _ in range(shard.samples):
            offsets.append(end := end + header.size + sum(header.unpack_from(data, end)))
    except (struct.error, OverflowError):
        raise ValueError("its samples run past its end") from None
    return offsets
