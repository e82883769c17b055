"""The columns of a block of Ray Data, without what Ray's own conversion to numpy changes.

That makes floats of whole numbers if one is null, makes NaN of a null, and drops a time's zone.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from raywake.files.arrow_values import LISTS, python_values


def block_columns(block: Any, as_python: set[str] | None = None) -> dict[str, Sequence[Any]]:
    """Each column's values, of a block that Ray gives for `batch_format=None`.

    They have the forms of `batch_format="numpy"`: a list is an array, of objects if it is not of numbers.
    For a part of a block, `as_python` is the whole block's `python_columns`.
    """
    from ray.data.block import BlockAccessor

    accessor = BlockAccessor.for_block(block)
    as_python = python_columns(block) if as_python is None else as_python
    if not isinstance(block, pa.Table):
        return accessor.to_numpy() | {name: _with_none(block[name]) for name in as_python}
    columns: dict[str, Sequence[Any]] = {}
    for name, column in zip(block.column_names, block.columns, strict=True):
        if _has_extension(column.type):
            values = accessor.to_numpy(name)
            columns[name] = list(map(_records_as_array, values)) if values.dtype.hasobject else values
        elif name in as_python:
            columns[name] = [_with_arrays(value, column.type) for value in python_values(column)]
        else:
            columns[name] = accessor.to_numpy(name)
    return columns


def python_columns(block: Any) -> set[str]:
    """The columns that numpy would change, whose values are given as Python's."""
    if not isinstance(block, pa.Table):
        return {name for name in block.columns if _is_nullable(block[name].dtype) and block[name].hasnans}
    columns = zip(block.column_names, block.columns, strict=True)
    return {name for name, column in columns if not all(map(_survives_numpy, column.chunks))}


def _is_nullable(dtype: Any) -> bool:
    """Whether it is one of pandas' own types, such as `Int64`, and not numpy's or Ray's tensors."""
    return type(dtype).__module__.startswith("pandas")


def _with_none(column: Any) -> list[Any]:
    return [None if is_null else value for value, is_null in zip(column.tolist(), column.isna(), strict=True)]


def _has_extension(kind: pa.DataType) -> bool:
    """Whether it holds Ray's tensors or Python objects, which only Ray gives back."""
    inner = (kind.field(place).type for place in range(kind.num_fields))
    return isinstance(kind, pa.BaseExtensionType) or any(map(_has_extension, inner))


def _survives_numpy(column: pa.Array, is_field: bool = False) -> bool:
    kind = column.type
    if pa.types.is_temporal(kind):  # whose null is NaT
        return not (is_field or pa.types.is_time(kind) or getattr(kind, "tz", None))
    if column.null_count or pa.types.is_dictionary(kind) or pa.types.is_map(kind):
        return False
    if pa.types.is_struct(kind):
        return all(_survives_numpy(field, is_field=True) for field in column.flatten())
    return not isinstance(kind, LISTS) or _survives_numpy(column.flatten())


def _with_arrays(value: Any, kind: pa.DataType) -> Any:
    if isinstance(value, dict):
        return {field.name: _with_arrays(value[field.name], field.type) for field in kind}
    if not isinstance(value, list) or pa.types.is_map(kind):
        return value
    inner = kind.value_type
    is_numeric = pa.types.is_integer(inner) or pa.types.is_floating(inner) or pa.types.is_boolean(inner)
    if is_numeric and None not in value:
        return np.array(value, inner.to_pandas_dtype())
    return _objects([_with_arrays(item, inner) for item in value])


def _records_as_array(value: Any) -> Any:
    """A list of dicts, such as a chat, is an array whether or not Arrow had a type for it."""
    is_records = isinstance(value, list) and all(isinstance(item, dict) for item in value)
    return _objects(value) if is_records else value


def _objects(values: list[Any]) -> np.ndarray:
    return np.fromiter(values, object, len(values))
