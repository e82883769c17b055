"""Writes samples as MDS shards."""

import json
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Literal, Self

from raywake.errors import InputError, RaywakeError
from raywake.streaming.destination import clear, open_destination, publish
from raywake.streaming.mds.packing import ShardEncoder

IN_FLIGHT = 2  # shards that are being compressed and stored while the next one fills


class ShardWriter:
    """Writes samples as MDS shards. Use it in a `with` block.

    Each shard is stored once it is full, and the index when the block ends. After an exception there is
    no index, so no reader mistakes the shards for a complete dataset.

    Args:
        location: a directory, or a URI such as s3://bucket/shards.
        columns: each column's encoding, by name. docs/shards.md lists them.
        compression: zstd, gz, bz2, br or snappy; with a level as in "zstd:12".
        hashes: those that the index gives for each shard. By default, xxh3_64.
        size_limit: of a shard before compression, in bytes or as text. None allows almost 4 GiB.
        version: of MDS; 2, or 1 for Composer's old reader.
        metadata: JSON values that `StreamingDataset.metadata` gives back. Not in version 1.
        overwrite: whether to replace a dataset that is there. It is deleted when the first shard is full.
    """

    def __init__(
        self,
        location: str | os.PathLike[str],
        columns: Mapping[str, str],
        compression: str | None = None,
        hashes: Sequence[str] | None = None,
        size_limit: int | str | None = "64MB",
        *,
        version: int = 2,
        metadata: Mapping[str, Any] | None = None,
        overwrite: bool = False,
    ) -> None:
        self._encoder = ShardEncoder.of(columns, compression, hashes, size_limit, version)
        if metadata and version == 1:
            raise InputError("MDS version 1 has no place for metadata. Use version 2.")
        try:
            self._metadata = json.loads(json.dumps(dict(metadata or {})))
        except (TypeError, ValueError) as error:
            raise InputError(f"metadata must hold JSON values: {error}.") from None
        self._folder = open_destination(location, overwrite)
        self._pool = ThreadPoolExecutor(IN_FLIGHT)
        self._state: Literal["open", "closed", "failed"] = "open"
        self._shards: list[Future[Any]] = []
        self._records: list[bytes] = []
        self._used = self._written = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *error: object) -> None:
        if kind is None:
            self.close()
        else:
            self._abandon()

    def write(self, sample: Mapping[str, Any]) -> None:
        """Add a sample. One that is refused leaves the writer as it was."""
        if self._state != "open":
            raise self._unusable()
        try:
            record = self._encoder.record(sample)
        except (ValueError, TypeError) as error:
            raise InputError(f"Cannot write sample {self._written}: {error}.") from None
        size = len(record) + self._encoder.overhead
        if self._used + size > self._encoder.room and self._records:
            self._flush(IN_FLIGHT)
        self._records.append(record)
        self._used += size
        self._written += 1

    def close(self) -> None:
        """Store the last shard, and then the index."""
        if self._state == "failed":
            raise self._unusable()
        if self._state == "open":
            self._flush(0)
            entries = [shard.result() for shard in self._shards]
            publish(self._folder, self._encoder.index_files(entries, self._metadata))
            self._pool.shutdown()
            self._state = "closed"

    def _flush(self, in_flight: int) -> None:
        """Start storing the records, and wait until at most `in_flight` shards are unfinished."""
        try:
            if not self._shards:
                clear(self._folder)
            if self._records:
                self._shards.append(self._pool.submit(self._store, len(self._shards), self._records))
            self._records = []
            self._used = 0
            for shard in self._shards[-IN_FLIGHT - 1 : -in_flight or None]:
                shard.result()
        except BaseException:
            self._abandon()
            raise

    def _store(self, number: int, records: list[bytes]) -> Any:
        name, data, entry = self._encoder.pack(number, records)
        records.clear()
        self._folder.write(name, data)
        return entry

    def _abandon(self) -> None:
        self._state = "failed"
        self._pool.shutdown(cancel_futures=True)

    def _unusable(self) -> RaywakeError:
        return RaywakeError(f"The writer of {self._folder} has {self._state}. Make a new one.")
