"""Compares the first rows of two passes over a stream, field by field."""

from collections.abc import Hashable, Mapping, Sequence
from numbers import Number
from typing import Any

import numpy as np
import torch

from raywake.data.pytree import leaves


def fields_of(rows: Sequence[Any]) -> set[Hashable]:
    return {name for row in rows for name in _by_field(row)}


def agreeing_fields(rows: Sequence[Any], others: Sequence[Any]) -> set[Hashable]:
    """The fields in which each row is like the other pass's row at that place."""
    if len(rows) != len(others):
        return set()
    pairs = list(zip(map(_by_field, rows), map(_by_field, others), strict=True))
    return {
        name
        for name in fields_of(rows)
        if all(_are_alike(row.get(name), other.get(name)) for row, other in pairs)
    }


def varying_fields(rows: Sequence[Any]) -> set[Hashable]:
    """The fields that can tell one row from another."""
    return fields_of(rows) - agreeing_fields(rows[1:], rows[:-1])


def _by_field(row: Any) -> Mapping[Hashable, Any]:
    if isinstance(row, Mapping):
        return row
    return dict(enumerate(row if isinstance(row, tuple | list) else [row]))


def _are_alike(field: Any, other: Any) -> bool:
    values, other_values = list(leaves(field)), list(leaves(other))
    return len(values) == len(other_values) and all(map(_is_alike, values, other_values))


def _is_alike(value: Any, other: Any) -> bool:
    """Text, numbers and arrays are compared, and other objects are not. Machines may round differently."""
    if type(value) is not type(other) and not hasattr(value, "__array_interface__"):
        return False
    if isinstance(value, str | bytes):
        return value == other
    if isinstance(value, torch.Tensor):
        kind = torch.cdouble if value.is_floating_point() or value.is_complex() else value.dtype
        value, other = (item.to_dense().to("cpu", kind).numpy(force=True) for item in (value, other))
    if not (isinstance(value, Number) or hasattr(value, "__array_interface__")):
        return True
    value, other = np.asarray(value), np.asarray(other)
    if (value.shape, value.dtype) != (other.shape, other.dtype):
        return False
    if value.dtype.kind in "fc":
        return np.allclose(value, other, rtol=1e-5, atol=1e-5, equal_nan=True)
    return value.dtype.hasobject or value.tobytes() == other.tobytes()
