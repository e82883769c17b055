"""Lays records out as shard files, and their entries as an index. No I/O."""

import json
import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from raywake.errors import InputError, suggest
from raywake.sizes import parse_size
from raywake.storage.transfer import Bytes
from raywake.streaming.mds import index
from raywake.streaming.mds.columns import Columns
from raywake.streaming.mds.compression import compress, parse_compression
from raywake.streaming.mds.hashes import HASHES, digests

DEFAULT_HASHES = ("xxh3_64",)
V1_LEVEL = 6


class EncodedShard(NamedTuple):
    """A shard as it is stored, and what the index needs of it."""

    name: str
    data: Bytes
    entry: Any


@dataclass(frozen=True)
class ShardEncoder:
    columns: Columns
    compression: str | None
    hashes: tuple[str, ...]
    size_limit: int | None

    @classmethod
    def of(
        cls,
        columns: Mapping[str, str],
        compression: str | None = None,
        hashes: Sequence[str] | None = None,
        size_limit: int | str | None = "64MB",
        version: int = 2,
    ) -> "ShardEncoder":
        """Check a user's arguments, which are those of `ShardWriter`, and make their encoder."""
        if version not in (1, 2):
            raise InputError(f"version must be 1 or 2; got {version!r}.")
        try:
            codec = parse_compression(compression)[0] if compression else None
        except InputError as error:
            raise InputError(f"compression: {error}") from None
        if version == 1 and (hashes or codec not in (None, "gz")):
            raise InputError("MDS version 1 has no hashes, and no compression but gz. Use version 2.")
        if hashes is None:
            hashes = DEFAULT_HASHES
        names = {hashes} if isinstance(hashes, str) else set(hashes)
        if unknown := names - set(HASHES):
            name = unknown.pop()
            raise InputError(f"hashes: there is no hash {name}. {suggest(name, HASHES)}")
        limit = None if size_limit is None else parse_size(size_limit, "size_limit")
        if (limit or 0) > index.MOST_BYTES:
            raise InputError(
                f"size_limit must be under 4 GiB, as MDS offsets have 32 bits; got {size_limit}."
            )
        if version == 1 and compression == "gz":
            compression = f"gz:{V1_LEVEL}"
        return cls(Columns.of(columns, version), compression or None, tuple(sorted(names)), limit)

    @cached_property
    def overhead(self) -> int:
        """The bytes that a record takes beyond its own."""
        return 4 if self.columns.version == 2 else 0

    @cached_property
    def room(self) -> int:
        """The bytes that a shard has for records and their overhead. A larger record gets its own shard."""
        return (self.size_limit or index.MOST_BYTES) - self._lead

    def record(self, sample: Mapping[str, Any]) -> bytes:
        """Encode a sample. Raises ValueError if it does not fit the columns, or any shard."""
        record = self.columns.record(sample)
        if len(record) + self.overhead + self._lead > index.MOST_BYTES:
            raise ValueError("it is too large, since an MDS shard must stay under 4 GiB")
        return record

    def pack(self, number: int, records: Sequence[bytes]) -> EncodedShard:
        sizes = np.fromiter(map(len, records), np.int64, len(records))
        if self.columns.version == 1:
            name, data = self._stored(index.v1_name(number), b"".join(records))
            return EncodedShard(name, data, sizes.astype(np.uint32))
        offsets = np.cumsum(np.concatenate([[self._lead + 4 * len(records)], sizes]))
        head = struct.pack("<I", len(records)), offsets.astype("<u4").tobytes(), self._settings_json
        raw = f"shard.{number:05}.mds", b"".join([*head, *records])
        stored = self._stored(*raw)
        entry = {
            "samples": len(records),
            "raw_data": self._describe(*raw),
            "zip_data": self._describe(*stored) if self.compression else None,
        }
        return EncodedShard(*stored, self._settings | entry)

    def index_files(self, entries: Sequence[Any], metadata: Mapping[str, Any]) -> Iterator[tuple[str, Bytes]]:
        """Yield the name and bytes of each file that completes a dataset. The index itself comes last."""
        if self.columns.version == 2:
            fields: dict[str, Any] = {"shards": entries, "version": 2}
            if metadata:
                fields[index.METADATA] = {"version": index.METADATA_VERSION, "metadata": metadata}
            yield index.INDEX, json.dumps(fields, sort_keys=True).encode()
            return
        if self.compression:
            yield "compression.txt", b"gz\n"
        yield self._stored(index.V1_INDEX, self._v1_index(entries))

    def _v1_index(self, shards: Sequence[np.ndarray]) -> bytes:
        sizes = np.concatenate([*shards, np.empty(0, np.uint32)])
        totals = [int(shard.sum(dtype=np.int64)) for shard in shards]
        if len(sizes) and sizes.min() == sizes.max():
            width = 0  # one size stands for all
            listed = sizes[:1].astype("<i8")
        else:  # Composer reads the sizes as signed
            width = next(width for width in (1, 2, 4, 8) if int(sizes.max(initial=0)) < 2 ** (8 * width - 1))
            listed = sizes.astype(f"<i{width}")
        names = [name.encode() for name in self.columns.names]
        parts = [
            index.V1_HEADER.pack(index.V1_MAGIC, 1, len(shards), len(sizes), sum(totals)),
            struct.pack(f"<{2 * len(shards)}qi", *map(len, shards), *totals, width),
            listed.tobytes(),
            struct.pack(f"<{len(names) + 1}i", len(names), *map(len, names)),
        ]
        return b"".join(parts + names)

    def _stored(self, name: str, data: bytes) -> tuple[str, Bytes]:
        if self.compression is None:
            return name, data
        return f"{name}.{parse_compression(self.compression)[0]}", compress(data, self.compression)

    def _describe(self, name: str, data: Bytes) -> dict[str, Any]:
        return {"basename": name, "bytes": len(data), "hashes": digests(data, self.hashes)}

    @cached_property
    def _lead(self) -> int:
        """The bytes of an empty shard. Version 1 counts one, since its shards stay below the limit."""
        return 8 + len(self._settings_json) if self.columns.version == 2 else 1

    @cached_property
    def _settings(self) -> dict[str, Any]:
        columns = {f"column_{key}": getattr(self.columns, key) for key in ("names", "encodings", "sizes")}
        own = {"compression": self.compression, "hashes": self.hashes, "size_limit": self.size_limit}
        return {"version": 2, "format": "mds", **columns, **own}

    @cached_property
    def _settings_json(self) -> bytes:
        return json.dumps(self._settings, sort_keys=True).encode()
