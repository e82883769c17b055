"""Tells which format a location holds, and opens it."""

from typing import Literal

from raywake.errors import DamageError, InputError
from raywake.files.streams import Location
from raywake.storage.retry import RetryPolicy
from raywake.streaming.cache.disk import Cache
from raywake.streaming.cache.download import Access
from raywake.streaming.finding import find_data_files
from raywake.streaming.interface import Catalog
from raywake.streaming.mds.fetcher import mds_catalog
from raywake.streaming.mds.index import has_index, read_index
from raywake.streaming.parquet.fetcher import parquet_catalog
from raywake.streaming.remote import Remote, is_url, open_remote
from raywake.streaming.values import Reading
from raywake.streaming.webdataset.fetcher import webdataset_catalog


def format_of(location: Location) -> Literal["mds", "parquet", "webdataset"] | None:
    """What `StreamingDataset` would read at a location: None if nothing. No file's contents are checked."""
    if not is_url(location) and has_index(location):
        return "mds"
    if files := find_data_files(location):
        return files.format
    return "mds" if is_url(location) else None


def open_catalog(
    location: Location,
    reading: Reading,
    cache: Cache,
    in_place: bool,
    verify: bool,
    retry_seconds: float,
    timeout: float,
) -> Catalog:
    """List a location's shards. With `in_place`, those on a local disk avoid the cache if they can."""

    def access_to(remote: Remote) -> Access:
        return Access(remote, cache, in_place and remote.directory is not None, verify, retry_seconds)

    remote = open_remote(location, timeout)
    files = find_data_files(location) if is_url(location) else None
    if files is None:
        try:
            index = read_index(remote, RetryPolicy(retry_seconds))
        except InputError as error:
            # Other tools name their files index.json too.
            if isinstance(error, DamageError) and has_index(location):
                raise
            if (files := find_data_files(location)) is None:
                raise
        else:
            return mds_catalog(access_to(remote), index, reading)
    catalog_of = parquet_catalog if files.format == "parquet" else webdataset_catalog
    return catalog_of(access_to(open_remote(files.folder, timeout)), files.names, reading)
