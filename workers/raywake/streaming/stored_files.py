"""Lists the files that a dataset's samples are stored in."""

import posixpath
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

from raywake.streaming.shard_reader import ShardReader
from raywake.streaming.webdataset.fetcher import Tar
from raywake.streaming.webdataset.members import KEY


class StoredFile(NamedTuple):
    name: str  # without its folders
    samples: int
    keys: list[str] | None  # of a tar's samples


def stored_files(reader: ShardReader) -> Iterator[StoredFile]:
    """In stored order. Only tars are opened, for their keys."""
    opened = reader.open_shards
    for stream in reader.streams:
        for path, group in groupby(stream, lambda at: opened.fetchers[at].file_name(opened.shards[at])):
            numbers, keys = list(group), None
            samples = sum(opened.shards[number].samples for number in numbers)
            if isinstance(opened.shards[numbers[0]], Tar):
                records = map(opened[numbers[0]].record, range(samples))
                keys = [str(record[KEY], "utf-8", "surrogateescape") for record in records]
            yield StoredFile(posixpath.basename(path), samples, keys)
