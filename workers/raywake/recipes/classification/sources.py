"""Labelled images in a folder or in Parquet files. It runs in Ray Data's tasks too, so it avoids torch."""

import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from raywake import InputError
from raywake.files import StoragePath, find_files
from raywake.recipes.classification.images import ImageFormat, first_version_pixels
from raywake.recipes.common.images import image_files

SPLIT_FOLDERS = {"train", "val", "valid", "validation", "test"}
_BY_PAGES = {"buffer_size": 2**20, "pre_buffer": False}  # a row group of photos can be gigabytes
Label = str | int


@dataclass(frozen=True)
class SplitSpec:
    """How a split is made of a source: its format, its classes, and which side of a hold-out it is."""

    image: ImageFormat
    classes: Sequence[Label]
    fraction: float = 0.0
    held_out: bool = False

    def numbers(self) -> dict[str, int]:
        return {str(label): number for number, label in enumerate(self.classes)}


class ImageFolder:
    """One folder of images for each class."""

    def __init__(self, folder: Path) -> None:
        self.name = str(folder)
        self._files = image_files(folder)
        if not self._files:
            raise InputError(f"{folder} holds neither Parquet files nor images.")
        if loose := next((path for path in self._files if path.parent == folder), None):
            raise InputError(f"{loose} has no class. Put each image in a folder named after its class.")
        self._labels = [path.relative_to(folder).parts[0] for path in self._files]
        if "train" in self._labels and set(self._labels) <= SPLIT_FOLDERS:
            raise InputError(
                f"{folder} holds splits, not classes. Set task.train={folder / 'train'}, and task.val."
            )

    def labels(self) -> set[Label]:
        return set(self._labels)

    def some_images(self, count: int) -> Iterator[tuple[Any, str]]:
        return ((path, str(path)) for path in self._files[:: max(1, len(self._files) // count)])

    def dataset(self, spec: SplitSpec) -> "FolderDataset":
        numbers = spec.numbers()
        share = spec.fraction
        # The files are sorted by class, so taking every Nth holds out the same share of each.
        samples = [
            (path, numbers[label])
            for index, (path, label) in enumerate(zip(self._files, self._labels, strict=True))
            if (int((index + 1) * share) > int(index * share)) == spec.held_out
        ]
        return FolderDataset(samples, spec.image)


@dataclass(frozen=True)
class FolderDataset:
    samples: Sequence[tuple[Path, int]]
    image: ImageFormat

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> dict[str, Any]:
        path, label = self.samples[index]
        return {"image": self.image(path, str(path)), "label": label}


@dataclass(frozen=True)
class ParquetFiles:
    name: str
    files: Sequence[StoragePath]
    image_column: str
    label_column: str

    def column(self, name: str, key: str, rows: int = 1024) -> Iterator[tuple[pa.Array, str]]:
        """A column in batches of `rows`, each with its file."""
        for stored in self.files:
            path = stored.path
            try:
                with pq.ParquetFile(path, filesystem=stored.filesystem, **_BY_PAGES) as file:
                    names = file.schema_arrow.names
                    if name not in names:
                        raise InputError(
                            f"{path} has no column {name}. Set {key} to one of: {', '.join(names)}."
                        )
                    for batch in file.iter_batches(rows, columns=[name]):
                        yield batch.column(0), path
            except (pa.ArrowException, OSError) as error:
                raise InputError(f"Cannot read {path} as Parquet: {error}") from None

    def images(self) -> Iterator[tuple[Any, str]]:
        for values, path in self.column(self.image_column, "task.image_column", rows=16):
            yield from ((value, path) for value in _image_values(values))

    def labels(self) -> set[Label]:
        found: set[Label] = set()
        for values, path in self.column(self.label_column, "task.label_column"):
            found.update(as_label(value, path) for value in values.unique().to_pylist())
        return found

    def some_images(self, count: int) -> Iterator[tuple[Any, str]]:
        return islice(self.images(), count)

    def dataset(self, spec: SplitSpec) -> Any:
        import ray.data

        rows = ray.data.read_parquet(
            [file.path for file in self.files],
            filesystem=self.files[0].filesystem,
            file_extensions=None,
            partitioning=None,
            override_num_blocks=len(self.files),  # Ray would cut a small file into many tasks
        ).select_columns([self.image_column, self.label_column])
        arguments = self.name, self.image_column, self.label_column, spec
        return rows.map_batches(_decode, fn_args=arguments, batch_format="pyarrow", batch_size=256)


def _image_values(column: pa.Array | pa.ChunkedArray) -> Any:
    if isinstance(column, pa.ChunkedArray):
        column = column.combine_chunks()
    if isinstance(column.type, pa.FixedShapeTensorType):
        return column.to_numpy_ndarray()
    return column.to_numpy(zero_copy_only=False)


def as_label(value: Any, where: str) -> Label:
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if not isinstance(value, str | int):
        raise InputError(f"{where} has the label {value!r}. Each row needs a whole number or a name.")
    return value


def _decode(
    table: pa.Table, name: str, image_column: str, label_column: str, spec: SplitSpec
) -> dict[str, np.ndarray]:
    numbers = spec.numbers()
    values = _image_values(table[image_column])
    images = np.stack([spec.image(value, name) for value in values])
    labels = np.array([numbers[str(as_label(value, name))] for value in table[label_column].to_pylist()])
    # A stream has no row numbers, so the hold-out goes by content. Copies of an image stay on one side.
    contents: Iterable[np.ndarray] = images
    if spec.fraction and not spec.image.reduced:
        contents = (first_version_pixels(value, name, spec.image) for value in values)
    hashes = np.array([zlib.crc32(pixels.tobytes()) for pixels in contents])
    wanted = (hashes < spec.fraction * 2**32) == spec.held_out
    return {"image": images[wanted], "label": labels[wanted]}


def find_parquet(location: str) -> list[StoragePath]:
    """A file, the matches of a glob, or the Parquet files under a folder."""
    return find_files(location, (".parquet", ".pq"))


def open_source(location: str, image_column: str, label_column: str) -> ImageFolder | ParquetFiles:
    if files := find_parquet(location):
        return ParquetFiles(location, files, image_column, label_column)
    if "://" in location:
        raise InputError(
            f"{location} holds neither shards nor Parquet files. `raywake shard write` converts images."
        )
    return ImageFolder(Path(location))
