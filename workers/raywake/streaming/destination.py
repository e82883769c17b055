"""The folder that a dataset is written to. It has an index only while the dataset is complete."""

import os
import re
from collections.abc import Iterable
from dataclasses import replace

from raywake.errors import InputError
from raywake.storage.path import StoragePath
from raywake.storage.retry import RetryPolicy
from raywake.storage.transfer import Bytes
from raywake.streaming.defaults import current_defaults
from raywake.streaming.mds.index import INDEXES
from raywake.streaming.remote import is_url

_SHARD = re.compile(r"(shard\.\d{5,}|\d{6,})\.mds(\.(zstd|gz|bz2|br|snappy))?|compression\.txt")


def open_destination(location: str | os.PathLike[str], overwrite: bool) -> StoragePath:
    """Check that shards may be written there. Nothing is changed yet."""
    if not os.fspath(location) or is_url(location):
        raise InputError(f"Cannot write shards to {location!r}. Give a directory, or a URI such as s3://...")
    folder = StoragePath.at(location)
    if folder.info().is_file:
        raise InputError(f"Cannot write shards to {folder}: it is a file. Give a directory.")
    if not overwrite and any(map(folder.has, INDEXES)):
        raise InputError(
            f"{folder} already holds a dataset. Choose another place, or set overwrite=True (--overwrite)."
        )
    return replace(folder, retry=RetryPolicy(current_defaults().retry_seconds))


def clear(folder: StoragePath) -> None:
    """Remove an earlier dataset, or what a writer left that did not finish. Other files stay."""
    names = folder.entries()
    indexes = [name for name in INDEXES if name in names]
    shards = [name for name in names if _SHARD.fullmatch(name)]
    for name in indexes + shards:  # an index must not outlive its shards
        folder.delete(name)
    folder.clear_partial_files(names)


def publish(folder: StoragePath, index_files: Iterable[tuple[str, Bytes]]) -> None:
    for name, data in index_files:
        folder.write(name, data)
