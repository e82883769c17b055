"""Lists the row groups of Parquet files, and decodes each into the cache, a few megabytes at a time.

In the cache, a row group is an Arrow IPC stream of the wanted columns, and then the stream's hash. It is
mapped like an MDS shard, so a shuffle reads any row at once, however large the row groups are.
"""

import os
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from raywake.errors import InputError
from raywake.files.class_labels import class_names
from raywake.files.partitions import partition_values
from raywake.streaming.cache.disk import entry_name
from raywake.streaming.cache.download import REQUEST_BYTES, Access, Fetcher, file_chunks, map_file
from raywake.streaming.cache.indexes import FileIndex, cached_index
from raywake.streaming.interface import Catalog
from raywake.streaming.parquet.decoding import MappedRowGroup, RowDecoder
from raywake.streaming.parquet.footer import as_damage, open_file, read_footer, summarise
from raywake.streaming.parquet.schema import common_schema
from raywake.streaming.values import Reading, errors_of

VERSION = "arrow-v1"  # of what the cache holds
BATCH_BYTES = 8 * 2**20
MOST_ROWS = 2**12  # decoded at once, since rows can be far larger than the footer suggests
BUFFER_BYTES = 64 * 2**20  # for reading all the columns of a row group
HASH_BYTES = 8
FOOTERS_KEPT = 32


class ParquetFile(NamedTuple):
    """`partition` has the columns that its path gives, as `year=2024/` does."""

    name: str
    stamp: str
    digest: str
    partition: dict[str, Any]


class RowGroup(NamedTuple):
    """A `Shard`. Its sizes are estimates from the footer."""

    file: ParquetFile
    number: int
    samples: int
    size: int
    wanted_size: int

    @property
    def digest(self) -> str:
        return f"{self.file.digest} {self.number} {self.file.partition}"

    @property
    def stamp_beyond_digest(self) -> str:
        return self.file.stamp


def parquet_catalog(access: Access, names: list[str], reading: Reading) -> Catalog:
    def index_of(name: str) -> tuple[str, dict[str, Any]]:
        stamp, where = access.stamp(name), access.remote.where(name)
        index = cached_index(access.cache.root, where, stamp, lambda: FileIndex(summarise(access, name)))
        return stamp, index.summary

    parse_schema = cache(lambda data: pa.ipc.read_schema(pa.py_buffer(data)))
    schemas: dict[bytes, tuple[str, pa.Schema]] = {}  # with the first file that has each
    partitions = partition_values(names)
    shards = []
    for name, partition, (stamp, summary) in zip(
        names, partitions, access.for_each(index_of, names), strict=True
    ):
        _, own = schemas.setdefault(summary["schema"], (name, parse_schema(summary["schema"])))
        is_wanted = [reading.columns is None or column in reading.columns for column in own.names]
        file = ParquetFile(name, stamp, summary["digest"], partition)
        for number, (rows, sizes) in enumerate(summary["groups"]):
            if rows:
                wanted_size = sum(size for size, wanted in zip(sizes, is_wanted, strict=True) if wanted)
                shards.append(RowGroup(file, number, rows, sum(sizes), wanted_size))
    with errors_of(access.remote.address):
        schema = common_schema(dict(schemas.values()), partitions)
        wanted = pa.schema([schema.field(name) for name in reading.wanted(schema.names)], schema.metadata)
        decoder = RowDecoder(wanted, reading)
        classes = class_names(dict(schemas.values()), wanted.names).get("label")
    columns = {field.name: str(field.type) for field in schema}
    metadata = {"classes": classes} if classes else {}
    return Catalog(shards, [decoder] * len(shards), ParquetFetcher(access, wanted), columns, metadata)


