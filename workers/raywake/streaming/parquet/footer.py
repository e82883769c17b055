"""Opens a Parquet file on any remote, and sums up what its footer says."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from raywake.storage.range_file import RangeFile
from raywake.streaming.cache.download import Access

MAGIC = b"PAR1"
TAIL_BYTES = 2**16  # most footers fit, so that one request is enough
# The least that a value takes in memory, by physical type. For text and bytes, that is its offset.
VALUE_BYTES = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4, "BYTE_ARRAY": 4}


def open_file(access: Access, name: str) -> RangeFile:
    """A stored file for pyarrow to read. Requests are retried here, so pyarrow's own errors mean damage."""
    retried = partial(access.retried, name=name)
    length, read_at = retried(partial(access.remote.open_ranges, name))
    return RangeFile(length, lambda size, offset: retried(partial(read_at, size, offset)))


def read_footer(file: RangeFile) -> tuple[pq.FileMetaData, str]:
    """The parsed footer, and a hash of it and of the file's last 64 KB. Raises ValueError."""
    tail = file.tail(TAIL_BYTES)
    length = int.from_bytes(tail[-8:-4], "little") + 8
    if not tail.endswith(MAGIC) or length > file.size:
        raise ValueError(
            "it does not end as a Parquet file does, so it is cut off, encrypted or something else"
        )
    footer = tail[-length:] if length <= len(tail) else file.tail(length)
    with as_damage():
        return pq.read_metadata(pa.BufferReader(MAGIC + footer)), xxhash.xxh3_64_hexdigest(footer + tail)


def summarise(access: Access, name: str) -> dict[str, Any]:
    """The footer's hash, the Arrow schema, and for each row group its rows and each column's bytes."""
    metadata, digest = read_footer(open_file(access, name))
    with as_damage():
        schema = metadata.schema.to_arrow_schema()
        owners = [number for number, field in enumerate(schema) for _ in range(_leaf_count(field.type))]
        groups = []
        for group in map(metadata.row_group, range(metadata.num_row_groups)):
            sizes = [0] * len(schema)
            for owner, chunk in zip(owners, map(group.column, range(group.num_columns)), strict=True):
                # A dictionary or run lengths make even the uncompressed size smaller than the values.
                least = chunk.num_values * VALUE_BYTES.get(chunk.physical_type, 8)
                sizes[owner] += max(chunk.total_uncompressed_size, least)
            groups.append([group.num_rows, sizes])
    return {"digest": digest, "schema": schema.serialize().to_pybytes(), "groups": groups}


def _leaf_count(kind: pa.DataType) -> int:
    """How many of Parquet's columns a field is stored in."""
    if isinstance(kind, pa.BaseExtensionType):
        return _leaf_count(kind.storage_type)
    return sum(_leaf_count(kind.field(number).type) for number in range(kind.num_fields)) or 1


@contextmanager
def as_damage() -> Iterator[None]:
    """pyarrow reports bad bytes as an OSError without a number, which would be taken for an outage."""
    try:
        yield
    except (OSError, pa.ArrowException) as error:
        if getattr(error, "errno", None) or isinstance(error, FileNotFoundError | MemoryError):
            raise
        raise ValueError(str(error).strip()) from None
