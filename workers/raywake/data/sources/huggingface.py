"""Tells which Hugging Face datasets can be read a batch at a time."""

import sys
from typing import Any


def reads_batches(dataset: Any) -> bool:
    """Whether `dataset.__getitems__` gives the samples that `dataset[i]` does, whatever the batch.

    A transform or a subclass may draw random numbers, which need each sample's own seed. With the formats
    of torch and numpy, one null turns a whole batch's integers into floats.
    """
    module = sys.modules.get("datasets")  # whoever made one has imported it
    if type(dataset) is not getattr(module, "Dataset", None):
        return False
    kind = dataset.format["type"]
    if kind in ("torch", "numpy"):
        return not any(_has_nulls(chunk) for column in dataset.data.columns for chunk in column.chunks)
    return kind is None


def _has_nulls(array: Any) -> bool:
    if array.null_count or hasattr(array, "storage"):
        return bool(array.null_count) or _has_nulls(array.storage)
    if not array.type.num_fields:
        return False
    inner = array.flatten()  # a list's items, or a struct's fields
    return any(map(_has_nulls, inner if isinstance(inner, list) else [inner]))