class ParquetFetcher(Fetcher[RowGroup]):
    """`schema` has the wanted columns, with the types that all files' values are given."""

    estimates_size = True

    def __init__(self, access: Access, schema: pa.Schema) -> None:
        super().__init__(access)
        self._schema = schema.remove_metadata()
        self._columns = xxhash.xxh3_64_hexdigest(self._schema.serialize())
        self._footer = lru_cache(FOOTERS_KEPT)(partial(_footer, access))

    def __reduce__(self) -> tuple[Any, ...]:
        return ParquetFetcher, (self.access, self._schema)

    def file_name(self, shard: RowGroup) -> str:
        return shard.file.name

    def where(self, shard: RowGroup) -> str:
        return f"row group {shard.number} of {super().where(shard)}"

    def cached_bytes(self, shard: RowGroup) -> int:
        return shard.wanted_size + HASH_BYTES

    def entry_name(self, shard: RowGroup) -> str:
        address = f"{self.where(shard)} {self._columns}"
        return entry_name(address, f"{VERSION} {shard.file.stamp} {shard.digest} {self.access.verify}")

    def chunks(self, shard: RowGroup) -> Iterator[bytes | memoryview]:
        sink, state = _Sink(), xxhash.xxh3_64()

        def written() -> Iterator[memoryview]:
            for piece in sink.take():
                state.update(piece)
                yield piece

        with pa.ipc.new_stream(sink, self._schema) as writer:
            for batch in self._batches(shard) if self._schema else ():
                writer.write_batch(batch)
                yield from written()
        yield from written()
        yield state.digest()

    def check(self, path: str, shard: RowGroup) -> None:
        state, left, stored = xxhash.xxh3_64(), os.path.getsize(path) - HASH_BYTES, b""
        for chunk in file_chunks(path):
            state.update(chunk[: max(0, left)])
            stored += chunk[max(0, left) :]
            left -= len(chunk)
        if stored != state.digest():
            raise ValueError("its copy in the cache does not match its hash")

    def open_file(self, path: str, shard: RowGroup) -> MappedRowGroup:
        data = map_file(path)
        with as_damage():
            batches = list(pa.ipc.open_stream(pa.py_buffer(data)))
        if self._schema and sum(map(len, batches)) != shard.samples:
            raise ValueError(f"row group {shard.number} does not have its {shard.samples} rows")
        return MappedRowGroup(path, batches)

    def _batches(self, shard: RowGroup) -> Iterator[pa.RecordBatch]:
        name = shard.file.name
        self._check_untouched(shard.file)
        metadata = self._footer(name)
        buffer = max(2**16, min(REQUEST_BYTES, BUFFER_BYTES // metadata.num_columns))
        rows = max(1, min(MOST_ROWS, BATCH_BYTES * shard.samples // max(1, shard.wanted_size)))
        with as_damage():
            file = pq.ParquetFile(
                open_file(self.access, name),
                metadata=metadata,
                buffer_size=buffer,
                pre_buffer=False,  # which would hold the whole row group in memory
                page_checksum_verification=self.access.verify,
            )
            stored = [column for column in file.schema_arrow.names if column in self._schema.names]
            batches = file.iter_batches(rows, [shard.number], stored, use_threads=False)
            for group in _gathered(batches):
                yield self._conformed(group, shard)
        self._check_untouched(shard.file)

    def _check_untouched(self, file: ParquetFile) -> None:
        """Values can change while the footer stays the same, so any new time of change counts."""
        if self.access.stamp(file.name) != file.stamp:
            raise self.access.changed(file.name)

    def _conformed(self, batch: pa.RecordBatch, shard: RowGroup) -> pa.RecordBatch:
        """With the common schema: a column that the file lacks comes from its path, or is null."""
        columns = []
        for field in self._schema:
            if field.name not in batch.schema.names:
                value = pa.scalar(shard.file.partition.get(field.name))
                columns.append(pa.repeat(value, len(batch)).cast(field.type))
                continue
            try:
                columns.append(batch[field.name].cast(field.type))
            except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
                raise InputError(
                    f"The column {field.name} is {batch[field.name].type} in {self.where(shard)}, and does "
                    f"not fit the other files' {field.type}: {error}. Give it one type, or leave it out of "
                    "`columns`."
                ) from None
        return pa.record_batch(columns, schema=self._schema)


def _footer(access: Access, name: str) -> pq.FileMetaData:
    return read_footer(open_file(access, name))[0]


def _gathered(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Join small batches, since each batch costs time and memory when a row group is opened."""
    group: list[pa.RecordBatch] = []
    size = 0
    for batch in batches:
        group.append(batch)
        size += batch.get_total_buffer_size()
        if 2 * size >= BATCH_BYTES:
            yield _joined(group)
            group, size = [], 0
    if group:
        yield _joined(group)


def _joined(batches: Sequence[pa.RecordBatch]) -> pa.RecordBatch:
    return batches[0] if len(batches) == 1 else pa.concat_batches(batches)


class _Sink:
    """Collects what an IPC writer writes. Arrow hands over a column's buffer without a copy."""

    closed = False

    def __init__(self) -> None:
        self._pieces: list[memoryview] = []

    def write(self, data: Any) -> None:
        self._pieces.append(memoryview(data).cast("B"))

    def take(self) -> list[memoryview]:
        pieces, self._pieces = self._pieces, []
        return pieces
