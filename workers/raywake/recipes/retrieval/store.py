"""A file of region features as shards, from which any image is read at once."""

import os
from typing import NamedTuple

import numpy as np
import xxhash
from pyarrow import fs

from raywake.files import StoragePath, open_bytes
from raywake.recipes.retrieval.regions import Regions, read_regions
from raywake.streaming import ShardWriter, StreamingDataset

COLUMNS = {"features": "ndarray:float32", "locations": "ndarray:float32"}
GLANCES, GLANCE_BYTES = 16, 2**20


class Converted(NamedTuple):
    """What a run remembers of a file."""

    folder: str  # a name in the run's work_dir
    stamp: str
    images: list[str]
    mean: list[float]  # of each feature
    deviation: float  # from those means, of all features together
    repeats: dict[str, str]  # for an image whose regions equal an earlier one's, the first of them


def stamp(location: str, max_regions: int) -> str | None:
    """A text that changes when the file does, made without reading it. None if the file has gone."""
    info = StoragePath.at(location).info()
    return None if info.type == fs.FileType.NotFound else f"{info.size} {info.mtime_ns} {max_regions}"


def glance(location: str) -> str:
    """A digest of the file's size and of 16 MB spread over it, since features may be many gigabytes."""
    with open_bytes(location) as file:
        size = file.seek(0, os.SEEK_END)
        digest = xxhash.xxh3_128(b"%d" % size)
        for number in range(GLANCES):
            file.seek(size * number // GLANCES)
            digest.update(file.read(min(GLANCE_BYTES, size // GLANCES + 1)))
    return digest.hexdigest()


def convert(location: str, parent: str, folder: str, max_regions: int, width: int | None) -> Converted:
    """Write a file's regions as shards in `parent/folder`, holding only a few shards in memory."""
    firsts: dict[bytes, str] = {}  # by the digest of its regions, the first image that has them
    originals: dict[str, str] = {}
    moments = np.zeros(())
    with ShardWriter(f"{parent}/{folder}", COLUMNS) as writer:
        for name, regions in read_regions(location, max_regions, width):
            writer.write(regions._asdict())
            digest = xxhash.xxh3_128_digest(b"".join(part.tobytes() for part in regions))
            originals[name] = firsts.setdefault(digest, name)
            features = regions.features.astype(np.float64)
            moments = moments + np.stack([features, features**2]).mean(1)
    mean, square = moments / len(originals)
    deviation = float(np.sqrt(max(0, (square - mean**2).mean()))) or 1.0
    repeats = {name: first for name, first in originals.items() if name != first}
    return Converted(
        folder, stamp(location, max_regions) or "", list(originals), mean.tolist(), deviation, repeats
    )


class RegionStore:
    def __init__(self, parent: str, converted: Converted) -> None:
        self._shards = StreamingDataset(f"{parent}/{converted.folder}")
        self.rows = {name: row for row, name in enumerate(converted.images)}
        self.repeats = converted.repeats

    def __getitem__(self, name: str) -> Regions:
        return Regions(**self._shards[self.rows[name]])
