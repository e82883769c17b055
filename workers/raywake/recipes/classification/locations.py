"""Chooses how the images at a location are read."""

from contextlib import suppress
from pathlib import Path

from raywake import InputError
from raywake.recipes.classification.shards import ImageShards
from raywake.recipes.classification.sources import ImageFolder, ParquetFiles, find_parquet
from raywake.recipes.common.holdout import MOST_BYTES
from raywake.recipes.common.images import image_files
from raywake.streaming import format_of, has_index

Source = ImageFolder | ImageShards | ParquetFiles


def open_source(location: str, image_column: str, label_column: str, in_place: bool) -> Source:
    """Unless `in_place`, Parquet goes through Ray Data, and tars are not read."""
    if has_index(location) or (in_place and (format_of(location) == "parquet" or holds_tars(location))):
        return ImageShards(location, image_column, label_column)
    if files := find_parquet(location):
        return ParquetFiles(location, files, image_column, label_column)
    if "://" in location:
        raise InputError(
            f"{location} holds no shards, Parquet files or tars. `raywake shard write` converts images."
        )
    return ImageFolder(Path(location))


def holds_tars(location: str) -> bool:
    """Folders of images count for more than the archives that they came from."""
    folder = Path(location)
    return format_of(location) == "webdataset" and all(path.parent == folder for path in image_files(folder))


def needs_ray_data(source: Source, image_column: str, holds_out: bool) -> bool:
    """Whether it is Parquet that is too large to split in place, or whose images are files beside it."""
    if not (isinstance(source, ImageShards) and source.format == "parquet"):
        return False
    with suppress(InputError):  # what Ray Data cannot read either is named when it is read in place
        table = ParquetFiles(source.name, find_parquet(source.name), image_column, "")
        first, _ = next(table.images(), (None, ""))
        is_path = isinstance(first, dict) and not first.get("bytes")
        return is_path or (holds_out and source.nbytes > MOST_BYTES)
    return False
