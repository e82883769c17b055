"""Labelled images in MDS shards, Parquet files or WebDataset tars, read where they lie."""

import copy
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Self

import numpy as np

from raywake import InputError
from raywake.files import IMAGE_SUFFIXES, find_files, read_class_names
from raywake.recipes.classification.images import CONVNET_LARGEST
from raywake.recipes.classification.labels import Label, as_label
from raywake.recipes.classification.sources import SplitSpec
from raywake.recipes.common import holdout, released_holdout
from raywake.recipes.common.changes import Parts
from raywake.recipes.common.images import readable
from raywake.streaming import StreamingDataset, format_of

KEY = "__key__"  # a sample's name in a tar
_FILE_TYPES = "binary", "large_binary", "struct<bytes"  # how the types of Parquet columns of files start


class ImageShards:
    """`raywake shard write` lists an image folder's classes in the index, and numbers them in the samples."""

    def __init__(self, location: str, image_column: str, label_column: str) -> None:
        self.name, self.format = location, format_of(location)
        dataset = StreamingDataset(location, columns=[])
        self.nbytes, self._size, self._stored = dataset.nbytes, len(dataset), dataset.columns
        self._images, self._label = [image_column], label_column
        if self.format == "webdataset":
            self._images = _members(image_column, self._stored) or self._images
            if label_column == "label" and label_column not in self._stored and "cls" in self._stored:
                self._label = "cls"
        has_names = self.format == "mds" and label_column == "label"
        self.index_names: Sequence[Label] = (dataset.metadata.get("classes") or ()) if has_names else ()
        self.names: Sequence[Label] = ()  # what the labels' numbers must stand for

    def class_label_names(self) -> list[str] | None:
        """Those in Parquet files. None if the files cannot be listed to look."""
        if self.format != "parquet" or "int" not in self._stored.get(self._label, ""):
            return []
        dataset = self._open([self._label])
        if self._label == "label":
            return dataset.metadata.get("classes", [])
        try:
            files = find_files(self.name)
        except InputError:  # a URL, a range, or a glob in an object store
            return None
        read = {file.name for file in dataset.files()}
        return read_class_names([file for file in files if file.name in read], self._label)

    def with_names(self, names: Sequence[Label]) -> Self:
        named = copy.copy(self)
        named.names = names
        return named

    def listed_labels(self) -> set[Label]:
        """The labels that can be told without reading the samples."""
        return set(self.index_names)

    def labels(self) -> set[Label]:
        samples = self._open([self._label])
        return self.listed_labels() or {self._label_of(sample) for sample in samples}

    def digests(self) -> Parts:
        """None, since a checkpoint has the fingerprint of the shards that it was trained on."""
        return {}

    def some_images(self, count: int) -> Iterator[tuple[Any, str]]:
        """Images from the dataset's start, so that few shards are fetched."""
        samples = self._open(self._images, CONVNET_LARGEST)
        return map(self._image_of, readable(range(min(count, self._size)), samples.__getitem__))

    def keyed_images(self, min_size: int | None) -> Iterator[tuple[Any, str, str]]:
        """Each image in the tars, its name for an error, and its key."""
        return ((*self._image_of(sample), sample[KEY]) for sample in self._open(self._images, min_size))

    def dataset(self, spec: SplitSpec) -> StreamingDataset:
        transform = partial(self._sample, spec, spec.numbers())
        whole = self._open([*self._images, self._label], spec.image.min_size, transform=transform)
        if not spec.fraction:
            return whole
        if spec.by_identity:
            return holdout.split_shards(whole, spec.fraction, self.name, "task.val")[spec.held_out]
        return released_holdout.split_shards(whole, spec.fraction, "task.val")[spec.held_out]

    def _open(self, columns: list[str], min_size: int | None = None, **options: Any) -> StreamingDataset:
        decoders = {}
        for name in columns:
            if name not in self._stored:
                key = "task.image_column" if name in self._images else "task.label_column"
                known = ", ".join(self._stored)
                raise InputError(f"{self.name} has no column {name}. Set {key} to one of: {known}.")
            if self.format == "parquet" and self._stored[name].startswith(_FILE_TYPES):
                decoders[name] = "jpeg" if name in self._images else "bytes"
            elif self.format == "webdataset" and name == self._label and self._stored[name] != "json":
                decoders[name] = "str"  # `cls` holds names as well as numbers
        if self.format == "webdataset":
            columns = [*columns, KEY]
        return StreamingDataset(
            self.name, columns=columns, decoders=decoders, min_image_size=min_size, **options
        )

    def _where(self, sample: Mapping[str, Any]) -> str:
        return f"the sample {sample[KEY]} of {self.name}" if KEY in sample else self.name

    def _image_of(self, sample: Mapping[str, Any]) -> tuple[Any, str]:
        present = (sample[name] for name in self._images if sample[name] is not None)
        return next(present, None), self._where(sample)

    def _label_of(self, sample: Mapping[str, Any]) -> Label:
        value = sample[self._label]
        if self.format == "webdataset" and isinstance(value, str):
            value = value.strip("\ufeff \t\r\n") or None
            if value and re.fullmatch("0|-?[1-9][0-9]*", value):
                value = int(value)
        value = value.item() if isinstance(value, np.generic) else value
        if self.names:
            return as_label(value, self._where(sample), self.names)
        label = as_label(value, self._where(sample))
        return (
            self.index_names[label]
            if isinstance(label, int) and 0 <= label < len(self.index_names)
            else label
        )

    def _sample(self, spec: SplitSpec, numbers: Mapping[str, int], sample: Mapping[str, Any]) -> Any:
        if (label := str(self._label_of(sample))) not in numbers:
            raise InputError(f"{self.name} has the class {label}, which is not among the run's classes.")
        return {"image": spec.image(*self._image_of(sample)), "label": numbers[label]}


def _members(column: str, stored: Mapping[str, str]) -> list[str]:
    """The columns of a tar that `column` stands for. `image` is each of `jpg`, `png` and the like."""
    if column in stored:
        return [column]
    names = [column + suffix for suffix in IMAGE_SUFFIXES]
    if column == "image":
        names += [suffix.removeprefix(".") for suffix in IMAGE_SUFFIXES]
    return [name for name in stored if name.lower() in names]
