"""Labelled images in a folder or in Parquet files. It runs in Ray Data's tasks too, so it avoids torch."""

import glob
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import fs

from raywake import InputError
from raywake.recipes.classification.images import ImageFormat
from raywake.recipes.common.files import resolve

IMAGE_SUFFIXES = (".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")
SPLIT_FOLDERS = {"train", "val", "valid", "validation", "test"}
Label = str | int


@dataclass(frozen=True)
class Selection:
    """How a split is made of a source: its format, its classes, and which side of a hold-out it is."""

    image: ImageFormat
    classes: Sequence[Label]
    fraction: float = 0.0
    held_out: bool = False

    def numbers(self) -> dict[str, int]:
        return {str(label): number for number, label in enumerate(self.classes)}


def _visible(parts: Sequence[str]) -> bool:
    return not any(part.startswith((".", "__MACOSX")) for part in parts)


def image_files(folder: Path) -> list[Path]:
    names = glob.glob("**", root_dir=folder, recursive=True)
    return sorted(
        folder / name
        for name in names
        if name.lower().endswith(IMAGE_SUFFIXES) and _visible(Path(name).parts)
    )


class ImageFolder:
    """One folder of images for each class."""

    def __init__(self, folder: Path) -> None:
        self.name, self._files = str(folder), image_files(folder)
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

    def some_images(self, count: int) -> list[tuple[Any, str]]:
        return [(path, str(path)) for path in self._files[:: max(1, len(self._files) // count)]]

    def dataset(self, selection: Selection) -> "FolderDataset":
        numbers, share = selection.numbers(), selection.fraction
        # The files are sorted by class, so taking every Nth holds out the same share of each.
        samples = [
            (path, numbers[label])
            for index, (path, label) in enumerate(zip(self._files, self._labels, strict=True))
            if (int((index + 1) * share) > int(index * share)) == selection.held_out
        ]
        return FolderDataset(samples, selection.image)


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
    filesystem: fs.FileSystem
    paths: Sequence[str]
    image_column: str
    label_column: str

    def column(self, name: str, key: str) -> Iterator[tuple[pa.Array, str]]:
        """A column in batches, each with its file."""
        for path in self.paths:
            try:
                with pq.ParquetFile(path, filesystem=self.filesystem) as file:
                    if name not in (names := file.schema_arrow.names):
                        raise InputError(
                            f"{path} has no column {name}. Set {key} to one of: {', '.join(names)}."
                        )
                    for batch in file.iter_batches(1024, columns=[name]):
                        yield batch.column(0), path
            except (pa.ArrowException, OSError) as error:
                raise InputError(f"Cannot read {path} as Parquet: {error}") from None

    def images(self) -> Iterator[tuple[Any, str]]:
        for values, path in self.column(self.image_column, "task.image_column"):
            yield from ((value, path) for value in _image_values(values))

    def labels(self) -> set[Label]:
        found: set[Label] = set()
        for values, path in self.column(self.label_column, "task.label_column"):
            found.update(as_label(value, path) for value in values.unique().to_pylist())
        return found

    def some_images(self, count: int) -> list[tuple[Any, str]]:
        return [image for image, _ in zip(self.images(), range(count), strict=False)]

    def dataset(self, selection: Selection) -> Any:
        import ray.data

        rows = ray.data.read_parquet(
            list(self.paths),
            filesystem=self.filesystem,
            file_extensions=None,
            partitioning=None,
            override_num_blocks=len(self.paths),  # Ray would cut a small file into many tasks
        ).select_columns([self.image_column, self.label_column])
        arguments = self.name, self.image_column, self.label_column, selection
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
    table: pa.Table, name: str, image_column: str, label_column: str, selection: Selection
) -> dict[str, np.ndarray]:
    numbers = selection.numbers()
    images = np.stack([selection.image(value, name) for value in _image_values(table[image_column])])
    labels = np.array([numbers[str(as_label(value, name))] for value in table[label_column].to_pylist()])
    # A stream has no row numbers, so the hold-out goes by content. Copies of an image stay on one side.
    hashes = np.array([zlib.crc32(pixels.tobytes()) for pixels in images])
    wanted = (hashes < selection.fraction * 2**32) == selection.held_out
    return {"image": images[wanted], "label": labels[wanted]}


def find_parquet(location: str) -> tuple[fs.FileSystem, list[str]]:
    """A file, the matches of a glob, or the `.parquet` files under a folder."""
    try:
        filesystem, path = resolve(location)
        kind = filesystem.get_file_info(path).type
        if kind == fs.FileType.Directory:
            paths = [info.path for info in filesystem.get_file_info(fs.FileSelector(path, recursive=True))]
            visible = (item for item in paths if _visible(Path(item).relative_to(path).parts))
            return filesystem, sorted(item for item in visible if item.lower().endswith((".parquet", ".pq")))
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"Cannot open {location}: {error}") from None
    paths = [path] if kind == fs.FileType.File else sorted(glob.glob(location, recursive=True))
    if not paths:
        raise InputError(f"There is no file or folder {location}.")
    return filesystem, paths


def open_source(location: str, image_column: str, label_column: str) -> ImageFolder | ParquetFiles:
    filesystem, paths = find_parquet(location)
    if paths:
        return ParquetFiles(location, filesystem, paths, image_column, label_column)
    if "://" in location:
        raise InputError(
            f"{location} holds neither shards nor Parquet files. `raywake shard write` converts images."
        )
    return ImageFolder(Path(location))
