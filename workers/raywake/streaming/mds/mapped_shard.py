"""An uncompressed shard file, mapped into memory, and where its records lie."""

import struct
from array import array
from collections.abc import Sequence
from typing import NamedTuple

from raywake.streaming.cache.download import map_file
from raywake.streaming.mds.index import Shard


class MappedShard(NamedTuple):
    data: memoryview
    offsets: Sequence[int]
    path: str

    def record(self, row: int) -> memoryview:
        return self.data[self.offsets[row] : self.offsets[row + 1]]


def map_shard(path: str, shard: Shard) -> MappedShard:
    """Map a shard's file. Raises ValueError if it does not match the index. Records are checked later."""
    data = map_file(path)
    if len(data) != shard.size:
        raise ValueError(f"it has {len(data)} bytes, and the index gives {shard.size}")
    offsets = _walk(data, shard) if shard.columns.version == 1 else _table(data, shard.samples)
    if offsets[-1] != len(data):
        raise ValueError("its samples do not end where it does")
    return MappedShard(data, offsets, path)


def _table(data: memoryview, samples: int) -> Sequence[int]:
    """A version 2 shard starts with the number of its samples, and their offsets."""
    size = 8 + 4 * samples
    if len(data) < size or data[:4].cast("I")[0] != samples:
        raise ValueError(f"it does not hold the {samples} samples that the index gives")
    return data[4:size].cast("I")


def _walk(data: memoryview, shard: Shard) -> Sequence[int]:
    """A version 1 shard has no table of offsets, so they are added up from the records' headers."""
    header = shard.columns.header
    offsets = array("Q", [0])
    end = 0
    try:
        for _ in range(shard.samples):
            end += header.size + sum(header.unpack_from(data, end))
            offsets.append(end)
    except (struct.error, OverflowError):
        raise ValueError("its samples run past its end") from None
    return offsets
