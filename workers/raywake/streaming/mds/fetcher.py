"""Lists and fetches MDS shards. Only compressed ones must go through the cache."""

import os
from collections import deque
from collections.abc import Iterator
from functools import partial
from typing import Any

from raywake.streaming.cache.disk import entry_name
from raywake.streaming.cache.download import REQUEST_BYTES, Access, Fetcher, file_chunks
from raywake.streaming.interface import Catalog
from raywake.streaming.mds.compression import CHUNK_BYTES, decompress
from raywake.streaming.mds.decoding import RecordDecoder
from raywake.streaming.mds.hashes import checked
from raywake.streaming.mds.index import Index, Shard, ShardFile
from raywake.streaming.mds.mapped_shard import MappedShard, map_shard
from raywake.streaming.values import Reading, errors_of


def mds_catalog(access: Access, index: Index, reading: Reading) -> Catalog:
    shards = [shard for shard in index.shards if shard.samples]
    layouts = dict.fromkeys(shard.columns for shard in shards)
    with errors_of(access.remote.where(index.name)):
        decoders = {layout: RecordDecoder(layout, reading) for layout in layouts}
    columns = {
        name: encoding
        for layout in layouts
        for name, encoding in zip(layout.names, layout.encodings, strict=True)
    }
    by_shard = [decoders[shard.columns] for shard in shards]
    return Catalog(shards, by_shard, MdsFetcher(access), columns, index.metadata)


class MdsFetcher(Fetcher[Shard]):
    missing = "is in the index, but missing"

    def file_name(self, shard: Shard) -> str:
        return self._stored(shard).name

    def cached_bytes(self, shard: Shard) -> int:
        return 0 if self.access.in_place and shard.compressed is None else shard.size

    def entry_name(self, shard: Shard) -> str:
        stored = self._stored(shard)
        # Without a hash in the index, the remote is asked which version it has.
        version = shard.raw.digest or stored.digest or self.access.stamp(stored.name)
        return entry_name(self.remote.where(shard.raw.name), f"{version} {shard.size} {self.access.verify}")

    def chunks(self, shard: Shard) -> Iterator[bytes | memoryview]:
        """The shard's uncompressed bytes, checked against the index."""
        stored, verify = self._stored(shard), self.access.verify
        digest = shard.raw.digest if verify else None
        with self.remote.open(stored.name) as file:
            size = CHUNK_BYTES if self.remote.directory else REQUEST_BYTES
            chunks: Iterator[Any] = iter(partial(file.read, size), b"")
            if stored is not shard.raw and shard.compression:
                if stored.size is not None:
                    stored_digest = stored.digest if verify and not digest else None  # one hash is enough
                    chunks = checked(chunks, stored.size, stored_digest)
                chunks = decompress(chunks, shard.compression, shard.size)
            yield from checked(chunks, shard.size, digest)

    def needs_check(self, shard: Shard) -> bool:
        return self.access.verify and bool(shard.raw.digest)

    def opens_quickly(self, shard: Shard) -> bool:
        return shard.columns.version == 2

    def check(self, path: str, shard: Shard) -> None:
        if shard.raw.digest:
            deque(checked(file_chunks(path), shard.size, shard.raw.digest), maxlen=0)

    def open_file(self, path: str, shard: Shard) -> MappedShard:
        return map_shard(path, shard)

    def _stored(self, shard: Shard) -> ShardFile:
        """The file to read. mosaicml-streaming replaces a local directory's compressed shards by raw ones."""
        if shard.compressed is None:
            return shard.raw
        if self.remote.directory:
            has_compressed = os.path.exists(self.remote.where(shard.compressed.name))
            if not has_compressed and os.path.exists(self.remote.where(shard.raw.name)):
                return shard.raw
        return shard.compressed
