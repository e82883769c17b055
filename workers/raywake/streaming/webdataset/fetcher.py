"""Lists and fetches WebDataset tars. A local one that is not compressed is read in place.

A tar has no index of its own, so each machine reads each tar once. One that is remote or compressed goes
into the cache for that, where training then finds it.
"""

import io
from collections import deque
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import pyarrow as pa

from raywake.errors import InputError
from raywake.files.streams import unpacked_chunks
from raywake.streaming.cache.disk import entry_name
from raywake.streaming.cache.download import REQUEST_BYTES, Access, Fetcher, file_chunks, map_file
from raywake.streaming.cache.indexes import FileIndex, cached_index
from raywake.streaming.interface import Catalog
from raywake.streaming.mds.hashes import checked
from raywake.streaming.remote import Readable
from raywake.streaming.values import Reading, errors_of
from raywake.streaming.webdataset.decoding import MemberDecoder, encoding_of
from raywake.streaming.webdataset.members import KEY, MappedTar, index_tar


class Tar(NamedTuple):
    """A `Shard`."""

    name: str
    stamp: str
    samples: int
    size: int
    digest: str


def webdataset_catalog(access: Access, names: list[str], reading: Reading) -> Catalog:
    fetcher = TarFetcher(access)

    def describe(name: str) -> tuple[Tar, list[str]]:
        stamp = access.stamp(name)
        summary = fetcher.index(name, stamp).summary
        return Tar(name, stamp, summary["samples"], summary["size"], summary["digest"]), summary["columns"]

    shards = []
    columns = {KEY: encoding_of(KEY)}
    for shard, own_columns in access.for_each(describe, names):
        columns.update((column, encoding_of(column)) for column in own_columns)
        if shard.samples:
            shards.append(shard)
    with errors_of(access.remote.address):
        decoder = MemberDecoder(list(columns), reading)
    return Catalog(shards, [decoder] * len(shards), fetcher, columns, {})


class TarFetcher(Fetcher[Tar]):
    def file_name(self, shard: Tar) -> str:
        return shard.name

    def cached_bytes(self, shard: Tar) -> int:
        return 0 if self._is_in_place(shard.name) else shard.size

    def entry_name(self, shard: Tar) -> str:
        return entry_name(self.where(shard), shard.stamp)

    def chunks(self, shard: Tar) -> Iterator[bytes]:
        try:
            yield from checked(self._unpacked(shard.name), shard.size, shard.digest)
        except ValueError as error:
            if not isinstance(error, InputError) and self.access.stamp(shard.name) != shard.stamp:
                raise self.access.changed(shard.name) from None
            raise

    def check(self, path: str, shard: Tar) -> None:
        deque(checked(file_chunks(path), shard.size, shard.digest), maxlen=0)

    def open_file(self, path: str, shard: Tar) -> MappedTar:
        data = map_file(path)
        stamp = self.access.stamp(shard.name) if self._is_in_place(shard.name) else shard.stamp
        index = cached_index(
            self.cache.root,
            self.where(shard),
            stamp,
            partial(index_tar, path, self.where(shard)),
            with_body=True,
        )
        if index.summary["digest"] != shard.digest:
            raise self.access.changed(shard.name)
        return MappedTar(path, data, index)

    def index(self, name: str, stamp: str) -> FileIndex:
        """The summary of a tar's index."""
        return cached_index(
            self.cache.root, self.remote.where(name), stamp, partial(self._build, name, stamp)
        )

    def _is_in_place(self, name: str) -> bool:
        return self.access.in_place and name.lower().endswith(".tar")

    def _build(self, name: str, stamp: str) -> FileIndex:
        where = self.remote.where(name)
        if self._is_in_place(name):
            return index_tar(where, where)
        entry = entry_name(where, stamp)
        self.cache.discard(self.cache.path(entry))  # there is no hash yet to check an earlier copy against
        hold = partial(
            self.cache.hold, entry, 0, partial(self._unpacked, name), blocking=True, is_estimate=True
        )
        while True:
            held = self.access.retried(hold, name)
            assert held is not None
            with held:
                try:
                    return index_tar(held.path, where)
                except FileNotFoundError:
                    continue  # another download has just evicted it

    def _unpacked(self, name: str) -> Iterator[bytes]:
        with self.remote.open(name) as file:
            source = _Raw(file)
            try:
                yield from unpacked_chunks(io.BufferedReader(source, REQUEST_BYTES))
            except (OSError, pa.ArrowException) as error:
                if source.has_failed:
                    raise
                raise ValueError(f"it does not unpack ({error})") from None


class _Raw(io.RawIOBase):
    """A remote's stream as a file. `has_failed` tells its errors from those of the decompressor."""

    has_failed = False

    def __init__(self, file: Readable) -> None:
        self._file = file

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        try:
            data = self._file.read(len(buffer))
        except OSError:
            self.has_failed = True
            raise
        buffer[: len(data)] = data
        return len(data)
