"""Labelled images in a folder or in Parquet files. It runs in Ray Data's tasks too, so it avoids torch."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, groupby, islice
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from raywake import InputError
from raywake.files import StoragePath, find_files, read_class_names
from raywake.recipes.classification.images import ImageFormat
from raywake.recipes.classification.labels import Label, as_label
from raywake.recipes.common import holdout, released_holdout
from raywake.recipes.common.changes import Parts, digest_of
from raywake.recipes.common.images import image_files

SPLIT_FOLDERS = {"train", "val", "valid", "validation", "test"}
_BY_PAGES = {"buffer_size": 2**20, "pre_buffer": False}  # a row group of photos can be gigabytes
BATCH_ROWS = 16  # of images


@dataclass(frozen=True)
class SplitSpec:
    """How a split is made of a source: its format, its classes, and which side of a hold-out it is."""

    image: ImageFormat
    classes: Sequence[Label]
    fraction: float = 0.0
    held_out: bool = False
    by_identity: bool = True

    def numbers(self) -> dict[str, int]:
        return {str(label): number for number, label in enumerate(self.classes)}


class ImageFolder:
    """One folder of images for each class."""

    def __init__(self, folder: Path) -> None:
        self.name = str(folder)
        self._files = image_files(folder)
        if not self._files:
            raise InputError(f"{folder} holds no images, Parquet files or tars.")
        if loose := next((path for path in self._files if path.parent == folder), None):
            raise InputError(f"{loose} has no class. Put each image in a folder named after its class.")
        self._names = [path.relative_to(folder).as_posix() for path in self._files]
        self._labels = [name.partition("/")[0] for name in self._names]
        if "train" in self._labels and set(self._labels) <= SPLIT_FOLDERS:
            raise InputError(
                f"{folder} holds splits, not classes. Set task.train={folder / 'train'}, and task.val."
            )

    def labels(self) -> set[Label]:
        return set(self._labels)

    def digests(self) -> Parts:
        """Of the names in each class. No image is read, so a corrupt one can be replaced."""
        classes = groupby(self._names, lambda name: name.partition("/")[0])
        return {label: digest_of(names) for label, names in classes}

    def some_images(self, count: int) -> Iterator[tuple[Any, str]]:
        return ((path, str(path)) for path in self._files[:: max(1, len(self._files) // count)])

    def dataset(self, spec: SplitSpec) -> "FolderDataset":
        numbers = spec.numbers()
        if not spec.fraction:
            held = [False] * len(self._names)
        elif spec.by_identity:
            held = holdout.are_held_out(self._names, spec.fraction, self.name)
        else:
            held = released_holdout.every_nth(len(self._names), spec.fraction)
        samples = [
            (path, numbers[label])
            for path, label, is_held in zip(self._files, self._labels, held, strict=True)
            if is_held == spec.held_out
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
    names: Sequence[Label] = ()  # what the labels' numbers stand for

    def class_label_names(self) -> list[str]:
        return read_class_names(self.files, self.label_column)

    def with_names(self, names: Sequence[Label]) -> Self:
        return replace(self, names=names)

    def column(self, name: str, key: str, rows: int = 1024) -> Iterator[tuple[pa.Array, str]]:
        """A column in batches of `rows`, each with its file."""
        for stored in self.files:
            with _opened(stored) as file:
                if name not in (names := file.schema_arrow.names):
                    raise InputError(
                        f"{stored.path} has no column {name}. Set {key} to one of: {', '.join(names)}."
                    )
                for batch in file.iter_batches(rows, columns=[name]):
                    yield batch.column(0), stored.path

    def images(self) -> Iterator[tuple[Any, str]]:
        for values, path in self.column(self.image_column, "task.image_column", BATCH_ROWS):
            yield from ((value, path) for value in _image_values(values))

    def labels(self) -> set[Label]:
        found: set[Label] = set()
        for values, path in self.column(self.label_column, "task.label_column"):
            found.update(as_label(value, path, self.names) for value in values.unique().to_pylist())
        return found

    def digests(self) -> Parts:
        """Of each file's name and labels. No image is read, so a corrupt one can be replaced."""
        batches = self.column(self.label_column, "task.label_column")
        labels = ((Path(path).name, str(label)) for values, path in batches for label in values.to_pylist())
        return {"": digest_of(chain(self.names, labels))}

    def some_images(self, count: int) -> Iterator[tuple[Any, str]]:
        return islice(self.images(), count)

    def dataset(self, spec: SplitSpec) -> Any:
        import ray.data

        if spec.fraction and spec.by_identity:  # `read_parquet` does not tell a row's number
            hashes = np.concatenate([_row_hashes(file) for file in self.files])
            limit = holdout.limit_for(hashes, spec.fraction, self.name, "task.val")
            numbers = ray.data.range(len(self.files), override_num_blocks=len(self.files))
            return numbers.map_batches(_read_side, fn_args=(self, spec, limit), batch_size=None)
        rows = ray.data.read_parquet(
            [file.path for file in self.files],
            filesystem=self.files[0].filesystem,
            file_extensions=None,
            partitioning=None,
            override_num_blocks=len(self.files),  # Ray would cut a small file into many tasks
        ).select_columns([self.image_column, self.label_column])
        arguments = self.name, replace(self, files=()), spec
        return rows.map_batches(_decode, fn_args=arguments, batch_format="pyarrow", batch_size=256)


