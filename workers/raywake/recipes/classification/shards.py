"""Labelled images in MDS shards."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from raywake import InputError
from raywake.recipes.classification.sources import Label, SplitSpec, as_label
from raywake.recipes.common.holdout import hold_out_shards
from raywake.streaming import StreamingDataset


class ImageShards:
    """`raywake shard write` lists an image folder's classes in the index, and numbers them in the samples."""

    def __init__(self, location: str, image_column: str, label_column: str) -> None:
        self.name = location
        self._image, self._label = image_column, label_column
        dataset = StreamingDataset(location, columns=[image_column, label_column])
        self._size = len(dataset)
        # The recipe decodes image files itself, since it knows how small they may be.
        is_file = dataset.columns.get(image_column) in ("jpeg", "png")
        self._decoders = {image_column: "bytes"} if is_file else {}
        self._names = dataset.metadata.get("classes") if label_column == "label" else None

    def listed_labels(self) -> set[Label]:
        """The labels that can be told without reading the samples."""
        return set(self._names or ())

    def labels(self) -> set[Label]:
        samples = StreamingDataset(self.name, columns=[self._label])
        return self.listed_labels() or {self._label_of(sample) for sample in samples}

    def some_images(self, count: int) -> Iterator[tuple[Any, str]]:
        """Images from the dataset's start, so that few shards are fetched."""
        samples = StreamingDataset(self.name, columns=[self._image], decoders=self._decoders)
        return ((samples[index][self._image], self.name) for index in range(min(count, self._size)))

    def dataset(self, spec: SplitSpec) -> StreamingDataset:
        transform = partial(self._sample, spec, spec.numbers())
        columns = [self._image, self._label]
        whole = StreamingDataset(self.name, columns=columns, decoders=self._decoders, transform=transform)
        return hold_out_shards(whole, spec.fraction, spec.held_out, "task.val")

    def _label_of(self, sample: Mapping[str, Any]) -> Label:
        value = sample[self._label]
        label = as_label(value.item() if isinstance(value, np.generic) else value, self.name)
        names: Sequence[Label] = self._names or ()
        return names[label] if isinstance(label, int) and 0 <= label < len(names) else label

    def _sample(self, spec: SplitSpec, numbers: Mapping[str, int], sample: Mapping[str, Any]) -> Any:
        if (label := str(self._label_of(sample))) not in numbers:
            raise InputError(f"{self.name} has the class {label}, which is not among the run's classes.")
        return {"image": spec.image(sample[self._image], self.name), "label": numbers[label]}
