"""Finds the files that some paths name, tells their format, and cuts them into parts to read in parallel."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, takewhile
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import fs

from raywake.errors import InputError, suggest
from raywake.files.class_labels import class_names, read_schemas
from raywake.files.finding import glob_matches, kind_of, list_folder
from raywake.files.formats import FORMATS, format_of, is_compressed
from raywake.files.json_rows import is_array
from raywake.files.partitions import partition_values
from raywake.files.text import is_utf8
from raywake.storage.path import StoragePath

PART_BYTES = 32 * 2**20
PART_FILES = 1024


@dataclass(frozen=True)
class InputFile:
    """A file, or a `span` of it: bytes for lines, row groups for Parquet. `name` is its path in the input."""

    file: StoragePath
    name: str
    size: int
    span: range | None = None
    partition: Mapping[str, Any] = field(default_factory=dict)  # the columns that its folders give it

    @property
    def format(self) -> str | None:
        return format_of(self.name)

    @property
    def label(self) -> str | None:
        """An image's class: the first folder on its path."""
        return self.name.partition("/")[0] if "/" in self.name else None


@dataclass(frozen=True)
class Inputs:
    """The files that are read together, and the format that they share."""

    format: str
    sources: Sequence[InputFile]

    @classmethod
    def find(cls, locations: Sequence[str | os.PathLike[str]], format: str | None = None) -> "Inputs":
        """Takes files, folders, local globs and URIs in the order given, and a folder's files by name."""
        if format is not None and format not in FORMATS:
            raise InputError(f"There is no input format {format}. {suggest(format, FORMATS)}")
        sources = list(chain.from_iterable(_find(os.fspath(item), format) for item in locations))
        if not sources:
            raise InputError("No input is given.")
        if format is None:
            kinds = {source.format: source for source in reversed(sources)}
            if None in kinds or len(kinds) > 1:
                names = " and ".join(str(source.file) for source in [*kinds.values()][:2])
                raise InputError(f"Cannot tell one format from {names}. Name it: {', '.join(FORMATS)}.")
            (format,) = kinds
        assert format is not None
        if format != "images":
            values = partition_values(list(map(_partitioned_path, sources)))
            sources = [replace(item, partition=found) for item, found in zip(sources, values, strict=True)]
        return cls(format, sources)

    @cached_property
    def classes(self) -> list[str]:
        """The names that `label` stands for: of images' folders, sorted, or of Parquet's `ClassLabel`."""
        if self.format == "parquet":
            return class_names(read_schemas(source.file for source in self.sources)).get("label", [])
        labels = {source.label for source in self.sources} if self.format == "images" else set()
        if None in labels and len(labels) > 1:
            loose = next(source for source in self.sources if source.label is None)
            raise InputError(f"{loose.file} has no class. Put each image in a folder named after its class.")
        if "train" in labels and labels <= {"train", "val", "valid", "validation", "test"}:
            raise InputError(
                f"{self.sources[0].file}: its folders are splits, not classes. Give one of them."
            )
        return sorted(filter(None, labels))

    def parts(self) -> list[list[InputFile]]:
        """The files in groups that one task reads each. The groups are in order, and the same anywhere."""
        parts: list[list[InputFile]] = []
        used = PART_BYTES
        for source in chain.from_iterable(map(self._cut, self.sources)):
            if used + source.size > PART_BYTES or not parts or len(parts[-1]) == PART_FILES:
                parts.append([])
                used = 0
            parts[-1].append(source)
            used += source.size
        return parts

    def _cut(self, source: InputFile) -> Iterator[InputFile]:
        """Cut a large file into spans. CSV and a JSON array stay whole, since their rows are not lines."""
        if source.size <= PART_BYTES or is_compressed(source.name) or self.format in ("csv", "images"):
            yield source
            return
        if self.format != "parquet" and not is_utf8(source.file):
            yield source
            return
        if self.format == "jsonl" and is_array(source.file):
            yield source
            return
        count = source.size
        if self.format == "parquet":
            try:
                count = pq.read_metadata(source.file.path, filesystem=source.file.filesystem).num_row_groups
            except (pa.ArrowException, OSError) as error:
                raise InputError(f"Cannot read {source.file} as Parquet: {error}") from None
        step = max(1, count * PART_BYTES // source.size)
        for start in range(0, count, step):
            span = range(start, min(start + step, count))
            yield replace(source, size=source.size * len(span) // count, span=span)


def _partitioned_path(source: InputFile) -> str:
    """A file's path in the input, after the `key=value` folders that lie right above that."""
    names = source.name.split("/")
    above = source.file.path.split("/")[: -len(names)]
    return "/".join([*reversed(list(takewhile(lambda name: "=" in name, reversed(above)))), *names])


def _find(location: str, format: str | None) -> list[InputFile]:
    place = StoragePath.at(location)
    kind = kind_of(place)
    if kind == fs.FileType.File:
        return [InputFile(place, place.name, place.info().size)]
    if kind == fs.FileType.Directory:
        return _in_folder(place, format)
    files = list(filter(os.path.isfile, glob_matches(location))) if place.is_local else []
    if not files:
        raise InputError(f"There is no file at {place}.")
    if len(files) == 1:
        return _find(files[0], format)
    root = os.path.commonpath(files)
    return [
        InputFile(StoragePath.at(path), os.path.relpath(path, root), os.path.getsize(path)) for path in files
    ]


def _in_folder(folder: StoragePath, format: str | None) -> list[InputFile]:
    """The inputs in a folder, without names that start with an underscore, such as Spark's `_SUCCESS`."""
    visible = [
        InputFile(folder / name, name, size)
        for name, size in list_folder(folder).items()
        if not any(part.startswith("_") for part in name.split("/"))
    ]
    # Beside images or Parquet, a note or a list of labels is no input.
    kinds = {source.format for source in visible}
    wanted = format or next((kind for kind in ("parquet", "images") if kind in kinds), None)
    if found := [source for source in visible if source.format and wanted in (None, source.format)]:
        return found
    if format and visible:
        return visible
    suffixes = ", ".join(chain.from_iterable(FORMATS.values()))
    raise InputError(f"{folder} holds no file to read. Their names end in one of {suffixes}.")