@contextmanager
def _opened(stored: StoragePath) -> Iterator[pq.ParquetFile]:
    try:
        with pq.ParquetFile(stored.path, filesystem=stored.filesystem, **_BY_PAGES) as file:
            yield file
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"Cannot read {stored.path} as Parquet: {error}") from None


def _row_hashes(stored: StoragePath) -> np.ndarray:
    """The same as where the file is read in place."""
    with _opened(stored) as file:
        return holdout.row_hashes(stored.name, file.metadata.num_rows)


def _read_side(
    numbers: dict[str, np.ndarray], source: ParquetFiles, spec: SplitSpec, limit: np.uint64
) -> Iterator[dict[str, np.ndarray]]:
    """The rows on one side of a hold-out, from the files with these numbers."""
    columns = source.image_column, source.label_column
    for stored in (source.files[number] for number in numbers["id"]):
        wanted = (_row_hashes(stored) < limit) == spec.held_out
        with _opened(stored) as file:
            for batch in file.iter_batches(BATCH_ROWS, columns=columns):
                rows, wanted = batch.filter(wanted[: len(batch)]), wanted[len(batch) :]
                if len(rows):
                    yield _decode(rows, stored.path, source, spec)


def _image_values(column: pa.Array | pa.ChunkedArray) -> Any:
    if isinstance(column, pa.ChunkedArray):
        column = column.combine_chunks()
    if isinstance(column.type, pa.FixedShapeTensorType):
        return column.to_numpy_ndarray()
    return column.to_numpy(zero_copy_only=False)


def _decode(
    table: pa.Table | pa.RecordBatch, name: str, source: ParquetFiles, spec: SplitSpec
) -> dict[str, np.ndarray]:
    numbers = spec.numbers()
    values = _image_values(table[source.image_column])
    images = np.stack([spec.image(value, name) for value in values])
    stored = table[source.label_column].to_pylist()
    labels = np.array([numbers[str(as_label(value, name, source.names))] for value in stored])
    if spec.fraction and not spec.by_identity:
        pixels_of = partial(spec.image, where=name)
        wanted = [
            released_holdout.by_pixels(value, spec.fraction, pixels_of) == spec.held_out for value in values
        ]
        images, labels = images[wanted], labels[wanted]
    return {"image": images, "label": labels}


def find_parquet(location: str) -> list[StoragePath]:
    """A file, the matches of a glob, or the Parquet files under a folder."""
    return find_files(location, (".parquet", ".pq"))
